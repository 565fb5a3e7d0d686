"""Failing at any one filesystem operation, and a disk that loses what was not synced."""

import contextlib
import itertools
import os
import signal
import stat
import threading
from pathlib import Path

OPERATIONS = (
    "open",
    "write",
    "fsync",
    "ftruncate",
    "rename",
    "replace",
    "mkdir",
    "unlink",
    "rmdir",
)


def _target(first, options):
    descriptor = first if isinstance(first, int) else options.get("dir_fd")
    return (
        os.path.abspath(first) if descriptor is None else os.readlink(f"/proc/self/fd/{descriptor}")
    )


def intercept(top, around):
    """From now on, `around(name, call, arguments)` performs each operation below `top`."""
    top, lock = os.path.abspath(top), threading.RLock()

    def wrap(name, original):
        def wrapped(*arguments, **options):
            if not _target(arguments[0], options).startswith(top):
                return original(*arguments, **options)
            with lock:
                return around(
                    name, lambda *changed: original(*changed or arguments, **options), arguments
                )

        return wrapped

    for name in OPERATIONS:
        setattr(os, name, wrap(name, getattr(os, name)))


def fail_at(top, number, fault):
    """`fault` is SIGKILL or an errno. The file `fired` names the operation.

    A write counts twice: it fails with nothing written, and with half.
    """
    counter = itertools.count()

    def around(name, call, arguments):
        is_due = next(counter) == number
        is_torn = name == "write" and next(counter) == number
        if not (is_due or is_torn):
            return call()
        Path("fired").write_text(f"{name} {_target(arguments[0], {})}")
        if is_torn:
            with contextlib.suppress(OSError):  # A direct write takes only whole blocks.
                call(arguments[0], arguments[1][: len(arguments[1]) // 2])
        if fault is signal.SIGKILL:
            os.kill(os.getpid(), fault)
        raise OSError(fault, os.strerror(fault))

    intercept(top, around)


def freeze_at(run, number):
    """SIGSTOP just before an operation under the lease. The file `fired` names it."""
    counter = itertools.count()

    def around(name, call, arguments):
        target = _target(arguments[0], {})
        if Path(run, ".lease").exists() and ".lease" not in target and next(counter) == number:
            Path("fired").write_text(f"{name} {target}")
            signal.raise_signal(signal.SIGSTOP)
        return call()

    intercept(run, around)


class Disk:
    """What a power cut would leave of a folder.

    A file holds what it held at its last fsync. A folder lists what it listed at its last fsync or,
    since a filesystem may also write names early, what it lists now.
    """

    def __init__(self, top):
        self._top = Path(top)
        self._synced = {}
        self._pinned = {}  # Held open, so that no inode number is used twice.
        self._open = os.open
        for path in [self._top, *self._top.rglob("*")]:
            self.note_sync(path)

    def _pin(self, path):
        status = os.stat(path)
        if status.st_ino not in self._pinned:
            self._pinned[status.st_ino] = self._open(path, os.O_PATH)
        return status.st_ino, stat.S_ISDIR(status.st_mode)

    def _listing(self, path):
        return {name: self._pin(Path(path, name)) for name in os.listdir(path) if name != ".lease"}

    def note_sync(self, path):
        inode, is_folder = self._pin(path)
        self._synced[inode] = self._listing(path) if is_folder else Path(path).read_bytes()

    def after_power_cut(self, names_survive):
        def content(inode, is_folder):
            if not is_folder:
                return self._synced.get(inode, b"")
            live = f"/proc/self/fd/{self._pinned[inode]}"
            listing = self._listing(live) if names_survive else self._synced.get(inode, {})
            return tuple((name, content(*entry)) for name, entry in sorted(listing.items()))

        return content(*self._pin(self._top))


def lay_out(path, content):
    if isinstance(content, bytes):
        path.write_bytes(content)
        return
    path.mkdir()
    for name, each in content:
        lay_out(path / name, each)
