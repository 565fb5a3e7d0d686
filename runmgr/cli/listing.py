"""What `ls` prints: a table for people, or CSV."""

import io
import re
from collections.abc import Callable
from typing import Any

from runmgr.cli import views
from runmgr.cli.table import TableColumn, render
from runmgr.commands.fields import Field, Report, spelled
from runmgr.commands.groups import Mean, RunGroup
from runmgr.commands.listing import Listing, cell_of, is_averaged
from runmgr.config.hparams import ABSENT
from runmgr.messages import listed, notice, number, printable, size

_COLOURS = {"status": views.STATUS_COLOURS, "resumes": views.VERDICT_COLOURS}
# What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = (
    r"(?is)\s*([-=+@\uff0b\uff0d\uff1d\uff20].*|true|false|(?=.*\d)[-+.,:/%$()\d\se]+"
    r"|(\d+[- ]?)?(jan|feb|mar(ch)?|apr|may|jun|jul|aug|sept?|oct|nov|dec)[- ]?\d+)"
)


def _writer(field: Field) -> Callable[[Any], str]:
    """How the table shows this field's values."""
    if field.kind == "hparam":
        return views.hparam_cell
    if field.kind == "fact" and field.name == "size":
        return size
    if field.kind == "fact" and field.name == "updated":
        return lambda time: views.time_cell(time, "%b %d %H:%M")
    return number


def _column(field: Field, optional: bool = False) -> TableColumn:
    write = _writer(field)
    cells = ["" if value is ABSENT else write(value) for value in field.values]
    is_right = field.kind == "hparam" or is_averaged(field)
    colours = _COLOURS.get(field.name) if field.kind == "fact" else None
    return TableColumn(field.title, cells, is_right, optional, colours)


def _default_columns(table: Listing) -> list[TableColumn]:
    fields, runs = table.fields, table.fields.runs
    columns = [_column(fields.fact(name)) for name in ("run", "status", "step")]
    if any(verdicts := [run.get("verdict") for run in runs]):
        columns.append(_column(fields.fact("resumes"), optional="inexact" not in verdicts))
    if fields.has_other_code():
        columns.append(_column(fields.fact("code")))
    if any(troubles := [views.trouble(run) for run in runs]):
        columns.append(TableColumn("trouble", troubles))
    if any(jobs := [run.get("slurm") for run in runs]):
        columns.append(
            TableColumn("slurm", [f"{job['job']} {job['state']}" if job else "" for job in jobs])
        )
    columns += [_column(field, optional=field is not table.columns[0]) for field in table.columns]
    rest = [*fields.differing()[: views.MOST_COLUMNS], fields.fact("size"), fields.fact("updated")]
    return columns + [_column(field, optional=True) for field in rest]


def _mean_cells(field: Field, groups: list[RunGroup]) -> list[str]:
    """`0.0633 ± 0.0059`, with the signs under each other."""
    means: list[Mean] = [cell_of(field, group) for group in groups]
    pairs = [_rounded(mean, _writer(field)) for mean in means]
    width = max(len(spread) for _, spread in pairs)
    cells = [f"{mean}{spread:<{width}}" for mean, spread in pairs]
    # A finished run may lack the metric.
    counts = [
        f" (n={mean.count})" if 0 < mean.count < len(group.finished) else ""
        for mean, group in zip(means, groups, strict=True)
    ]
    width = max(map(len, counts))
    return [cell + count.ljust(width) for cell, count in zip(cells, counts, strict=True)]


def _rounded(mean: Mean, write: Callable[[Any], str]) -> tuple[str, str]:
    """Two digits of the deviation, and the mean to the same place."""
    if mean.mean is None:
        return "", ""
    if mean.std is None or mean.mean != mean.mean:
        return write(mean.mean), ""
    if write is number and 1e-6 <= mean.std < 1e9 and abs(mean.mean) < 1e9:
        places = max(0, 1 - int(f"{mean.std:.1e}".partition("e")[2]))
        return f"{mean.mean:.{places}f}", f" ± {mean.std:.{places}f}"
    return write(mean.mean), f" ± {write(mean.std)}"


def _group_columns(table: Listing, groups: list[RunGroup]) -> list[TableColumn]:
    counts = [
        f"{len(group.finished)} of {len(group.members)}"
        if group.finished != group.members
        else str(len(group.members))
        for group in groups
    ]
    columns = [
        TableColumn("runs", [group.name for group in groups]),
        TableColumn("n", counts, right=True),
    ]
    for field in table.group_fields:
        if is_averaged(field):
            columns.append(TableColumn(field.title, _mean_cells(field, groups), right=True))
        else:
            shared = [cell_of(field, group) for group in groups]
            columns.append(_column(field._replace(kind="hparam", values=shared)))
    return columns


def _cautions(runs: list[Report]) -> list[str]:
    """What a reader of the means has to know about the runs behind them."""
    unfinished = [f"{run['name']} ({run['status']})" for run in runs if run["status"] != "finished"]
    finished = [run for run in runs if run["status"] == "finished"]
    kinds = {
        "Left out, because they have not finished": unfinished,
        "Included, but their weights became NaN": [r["name"] for r in finished if r["not_finite"]],
        "Included, but a resume was inexact": [
            run["name"] for run in finished if run["verdict"] == "inexact"
        ],
    }
    return [printable(f"{what}: {listed(names)}") for what, names in kinds.items() if names]


def _notes(runs: list[Report]) -> list[str]:
    """Under the table, where a narrow terminal cannot hide them or cut them short."""
    notes = [(run["name"], note["text"]) for run in runs for note in run.get("notes", ())]
    return [printable(f"{name}: {' '.join(text.split())}") for name, text in notes]


def as_text(table: Listing) -> str:
    runs = table.fields.runs
    if table.groups is not None:
        columns, below = _group_columns(table, table.groups), _cautions(runs)
    else:
        chosen = table.is_chosen
        columns = [_column(f) for f in table.chosen] if chosen else _default_columns(table)
        below = [
            views.way_back(run["name"], run["not_finite"]).lstrip("\n")
            for run in runs
            if run.get("not_finite")
        ]
        below += [] if chosen else _notes(runs)
    return "\n".join([render(columns), *([""] if below else []), *below])


def _csv_cell(value: Any) -> str:
    """Numbers keep every digit. Text gets a ' before it if a spreadsheet would change it."""
    if value is ABSENT or value is None:
        return ""
    text = printable(spelled(value))
    is_plain = isinstance(value, int | float) and text != "-inf"
    return text if is_plain or not re.fullmatch(_NOT_TEXT, text) else f"'{text}"


def as_csv(table: Listing) -> str:
    import csv

    from runmgr.commands.tables import columns_of

    columns = columns_of(table)
    if table.groups is not None:
        for line in _cautions(table.fields.runs):
            notice(line)
    rows = zip(*([title, *values] for title, values in columns), strict=True)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        map(_csv_cell, row) for row in rows
    )
    return text.getvalue().removesuffix("\n")
