"""Aligned columns, made of plain strings: rich takes half a second for a thousand rows."""

import os
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from runmgr.messages import listed, printable

_GAP = "  "
_COLOURS = {
    "bold": 1,
    "dim": 2,
    "red": 31,
    "green": 32,
    "yellow": 33,
    "blue": 34,
    "magenta": 35,
    "cyan": 36,
}


class TableColumn(NamedTuple):
    title: str
    cells: Sequence[str]
    right: bool = False
    optional: bool = False  # A narrow terminal leaves these out, starting from the right.
    colours: dict[str, str] | None = None  # The colour of a cell, by its first word.


def styled(text: str, colour: str | None) -> str:
    is_shown = colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{_COLOURS[colour or '']}m{text}\x1b[0m" if is_shown else text


def terminal_width() -> int | None:
    """None in a pipe, where nothing should be cut."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def render(columns: Sequence[TableColumn]) -> str:
    texts = [[printable(cell) for cell in (column.title, *column.cells)] for column in columns]
    widths = [max(map(_width, cells)) for cells in texts]
    shown, hidden = list(range(len(columns))), list[str]()
    limit = terminal_width()
    for index in reversed([index for index in shown if columns[index].optional]):
        if limit and sum(widths[i] + len(_GAP) for i in shown) - len(_GAP) > limit:
            shown.remove(index)
            hidden.insert(0, texts[index][0])

    def padded(index: int, row: int) -> str:
        text, column = texts[index][row], columns[index]
        space = " " * (widths[index] - _width(text))
        colour = (column.colours or {}).get(text.partition(" ")[0]) if row else "bold"
        text = styled(text, colour) if text else text
        return space + text if column.right else text + space

    lines = [_GAP.join(padded(i, row) for i in shown).rstrip() for row in range(len(texts[0]))]
    if hidden:
        lines.append(styled(f"No room for {listed(hidden, 3)}. --json has them all.", "dim"))
    return "\n".join(lines)
