"""What an attempt prints: copied to `logs/`, with a line of progress kept below it."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from runmgr import credentials, streams
from runmgr.store import files
from runmgr.store.paths import shown

_CLEAR_LINE = "\r\x1b[K"


class _Tee:
    def __init__(self, stream: Any, output: "Output") -> None:
        self.stream = stream
        self.is_mid_line = False
        self._output = output

    def write(self, text: str) -> int:
        self.is_mid_line = not text.endswith(("\n", "\r")) if text else self.is_mid_line
        self._output.clear_status()
        self._output.record(text)
        streams.write(self.stream, credentials.scrub(text))
        return len(text)

    def flush(self) -> None:
        streams.write(self.stream, flush=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class Output:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._terminal = sys.stderr
        self._has_status = False
        self._at_line_start = True
        is_terminal = getattr(sys.stderr, "isatty", bool)()  # A script's own may only `write`.
        self.is_terminal = is_terminal and os.environ.get("TERM") != "dumb"

    def __enter__(self) -> Self:
        files.make_folder(self._path.parent)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._tees = sys.stdout, sys.stderr = _Tee(sys.stdout, self), _Tee(sys.stderr, self)
        return self

    def __str__(self) -> str:
        return shown(self._path)

    def fileno(self) -> int:
        assert self._descriptor is not None
        return self._descriptor

    def record(self, text: str) -> None:
        """Write to the log file, but not to the terminal."""
        if self._descriptor is not None and text:
            self._at_line_start = text.endswith("\n")
            with suppress(OSError):
                files.write_all(
                    self._descriptor, credentials.scrub(text).encode(errors="backslashreplace")
                )

    def _draw(self, text: str) -> None:
        streams.write(self._terminal, text, flush=True)

    def show_status(self, line: str) -> None:
        # Do not draw over an unfinished line of the user's, such as their own progress bar.
        if self._at_line_start:
            self._draw(_CLEAR_LINE + line)
            self._has_status = True

    def clear_status(self) -> None:
        if self._has_status:
            self._has_status = False
            self._draw(_CLEAR_LINE)

    def __exit__(self, *exception: object) -> None:
        self.clear_status()
        for name, tee in zip(("stdout", "stderr"), self._tees, strict=True):
            tee.flush()
            if getattr(sys, name) is tee:
                setattr(sys, name, tee.stream)
        # A logging handler may keep a tee, which must then not write to a reused descriptor.
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
