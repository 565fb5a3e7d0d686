"""What a script may do to a path only once: making it anew, and deleting it.

A resume does some of that again: in the code on its way to the checkpoint, and in the steps that a
kill has lost. Only then is it no error, since a script may rely on that error to find a free name.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

MADE, DELETED = "made", "deleted"


def entries(journal: Path) -> Iterator[tuple[int, str, Any]]:
    """Each with its offset in the file."""
    with suppress(FileNotFoundError):
        for line in re.finditer(rb".+", journal.read_bytes()):
            with suppress(ValueError):  # A kill has cut it short.
                path, what = json.loads(line[0])
                yield line.start(), path, what


def append(journal: Path, new: list[tuple[str, Any]]) -> None:
    if lines := "".join(f"\n{json.dumps(each)}" for each in new):
        with suppress(OSError), open(journal, "a", encoding="ascii") as file:
            file.write(lines)


class Repeats:
    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._earlier = [each for each in entries(journal) if each[2] in (MADE, DELETED)]
        self._due: set[tuple[str | None, str]] = {(path, what) for _, path, what in self._earlier}
        self._waiting: list[tuple[str, str]] | None = []  # Until the run has a folder.

    def is_due(self, path: str | None, what: str) -> bool:
        """Whether an earlier attempt has done this, and this one has yet to."""
        return (path, what) in self._due

    def expect(self, path: str, what: str) -> None:
        self._due.add((path, what))

    @contextmanager
    def doing(self, path: str | None, what: str) -> Iterator[None]:
        """It is listed first, so that a kill cannot hide it; but not if it is going to fail."""
        if path and os.access(path, os.F_OK, follow_symlinks=False) == (what == DELETED):
            if self._waiting is None:
                append(self._journal, [(path, what)])
            else:
                self._waiting.append((path, what))
        error = FileExistsError if what == MADE else FileNotFoundError
        with suppress(*[error] * self.is_due(path, what)):
            yield
        self._due.discard((path, what))

    def begin_training(self) -> None:
        waiting, self._waiting = self._waiting, None
        append(self._journal, waiting or [])

    def to_record(self) -> dict[str, Any]:
        size = os.path.getsize(self._journal) if os.path.exists(self._journal) else 0
        return {"start": size, "due": sorted(self._due)}

    def go_on(self, record: Mapping[str, Any]) -> None:
        """From a checkpoint with this record. Only what came after it is still due."""
        lost = {(path, what) for at, path, what in self._earlier if at >= record.get("start", 0)}
        self._due, self._earlier = lost | set(record.get("due", ())), []
