import errno
import fcntl
import os
import signal
import time
from pathlib import Path

import pytest

from runmgr import Run, RunBusyError
from runmgr.store import lease
from tests.support import Child, files_in, in_child, outcome, short_lease, wait_until
from tests.trainings import train


def hold():
    with Run("run") as run:
        run.restore(state={})
        for _ in run.steps(until=10**9):
            Path("holding").touch()
            time.sleep(0.01)


def test_a_second_launcher_is_refused_with_the_holders_host_and_pid():
    holder = Child(hold)
    wait_until(Path("holding").exists)
    with (
        pytest.raises(RunBusyError, match=f"pid {holder.pid} on {os.uname().nodename}"),
        Run("run"),
    ):
        pass
    assert holder.is_alive


def with_clock_off_by(seconds, function):
    clock = time.time
    time.time = lambda: clock() + seconds
    function()


def enter():
    with Run("run") as run:
        run.restore(state={})


def test_a_launcher_whose_clock_is_ahead_does_not_evict_a_live_holder():
    holder = Child(hold)
    wait_until(Path("holding").exists)
    assert "is in use" in in_child(with_clock_off_by, 3600, enter, code=1).err
    assert holder.is_alive


def test_a_launcher_whose_clock_is_behind_still_replaces_a_silent_holder(monkeypatch):
    monkeypatch.setattr(lease, "DURATION", 1.0)
    monkeypatch.setattr(lease, "HEARTBEAT", 0.1)
    holder = Child(hold)
    wait_until(Path("holding").exists)
    holder.signal(signal.SIGSTOP)
    wait_until(lambda: holder.is_frozen)
    in_child(with_clock_off_by, -3600, enter)
    holder.signal(signal.SIGCONT)
    assert "lost its lease" in holder.wait().err


def test_after_a_kill_the_restart_does_not_wait_for_the_lease_to_expire(monkeypatch):
    monkeypatch.setattr(lease, "DURATION", 3600.0)
    in_child(train, "run", workers=2, stop_at=3, how=signal.SIGKILL, code=-9)
    assert Path("run/.lease").exists()
    in_child(train, "run")
    assert not Path("run/.lease").exists()


def test_a_killed_holder_that_nobody_has_reaped_is_dead_too(monkeypatch):
    monkeypatch.setattr(lease, "DURATION", 3600.0)
    holder = Child(hold)
    wait_until(Path("holding").exists)
    holder.signal(signal.SIGKILL)
    with Run("run") as run:
        assert run.restore(state={}) is None


def test_of_launchers_in_the_same_instant_one_writes_even_without_flock():
    def launch():
        def unsupported(*arguments):
            raise OSError(errno.ENOSYS, "flock")

        fcntl.flock = fcntl.lockf = unsupported
        hold()

    launchers = [Child(launch) for _ in range(4)]
    wait_until(lambda: sum(each.is_alive for each in launchers) == 1)
    assert (
        sorted("is in use" in each.wait().err for each in launchers if not each.is_alive)
        == [True] * 3
    )


@pytest.mark.parametrize("moment", ["training", "commit", "prune"])
def test_a_frozen_writer_that_lost_its_lease_commits_and_prunes_nothing(moment):
    def frozen():
        short_lease()
        rename = os.rename

        def freeze_then_rename(source, target):
            # After its last look at the lease, which is the worst moment.
            if {"commit": "_step4" in str(target), "prune": "_step2" in str(source)}.get(moment):
                os.kill(os.getpid(), signal.SIGSTOP)
            rename(source, target)

        os.rename = freeze_then_rename
        train(
            "run",
            stop_at=3 if moment == "training" else None,
            how=signal.SIGSTOP,
            settings={"keep_last": 1},
        )

    def successor():
        short_lease()
        train("run", settings={"keep_last": "all"})

    in_child(train, "unbroken")
    sleeper = Child(frozen)
    wait_until(lambda: sleeper.is_frozen)
    in_child(successor)
    before = files_in("run")
    sleeper.signal(signal.SIGCONT)
    assert sleeper.wait().code == 1
    after = files_in("run")
    assert {path for path in before | after if before.get(path) != after.get(path)} <= {
        Path("run/logs/output.log")
    }
    assert outcome("run") == outcome("unbroken")


@pytest.mark.parametrize("content", [b"", bytes(100)], ids=["empty", "zeros"])
def test_a_lease_file_that_a_power_cut_left_blank_does_not_block_the_run(content):
    Path("run").mkdir()
    Path("run/.lease").write_bytes(content)
    with Run("run") as run:
        run.restore(state={})
        run.save()
    assert len(run.checkpoints()) == 1
