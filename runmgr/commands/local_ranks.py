"""`--nproc`: several ranks on this machine. Unlike torchrun, it keeps their exit status."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time

from runmgr.attempt.signals import Signals
from runmgr.commands.plans import Plan
from runmgr.errors import EXIT_STOPPED, RunError, Stopped
from runmgr.store.paths import RunFolder

_GRACE_SECONDS = 30.0
_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    # Orphaned ranks would train on, and hold the lease against the next launch.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def needs_children(plan: Plan, count: int) -> bool:
    return count > 1


def run_ranks(folder: RunFolder, count: int, frozen: bool) -> None:
    command = [sys.executable, "-P", "-m", "runmgr", "resume", str(folder.path)]
    command += ["--frozen"] if frozen else []
    ranks: list[subprocess.Popen[bytes]] = []
    with Signals() as signals, tempfile.TemporaryDirectory(prefix="runmgr-") as scratch:
        signals.has_unsaved_work = lambda: True
        shared = {"OMP_NUM_THREADS": "1", **os.environ, "RUNMGR_STORE": f"{scratch}/store"}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        try:
            for rank in map(str, range(count)):
                environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(
                    subprocess.Popen(command, env=environment, preexec_fn=_die_with_parent)
                )
            _supervise(ranks, signals)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
    codes = [process.returncode for process in ranks]
    if signals.interrupted or 130 in codes:
        raise KeyboardInterrupt
    # A rank that was still starting has no handler yet, and nothing to lose.
    if set(codes) == {EXIT_STOPPED} or (signals.received and -signal.SIGTERM in codes):
        raise Stopped
    if any(codes):
        raise RunError(f"{folder} failed: its ranks exited with {codes}.")


def _supervise(ranks: list["subprocess.Popen[bytes]"], signals: Signals) -> None:
    deadline, is_told = float("inf"), False
    while None in (codes := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if (signals.received or signals.interrupted) and not is_told:
            is_told = True
            for process in ranks:
                # Never SIGINT: the terminal has sent them one, and a second means "do not save".
                process.terminate()
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.02)
