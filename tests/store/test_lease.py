import builtins
import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from runmgr import Run, RunBusyError, RunError
from runmgr.store import lease, progress
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record
from tests.support import Child, cli, files_in, in_child, outcome, short_lease, wait_until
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


def failing_reads(is_failing):
    """Have every way to read the lease give ESTALE whenever `is_failing()`."""

    def guarded(function):
        def call(path, *arguments, **options):
            if str(path).endswith(".lease") and is_failing():
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return function(path, *arguments, **options)

        return call

    builtins.open, os.open, os.lstat = map(guarded, (builtins.open, os.open, os.lstat))


def test_reads_of_the_lease_that_fail_now_and_then_end_no_run():
    def flaky():
        calls = itertools.count()
        failing_reads(lambda: Path("run/run.json").exists() and next(calls) % 2)
        train("run")
        assert next(calls) > 10

    in_child(flaky)
    in_child(train, "unbroken")
    assert outcome("run") == outcome("unbroken")


def test_after_an_outage_longer_than_the_lease_its_holder_is_seen_to_live_again():
    def outlast():
        short_lease(2.0)
        with lease.Lease(Path(".lease"), "run") as held:
            end = time.monotonic() + 2.5
            failing_reads(lambda: time.monotonic() < end)
            before = time.time()
            held.check()
            held.check()
            time.sleep(0.5)
            held.check()
            assert os.stat(".lease").st_mtime > before + 2.4

    in_child(outlast)


def test_a_lease_that_stays_unreadable_is_called_that_and_not_lost_or_free():
    def never():
        short_lease(0.2)
        with lease.Lease(Path(".lease"), "run") as held:
            failing_reads(lambda: True)
            with pytest.raises(RunError, match="Cannot check the lease on run: Stale"):
                held.check()
            with pytest.raises(RunError, match="Stale"):
                lease.sure_holder(Path(".lease"))

    in_child(never)


def test_who_has_lost_the_lease_notes_no_more_progress():
    (folder := RunFolder("run")).logs.mkdir(parents=True)
    with lease.Lease(folder.lease, "run") as held:
        writer = progress.ProgressWriter(folder, 0, held.check)
        writer.mark(1, None, is_final=True)
        folder.lease.unlink()
        writer.mark(2, None, is_final=True)
    assert list(progress.read(folder).seconds) == [0, 1]


def test_a_backup_that_links_the_lease_does_not_end_the_run():
    with lease.Lease(Path(".lease"), "run") as held:
        os.link(".lease", "backup")
        held.check()
        assert lease.live_holder(Path(".lease")).pid == os.getpid()


def in_a_container(function):
    """In a pid namespace of its own, under a pid that no process has outside it."""
    if ctypes.CDLL(None).unshare(0x20000000):  # CLONE_NEWPID
        raise SystemExit(3)
    if not os.fork():
        pid = 1
        while os.path.exists(f"/proc/{pid}"):  # Uses up the pids that exist outside.
            (thread := threading.Thread()).start()
            thread.join()
            pid = thread.native_id + 1
        if not os.fork():
            with contextlib.suppress(SystemExit):
                function()
            os._exit(0)
        os.wait()
        os._exit(0)
    os.wait()


def test_a_run_in_another_pid_namespace_is_running_keeps_its_lease_and_can_be_stopped():
    holder = Child(in_a_container, hold)
    wait_until(lambda: Path("holding").exists() or not holder.is_alive)
    if not holder.is_alive and holder.code == 3:
        pytest.skip("no pid namespace can be made here")
    assert '"status": "running"' in cli("ls", "--json", "--root=.").out
    assert "is in use" in in_child(enter, code=1).err
    assert "is stopped" in cli("stop", "run").out
    holder.wait()
    assert read_record(RunFolder("run")).attempts[-1].cause == "request"
