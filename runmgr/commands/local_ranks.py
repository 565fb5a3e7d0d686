"""A run in child processes, for `--nproc` and `retries`. Their exit status is kept."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress

from runmgr import credentials
from runmgr.attempt.signals import Signals
from runmgr.cluster import retries
from runmgr.commands.plans import LaunchPlan
from runmgr.config.settings import read_settings
from runmgr.errors import EXIT_STOPPED, ConfigError, RunError, Stopped
from runmgr.messages import failing_to, notice
from runmgr.ranks.meeting import reserve_port
from runmgr.store import lease, provenance
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record, trained_in
from runmgr.store.snapshot import read_snapshot
from runmgr.store.stop_requests import launcher_lease, no_restart

_GRACE_SECONDS = 30.0  # For the other ranks, once one has failed.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0  # Before a retry: an outage should not use up all at once.
_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    # Orphaned ranks would train on, and hold the lease against the next launch.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def needs_children(plan: LaunchPlan, count: int) -> bool:
    if count > 1:
        return True
    # One rank of torchrun or srun cannot start again without the others.
    if retries.SUPERVISED in os.environ or provenance.launched_ranks()[1] > 1:
        return False
    return read_settings(plan.settled()[0]).retries > 0


def run_ranks(folder: RunFolder, count: int, frozen: bool) -> None:
    """Resume the run in `count` processes, and again after a crash if it has `retries`."""
    command = [sys.executable, "-P", "-m", "runmgr", "resume", str(folder.path)]
    command += ["--frozen"] if frozen else []
    with ExitStack() as stack:
        signals = stack.enter_context(Signals())
        signals.has_unsaved_work = lambda: True
        with failing_to(f"write to {folder}"):
            own = stack.enter_context(lease.Lease(launcher_lease(folder), str(folder)))
        _Supervisor(folder, signals, own).run(command, count)


class _Supervisor:
    """The child processes of one run: starting them, passing stops on, and starting them again."""

    def __init__(self, folder: RunFolder, signals: Signals, own: lease.Lease) -> None:
        self._folder = folder
        self._signals = signals
        self._request = folder.stop_request(own.token)
        self._settings = read_settings(read_snapshot(folder) or {})
        signals.catch(signal.Signals[f"SIG{self._settings.slurm.signal}"])

    def run(self, command: list[str], count: int) -> None:
        limit = 0 if retries.SUPERVISED in os.environ else self._settings.retries
        reached, used = retries.progress(trained_in(self._folder)), 0
        while True:
            known = len(read_record(trained_in(self._folder)).attempts)
            if not any(statuses := self._start(command, count)):
                return
            self._raise_if_stopped(statuses)
            failure = f"{self._folder} failed: {_described(statuses)}"
            if not limit or not self._is_worth_retrying(known, statuses):
                raise (ConfigError if retries.EXIT_MISTAKE in statuses else RunError)(f"{failure}.")
            if (latest := retries.progress(trained_in(self._folder))) > reached:
                reached, used = latest, 0
            if used == limit:
                raise RunError(f"{failure}. {retries.used_up(limit)}")
            used += 1
            notice(f"{failure}; starting it again (retry {used} of {limit})")
            self._pause(min(_FIRST_PAUSE * 2 ** min(used - 1, 16), _LONGEST_PAUSE))

    def _is_signalled(self) -> bool:
        return bool(self._signals.received or self._signals.interrupted)

    def _raise_if_stopped(self, statuses: list[int]) -> None:
        if self._signals.interrupted or retries.EXIT_INTERRUPTED in statuses:
            raise KeyboardInterrupt
        # A rank that was still starting has no handler yet, and nothing to lose.
        if set(statuses) - {0} == {EXIT_STOPPED} or any(
            status - 128 in retries.STOP_SIGNALS for status in statuses
        ):
            raise Stopped

    def _is_worth_retrying(self, known: int, statuses: list[int]) -> bool:
        folder = trained_in(self._folder)
        attempts = read_record(folder).attempts
        own = attempts[-1] if len(attempts) > known else None
        is_unwanted = (
            self._is_signalled()
            or os.path.exists(self._request)
            or (own and os.path.exists(no_restart(folder, len(attempts))))
            # Another launch has the run now.
            or lease.live_holder(folder.lease)
        )
        return not is_unwanted and retries.is_worth_retrying(own, statuses)

    def _pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not (self._is_signalled() or os.path.exists(self._request)):
            if time.monotonic() > end:
                return
            time.sleep(0.1)
        raise KeyboardInterrupt if self._signals.interrupted else Stopped

    def _start(self, command: list[str], count: int) -> list[int]:
        """Returns each process's exit status, as a shell gives it."""
        ranks: list[subprocess.Popen[bytes]] = []
        with tempfile.TemporaryDirectory(prefix="runmgr-") as scratch, ExitStack() as stack:
            shared = {**os.environ, retries.SUPERVISED: "1", "RUNMGR_STORE": f"{scratch}/store"}
            shared |= credentials.for_a_child()
            if count > 1:
                # For code that starts a process group of its own.
                host, port = stack.enter_context(reserve_port("127.0.0.1")).getsockname()
                defaults = {"OMP_NUM_THREADS": "1", "MASTER_ADDR": host, "MASTER_PORT": str(port)}
                shared = defaults | shared
                shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
            for rank in map(str, range(count)):
                environment = shared | ({"RANK": rank, "LOCAL_RANK": rank} if count > 1 else {})
                process = subprocess.Popen(command, env=environment, preexec_fn=_die_with_parent)
                stack.callback(process.wait)
                stack.callback(process.kill)
                ranks.append(process)
            self._watch(ranks)
        return [128 - code if (code := each.returncode) < 0 else code for each in ranks]

    def _watch(self, ranks: list["subprocess.Popen[bytes]"]) -> None:
        deadline, is_told, next_look = float("inf"), False, 0.0
        while None in (codes := [each.poll() for each in ranks]) and time.monotonic() < deadline:
            if self._is_signalled() and not is_told:
                is_told = True
                for process in ranks:
                    # Not SIGINT: the terminal has sent one, and a second means "do not save".
                    process.terminate()
            if set(codes) - {None, 0, EXIT_STOPPED}:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() > next_look:
                next_look = time.monotonic() + lease.HEARTBEAT
                self._pass_on_request()
            time.sleep(0.02)

    def _pass_on_request(self) -> None:
        """`runmgr stop` may have asked us before there was an attempt that it could ask."""
        if os.path.exists(self._request):
            with suppress(OSError, RunError):
                folder = trained_in(self._folder)
                if holder := lease.live_holder(folder.lease):
                    folder.stop_request(holder.token).touch()


def _described(statuses: list[int]) -> str:
    if len(statuses) > 1:
        return f"its ranks exited with {statuses}"
    if (number := statuses[0] - 128) in set(signal.Signals):
        return f"it was killed by {signal.Signals(number).name}"
    return f"it exited with {statuses[0]}"
