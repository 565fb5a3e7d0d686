"""A bar on a terminal, and now and then a plain line for the log."""

import shutil
import sys
import time
from collections.abc import Mapping

from rich.cells import set_cell_size

from runmgr.logs.output import Output
from runmgr.messages import duration, number, printable

_BAR = 12
_FIRST_LINE_SECONDS = 5.0
_LONGEST_SILENCE = 120.0


class Progress:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._origin: tuple[float, int] | None = None
        self._pause = _FIRST_LINE_SECONDS
        self._next_line = time.monotonic() + self._pause

    def update(
        self, step: int, total: int | None, epoch: int, metrics: Mapping[str, float]
    ) -> None:
        now = time.monotonic()
        began, first = self._origin = self._origin or (now, step)
        parts = [f"step {step}/{total}" if total else f"step {step}", f"epoch {epoch}"]
        if step > first:
            rate = (step - first) / (now - began)
            parts.append(
                f"{rate:,.{int(rate < 100)}f}/s" if rate >= 1 else f"{1 / rate:.1f} s each"
            )
            if total:
                parts.append(f"{duration(max(0, total - step) / rate)} left")
        parts += [f"{printable(name)}={number(value)}" for name, value in metrics.items()]
        line = "  ".join(parts)

        if self._output.is_terminal:
            done = min(_BAR, _BAR * step // total) if total else 0
            bar = f"{'━' * done}\x1b[2m{'─' * (_BAR - done)}\x1b[22m " if total else ""
            room = shutil.get_terminal_size().columns - 1 - (_BAR + 1 if total else 0)
            self._output.show_status(bar + set_cell_size(line, max(0, room)).rstrip())
        if now >= self._next_line:
            self._pause = min(2 * self._pause, _LONGEST_SILENCE)
            self._next_line = now + self._pause
            if self._output.is_terminal:
                self._output.record(line + "\n")
            else:
                print(line, file=sys.stderr, flush=True)
