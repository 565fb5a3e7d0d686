"""Pins, notes and later scores: what is said about a run after its checkpoints were saved.

Each annotation is one line of JSON that never changes. An unpin is a further line, and of two lines
about the same thing the later one counts. So any process may add lines without the lease, and two
copies of a run are merged by taking the lines of both.
"""

import errno
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from runmgr.store import files
from runmgr.store.manifest import Manifest
from runmgr.store.paths import RunFolder, shown

_FILE = re.compile(r"[0-9a-f]{16}\.jsonl")
_MOST_FILES = 16  # More are joined into one, so that reading stays quick.
_WRONG = ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError


class Note(NamedTuple):
    time: datetime
    text: str


class Annotations:
    """The lines that have been read from one run's folder, and what they add up to."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.lines: set[bytes] = set()
        self.pins: set[str] = set()  # Checkpoints go by the names of their folders.
        self.scores: dict[str, dict[str, float]] = {}  # Also of checkpoints that have been pruned.
        self.problems: list[str] = []  # One message for each file that cannot be read.
        self._notes: list[Note] = []
        self._steps: dict[str, int] = {}
        self._deciding: dict[tuple[str, str | None], tuple[datetime, bytes]] = {}
        self._latest = datetime.fromtimestamp(0, UTC)
        self._files: set[str] = set()  # Those whose lines are all in `lines`.

    @property
    def notes(self) -> list[Note]:
        """Oldest first. An empty note removes those before it."""
        notes = sorted(self._notes)
        cleared = [index for index, note in enumerate(notes) if not note.text]
        return notes[cleared[-1] + 1 :] if cleared else notes

    def rows(self) -> list[dict[str, Any]]:
        """The later scores in the form of rows of `metrics.jsonl`, in the order of their steps."""
        names = sorted(self.scores, key=lambda name: (self._steps[name], name))
        return [{"step": self._steps[name], **self.scores[name]} for name in names]

    def scores_until(self, step: int) -> list[tuple[str, int, dict[str, float]]]:
        """The name, step and later scores of each scored checkpoint up to a step."""
        return [(name, at, self.scores[name]) for name, at in self._steps.items() if at <= step]

    def scored(self, manifest: Manifest) -> Manifest:
        """The manifest, with the checkpoint's later scores among its metrics."""
        later = self.scores.get(manifest.name)
        return manifest._replace(metrics=manifest.metrics | later) if later else manifest

    def refresh(self) -> set[str]:
        """Read the files that are new. Returns the checkpoints that they say something about."""
        touched: set[str] = set()
        try:
            names = self._names()
            while True:
                self._files &= names
                found = [self._read(name, touched) for name in sorted(names - self._files)]
                self.problems = list(filter(None, found))
                # Another process may have joined files meanwhile, and deleted the ones listed.
                if not names or names == (names := self._names()):
                    return touched
        except OSError as error:
            self.problems = [f"Cannot read {shown(self.folder.annotations)}: {error.strerror}."]
            return touched

    def _names(self) -> set[str]:
        return set(filter(_FILE.fullmatch, files.fresh_listing(self.folder.annotations)))

    def _read(self, name: str, touched: set[str]) -> str | None:
        path = self.folder.annotations / name
        try:
            lines = path.read_bytes().splitlines()
        except OSError as error:
            is_gone = error.errno in (errno.ENOENT, errno.ESTALE)
            return None if is_gone else f"Cannot read {shown(path)}: {error.strerror}."
        problem = None
        for number, line in enumerate(lines, 1):
            try:
                if line not in self.lines and line.strip():
                    touched.update(self._take(line))
            except _WRONG:
                problem = f"Line {number} of {shown(path)} is damaged. Repair or delete that line."
        if not problem:
            self._files.add(name)
        return problem

    def _take(self, line: bytes) -> list[str]:
        """Lines may come in any order. A kind that a later release has added is passed over."""
        fields = json.loads(line)
        time, kind = datetime.fromisoformat(fields["time"]).astimezone(UTC), fields["kind"]
        name: Any = fields["checkpoint"] if kind in ("pin", "unpin", "scores") else None

        def decides(metric: str | None) -> bool:
            known = self._deciding.get((name, metric), (time, line))
            self._deciding[name, metric] = max(known, (time, line))
            return known <= (time, line)

        _require(name is None or type(name) is str)
        if kind == "note":
            _require(type(fields["text"]) is str)
            self._notes.append(Note(time, fields["text"]))
        elif kind == "scores":
            metrics, step = fields["metrics"], fields["step"]
            _require(
                type(step) is int and all(isinstance(v, int | float) for v in metrics.values())
            )
            self._steps[name] = step
            self.scores[name] = self.scores.get(name, {}) | {
                metric: value for metric, value in metrics.items() if decides(metric)
            }
        elif name and decides(None):
            (self.pins.add if kind == "pin" else self.pins.discard)(name)
        self._latest = max(self._latest, time)
        self.lines.add(line)
        return [name] if name else []

    def line(self, kind: str, **fields: Any) -> bytes:
        """A new annotation. It is dated after all known ones, even if this host's clock is slow."""
        self._latest = max(datetime.now(UTC), self._latest + timedelta(microseconds=1))
        return json.dumps({"time": self._latest.isoformat(), "kind": kind} | fields).encode()

    def write(self, lines: Iterable[bytes]) -> None:
        """Add those of the lines that the folder lacks."""
        if not (new := set(lines) - self.lines):
            return
        parent = self.folder.annotations
        joined = set(self._files) if len(self._files) >= _MOST_FILES else set()
        with suppress(FileExistsError):
            os.mkdir(parent)
        files.sync(parent.parent)
        with files.replacing(parent / f"{os.urandom(8).hex()}.jsonl") as scratch:
            files.write_file(
                scratch, [b"\n".join(sorted(new | self.lines if joined else new)), b"\n"]
            )
        for name in joined:
            with suppress(FileNotFoundError, PermissionError):
                os.unlink(parent / name)
        self.refresh()


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def is_sound(line: bytes) -> bool:
    try:
        Annotations(RunFolder("/"))._take(line)
    except _WRONG:
        return False
    return True


def read_annotations(folder: RunFolder) -> Annotations:
    found = Annotations(folder)
    found.refresh()
    return found
