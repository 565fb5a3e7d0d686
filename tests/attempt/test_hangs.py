import ctypes
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from runmgr import Run
from runmgr.attempt import watchdog
from runmgr.commands.reports import ls
from tests.stops import attempts
from tests.support import Child, cli, in_child, on_ranks, wait_until


def sleep():
    time.sleep(1000)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(1000)


def wait_for_the_other_rank():
    if dist.get_rank():
        dist.all_reduce(torch.ones(1))
    sleep()


def train(hang=None, **settings):
    with Run("runs/a", {"runmgr": {"save_every": 2, **settings}}) as run:
        run.restore(model=torch.nn.Linear(1, 1))
        for step in run.steps(until=5):
            if step == 4 and hang:
                run.checkpoints()  # Waits for the save.
                hang()


def log(rank=""):
    return Path("runs/a/logs", f"rank{rank}.log" if rank else "output.log").read_text()


def test_a_stalled_step_writes_the_stacks_and_shows_in_ls():
    def until_told():
        wait_until(Path("go").exists)

    def stalling():
        watchdog.SHORTEST_STALL, watchdog._TIMES_LONGER = 0.5, 0
        train(until_told)

    child = Child(stalling)
    wait_until(lambda: Path("runs/a/logs/output.log").exists() and "in until_told" in log())
    wait_until(lambda: ls()[0]["stalled_since"])
    assert "stalled since" in cli("ls").out
    assert "step 4 has taken" in log()
    Path("go").touch()
    assert child.wait().code == 0
    assert "stalled" not in cli("ls").out


@pytest.mark.parametrize("hang", [sleep, hold_the_gil])
def test_hang_timeout_ends_the_attempt(hang):
    in_child(train, hang, hang_timeout="3s", code=1)
    assert f"in {hang.__name__}" in log()
    assert attempts("runs/a")[0].cause == ("hang" if hang is sleep else None)
    assert "resuming at step 2" in in_child(train, hang_timeout="1m").err


def test_hang_timeout_ends_ranks_that_wait_for_each_other():
    on_ranks(2, train, wait_for_the_other_rank, hang_timeout=5, code=1)
    assert attempts("runs/a")[0].cause == "hang"


def test_steps_a_replay_and_a_forked_child_outlast_the_timeout():
    def slow():
        for index in range(12):
            time.sleep(0.3)
            yield index

    def train(stop):
        with Run("run", {"runmgr": {"hang_timeout": 3}}) as run:
            run.restore(model=torch.nn.Linear(1, 1))
            for index in run.steps(slow()):
                if index == stop:
                    os.kill(os.getpid(), 15)
            if (pid := os.fork()) == 0:
                sys.modules["faulthandler"].cancel_dump_traceback_later()  # As Python's exit does.
                os._exit(0)
            os.waitpid(pid, 0)
        assert not watchdog._fuse._deadlines

    in_child(train, 10, code=75)
    in_child(train, None)
