"""Reports as people read them."""

import json
import math
import textwrap
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from runmgr.cli.plot import plot
from runmgr.cli.table import Column, render, styled, terminal_width
from runmgr.commands.reports import Report, sort_value
from runmgr.config import yaml_io
from runmgr.config.hparams import ABSENT, Change, flatten, same, without_settings
from runmgr.messages import duration, number, printable, printable_lines, size
from runmgr.store import health

_STATUS_COLOURS = {
    "running": "cyan",
    "queued": "cyan",
    "finished": "green",
    "stopped": "yellow",
    "failed": "red",
    "dead": "red",
    "unreadable": "red",
}
_VERDICT_COLOURS = {"exact": "green", "inexact": "red"}
_MOST_COLUMNS = 12
_MOST_TENSORS = 20


def as_json(value: Any) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(each) for key, each in item.items()}
        if isinstance(item, list):
            return [finite(each) for each in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value))


def _time(text: str | None, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromisoformat(text).astimezone().strftime(pattern) if text else ""


def _cell(value: Any) -> str:
    return "" if value is None else number(value)


def _hparam(value: Any) -> str:
    if value is ABSENT:
        return ""
    text = str(value) if type(value) in (int, float, str) else yaml_io.dump_inline(value)
    return text if len(text) <= 24 else f"{text[:23]}…"


def _differing_hparams(runs: list[Report]) -> Iterator[Column]:
    """Among the runs that have a key: different experiments would otherwise differ in all."""
    flat = [flatten(without_settings(run.get("hparams", {}))) for run in runs]
    for key in dict.fromkeys(key for values in flat for key in values):
        present = [values[key] for values in flat if key in values]
        if any(not same(value, present[0]) for value in present):
            yield Column(key, [_hparam(values.get(key, ABSENT)) for values in flat], True, True)


def runs_table(runs: list[Report], sort: str | None) -> str:
    judged = dict.fromkeys(run["best"]["metric"] for run in runs if run.get("best"))
    logged = dict.fromkeys(metric for run in runs for metric in run.get("metrics", ()))
    metrics = [sort] if sort else list(judged or logged)[:2]
    columns = [
        Column("run", [run["name"] for run in runs]),
        Column("status", [run["status"] for run in runs], colours=_STATUS_COLOURS),
        Column("step", [_cell(run.get("step")) for run in runs], right=True),
    ]
    if any(verdicts := [run.get("verdict") or "" for run in runs]):
        is_optional = "inexact" not in verdicts
        columns.append(Column("resumes", verdicts, optional=is_optional, colours=_VERDICT_COLOURS))
    if any(troubles := [_trouble(run) for run in runs]):
        columns.append(Column("trouble", troubles))
    if any(jobs := [run.get("slurm") for run in runs]):
        columns.append(
            Column("slurm", [f"{job['job']} {job['state']}" if job else "" for job in jobs])
        )
    for metric in metrics:
        title = f"best {metric}" if metric in judged else metric
        columns.append(
            Column(title, [_cell(sort_value(run, metric)) for run in runs], True, not sort)
        )
    columns += list(_differing_hparams(runs))[:_MOST_COLUMNS]
    columns.append(
        Column("updated", [_time(run.get("updated"), "%b %d %H:%M") for run in runs], optional=True)
    )
    diverged = [(run["name"], run["not_finite"]) for run in runs if run.get("not_finite")]
    return "\n".join([render(columns), *(_way_back(*each) for each in diverged)])


def _trouble(run: Report) -> str:
    if since := run.get("stalled_since"):
        return f"stalled since {_time(since, '%b %d %H:%M')}"
    return f"NaN from step {found['since']}" if (found := run.get("not_finite")) else ""


def _way_back(run: str, found: dict[str, Any]) -> str:
    return f"\n{printable_lines(health.describe(printable(run), found))}"


def history_table(checkpoints: list[Report]) -> str:
    names = dict.fromkeys(name for each in checkpoints for name in each["metrics"])
    # Last logged first: validation, which follows the step's own numbers, matters most.
    metrics = [
        Column(name, [_cell(each["metrics"].get(name)) for each in checkpoints], True, True)
        for name in list(reversed(names))[:_MOST_COLUMNS]
    ]
    words = {"best": "best", "latest": "latest", "not_finite": "NaN"}
    marks = [" ".join(word for key, word in words.items() if each[key]) for each in checkpoints]
    table = render(
        [
            Column("saved", [_time(each["created"]) for each in checkpoints]),
            Column("step", [str(each["step"]) for each in checkpoints], right=True),
            Column("epoch", [str(each["epoch"]) for each in checkpoints], right=True),
            *metrics,
            Column("size", [size(each["size"]) for each in checkpoints], right=True),
            Column("", marks, colours={"best": "green", "latest": "cyan", "NaN": "red"}),
        ]
    )
    found = checkpoints and checkpoints[-1]["not_finite"]
    return f"{table}\n{_way_back('this run', found)}" if found else table


def _field(label: str, text: str, width: int) -> str:
    indent = f"{label:<12}"
    options = {"subsequent_indent": " " * len(indent), "break_on_hyphens": False}
    return textwrap.fill(printable(text), width, initial_indent=indent, **options)  # type: ignore[arg-type]


def _ancestor(link: dict[str, Any]) -> str:
    if link["kind"] == "fork":
        return f"forked from {link['run']} at step {link['step']}"
    return f"imported from {link['source']} ({link['format']})"


def _attempts_table(run: Report) -> str:
    attempts = run["attempts"]
    endings = [
        each["ending"]
        or ("running" if each is attempts[-1] and run["status"] == "running" else "killed")
        for each in attempts
    ]
    reasons = [
        (each["reason"] or "").removeprefix("signal ").partition(":")[0] for each in attempts
    ]
    places = [
        each["host"] + (f" ({each['ranks']} ranks)" if each["ranks"] > 1 else "")
        for each in attempts
    ]
    commits = [
        (each["git_commit"] or "")[:7] + ("+" if each["git_dirty"] else "") for each in attempts
    ]
    columns = [
        Column("attempt", [_time(each["started"], "%b %d %H:%M") for each in attempts]),
        Column("steps", [f"{each['first_step']}-{_cell(each['last_step'])}" for each in attempts]),
        Column(
            "time",
            [duration(each["seconds"]) if each["seconds"] else "" for each in attempts],
            True,
        ),
        Column(
            "ending",
            [f"{e} ({r})" if r else e for e, r in zip(endings, reasons, strict=True)],
            colours=_STATUS_COLOURS,
        ),
        Column("resume", [each["verdict"] or "" for each in attempts], colours=_VERDICT_COLOURS),
        Column("host", places, optional=True),
        Column("job", [each["job"] or "" for each in attempts], optional=True),
        Column("commit", commits, optional=True),
    ]
    return render([column for column in columns if any(column.cells)])


def run_page(run: Report) -> str:
    width = terminal_width() or 80
    status = styled(run["status"], _STATUS_COLOURS.get(run["status"]))
    lines = [f"{styled(printable(run['name']), 'bold')}: {status} at step {run['step']}"]
    values = flatten(without_settings(run["hparams"]))
    fields = [("hparams", " ".join(f"{key}={_hparam(value)}" for key, value in values.items()))]
    fields += [("lineage", _ancestor(link)) for link in run["lineage"]]
    changes = [*(c for each in run["attempts"] for c in each["changes"]), *run["pending_changes"]]
    fields += [("changed", f"{Change.from_json(each)} at step {each['step']}") for each in changes]
    if job := run["slurm"]:
        fields.append(("slurm", f"job {job['job']} is {job['state']} ({job['reason']})"))
    if best := run["best"]:
        fields.append(("best", f"{best['metric']}={number(best['value'])} at step {best['step']}"))
    share = run["checkpoint_share"]
    cost = "" if share is None else f"; saving took {share:.2%} of {duration(run['seconds'])}"
    fields.append(("checkpoints", f"{run['checkpoints']} kept{cost}"))
    fields.append(("trouble", _trouble(run)))
    if run["status"] == "failed":
        fields.append(("failure", run["attempts"][-1]["reason"] or ""))
    lines += [_field(label, text, width) for label, text in fields if text]
    if run["not_finite"]:
        lines.append(_way_back(run["name"], run["not_finite"]))
    if run["attempts"]:
        lines += ["", _attempts_table(run)]
    for each in run["attempts"]:
        notes = [f"From step {each['first_step']}: {note}." for note in each["notes"]]
        lines += [f"\n{printable_lines(text)}" for text in (*each["findings"], *notes)]
    for name, curve in run["curves"].items():
        odd = sum(not math.isfinite(value) for value in curve["values"])
        note = f"last {number(curve['values'][-1])}" + (f", {odd} not finite" if odd else "")
        lines += [
            "",
            f"{styled(printable(name), 'bold')}  {note}",
            *plot(curve["steps"], curve["values"], width),
        ]
    return "\n".join(lines)


def diff_page(diff: Report) -> str:
    lines = []
    for part in ("hparams", "code", "metrics"):
        lines.append(styled(part, "bold") + ("" if diff[part] else ": the same"))
        lines += [f"  {printable(Change.from_json(change))}" for change in diff[part]]
    if tensors := diff["tensors"]:
        found = tensors["differing"]
        lines.append(f"{styled('tensors', 'bold')}: {len(found)} of {tensors['compared']} differ")
        if shown := found[:_MOST_TENSORS]:
            columns = [
                Column("tensor", [each["key"] for each in shown]),
                Column("max |A-B|", [_cell(each.get("max_abs")) for each in shown], right=True),
                Column("|A-B|/|A|", [_cell(each.get("relative")) for each in shown], right=True),
                Column("", [each.get("note", "") for each in shown]),
            ]
            lines.append(textwrap.indent(render(columns), "  "))
        if len(found) > len(shown):
            lines.append(f"  and {len(found) - len(shown)} more; see --json")
    return "\n".join(lines)
