"""`plot`: the curves of many runs, and their labels."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runmgr.commands import curves, parallel, summaries
from runmgr.commands.curves import Chart, Curve, Points
from runmgr.commands.fields import Condition, Fields, Report, filtered, names_in, rank, spelled
from runmgr.commands.groups import RunGroup, grouped, labelling
from runmgr.commands.listing import Names
from runmgr.commands.selection import select
from runmgr.config.hparams import ABSENT
from runmgr.errors import ConfigError
from runmgr.messages import listed, notice, warn
from runmgr.store import logs, progress
from runmgr.store.annotations import read_annotations
from runmgr.store.paths import PathLike, RunFolder, runs_root

_LONGEST_LABEL = 60


def plot(
    *patterns: PathLike,
    metric: Names = (),
    where: Names = (),
    mean_over: Names = (),
    x: str = "step",
    all: bool = False,
    smooth: float = 0.0,
    log: bool = False,
    output: PathLike | None = None,
    root: PathLike | None = None,
) -> list[Chart]:
    """One chart for each metric. With `output`, they are also drawn into a PNG, SVG or PDF file."""
    if not 0 <= smooth < 1:
        raise ConfigError(
            f"--smooth takes a weight from 0 to below 1; found {smooth:g}. "
            "0.9 averages over about 10 values, and 0.99 over about 100."
        )
    if output is not None:
        from runmgr.commands import figure  # Fails at once if matplotlib is missing.

        figure.check_format(output := Path(output))
    fields = Fields(_runs(patterns, Condition.parse_all(where), all, root))
    over = names_in(mean_over)
    groups = grouped(fields, over) if over else _one_for_each_run(fields)
    metrics, known = names_in(metric) or fields.main_metrics()[:1], dict(fields.metrics)
    wanted = metrics if x == "step" else [*metrics, x]
    seconds = sum(run["step"] for run in fields.runs) / 2e6
    logged = parallel.mapped(functools.partial(_read, wanted), fields.runs, seconds)
    known |= {name: None for names, _ in logged for name in names}
    read = [each for _, each in logged]
    axes = [_axis(run, x, own) for run, own in zip(fields.runs, read, strict=True) if x != "step"]
    if not metrics:
        raise ConfigError("These runs have not logged any metric yet.")

    charts = []
    labels = _labels(fields, groups)
    for name in metrics:
        if not (found := {index: each[name] for index, each in enumerate(read) if name in each}):
            raise ConfigError(
                f"No run has logged {name}.{fields.hint(name, list(known))} "
                f"There are: {listed(known, 12)}."
            )
        chart = Chart(name, [], smooth, log, over, x)
        _report_gaps(chart, fields.runs, found)
        if smooth:
            found = {index: curves.smoothed(each, smooth) for index, each in found.items()}
        if axes:
            moved = {index: curves.against(each, axes[index]) for index, each in found.items()}
            found = {index: each for index, each in moved.items() if len(each.steps)}
        for group, label in zip(groups, labels, strict=True):
            chart.curves.extend(_curve(chart, fields.runs, found, group, label))
        if not any(np.isfinite(curve.values).any() for curve in chart.curves):
            raise ConfigError(f"There is no value of {name} that can be drawn.")
        charts.append(chart)
    if output is not None:
        figure.write(charts, output)
    return charts


def _runs(
    patterns: Sequence[PathLike], conditions: list[Condition], all: bool, root: PathLike | None
) -> list[Report]:
    found = select(patterns, root)
    for address in found.in_mirror.values():
        raise ConfigError(f"{address} is in a mirror. To plot it, first: runmgr pull {address}")
    names = [condition.name for condition in conditions]
    runs = summaries.on_disk(found.on_disk, summaries.Needs(names, size="size" in names))
    runs = runs if all else summaries.current(runs, patterns)
    runs = filtered([run for run in runs if run["status"] != "unreadable"], conditions)
    if not runs:
        place = "" if patterns or conditions else f" under {runs_root(root)}"
        raise ConfigError(f"There are no runs to plot{place}.")
    return runs


def _one_for_each_run(fields: Fields) -> list[RunGroup]:
    differing = fields.differing()
    differing.sort(key=lambda field: field.name == "seed")
    order = sorted(range(len(fields.runs)), key=lambda i: [rank(f.values[i]) for f in differing])
    return [RunGroup(fields.runs[index]["name"], [index], []) for index in order]


def _labels(fields: Fields, groups: list[RunGroup]) -> list[str]:
    """The hyperparameters in which the groups differ, or their names if those say too little."""
    differing = sorted(labelling(fields, groups), key=lambda field: field.name == "seed")
    labels = [
        ", ".join(
            f"{field.name}={spelled(value)}"
            for field in differing
            if (value := field.values[group.members[0]]) is not ABSENT
        )
        for group in groups
    ]
    is_clear = all(0 < len(label) <= _LONGEST_LABEL for label in labels)
    is_clear = is_clear and len(set(labels)) == len(labels) and len(set(fields.code())) == 1
    return labels if is_clear else [group.name for group in groups]


def _read(metrics: list[str], run: Report) -> tuple[list[str], dict[str, Points]]:
    """The names of all its metrics, and the points of those that are asked for."""
    folder = RunFolder(run["path"])
    found = logs.read_curves(folder, read_annotations(folder).rows())
    return list(found), {name: curves.points(*found[name]) for name in metrics if name in found}


def _axis(run: Report, name: str, read: dict[str, Points]) -> Points:
    """Its value at some of the run's steps. A metric comes before the epoch or the time."""
    if name in read:
        return read[name]
    marks = progress.read(RunFolder(run["path"]))
    known: dict[int, Any] | None = {"time": marks.seconds, "epoch": marks.epochs}.get(name)  # type: ignore[assignment]
    if not known:
        raise ConfigError(
            f"{run['name']} has no record of {name}. --x takes step, epoch, time or a metric."
        )
    return curves.points(list(known), list(known.values()))


def _report_gaps(chart: Chart, runs: list[Report], found: dict[int, Points]) -> None:
    if lacking := [run["name"] for index, run in enumerate(runs) if index not in found]:
        notice(f"Left out, because they have not logged {chart.metric}: {listed(lacking)}")
    gaps = [
        f"{runs[index]['name']} (first at step {each.steps[is_odd.argmax()]:.0f})"
        for index, each in found.items()
        if (is_odd := np.isnan(each.values)).any()
    ]
    if gaps:
        warn(f"The chart has gaps where {chart.metric} is NaN or infinite: {listed(gaps)}")


def _curve(
    chart: Chart, runs: list[Report], found: dict[int, Points], group: RunGroup, label: str
) -> list[Curve]:
    """The group's curve, if it has one. Unfinished runs count only if none has finished."""
    finished = [index for index in group.finished if index in found]
    if not (used := finished or [index for index in group.members if index in found]):
        return []
    if left := [runs[i]["name"] for i in group.members if i in found and i not in used]:
        notice(f"Left out, because they have not finished: {listed(left)}")
    (steps, values), band = curves.mean([found[index] for index in used], chart.log)
    if not len(steps):
        warn(f"{group.name} is left out: its runs have no steps of {chart.metric} in common.")
        return []
    shortest = min(used, key=lambda index: found[index].steps[-1])
    if steps[-1] < 0.95 * max(found[index].steps[-1] for index in used):
        notice(
            f"The mean of {chart.metric} for {label} ends at {chart.x} {steps[-1]:.10g}, "
            f"because {runs[shortest]['name']} ends there."
        )
    if chart.log and (is_low := values <= 0).any():
        warn(f"A log scale cannot show the values of {label} that are zero or less.")
        values = np.where(is_low, np.nan, values)

    if chart.mean_over:
        count = str(len(used)) + (f" of {len(group.members)}" if used != group.members else "")
        label += f" (n={count}{'' if finished else ', unfinished'})"
    elif (state := runs[used[0]]["status"]) != "finished":
        label += f" ({state})"
    return [Curve(label, [runs[index]["name"] for index in used], steps, values, band)]
