"""One writer per run."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from runmgr import compat
from runmgr.errors import RunBusyError
from runmgr.messages import notice

if TYPE_CHECKING:
    from filelock import SoftFileLease

# Every contender must use the same duration, so it is part of the format.
DURATION = 30.0
HEARTBEAT = 1.0


class Holder(NamedTuple):
    host: str
    pid: int
    token: str | None

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}"

    def _process_state(self) -> bytes | None:
        """Its letter in /proc, or nothing if it is gone; None where this host cannot see it."""
        if self.host != os.uname().nodename or not os.path.isdir("/proc/self"):
            return None
        try:
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2][:1]
        except OSError:
            return b""

    def is_zombie(self) -> bool:
        return self._process_state() == b"Z"

    def has_died(self) -> bool:
        return self._process_state() in (b"", b"Z")


def _lock(path: Path) -> "SoftFileLease":
    # Imported late: it takes longer than listing a hundred runs.
    from filelock import SoftFileLease

    return SoftFileLease(
        path, lease_duration=DURATION, heartbeat_interval=HEARTBEAT, thread_local=False
    )


def _holder(lock: "SoftFileLease") -> Holder | None:
    owner = lock.owner
    # filelock appends the process namespace to the host's name.
    return Holder(owner.hostname.partition("?")[0], owner.pid, owner.token) if owner else None


def _last_beat(path: Path) -> float | None:
    try:
        # Opening makes NFS ask the server, where a bare stat may answer from its cache.
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None


def live_holder(path: Path) -> Holder | None:
    """Who seems to hold the lease. For showing only: it trusts clocks to agree."""
    beat = _last_beat(path)
    if beat is None or time.time() - beat > 2 * DURATION:
        return None
    holder = _holder(_lock(path))
    return holder if holder and not holder.has_died() else None


class Lease:
    def __init__(self, path: Path, subject: str) -> None:
        self._path = path
        self._subject = subject
        self._lock = _lock(path)

    @property
    def token(self) -> str | None:
        return self._lock.token

    def __enter__(self) -> "Lease":
        """Refuse once the holder is seen to be alive; take over once it is dead or long silent."""
        watched, beat, since, told = None, None, time.monotonic(), False
        while True:
            if self._try_to_take(time.monotonic() - since):
                return self
            holder, latest = _holder(self._lock), _last_beat(self._path)
            if holder != watched or beat is None or (holder is None and latest != beat):
                watched, beat, since = holder, latest, time.monotonic()
            elif holder and latest not in (None, beat):
                raise RunBusyError(
                    f"{self._subject} is in use by {holder}. "
                    "Wait for it, end it with `runmgr stop`, or use another --name."
                )
            elif self._is_abandoned(holder, time.monotonic() - since):
                self._lock.force_break()
            elif time.monotonic() - since > 3 * DURATION:
                raise RunBusyError(f"Cannot take {self._path}. If nothing uses the run, delete it.")
            elif holder and not told and time.monotonic() - since > 3 * HEARTBEAT:
                told = True
                notice(
                    f"{holder} holds {self._subject} but is silent; waiting up to {DURATION:g} s"
                )

    def _try_to_take(self, silence: float) -> bool:
        from filelock import Timeout

        if compat.filelock_trusts_clocks() and silence < DURATION:
            holder = _holder(self._lock)
            if holder and not holder.has_died():
                # If our clock is ahead of the file server's, filelock would evict a live holder.
                time.sleep(0.1)
                return False
        with suppress(Timeout):
            self._lock.acquire(timeout=0.1)
            return True
        return False

    def _is_abandoned(self, holder: Holder | None, silence: float) -> bool:
        """The cases in which filelock would go on waiting."""
        if silence <= 2 * HEARTBEAT:
            return False
        if holder:
            # Killed, but not yet reaped by its parent; or its last beat is in our clock's future.
            return holder.is_zombie() or (compat.filelock_trusts_clocks() and silence > DURATION)
        with suppress(OSError):
            return self._path.stat().st_size == 0  # By a kill before the write, or a power cut.
        return False

    def check(self) -> None:
        holder = _holder(self._lock)
        if self.token is None or holder is None or holder.token != self.token:
            successor = f" to {holder}" if holder else ""
            raise RunBusyError(
                f"This process lost its lease on {self._subject}{successor}, "
                "and writes nothing more to it."
            )

    def __exit__(self, *exception: object) -> None:
        # A lease that cannot be removed expires.
        with suppress(OSError):
            self._lock.release()
