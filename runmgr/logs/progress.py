"""A bar on a terminal, and now and then a plain line for the log."""

import sys
import time
from collections.abc import Mapping

from runmgr import python_random
from runmgr.logs.output import Output
from runmgr.messages import duration, number, printable

_BAR = 12
_FIRST_LINE_SECONDS = 5.0
_LONGEST_SILENCE = 120.0


class ProgressLine:
    """The line that says how far training has got."""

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
            self._output.show_status(_with_bar(line, step, total))
        if now >= self._next_line:
            self._pause = min(2 * self._pause, _LONGEST_SILENCE)
            self._next_line = now + self._pause
            if self._output.is_terminal:
                self._output.record(line + "\n")
            else:
                print(line, file=sys.stderr, flush=True)


def _with_bar(line: str, step: int, total: int | None) -> str:
    """The line with a bar before it, one column short of the width, as some terminals wrap."""
    with python_random.untouched():  # Importing rich draws a number.
        from rich.console import Console
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

    console, row = Console(stderr=True), Table.grid(padding=(0, 1))
    text = Text(line, no_wrap=True, overflow="crop")
    if total:
        row.add_column(width=_BAR, no_wrap=True)
    row.add_row(*([ProgressBar(total, step, _BAR)] if total else []), text)
    options = console.options.update_width(console.width - 1)
    console.no_color = True  # With colour, only the colour would tell the done part from the rest.
    return "".join(piece.text for piece in console.render_lines(row, options)[0]).rstrip()
