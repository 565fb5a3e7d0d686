"""Drawing with braille characters, which have 2 x 4 dots."""

import itertools
import math
from collections.abc import Sequence

from runmgr.cli.table import styled

_DOT_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))


Cell = tuple[int, int]  # The row and the column of a character.


class Canvas:
    """Lines, shading and letters on a grid of characters. Positions are in dots, from top left."""

    def __init__(self, columns: int, rows: int) -> None:
        self._size = columns, rows
        self._dots: dict[Cell, int] = {}
        self._colours: dict[Cell, str | None] = {}
        self._shades: dict[Cell, str] = {}
        self._letters: dict[Cell, tuple[str, str]] = {}
        self._unmarked: dict[Cell, None] = {}  # What has been drawn since the last letter.

    def line(self, dots: Sequence[tuple[int, float]], colour: str | None = None) -> None:
        for (x0, y0), (x1, y1) in itertools.pairwise([dots[0], *dots]):
            length = max(x1 - x0, math.ceil(abs(y1 - y0)), 1)
            for i in range(length + 1):
                x, y = round(x0 + (x1 - x0) * i / length), round(y0 + (y1 - y0) * i / length)
                cell = y // 4, x // 2
                self._dots[cell] = self._dots.get(cell, 0) | _DOT_BITS[x % 2][y % 4]
                self._colours[cell], self._unmarked[cell] = colour, None

    def shade(self, x: int, top: float, bottom: float, colour: str) -> None:
        """Shade the characters whose middle lies between two heights. Lines cover shading."""
        for row in range(math.ceil((top - 1.5) / 4), math.floor((bottom - 1.5) / 4) + 1):
            self._shades[row, x // 2] = colour

    def mark(self, letter: str, share: float, colour: str) -> None:
        """Put a letter on the lines that were drawn last, about this share of the way along."""
        if cells := list(self._unmarked):
            column = cells[0][1] + share * (cells[-1][1] - cells[0][1])
            cell = min(cells, key=lambda cell: (cell in self._letters, abs(cell[1] - column)))
            self._letters[cell] = letter, colour
        self._unmarked = {}

    def _character(self, cell: Cell) -> tuple[str, str | None]:
        if cell in self._letters:
            return self._letters[cell]
        if cell in self._dots:
            return chr(0x2800 + self._dots[cell]), self._colours[cell]
        return ("░", self._shades[cell]) if cell in self._shades else (" ", None)

    def rows(self) -> list[str]:
        columns, rows = self._size
        grid = ([self._character((row, x)) for x in range(columns)] for row in range(rows))
        return [
            "".join(
                styled("".join(text for text, _ in stretch), colour)
                for colour, stretch in itertools.groupby(row, lambda character: character[1])
            ).rstrip()
            for row in grid
        ]
