"""Code that runs again meets the random state that it had."""

import random

import pytest
import torch

from runmgr import Run
from runmgr.resume import bookmarks
from tests.stops import assert_exact, attempt, resumed


def drawing_before_each_loop(count, is_inner):
    """Every draw is kept in a plain list, which only the replay can fill again."""

    def training(run, tick):
        own, drawn = random.Random(0), []
        run.restore(own=own)
        for _ in run.epochs(1) if is_inner else range(1):
            for index in range(count):
                drawn.append(torch.rand(()).item() + (own.random() if index % 3 == 0 else 0))
                for _ in run.steps("ab"):
                    torch.rand(5), own.random()
                    tick()
                    if index % 4 == 0:
                        break
            run.log(total=sum(drawn), distinct=len(set(drawn)))

    return training


@pytest.fixture
def few(monkeypatch):
    monkeypatch.setattr(bookmarks, "_MOST_WHOLE", 2)


@pytest.mark.parametrize("is_inner", [False, True], ids=["outermost", "in an epoch"])
def test_after_more_loops_than_are_kept_whole_and_through_several_stops(few, is_inner):
    training = drawing_before_each_loop(22, is_inner)
    unbroken = attempt(training, "unbroken")
    assert unbroken.result[1][-1]["distinct"] == 22
    for stop in (4, 7, 8, 12):
        assert attempt(training, stop_at=stop)[:2] == (None, "")
    assert attempt(training)[:2] == (unbroken.result, "")


def test_a_loop_costs_only_the_states_of_the_generators_that_were_used_after_it():
    for count in (250, 750):
        training = drawing_before_each_loop(count, is_inner=True)
        expected = attempt(training, f"unbroken{count}")
        assert resumed(training, expected.ticks - 1, path=str(count))[:2] == (expected.result, "")
    sizes = [Run(name).checkpoints()[0]._manifest.size for name in ("250", "750")]
    assert (sizes[1] - sizes[0]) / 500 < 8000


def test_after_a_break_of_the_epochs():
    def training(run, tick):
        run.restore(seen=(seen := []))
        for epoch in run.epochs(9):
            for _ in run.steps("ab"):
                seen.append(random.random())
                tick()
            if epoch == 1:
                break
        shift = random.random()
        for _ in run.steps(until=8):
            seen.append(shift + random.random())
            tick()
        return seen

    assert_exact(training, places=4)
