"""Files that training reads: which one is open, and where it stands."""

import gzip
import os
import random
from pathlib import Path

import numpy as np
import pytest

from runmgr.objects import files
from tests.stops import assert_exact, attempt, attempts, every_resume, resumed
from tests.support import in_child

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.mark.parametrize("newline", [None, ""])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_the_place_among_the_lines_is_the_one_that_readline_comes_to(encoding, ending, newline):
    draw = random.Random(0)
    lines = ["".join(draw.choices("aéü ", k=draw.randrange(5))) for _ in range(20_000)]
    Path("text").write_text(ending.join(lines), encoding, newline="")
    options = {"encoding": encoding, "newline": newline}
    with open("text", **options) as file, open("text", **options) as other:
        expected = other.readlines()
        for number, _ in enumerate(file, 1):
            files.seek(other, files.position(file))
            assert other.readline() == "".join(expected[number : number + 1])


@pytest.fixture
def shards():
    for shard in range(3):
        text = "".join(f"{shard} {line} é\r\n" for line in range(3))
        Path(f"{shard}.txt").write_text(text, newline="")
        Path(f"{shard}.gz").write_bytes(gzip.compress(text.encode()))


def reading(make):
    def training(run, tick):
        seen, shard, items = [], 0, make(0)
        for _ in run.steps(until=11):
            while (item := next(items, None)) is None:
                items = make(shard := (shard + 1) % 3)
            seen.append(item)
            tick()
        return seen

    return training


def lines_of(shard):
    with open(f"{shard}.txt") as file:
        for line in file:  # noqa: UP028
            yield line


def all_lines(first):
    while True:
        for shard in range(first, 3):
            with Path(f"{shard}.txt").open(newline="") as file:
                yield from file


def pieces_of(shard):
    with open(f"{shard}.txt", "rb") as file:
        while piece := file.read(9):
            yield piece


@pytest.mark.parametrize(
    "make",
    [
        lambda shard: open(f"{shard}.txt"),  # noqa: SIM115
        lambda shard: open(f"{shard}.txt", "rb"),  # noqa: SIM115
        lambda shard: enumerate(open(f"{shard}.txt", encoding="latin-1", newline="")),  # noqa: SIM115
        lines_of,
        all_lines,
        pieces_of,
    ],
    ids=["text", "bytes", "options", "a generator each", "one generator", "pieces"],
)
def test_the_shard_that_training_has_come_to_is_read_on(shards, make):
    assert_exact(reading(make), places=8)


def test_one_that_only_its_library_can_open_stops_the_resume(shards):
    outcomes = list(every_resume(reading(lambda shard: gzip.GzipFile(f"{shard}.gz")), places=5))
    assert all(
        is_same or ".gz, which runmgr cannot open again" in said for is_same, said in outcomes
    )
    assert {is_same for is_same, _ in outcomes} == {False, True}


def test_a_shard_that_is_gone_stops_the_resume(shards):
    assert attempt(reading(lines_of), stop_at=4).result is None
    Path("1.txt").unlink()
    assert "it reads 1.txt, which runmgr cannot open again" in attempt(reading(lines_of)).said


def mapped_as_megatron_does():
    view = memoryview(whole := np.memmap("numbers", mode="r"))
    return whole, view, np.frombuffer(view, np.int64)


@pytest.mark.parametrize(
    "make", [lambda: [np.memmap("numbers", mode="r")], mapped_as_megatron_does]
)
def test_a_file_that_is_mapped_for_reading_is_no_state_and_no_save_reads_it(make):
    def training(run, tick):
        np.arange(100_000).tofile("numbers")
        data, seen = make(), []
        os.truncate("numbers", 8)  # Whoever reads past that now gets SIGBUS.
        for _ in run.steps(until=3):
            seen.append(int(data[-1][0]))
            tick()

    def resume():
        assert (resumed(training, stop_at=1).said, attempts()[-1].verdict) == ("", "exact")

    in_child(resume)
