"""Lightning in processes of its own: signals from outside, kills, workers and several ranks."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.integrations import lit
from tests.stops import attempts
from tests.support import (
    REPOSITORY,
    Child,
    expect,
    has_warned,
    in_child,
    on_ranks,
    signal_own_group,
    write,
)

pytestmark = pytest.mark.slow

DDP = {"devices": 2, "strategy": "ddp"}


def train(folder, stop_at=None, how=signal.SIGTERM, **options):
    """Of several ranks, the last one stops."""
    calls = iter(range(1, 1000))
    rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
    if "RANK" in os.environ:
        os.environ["LOCAL_RANK"] = str(rank)

    def tick():
        if next(calls) == stop_at and rank == options.get("devices", 1) - 1:
            signal_own_group(how)

    summary = lit.summary(lit.everything(folder, lit.Hidden(tick), **options))
    Path(f"{folder}.{rank}.json").write_text(json.dumps(summary))


def assert_same(folder, results, ranks=1):
    for rank in range(ranks):
        ours, unbroken = (Path(f"{name}.{rank}.json").read_text() for name in (folder, "unbroken"))
        assert json.loads(ours) == json.loads(unbroken)
    assert not [each.err for each in results if has_warned(each.err)]
    assert {each.verdict for each in attempts(folder)} <= {None, "exact"}


def test_signals_and_kills_to_the_workers_too_change_nothing():
    in_child(train, "unbroken", workers=2)
    for stop in range(1, 13):
        for how, code in [(signal.SIGTERM, 75), (signal.SIGKILL, -9)]:
            first = in_child(train, folder := f"at{stop}-{how}", stop, how, workers=2, code=code)
            assert_same(folder, [first, in_child(train, folder, workers=2)])


def test_two_ranks_that_are_stopped_or_killed_end_as_unbroken_ones():
    on_ranks(2, train, "unbroken", **DDP)
    stops = [(stop, signal.SIGTERM) for stop in range(1, 13)]
    for stop, how in [*stops, (10, signal.SIGKILL)]:
        code = 75 if how == signal.SIGTERM else None
        first = on_ranks(2, train, folder := f"at{stop}-{how}", stop, how, code=code, **DDP)
        assert_same(folder, first + on_ranks(2, train, folder, **DDP), ranks=2)


SCRIPT = """
import sys
from tests.integrations.test_lightning_processes import DDP, train

train("run", int(sys.argv[1]), **DDP)
"""


def test_the_ranks_that_lightning_starts_stop_together_and_resume():
    def rank_zero(stop_at):
        sys.argv, sys.modules["__main__"].__spec__ = ["train.py", str(stop_at)], None
        try:
            exec(SCRIPT, {})
        finally:
            print("rank 1 exited with", os.waitstatus_to_exitcode(os.wait()[1]))

    write("train.py", SCRIPT)
    on_ranks(2, train, "unbroken", **DDP)
    env = {"PYTHONPATH": str(REPOSITORY)}
    first = expect(Child(rank_zero, 8, env=env).wait(400), 75)
    assert "rank 1 exited with 0" in first.out
    assert_same("run", [first, expect(Child(rank_zero, 0, env=env).wait(400))], ranks=2)
