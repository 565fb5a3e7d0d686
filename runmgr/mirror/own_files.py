"""The user's own files in a mirror. Of two copies, the one that was modified later counts."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from runmgr import credentials
from runmgr.messages import listed, notice, warn
from runmgr.mirror import layout
from runmgr.mirror.layout import OwnFile, Piece
from runmgr.mirror.view import MirrorView
from runmgr.store import files, own_files
from runmgr.store.paths import RunFolder
from runmgr.store.record import RunRecord

_OVERLAP = 4096  # Bytes, so that a credential is found where two pieces meet.


class _SecretError(Exception):
    """A file holds a credential."""


def _is_newer(modified: int, than: int) -> bool:
    return modified // 1000 > than // 1000  # Not every filesystem keeps nanoseconds.


def _is_same(known: OwnFile | None, stat: os.stat_result) -> bool:
    return known is not None and (known.modified, known.size) == (stat.st_mtime_ns, stat.st_size)


def are_all_in(view: MirrorView, folder: RunFolder, record: RunRecord) -> bool:
    here = own_files.listing(folder, record)
    known = view.own_files() if here else {}
    return all(_is_same(known.get(name), stat) for name, stat in here.items())


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    tail = b""
    while data := file.read(layout.PIECE_BYTES):
        if credentials.occur_in(data) or credentials.occur_in(tail + data[:_OVERLAP]):
            raise _SecretError
        tail = data[-_OVERLAP:]
        yield data


class OwnFiles:
    """What the mirror has of them, as one writer knows it."""

    def __init__(self, folder: RunFolder, put: Callable[[Iterable[bytes]], list[Piece]]) -> None:
        self.sent: dict[str, OwnFile] = {}
        self.index: list[Piece] = []
        # Only a process that was given the run's credentials can tell which files hold none.
        self.may_send: Callable[[str], bool] = lambda name: False
        self._folder, self._put = folder, put
        self._seen: set[str] = set()  # A file is taken out only if this writer has seen it go.
        self._secret: set[str] = set()

    def pieces(self) -> Iterator[Piece]:
        yield from self.index
        yield from (piece for each in self.sent.values() for piece in each.pieces)

    def update(self, record: RunRecord) -> None:
        """Send those that are new, and an index of all."""
        credentials.note_environment()
        here = own_files.listing(self._folder, record)
        here = {name: stat for name, stat in here.items() if self.may_send(name)}
        for name in self._seen - here.keys():
            self.sent.pop(name, None)
        self._seen = set(here)
        for name, stat in here.items():
            if not (_is_same(self.sent.get(name), stat) or name in self._secret):
                self._send(name, stat.st_mtime_ns)
        self.index = self._put([json.dumps(self.sent).encode()]) if self.sent else []

    def _send(self, name: str, modified: int) -> None:
        try:
            with (
                suppress(FileNotFoundError, PermissionError),
                open(self._folder.path / name, "rb") as file,
            ):
                pieces = self._put(_chunks(file))
                # One that is being written is left to the next commit.
                if os.fstat(file.fileno()).st_mtime_ns == modified:
                    self.sent[name] = OwnFile(modified, pieces)
        except _SecretError:
            self._secret.add(name)
            notice(f"{self._folder}/{name} holds a credential, so it is not mirrored")


def fetch(view: MirrorView, folder: RunFolder) -> None:
    """Those that the folder lacks, or has in an older form."""
    damaged = []
    for name, each in view.own_files().items():
        path = folder.path / name
        if os.path.lexists(path) and not _is_newer(each.modified, path.lstat().st_mtime_ns):
            continue
        files.make_folder(path.parent)
        try:
            with files.replacing(path) as scratch:
                if not view.fetch_pieces(each.pieces, scratch):
                    raise EOFError
                os.utime(scratch, ns=(each.modified, each.modified))
        except EOFError:
            damaged.append(name)
    if damaged:
        warn(f"{listed(damaged)} in the mirror {view}: damaged, and left out.")
