"""The table of `ls`: its runs, their order, its columns, and the means over groups of runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from runmgr.commands import summaries
from runmgr.commands.fields import Condition, Field, Fields, Report, filtered, names_in, rank
from runmgr.commands.groups import Mean, RunGroup, grouped, labelling, mean_of
from runmgr.commands.selection import select
from runmgr.config.hparams import ABSENT
from runmgr.messages import warn
from runmgr.store.paths import PathLike

Names = Sequence[str] | str
_COUNTED = ("step", "epoch", "size", "checkpoints")


class Listing(NamedTuple):
    fields: Fields
    columns: list[Field]  # Those that were asked for, or else the default metrics.
    is_chosen: bool  # Whether they were asked for.
    groups: list[RunGroup] | None  # With `--mean-over`.

    @property
    def labels(self) -> list[Field]:
        """The hyperparameters that tell the groups apart."""
        return labelling(self.fields, self.groups or [])

    @property
    def chosen(self) -> list[Field]:
        """The name and the status are always there, so that an unfinished run shows as such."""
        first = [self.fields.fact("run"), self.fields.fact("status")]
        return [field for field in first if field not in self.columns] + self.columns

    @property
    def group_fields(self) -> list[Field]:
        return [field for field in self.labels if field not in self.columns] + self.columns

    def as_data(self) -> list[Report]:
        if self.groups is not None:
            labels = self.labels
            return [self._group_data(group, labels) for group in self.groups]
        if not self.is_chosen:
            return self.fields.runs
        return [
            {"name": run["name"], "status": run["status"]}
            | {"columns": {field.name: _or_none(field.values[index]) for field in self.columns}}
            for index, run in enumerate(self.fields.runs)
        ]

    def _group_data(self, group: RunGroup, labels: list[Field]) -> Report:
        runs = self.fields.runs
        unfinished = [runs[index] for index in group.members if index not in group.finished]
        cells = {field.name: cell_of(field, group) for field in self.columns}
        return {
            "name": group.name,
            "runs": [runs[index]["name"] for index in group.finished],
            "unfinished": [run["name"] for run in unfinished],
            "hparams": {field.name: _or_none(cell_of(field, group)) for field in labels},
            "columns": {
                name: cell._asdict() if isinstance(cell, Mean) else _or_none(cell)
                for name, cell in cells.items()
            },
        }


def _or_none(value: Any) -> Any:
    return None if value is ABSENT else value


def is_averaged(field: Field) -> bool:
    return field.kind == "metric" or (field.kind == "fact" and field.name in _COUNTED)


def cell_of(field: Field, group: RunGroup) -> Any:
    """A `Mean` of the finished runs, or the value that the runs share, or a list of theirs."""
    if is_averaged(field):
        return mean_of([field.values[index] for index in group.finished])
    values: list[Any] = []
    for value in (field.values[index] for index in group.members):
        if value is not ABSENT and value not in values:
            values.append(value)
    return values if len(values) > 1 else next(iter(values), ABSENT)


def listing(
    patterns: Sequence[PathLike],
    where: Names,
    columns: Names,
    mean_over: Names,
    sort: str | None,
    reverse: bool,
    root: PathLike | None,
    all: bool = False,
) -> Listing:
    conditions = Condition.parse_all(where)
    chosen, over = names_in(columns), names_in(mean_over)
    names = [*chosen, *(each.name for each in conditions), *([sort] if sort else [])]
    needs = summaries.Needs(names, size="size" in names or not (chosen or over))
    found = select(patterns, root)
    runs = summaries.on_disk(found.on_disk, needs)
    if found.in_mirror:
        runs += summaries.in_mirror(found.in_mirror, needs)
    fields = Fields(filtered(runs if all else summaries.current(runs, patterns), conditions))
    if not fields.runs:
        return Listing(fields, [], bool(chosen), [] if over else None)

    groups = grouped(fields, over) if over else None
    if groups is None:
        fields = Fields([fields.runs[index] for index in _order(fields, None, sort, reverse)])
    else:
        groups = [groups[index] for index in _order(fields, groups, sort, reverse)]
    if chosen:
        shown = fields.matching(chosen)
    elif sort and (field := _sort_field(fields, sort)).kind == "metric":
        shown = [field]
    else:
        shown = [fields.metric(name) for name in fields.main_metrics()]
    for field in shown if over else ():
        if len(field.moments) > 1:
            warn(
                f"Only some of these runs have {field.name} as their best_metric. They give its "
                f"best value, and the others its latest. To compare like with like, use "
                f"--columns {field.name}@latest."
            )
    return Listing(fields, shown, bool(chosen), groups)


def _sort_field(fields: Fields, name: str) -> Field:
    """Here a metric comes before a hyperparameter of the same name."""
    return fields.metric(name) if name in fields.metrics else fields.find(name)


def _order(
    fields: Fields, groups: list[RunGroup] | None, sort: str | None, reverse: bool
) -> list[int]:
    """Indices of the runs, or of the groups: the best first, and those without a value last."""
    if sort is None:
        indices = list(range(len(fields.runs if groups is None else groups)))
        return indices[::-1] if reverse else indices
    field = _sort_field(fields, sort)
    values = field.values if groups is None else [cell_of(field, group) for group in groups]
    values = [value.mean if isinstance(value, Mean) and value.count else value for value in values]
    ranks = [rank(ABSENT if isinstance(value, Mean) else value) for value in values]
    bests = (run["best"] for run in fields.runs if run.get("best"))
    metric = sort.removesuffix("@best").removesuffix("@latest")
    is_max = any(best["metric"] == metric and best["mode"] == "max" for best in bests)
    order = sorted(range(len(ranks)), key=ranks.__getitem__, reverse=is_max != reverse)
    return sorted(order, key=lambda index: ranks[index] == rank(ABSENT))
