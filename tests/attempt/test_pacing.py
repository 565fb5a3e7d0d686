"""`save_every: auto`, on a simulated clock and in a real run."""

import pytest
import torch

from runmgr import Run
from runmgr.attempt import boundary, pacing
from runmgr.attempt.pacing import Pacer
from tests.support import in_child, on_ranks


def interval(blocked=0.0, writing=0.0, slowed=0.0, step=0.5):
    """The seconds between two saves, once they have settled. A write slows steps by a share."""
    pacer, now, busy_until, saves = Pacer(0.0), 0.0, 0.0, []
    while len(saves) < 4:
        if pacer.is_due(now, now < busy_until, busy_until):
            saves.append(now)
            pacer.begin(now, pacer.is_interim(now))
            pacer.go_on(now := now + blocked)
            busy_until = now + writing
        pacer.step()
        now += step / (1 - slowed * (now < busy_until))
    return saves[-1] - saves[-2]


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ({"blocked": 0.1}, 60),
        ({"blocked": 2}, 200),
        ({"blocked": 30}, 600),
        ({"blocked": 0.5, "writing": 10, "slowed": 0.25}, 300),
        ({"writing": 150}, 150),  # A slow mirror that costs nothing is still not overtaken.
        ({"writing": 5000}, 600),
        ({"blocked": 0.1, "writing": 1, "step": 20}, 60),
    ],
)
def test_saves_cost_a_hundredth_of_the_time_within_the_bounds(costs, expected):
    assert interval(**costs) == pytest.approx(expected, rel=0.06)


def train(**settings):
    """A step takes a minute, and so every step is saved."""
    clock = [0.0]
    boundary.pulse.beat = lambda: clock[0]
    boundary.time = type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])})
    pacing.SHARE = 1e9
    with Run("run", {"runmgr": {"untracked": "clock", **settings}}) as run:
        model = torch.nn.Linear(1, 1)
        for step in run.steps(until=45):
            model.bias.data += 1
            run._attempt.saver.wait()
            if step == 44 and run.rank == 0:
                print([each.step for each in run.checkpoints()])
            clock[0] += 60 * (run.rank == 0)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [20, 30, 40, 43]),
        ({"save_every": "10m"}, [20, 30, 40]),
        ({"keep_last": "all"}, [10, 20, 30, 40, 43]),
        ({"keep_last": 1}, [43]),
    ],
)
def test_the_kept_checkpoints_reach_as_far_back_as_with_a_save_every_ten_minutes(settings, kept):
    assert in_child(train, **settings).out == f"{kept}\n"


def test_all_ranks_follow_the_clock_of_the_first():
    assert on_ranks(2, train)[0].out == "[20, 30, 40, 43]\n"
