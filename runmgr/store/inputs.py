"""The files that training reads, so that a resume notices if they hold something else.

No loader need be involved: a step may map a file, or a stored generator may stand in one.
"""

import builtins
import io
import os
import stat
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import xxhash

from runmgr import patching
from runmgr.store import outputs

_MOST = 32  # Files.
_BLOCK = 4096  # Bytes, from the start, the middle and the end of each.


def _digest(path: str) -> int:
    with io.FileIO(path) as file:
        size = os.fstat(file.fileno()).st_size
        starts = 0, size // 2, max(size - _BLOCK, 0)
        blocks = [os.pread(file.fileno(), _BLOCK, start) for start in starts]
    return xxhash.xxh32_intdigest(b"".join([str(size).encode(), *blocks]))


class Inputs:
    """One that changes while this attempt trains is the program's own, as its checkpoints are."""

    def __init__(self, folder: Path, then: Mapping[str, int], cleanup: ExitStack) -> None:
        self._apart = "/dev/", "/proc/", "/sys/", f"{folder}/"
        self._then = then
        self._cleanup = cleanup
        self._digests: dict[str, int] = {}
        self._since: int | None = None

    def begin(self, held: Iterable[Any]) -> list[str]:
        """As the first loop begins, with the paths that are open. Returns those that differ."""
        self._since = time.time_ns()
        for path in (*self._then, *held):
            self._note(path)
        for owner in (builtins, io):
            self._cleanup.enter_context(patching.wrapped(owner, "open", self._opened))
        return [path for path, then in self._then.items() if self._digests.get(path, then) != then]

    def _opened(
        self, original: Callable[..., Any], file: Any, mode: str = "r", *more: Any, **options: Any
    ) -> Any:
        found = original(file, mode, *more, **options)
        if len(self._digests) < _MOST and "r" in mode and not outputs.is_for_a_library():
            self._note(file)
        return found

    def _note(self, file: Any) -> None:
        path = outputs.absolute(file)
        is_new = path and path not in self._digests and len(self._digests) < _MOST
        if path and is_new and not path.startswith(self._apart) and self._is_input(path):
            with suppress(OSError):
                self._digests[path] = _digest(path)

    def _is_input(self, path: str) -> bool:
        with suppress(OSError):
            found = os.stat(path)
            return stat.S_ISREG(found.st_mode) and found.st_ctime_ns <= (self._since or 0)
        return False

    def to_record(self) -> dict[str, int]:
        if self._since is None:
            return dict(self._then)
        return {path: each for path, each in self._digests.copy().items() if self._is_input(path)}
