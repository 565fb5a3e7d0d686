"""The script's files that a killed attempt has rewritten after its last checkpoint.

The steps since then are trained again. One that reads such a file, as to go back to `best.pt`, gets
what a later step wrote.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from runmgr.store import repeats

_REWRITTEN = "rewritten"


def _stamp(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None


class Rewrites:
    def __init__(self, journal: Path) -> None:
        self.on_read: Callable[[str], None] = lambda path: None
        self._journal = journal
        self._earlier = [(at, p) for at, p, what in repeats.entries(journal) if what == _REWRITTEN]
        self._listed: set[str] = set()  # Since the latest checkpoint.
        self._ahead: dict[str, int | None] = {}  # Each is, until its stamp changes.

    def rewriting(self, path: str) -> None:
        if path not in self._listed:
            self._listed.add(path)
            repeats.append(self._journal, [(path, _REWRITTEN)])

    def reading(self, path: str | None) -> None:
        if path in self._ahead and self._ahead[path] == _stamp(path):
            self.on_read(path)

    def to_record(self) -> dict[str, Any]:
        self._listed.clear()
        return {"ahead": {p: then for p, then in self._ahead.items() if then == _stamp(p)}}

    def go_on(self, record: Mapping[str, Any]) -> None:
        lost = {path: _stamp(path) for at, path in self._earlier if at >= record.get("start", 0)}
        self._ahead, self._earlier = record.get("ahead", {}) | lost, []
