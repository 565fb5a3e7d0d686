"""One writer per run."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runmgr import compat
from runmgr.errors import RunBusyError
from runmgr.messages import failing_to, notice

# Every contender must use the same duration, so it is part of the format.
DURATION = 30.0
HEARTBEAT = 1.0

_MISSED_BEATS = 2.5  # After which a holder whose pid is gone is surely dead.
_PID = "[1-9][0-9]{0,8}"
_FIRST_NAMESPACE = 0xEFFFFFFC  # Linux's own, outside any container. filelock does not name it.


class LeaseHolder(NamedTuple):
    """The process that a lease's file names."""

    host: str
    pid: int
    token: str | None
    namespace: str = ""  # Of its pid, if filelock has recorded one.

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.whereabouts()}"

    def whereabouts(self) -> str:
        is_enclosed = self.namespace not in ("", _own_namespace())
        return f"{self.host}, inside a container" if is_enclosed else self.host

    def _is_in_sight(self) -> bool:
        """Whether its pid means the same process to us, as far as the file can tell."""
        return self.host == os.uname().nodename and (
            self.namespace == _own_namespace()
            or (not self.namespace and compat.filelock_trusts_pids())
        )

    def is_zombie(self) -> bool:
        with suppress(OSError):
            stat = Path(f"/proc/{self.pid}/stat").read_bytes()
            return stat.rpartition(b") ")[2][:1] == b"Z" and self._is_in_sight()
        return False

    def has_open(self, path: Path) -> bool:
        """Whether it has this file open, which proves that it lives. Its pid alone does not."""
        with suppress(OSError):
            opened = Path(f"/proc/{self.pid}/fd").iterdir() if self._is_in_sight() else ()
            return os.path.realpath(path) in map(os.path.realpath, opened)
        return False

    def has_died(self) -> bool:
        try:
            os.kill(self.pid, 0)  # /proc may hide other users' processes.
        except ProcessLookupError:
            return self._is_in_sight()
        except PermissionError:
            pass
        return self.is_zombie()

    def is_surely_dead(self) -> bool:
        """Unlike `has_died`, this goes by the namespace alone, and wants every thread gone."""
        if self.namespace != _own_namespace() or not self.has_died():
            return False
        with suppress(OSError):
            return len(os.listdir(f"/proc/{self.pid}/task")) == 1
        return True


def this_process(token: str) -> LeaseHolder:
    return LeaseHolder(os.uname().nodename, os.getpid(), token, _own_namespace())


class _Sighting(NamedTuple):
    """A lease's file at one moment."""

    holder: LeaseHolder | None = None  # None if the file is missing, blank or half written.
    beat: float | None = None  # None if it is missing.


def _own_namespace() -> str:
    with suppress(OSError):
        if (number := os.stat("/proc/self/ns/pid").st_ino) != _FIRST_NAMESPACE:
            return f"{number:x}"
    return ""


def _read(path: Path, patience: float) -> _Sighting:
    """Tries again for so many seconds, as ESTALE and its like pass. Then it raises the OSError."""
    deadline = time.monotonic() + patience
    while True:
        try:
            # Opening makes NFS ask the server, where a bare stat may answer from its cache.
            with open(path, "rb") as file:
                return _Sighting(_parse(file.read(4096)), os.fstat(file.fileno()).st_mtime)
        except (FileNotFoundError, NotADirectoryError):
            return _Sighting()
        except OSError as error:
            if isinstance(error, PermissionError) or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _parse(data: bytes) -> LeaseHolder | None:
    # Not filelock's `owner`: that is None after any error, and while a backup has linked the file.
    fields = dict(re.findall(r"^(\w+)=(.+)\n", data.decode(errors="replace"), re.MULTILINE))
    if not {"host", "token"} <= fields.keys() or not re.fullmatch(_PID, fields.get("pid", "")):
        return None
    host, _, namespace = fields["host"].partition("?pidns-")
    return LeaseHolder(host, int(fields["pid"]), fields["token"], namespace)


def live_holder(path: Path) -> LeaseHolder | None:
    """Who seems to hold the lease. For showing only: it trusts clocks to agree."""
    with suppress(OSError):
        return _live_holder(path, HEARTBEAT / 2, is_wary=False)
    return None


def sure_holder(path: Path) -> LeaseHolder | None:
    """As `live_holder`, but it takes longer to be sure, and fails if it cannot read the file."""
    with failing_to(f"read {path}"):
        return _live_holder(path, DURATION, is_wary=True)


def _live_holder(path: Path, patience: float, is_wary: bool) -> LeaseHolder | None:
    holder, beat = first = _read(path, patience)
    if not holder or beat is None:
        return None
    if (age := time.time() - beat) > 2 * DURATION:
        # Code that hangs with the GIL held stops the heartbeat too.
        return holder if is_wary and holder.has_open(path) else None
    if not holder.has_died():
        return holder
    if not holder.namespace and (is_wary or compat.filelock_trusts_pids()):
        # It may be alive in a container, which an old filelock does not record. If so, it will
        # renew the lease within a few beats.
        deadline = time.monotonic() + _MISSED_BEATS * HEARTBEAT - max(age, 0)
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT / 10)
            if (latest := _read(path, patience)) != first:
                return latest.holder
    return None


class Lease:
    """This process's hold on a run. If it `is_brief`, others wait for it instead of giving up."""

    def __init__(self, path: Path, subject: str, is_brief: bool = False) -> None:
        # Imported late: it takes longer than listing a hundred runs.
        from filelock import SoftFileLease

        self._path = path
        self._subject = subject
        self._is_brief = is_brief
        self._brief_mark = path.with_name(f"{path.name}-brief")  # Holds the token of such a lease.
        self._previous: LeaseHolder | None = None
        self._lock = SoftFileLease(
            path, lease_duration=DURATION, heartbeat_interval=HEARTBEAT, thread_local=False
        )

    @property
    def token(self) -> str | None:
        return self._lock.token

    @property
    def dead_predecessor(self) -> LeaseHolder | None:
        """The process that this lease was taken from, if that is known to write nothing more."""
        previous = self._previous
        # An old filelock records no namespace, so the pid might be one in another container.
        is_known = previous and (previous.namespace or not compat.filelock_trusts_pids())
        return previous if is_known and previous and previous.is_surely_dead() else None

    def last_beat(self) -> float | None:
        """The time of the last renewal: about now, by the file server's clock."""
        return _read(self._path, DURATION).beat

    def _is_held_briefly(self, holder: LeaseHolder) -> bool:
        with suppress(OSError):
            return self._brief_mark.read_bytes() == str(holder.token).encode()
        return False

    def __enter__(self) -> "Lease":
        """Refuse once the holder is seen to be alive; take over once it is dead or long silent."""
        watched, beat, since, told = None, None, time.monotonic(), False
        while True:
            if self._try_to_take(time.monotonic() - since):
                if self._is_brief:
                    with suppress(OSError):  # On a full disk, `prune` must still work.
                        self._brief_mark.write_text(str(self.token))
                return self
            holder, latest = _read(self._path, DURATION)
            if holder != watched or beat is None or (holder is None and latest != beat):
                watched, beat, since = holder, latest, time.monotonic()
            elif holder and latest not in (None, beat) and self._is_held_briefly(holder):
                if not told:
                    notice(f"waiting for {holder}, which is pruning {self._subject}")
                beat, since, told = latest, time.monotonic(), True
            elif holder and latest not in (None, beat):
                raise RunBusyError(
                    f"{self._subject} is in use by {holder}. "
                    "Wait for it, end it with `runmgr stop`, or use another --name."
                )
            elif self._is_abandoned(holder, time.monotonic() - since):
                self._lock.force_break()
            elif time.monotonic() - since > 3 * DURATION:
                raise RunBusyError(f"Cannot take {self._path}. If nothing uses the run, delete it.")
            elif holder and not told and time.monotonic() - since > (_MISSED_BEATS + 1) * HEARTBEAT:
                told = True
                notice(
                    f"{holder} holds {self._subject} but is silent; waiting up to {DURATION:g} s"
                )

    def _try_to_take(self, silence: float) -> bool:
        from filelock import Timeout

        holder = _read(self._path, DURATION).holder
        self._previous = holder or self._previous
        if holder and self._might_evict(holder, silence):
            time.sleep(0.1)
            return False
        with suppress(Timeout):
            self._lock.acquire(timeout=0.1)
            return True
        return False

    def _might_evict(self, holder: LeaseHolder, silence: float) -> bool:
        """The cases in which filelock could take the lease from a live holder."""
        if holder.has_died():
            return compat.filelock_trusts_pids() and silence < _MISSED_BEATS * HEARTBEAT
        # Our clock may be ahead of the file server's.
        return compat.filelock_trusts_clocks() and silence < DURATION

    def _is_abandoned(self, holder: LeaseHolder | None, silence: float) -> bool:
        """The cases in which filelock would go on waiting."""
        if silence <= 2 * HEARTBEAT:
            return False
        if holder:
            # It was killed, and its parent has not yet reaped it. Or an old filelock goes by the
            # file's age, and the file server's clock is ahead of ours.
            return holder.is_zombie() or (compat.filelock_trusts_clocks() and silence > DURATION)
        with suppress(OSError):
            return self._path.stat().st_size == 0  # Left empty by a kill or a power cut.
        return False

    def check(self) -> None:
        """Raises unless the lease is still ours. While its file cannot be read, this waits."""
        with failing_to(f"check the lease on {self._subject}"):
            holder = _read(self._path, 2 * DURATION).holder
        if self.token is None or holder is None or holder.token != self.token:
            successor = f" to {holder}" if holder else ""
            raise RunBusyError(
                f"This process lost its lease on {self._subject}{successor}, "
                "and writes nothing more to it."
            )
        if self._lock.compromise:
            # After a long outage filelock renews no more, though nobody has taken the lease.
            with suppress(OSError):
                os.utime(self._path)

    def __exit__(self, *exception: object) -> None:
        if self._is_brief:
            with suppress(OSError):
                self._brief_mark.unlink()
        # A lease that cannot be removed expires.
        with suppress(OSError):
            self._lock.release()
