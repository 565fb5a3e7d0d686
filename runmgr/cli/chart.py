"""The charts that `plot` and `show` draw in the terminal."""

import itertools
import math
import string
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runmgr.cli.canvas import Canvas
from runmgr.cli.table import styled, terminal_width
from runmgr.commands.curves import Array, Chart, Curve, points
from runmgr.messages import number, printable

_ROWS = 17
_ROWS_BETWEEN_TICKS = 4
_SMALL_ROWS = 4
_MARGIN = 10
_WIDEST = 120
_COLOURS = ("blue", "red", "green", "magenta", "yellow", "cyan")
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Trace(NamedTuple):
    """A curve with one value for each column of dots in which it has any."""

    columns: list[int]
    values: Array
    band: tuple[Array, Array] | None


def _trace(curve: Curve, first: float, last: float, width: int, log: bool) -> _Trace:
    places = np.rint((curve.steps - first) / (last - first or 1) * (width - 1)).astype(np.intp)
    columns = np.flatnonzero(np.bincount(places))

    def means(values: Array) -> Array:
        is_finite = np.isfinite(values)
        sums = np.bincount(places, np.where(is_finite, values, 0))[columns]
        with np.errstate(invalid="ignore", divide="ignore"):
            found = sums / np.bincount(places, is_finite)[columns]
            return np.log10(np.where(found > 0, found, np.nan)) if log else found

    band = curve.band and (means(curve.band[0]), means(curve.band[1]))
    return _Trace(columns.tolist(), means(curve.values), band)


def _draw(canvas: Canvas, trace: _Trace, low: float, high: float, colour: str) -> None:
    def heights(values: Array) -> Array:
        # The ticks are at the middle of their rows, so the top and bottom half rows stay empty.
        share = (high - values) / (high - low) if high > low else values * 0 + 0.5
        return 1.5 + share * 4 * (_ROWS - 1)

    dots = zip(trace.columns, heights(trace.values).tolist(), strict=True)
    for is_finite, stretch in itertools.groupby(dots, lambda dot: dot[1] == dot[1]):
        if is_finite:
            canvas.line(list(stretch), colour)
    if trace.band:
        columns = range(trace.columns[0], trace.columns[-1] + 1)
        edges = (np.interp(columns, trace.columns, heights(edge)) for edge in trace.band)
        for column, bottom, top in zip(columns, *edges, strict=True):
            if bottom >= top:
                canvas.shade(column, top, bottom, colour)


def _steps_line(name: str, first: float, last: float, cells: int) -> str:
    """The first and the last step, and round numbers between them where there is room."""
    ends = [number(int(each) if each % 1 == 0 else float(each)) for each in (first, last)]
    line, end = f"{printable(name)} {ends[0]}", ends[1]
    if last == first:
        return line
    unit = 10 ** max(0, math.floor(math.log10((last - first) / 6)))
    gap = next(unit * each for each in (1, 2, 5, 10) if (last - first) / (unit * each) <= 6)
    for step in range(math.ceil(first / gap) * gap, math.ceil(last), gap):
        start = round((step - first) / (last - first) * (cells - 1)) - len(str(step)) // 2
        if len(line) + 1 < start < cells - len(end) - len(str(step)) - 1:
            line = line.ljust(start) + str(step)
    return f"{line} ".ljust(cells - len(end)) + end


def chart(found: Chart) -> str:
    width = min(terminal_width() or 80, _WIDEST)
    cells = max(20, width - _MARGIN - 2)
    first = min(curve.steps[0] for curve in found.curves)
    last = max(curve.steps[-1] for curve in found.curves)
    traces = [_trace(curve, first, last, 2 * cells, found.log) for curve in found.curves]
    drawn = np.concatenate([part for t in traces for part in (t.values, *(t.band or ()))])
    low, high = float(np.nanmin(drawn)), float(np.nanmax(drawn))

    canvas, legend = Canvas(cells, _ROWS), []
    marks = zip(itertools.cycle(_LETTERS), itertools.cycle(_COLOURS))
    for index, (curve, trace) in enumerate(zip(found.curves, traces, strict=True)):
        letter, colour = next(marks)
        _draw(canvas, trace, low, high, colour)
        # Letters tell the curves apart where there is no colour. Each is at another step.
        canvas.mark(letter, (index + 1) / (len(traces) + 1), colour)
        ending = f", last {number(float(curve.values[-1]))}"
        lines = textwrap.wrap(printable(curve.label) + ending, max(20, width - _MARGIN - 5))
        legend += [f"{'':{_MARGIN}}  {styled(letter, colour)}  {lines[0]}"]
        legend += [f"{'':{_MARGIN + 5}}{line}" for line in lines[1:]]

    remarks = filter(None, [printable(found.caption), "log scale" if found.log else ""])
    lines = [f"{styled(printable(found.title), 'bold')}  {', '.join(remarks)}".rstrip()]
    for row, text in enumerate(canvas.rows()):
        value = high - (high - low) * row / (_ROWS - 1)
        is_tick = row % _ROWS_BETWEEN_TICKS == 0 if high > low else row == _ROWS // 2
        label = number(10**value if found.log else value) if is_tick else ""
        lines.append(f"{label:>{_MARGIN}} {'┤' if is_tick else '│'}{text}")
    lines += [
        f"{'':{_MARGIN}} └{'─' * cells}",
        f"{'':{_MARGIN}}  {_steps_line(found.x, first, last, cells)}",
    ]
    return "\n".join([*lines, *legend])


def small_chart(steps: Sequence[int], values: Sequence[float], width: int) -> list[str]:
    """Its lines, or none if there are fewer than two finite values."""
    x, y = points(steps, values)
    if (is_finite := np.isfinite(y)).sum() < 2:
        return []
    x, y, cells = x[is_finite], y[is_finite], max(10, width - _MARGIN - 2)
    columns, means, _ = _trace(Curve("", [], x, y), x[0], x[-1], 2 * cells, log=False)
    low, high, top = float(means.min()), float(means.max()), 4 * _SMALL_ROWS - 1
    heights = (high - means) / (high - low) * top if high > low else means * 0 + top // 2
    canvas = Canvas(cells, _SMALL_ROWS)
    canvas.line(list(zip(columns, heights.tolist(), strict=True)))
    labels = [number(high), *[""] * (_SMALL_ROWS - 2), number(low)]
    lines = [f"{label:>{_MARGIN}} │{row}" for label, row in zip(labels, canvas.rows(), strict=True)]
    first = f"step {x[0]:.0f}"
    return [*lines, " " * (_MARGIN + 2) + first + f"{x[-1]:.0f}".rjust(cells - len(first))]
