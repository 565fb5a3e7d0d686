"""Runs as flat tables, for a spreadsheet or for `pandas.DataFrame`."""

from collections.abc import Sequence
from typing import Any

from runmgr.commands.groups import Mean, RunGroup
from runmgr.commands.listing import Listing, Names, cell_of, is_averaged, listing
from runmgr.config.hparams import ABSENT
from runmgr.errors import ConfigError
from runmgr.run import Run
from runmgr.store.paths import PathLike, RunFolder


def _of_runs(table: Listing) -> list[tuple[str, Sequence[Any]]]:
    fields = table.fields
    if table.is_chosen:
        shown = table.chosen
    else:  # A file has room for every metric.
        shown = [fields.fact(name) for name in ("run", "status", "step", "resumes")]
        shown += [fields.fact("code")] * fields.has_other_code()
        shown += [fields.metric(name) for name in fields.metrics] + fields.differing()
        shown += [fields.fact(name) for name in ("size", "updated", "notes")]
    keys = {field.name for field in shown if field.kind != "metric"}
    return [
        (f"{f.title}@latest" if f.kind == "metric" and f.title in keys else f.title, f.values)
        for f in shown
    ]


def _of_groups(table: Listing, groups: list[RunGroup]) -> list[tuple[str, Sequence[Any]]]:
    columns: list[tuple[str, Sequence[Any]]] = [
        ("runs", [group.name for group in groups]),
        ("finished", [len(group.finished) for group in groups]),
        ("unfinished", [len(group.members) - len(group.finished) for group in groups]),
    ]
    for field in table.group_fields:
        cells = [cell_of(field, group) for group in groups]
        if is_averaged(field):
            for index, part in enumerate(Mean._fields):
                columns.append((f"{field.title} {part}", [mean[index] for mean in cells]))
        else:
            columns.append((field.title, cells))
    return columns


def columns_of(table: Listing) -> list[tuple[str, Sequence[Any]]]:
    """Each with its title."""
    return _of_runs(table) if table.groups is None else _of_groups(table, table.groups)


def ls(
    *patterns: PathLike,
    where: Names = (),
    columns: Names = (),
    mean_over: Names = (),
    sort: str | None = None,
    reverse: bool = False,
    all: bool = False,
    root: PathLike | None = None,
) -> list[dict[str, Any]]:
    """The table of `runmgr ls --csv`, as one dict for each row. An empty cell is None."""
    found = columns_of(listing(patterns, where, columns, mean_over, sort, reverse, root, all))
    titles, rows = [title for title, _ in found], zip(*(cells for _, cells in found), strict=True)
    return [
        {title: None if cell is ABSENT else cell for title, cell in zip(titles, row, strict=True)}
        for row in rows
    ]


def metrics(
    *patterns: PathLike, where: Names = (), all: bool = False, root: PathLike | None = None
) -> list[dict[str, Any]]:
    """One dict for each run and step: `run`, `step`, its metrics, and the run's hyperparameters.

    A hyperparameter that has the name of a metric, such as `lr`, is called `hparams.lr`.
    """
    fields = listing(patterns, where, "run", (), None, False, root, all).fields
    curves: list[dict[int, dict[str, Any]]] = []
    for run in fields.runs:
        if not RunFolder(run["path"]).exists():
            raise ConfigError(f"{run['name']} is in a mirror. First: runmgr pull {run['path']}")
        curves.append({})
        for row in Run(run["path"]).metrics():
            curves[-1].setdefault(row["step"], {}).update(row)
    taken = {"run", "step"}.union(*(row for steps in curves for row in steps.values()))
    names = {key: f"hparams.{key}" if key in taken else key for key in fields.own_keys()}
    found = []
    for run, values, steps in zip(fields.runs, fields.hparams, curves, strict=True):
        own = {names[key]: value for key, value in values.items() if key in names}
        found += [{"run": run["name"], **row, **own} for row in steps.values()]
    return found
