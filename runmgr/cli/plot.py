"""A curve in braille dots, eight to a character."""

import itertools
import math
from collections.abc import Sequence

from runmgr.messages import number

_ROWS = 4
_LABEL = 10
_DOT_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))


def _column_means(points: list[tuple[float, float]], columns: int) -> list[tuple[int, float]]:
    first, span = points[0][0], points[-1][0] - points[0][0] or 1
    means = []
    for x, group in itertools.groupby(
        points, lambda p: round((p[0] - first) / span * (columns - 1))
    ):
        values = [value for _, value in group]
        means.append((x, sum(value / len(values) for value in values)))
    return means


def plot(steps: Sequence[float], values: Sequence[float], width: int) -> list[str]:
    """No lines at all for fewer than two finite values."""
    points = sorted(
        (step, value) for step, value in zip(steps, values, strict=True) if abs(value) < 1e300
    )
    if len(points) < 2:
        return []
    cells = max(10, width - _LABEL - 2)
    means = _column_means(points, 2 * cells)
    low, high = min(value for _, value in means), max(value for _, value in means)
    top = 4 * _ROWS - 1
    dots = [
        (x, (high - value) / (high - low) * top if high > low else top // 2) for x, value in means
    ]

    grid = [[0] * cells for _ in range(_ROWS)]
    for (x0, y0), (x1, y1) in itertools.pairwise([dots[0], *dots]):
        length = max(x1 - x0, math.ceil(abs(y1 - y0)), 1)
        for i in range(length + 1):
            x, y = round(x0 + (x1 - x0) * i / length), round(y0 + (y1 - y0) * i / length)
            grid[y // 4][x // 2] |= _DOT_BITS[x % 2][y % 4]

    labels = [number(float(high)), *[""] * (_ROWS - 2), number(float(low))]
    rows = ("".join(chr(0x2800 + bits) if bits else " " for bits in row) for row in grid)
    lines = [f"{label:>{_LABEL}} │{row}".rstrip() for label, row in zip(labels, rows, strict=True)]
    first, last = f"step {points[0][0]}", str(points[-1][0])
    return [*lines, " " * (_LABEL + 2) + first + last.rjust(cells - len(first))]
