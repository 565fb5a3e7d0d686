"""The arithmetic of `plot`: smoothing curves, averaging them, and thinning them for drawing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


class Points(NamedTuple):
    """One metric of one run. The steps rise, and a value that is not finite is NaN."""

    steps: Array
    values: Array


class Curve(NamedTuple):
    """One line of a chart. A NaN is a gap in it."""

    label: str
    runs: list[str]
    steps: Array
    values: Array
    band: tuple[Array, Array] | None = None  # The lower and the upper edge.


class Chart(NamedTuple):
    """The curves of one metric."""

    metric: str
    curves: list[Curve]
    smooth: float
    log: bool
    mean_over: list[str]
    x: str = "step"  # What the curves' `steps` are.

    @property
    def title(self) -> str:
        return f"{self.metric} (smoothed, {self.smooth:g})" if self.smooth else self.metric

    @property
    def caption(self) -> str:
        return f"mean ± std over {', '.join(self.mean_over)}" if self.mean_over else ""


def points(steps: Sequence[float] | Array, values: Sequence[float] | Array) -> Points:
    """Values that were logged at the same step become their mean."""
    x, y = (np.fromiter(each, np.float64, len(each)) for each in (steps, values))
    y[~(np.abs(y) < 1e300)] = np.nan
    if (x[1:] > x[:-1]).all():
        return Points(x, y)
    x, y = x[order := np.argsort(x, kind="stable")], y[order]
    starts = _starts(x)
    return Points(x[starts], np.add.reduceat(y, starts) / np.diff(starts, append=len(x)))


def _starts(keys: NDArray[np.generic]) -> NDArray[np.intp]:
    """Where each stretch of equal keys begins."""
    return np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])


def against(curve: Points, axis: Points) -> Points:
    """With the axis's values in place of the steps, where the axis is known."""
    x = np.interp(curve.steps, *axis, left=np.nan, right=np.nan)
    is_known = np.isfinite(x)
    if not is_known.any():
        return Points(x[:0], x[:0])
    return points(x[is_known], curve.values[is_known])


def smoothed(curve: Points, weight: float) -> Points:
    """An exponential moving average, corrected for starting at zero. Gaps stay gaps."""
    is_finite = np.isfinite(curve.values)
    sums, weights = curve.values[is_finite], np.ones(is_finite.sum())
    reach = 1  # Each sum has that many values so far, and takes in as many again.
    while reach < len(sums) and (factor := weight**reach):
        for each in (sums, weights):
            each[reach:] += factor * each[:-reach]
        reach *= 2
    values = curve.values.copy()
    values[is_finite] = sums / weights
    return Points(curve.steps, values)


def mean(curves: Sequence[Points], log: bool) -> tuple[Points, tuple[Array, Array] | None]:
    """The mean and the band of one standard deviation, over the steps that all curves span.

    Going further would make the mean jump each time that a run ends. Curves that were logged at
    other steps than the densest one are interpolated.
    """
    if len(curves) == 1:
        return curves[0], None
    first, last = max(c.steps[0] for c in curves), min(c.steps[-1] for c in curves)
    steps = max((c.steps[(first <= c.steps) & (c.steps <= last)] for c in curves), key=len)
    values = np.stack([np.interp(steps, *curve) for curve in curves])
    with np.errstate(over="ignore", invalid="ignore"):
        middle, spread = values.mean(0), values.std(0, ddof=1)
    spread[np.isinf(spread)] = np.nan
    # A log scale has no room for a band that reaches zero.
    lower = np.maximum(middle - spread, values.min(0)) if log else middle - spread
    return Points(steps, middle), (lower, middle + spread)


def thinned(curve: Curve, most: int) -> Curve:
    """Cut the steps into `most` slices, and keep the lowest and the highest value of each.

    With more slices than pixels it looks the same, spikes and gaps included, and the file of a
    vector figure stays small.
    """
    if len(curve.steps) <= 2 * most:
        return curve
    x, y = curve.steps, curve.values
    slices = ((x - x[0]) / (x[-1] - x[0]) * most).astype(np.intp)
    starts = _starts(slices)
    kept = {0, len(x) - 1}
    for start, part in zip(starts, np.split(y, starts[1:]), strict=True):
        kept.update((start + part.argmin(), start + part.argmax()))  # Both find a NaN first.
        if np.isnan(part).any() and not np.isnan(part).all():
            kept.update((start + np.nanargmin(part), start + np.nanargmax(part)))
    indices = np.array(sorted(kept))
    band = None
    if curve.band:
        which = np.searchsorted(starts, indices, side="right") - 1
        lower, upper = curve.band
        band = np.fmin.reduceat(lower, starts)[which], np.fmax.reduceat(upper, starts)[which]
    return curve._replace(steps=x[indices], values=y[indices], band=band)
