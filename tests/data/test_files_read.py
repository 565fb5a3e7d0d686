"""A resume names the files that training reads, if they hold something else by now."""

import builtins
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.stops import Crash, assert_exact, attempt, attempts

DATA = Path("data")


def in_a_generator():
    def lines():
        with DATA.open() as file:
            yield from file

    return lines().__next__


READERS = {
    "mapped in each step": lambda: lambda: int(np.memmap("data", np.uint8, "r")[0]),
    "mapped by the set-up": lambda: (lambda mapped: lambda: int(mapped[0]))(
        np.memmap("data", np.uint8, "r")
    ),
    "opened by the set-up": lambda: DATA.open().readline,
    "opened by a generator": in_a_generator,
}


def reading(make):
    def training(run, tick):
        read, seen = make(), []
        for _ in run.steps(until=4):
            seen.append(read())
            tick()
        return seen

    return training


def edited_at(offset):
    def edit():
        with DATA.open("r+") as file:
            file.seek(offset)
            file.write("y")

    return edit


def copied():
    shutil.copy(DATA, "copy")
    Path("copy").replace(DATA)


def after(change, make):
    """The verdict and the notices of the resume."""
    DATA.write_text("x\n" * 50_000)
    attempt(reading(make), stop_at=2)
    change()
    assert isinstance(attempt(reading(make)).result, tuple)
    return attempts()[-1].verdict, attempts()[-1].notes


CHANGED = "changed", ["what training reads has changed since step 2: data"]


@pytest.mark.parametrize("make", READERS.values(), ids=READERS)
def test_an_edit_is_named(make):
    verdict, notes = after(edited_at(0), make)
    assert (verdict, notes[:1]) == CHANGED


@pytest.mark.parametrize("offset", [50_000, 99_998, 100_000])
def test_so_is_one_in_the_middle_or_at_the_end(offset):
    assert after(edited_at(offset), in_a_generator) == CHANGED


@pytest.mark.parametrize("make", READERS.values(), ids=READERS)
def test_a_new_copy_is_no_edit(make):
    assert after(copied, make) == ("exact", [])


def test_a_file_that_only_an_earlier_attempt_read_is_still_compared():
    def training(run, tick):
        for step in run.steps(until=4):
            step in (1, 4) and DATA.read_text()
            tick()

    DATA.write_text("first")
    attempt(training, stop_at=1)
    attempt(training, stop_at=1)
    DATA.write_text("other")
    attempt(training)
    assert [each.verdict for each in attempts()[1:]] == ["exact", "changed"]


def test_the_files_that_training_writes_are_not_its_data():
    def training(run, tick):
        for step in run.steps(until=6):
            Path("results").write_text(Path("results").read_text()[:5] + str(step))
            torch.save(step, "best.pt")
            assert torch.load("best.pt") == step
            tick()

    Path("results").write_text("older")
    attempt(training, stop_at=4, how=Crash, save_every=2)
    attempt(training, save_every=2)
    assert (attempts()[-1].verdict, attempts()[-1].notes) == ("exact", [])


def test_the_watch_on_open_does_not_count_as_a_change_to_the_builtins():
    def training(run, tick):
        space = vars(builtins)
        for _ in run.steps(until=4):
            tick()
        return "open" in space

    assert_exact(training, places=1)
