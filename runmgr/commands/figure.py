"""Charts as a PNG, SVG or PDF file, drawn by matplotlib."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from runmgr.commands.curves import Chart, thinned
from runmgr.errors import ConfigError
from runmgr.messages import failing_to, printable
from runmgr.store import files

try:
    import matplotlib
    from matplotlib import ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ImportError:
    raise ConfigError(
        'Writing a figure needs matplotlib. In your clone of runmgr: pip install ".[plot]"'
    ) from None

# Without the date, the same runs give the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    ".png": {},
    ".svg": {"Date": None},
    ".pdf": {"CreationDate": None},
}
# Okabe and Ito's colours, which colour-blind readers can tell apart. Their yellow is too faint.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.", (0, (8, 2)), (0, (5, 1, 1, 1, 1, 1)))
_STYLE = {
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "pdf.fonttype": 42,  # TrueType. Many publishers refuse the default, Type 3.
    "svg.hashsalt": "runmgr",
    "text.usetex": False,
    "text.parse_math": False,  # A $ in a name stays a $.
}
_PANEL_INCHES = 3.5, 2.6  # One column of a two-column paper.
_MOST_PANELS_IN_A_ROW = 3
_MOST_LABELS_INSIDE = 4
_SLICES = 1000


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _METADATA:
        raise ConfigError(f"The figure's name must end in .png, .svg or .pdf; found {path}.")


def write(charts: list[Chart], path: Path) -> None:
    suffix = path.suffix.lower()
    with matplotlib.rc_context(_STYLE), failing_to(f"write {path}"):  # type: ignore[arg-type]
        figure = draw(charts)
        files.make_folder(path.parent)
        with files.replacing(path) as scratch:
            options: dict[str, Any] = {"dpi": 300, "bbox_inches": "tight", "pad_inches": 0.04}
            figure.savefig(scratch, format=suffix[1:], metadata=_METADATA[suffix], **options)


def draw(charts: list[Chart]) -> Figure:
    rows = math.ceil(len(charts) / _MOST_PANELS_IN_A_ROW)
    columns = math.ceil(len(charts) / rows)
    width, height = _PANEL_INCHES
    figure = Figure((width * columns, height * rows), layout="constrained")
    # A run keeps its colour in every panel, even if another panel lacks some runs.
    labels = list(dict.fromkeys(curve.label for chart in charts for curve in chart.curves))
    styles = {
        label: (_COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)])
        for index, label in enumerate(labels)
    }
    for index, chart in enumerate(charts, 1):
        _panel(axes := figure.add_subplot(rows, columns, index), chart, styles)

    handles = [Line2D([], [], color=c, linestyle=d, linewidth=1.4) for c, d in styles.values()]
    texts = [printable(label) for label in labels]
    options: dict[str, Any] = {"frameon": False, "title": printable(charts[0].caption)}
    if len(labels) <= _MOST_LABELS_INSIDE and max(map(len, texts)) <= 30:
        legend = axes.legend(handles, texts, loc="best", alignment="left", **options)
    else:
        options |= {"ncols": math.ceil(len(labels) / (14 * rows)), "alignment": "left"}
        legend = figure.legend(
            handles, texts, loc="center left", bbox_to_anchor=(1, 0.55), **options
        )
    legend.set_in_layout(legend.axes is None)
    return figure


def _panel(axes: Axes, chart: Chart, styles: dict[str, tuple[str, Any]]) -> None:
    for curve in (thinned(each, _SLICES) for each in chart.curves):
        colour, dashes = styles[curve.label]
        width = 1.4 if len(curve.steps) < 300 else 0.9
        axes.plot(curve.steps, curve.values, color=colour, linestyle=dashes, linewidth=width)
        # A value that has no neighbour makes no line, so it gets a dot.
        is_finite = np.r_[False, np.isfinite(curve.values), False]
        is_alone = is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]
        if is_alone.any():
            axes.plot(curve.steps[is_alone], curve.values[is_alone], "o", color=colour, ms=3)
        if curve.band:
            lower, upper = curve.band
            axes.fill_between(curve.steps, lower, upper, color=colour, alpha=0.2, linewidth=0)
            if is_alone.any():
                axes.vlines(curve.steps[is_alone], lower[is_alone], upper[is_alone], color=colour)
    axes.set(
        xlabel=printable("time (s)" if chart.x == "time" else chart.x),
        ylabel=printable(chart.title),
    )
    axes.xaxis.set_major_locator(
        ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=chart.x == "step")
    )
    if axes.get_xlim()[1] >= 1e4:
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if chart.log:
        _use_log_scale(axes)


def _use_log_scale(axes: Axes) -> None:
    """With plain numbers on the ticks, and enough of them even within a single power of ten."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high / low < 5:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    elif high / low < 500:
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
