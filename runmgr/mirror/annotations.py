"""Pins, notes and later scores in a mirror. Unlike the rest, any process may add them.

They are a set of lines that only grows, so a process that does not own the mirror may swap in a
head that differs in nothing else. The owner's next swap then fails once, and it reads the lines.
"""

import json
from collections.abc import Callable
from contextlib import suppress

from runmgr.errors import RunError
from runmgr.messages import failing_to, warn
from runmgr.mirror import address, layout, view
from runmgr.mirror.layout import Head, Piece
from runmgr.mirror.stores import StoreError, in_parallel
from runmgr.mirror.view import MovedOnError, Remote
from runmgr.store.annotations import Annotations, is_sound
from runmgr.store.record import read_record
from runmgr.store.snapshot import read_snapshot

_MOST_PIECES = 8  # More are joined into one.


class Exchange:
    """The annotations of one folder, and those of the mirror's pieces that have been read."""

    def __init__(self, remote: Remote, local: Annotations, on_put: Callable[[str], None]) -> None:
        self.local = local
        self._remote = remote
        self._on_put = on_put
        self._lines: dict[Piece, set[bytes]] = {}

    def merged_with(self, head: Head) -> list[Piece]:
        """Give the folder what this head has. Returns the pieces for a head that has all lines."""
        self.local.refresh()
        unread = [piece for piece in head.annotations if piece not in self._lines]
        for piece, data in zip(unread, in_parallel(self._remote.get, unread), strict=True):
            if (
                data is not None
            ):  # Else it is damaged, or the head is out of date and will not swap.
                self._lines[piece] = set(filter(is_sound, bytes(data).splitlines()))
        self._lines = {each: self._lines[each] for each in head.annotations if each in self._lines}
        mirrored = set().union(*self._lines.values())
        if mirrored - self.local.lines:
            self.local.write(mirrored)
        if not (new := self.local.lines - mirrored):
            return list(self._lines)
        if len(self._lines) >= _MOST_PIECES:
            return [self._put(new | mirrored)]
        return [*self._lines, self._put(new)]

    def _put(self, lines: set[bytes]) -> Piece:
        data = b"\n".join(sorted(lines)) + b"\n"
        piece = Piece(layout.new_key(), len(data), layout.hash_of(data))
        self._on_put(piece.key)
        self._remote.store.put(piece.key, data)
        self._lines[piece] = lines
        return piece


def _run_id(head: Head) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(head.texts["run.json"])["id"])
    return None


def send(annotations: Annotations) -> Head | None:
    """Add a folder's annotations to its mirror, whoever owns that. Returns the mirror's head.

    None if the run has no mirror, is not in it yet, or cannot reach it; the last is a warning.
    """
    folder = annotations.folder

    def once() -> Head | None:
        head, version = remote.read_head()
        if not head.texts or _run_id(head) != read_record(folder).id:
            return None
        with failing_to(f"write to {folder}"):
            pieces = exchange.merged_with(head)
        if pieces != head.annotations:
            changed = head._replace(annotations=pieces)
            if remote.store.swap(layout.encode_head(changed), version) is None:
                raise MovedOnError("another writer keeps changing it")
            if replaced := [each.key for each in head.annotations if each not in pieces]:
                with suppress(StoreError):  # The next attempt sweeps them.
                    remote.store.delete(replaced)
        return head

    try:
        if not (place := address.of_run(folder, read_snapshot(folder))):
            return None
        remote = Remote(place)
        exchange = Exchange(remote, annotations, lambda key: None)
        return remote.patiently(once, view.PATIENCE / 4)
    except RunError as error:
        warn(
            f"This is saved in {folder}, but has not reached its mirror: {str(error).rstrip('.')}. "
            "The next launch or resume of the run sends it."
        )
        return None
