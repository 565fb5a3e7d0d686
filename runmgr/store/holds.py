"""A follower's hold on the checkpoints that it has yet to read. It lapses if the follower dies."""

import json
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runmgr.store import files, lease
from runmgr.store.lease import LeaseHolder
from runmgr.store.paths import RunFolder

_TOKEN = re.compile("[0-9a-f]{16}")


class Held(NamedTuple):
    """What a hold's file says."""

    path: Path
    follower: LeaseHolder | None  # None if the file cannot be read.
    first: int  # The checkpoint with this number, and all later ones, are held.
    is_live: bool


class Hold:
    """This process's file in `.followers`, and the thread that renews it."""

    def __init__(self, folder: RunFolder) -> None:
        self._follower = lease.this_process(token := os.urandom(8).hex())
        self._path = folder.followers / token
        self._folder = folder
        self._first = 0
        self._descriptor: int | None = None
        self._lock = threading.RLock()
        self._is_released = threading.Event()
        files.make_folder(folder.path)
        self._write()
        threading.Thread(target=self._renew, name="runmgr-hold", daemon=True).start()

    def move_to(self, first: int) -> None:
        """If the file cannot be written, it goes on holding what it held."""
        with self._lock, suppress(OSError):
            if first != self._first:
                self._first = first
                self._write()

    def _write(self) -> None:
        fields = {"follower": self._follower._asdict(), "first": self._first}
        self._path.parent.mkdir(exist_ok=True)
        files.replace_json(self._path, fields)
        # While it is open, a process on this host can see that we live, even if we are stopped.
        before, self._descriptor = self._descriptor, os.open(self._path, os.O_RDONLY)
        if before is not None:
            os.close(before)

    def _renew(self) -> None:
        while not self._is_released.wait(lease.HEARTBEAT):
            with self._lock, suppress(OSError):
                if self._is_released.is_set():
                    return
                try:
                    os.utime(self._path)
                except OSError:  # We were silent for too long, and the writer has deleted it.
                    self._write()

    def release(self) -> None:
        if os.getpid() != self._follower.pid:  # A forked child must leave its parent's hold alone.
            return
        with self._lock, suppress(OSError):
            self._is_released.set()
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._path.unlink()
            if not self._folder.exists():  # It never started; the name may have been mistyped.
                os.rmdir(self._folder.followers)
                os.rmdir(self._folder.path)


def read_holds(folder: RunFolder, clock: Callable[[], float] = time.time) -> list[Held]:
    """`clock` should be the file server's, as that is what dates the files."""
    names = filter(_TOKEN.fullmatch, files.fresh_listing(folder.followers))
    found = (_read(folder.followers / name, clock) for name in sorted(names))
    return [each for each in found if each]


def _read(path: Path, clock: Callable[[], float]) -> Held | None:
    try:
        with open(path, "rb") as file:
            beat, fields = os.fstat(file.fileno()).st_mtime, json.load(file)
        follower, first = LeaseHolder(**fields["follower"]), int(fields["first"])
        if follower.is_surely_dead():
            return Held(path, follower, first, False)
    except (OSError, ValueError, TypeError, KeyError, OverflowError):
        # It may have been replaced in this instant. To be safe, it counts as holding everything.
        follower, first = None, 0
        try:
            beat = os.stat(path).st_mtime
        except FileNotFoundError:
            return None
        except OSError:
            beat = clock()
    is_recent = clock() - beat < 2 * lease.DURATION
    return Held(path, follower, first, is_recent or bool(follower and follower.has_open(path)))
