"""`logs/progress.jsonl`: by which step each epoch had ended, and how much time had passed."""

import json
import time
from contextlib import suppress
from typing import NamedTuple

from runmgr.errors import RunError
from runmgr.store.files import Fence
from runmgr.store.paths import RunFolder

_FLUSH_SECONDS = 10.0


class Marks(NamedTuple):
    """Each maps a step, in rising order."""

    seconds: dict[int, float]  # Of training, without waits in a queue or steps that were lost.
    epochs: dict[int, int]  # How many were complete after it.


class ProgressWriter:
    """A line is a step, the seconds since the line before, and the count of epochs if one ended.

    An attempt begins with a line that has only the step at which it goes on.
    """

    def __init__(self, folder: RunFolder, step: int, fence: Fence) -> None:
        self._path = folder.progress
        self._fence = fence
        self._began = self._last = self._flushed = time.monotonic()
        self._lines: list[list[float]] = [[step]]

    def mark(self, step: int, epochs: int | None, is_final: bool) -> None:
        now = time.monotonic()
        # Ever further apart, so that a week makes few lines.
        if is_final or epochs or now - self._last >= (now - self._began) / 200:
            self._lines.append([step, round(now - self._last, 4), *([epochs] if epochs else [])])
            self._last = now
        if self._lines and (is_final or now - self._flushed > _FLUSH_SECONDS):
            lines, self._lines, self._flushed = self._lines, [], now
            # A lost lease is for the next save to report, which all ranks hear of.
            with suppress(OSError, RunError), open(self._path, "a", encoding="ascii") as file:
                self._fence()
                file.write("".join(f"\n{json.dumps(line)}" for line in lines))


def read(folder: RunFolder) -> Marks:
    kept: list[tuple[int, float, list[int]]] = []
    with suppress(FileNotFoundError):
        for line in folder.progress.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # A kill has cut it short.
                step, *rest = json.loads(line)
                while not rest and kept and kept[-1][0] > step:
                    kept.pop()
                total = kept[-1][1] if kept else 0.0
                kept.append((step, total + sum(rest[:1]), rest[1:]))
    epochs = {step: count for step, _, counts in kept for count in counts}
    first = {0: 0} if epochs and not kept[0][0] else {}
    return Marks({step: seconds for step, seconds, _ in kept}, first | epochs)
