"""The pages of `history`, `show` and `diff`, and the cells that `ls` shares with them."""

import json
import math
import textwrap
from datetime import datetime
from typing import Any

from runmgr.cli.table import TableColumn, render, styled, terminal_width
from runmgr.commands.fields import Report, spelled
from runmgr.config.hparams import ABSENT, Change, flatten, without_settings
from runmgr.messages import duration, listed, number, printable, printable_lines, size
from runmgr.store import health

STATUS_COLOURS = {
    "running": "cyan",
    "queued": "cyan",
    "finished": "green",
    "stopped": "yellow",
    "failed": "red",
    "dead": "red",
    "unreadable": "red",
}
VERDICT_COLOURS = {"exact": "green", "inexact": "red"}
MOST_COLUMNS = 12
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


def time_cell(text: str | None, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromisoformat(text).astimezone().strftime(pattern) if text else ""


def _cell(value: Any) -> str:
    return "" if value is None else number(value)


def hparam_cell(value: Any) -> str:
    return "" if value is ABSENT else spelled(value)


def trouble(run: Report) -> str:
    if since := run.get("stalled_since"):
        return f"stalled since {time_cell(since, '%b %d %H:%M')}"
    return f"NaN from step {found['since']}" if (found := run.get("not_finite")) else ""


def way_back(run: str, found: dict[str, Any]) -> str:
    return f"\n{printable_lines(health.describe(printable(run), found))}"


def history_table(checkpoints: list[Report]) -> str:
    names = dict.fromkeys(name for each in checkpoints for name in each["metrics"])
    later = {name for each in checkpoints for name in each["scored_later"]}
    # Later scores come first, then what was logged last: validation matters more than the loss.
    shown = sorted(names, key=later.__contains__)[::-1][:MOST_COLUMNS]
    metrics = [
        TableColumn(name, [_cell(each["metrics"].get(name)) for each in checkpoints], True, True)
        for name in shown
    ]
    words = {"best": "best", "latest": "latest", "pinned": "pinned", "not_finite": "NaN"}
    marks = [" ".join(word for key, word in words.items() if each[key]) for each in checkpoints]
    table = render(
        [
            TableColumn("saved", [time_cell(each["created"]) for each in checkpoints]),
            TableColumn("step", [str(each["step"]) for each in checkpoints], right=True),
            TableColumn("epoch", [str(each["epoch"]) for each in checkpoints], right=True),
            *metrics,
            TableColumn("size", [size(each["size"]) for each in checkpoints], right=True),
            TableColumn("", marks, colours={"best": "green", "latest": "cyan", "NaN": "red"}),
        ]
    )
    found = checkpoints and checkpoints[-1]["not_finite"]
    return f"{table}\n{way_back('this run', found)}" if found else table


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
        TableColumn("attempt", [time_cell(each["started"], "%b %d %H:%M") for each in attempts]),
        TableColumn(
            "steps", [f"{each['first_step']}-{_cell(each['last_step'])}" for each in attempts]
        ),
        TableColumn(
            "time",
            [duration(each["seconds"]) if each["seconds"] else "" for each in attempts],
            True,
        ),
        TableColumn(
            "ending",
            [f"{e} ({r})" if r else e for e, r in zip(endings, reasons, strict=True)],
            colours=STATUS_COLOURS,
        ),
        TableColumn(
            "resume", [each["verdict"] or "" for each in attempts], colours=VERDICT_COLOURS
        ),
        TableColumn("host", places, optional=True),
        TableColumn("job", [each["job"] or "" for each in attempts], optional=True),
        TableColumn("code", [each["code"] or "" for each in attempts], optional=True),
        TableColumn("commit", commits, optional=True),
    ]
    return render([column for column in columns if any(column.cells)])


def run_page(run: Report) -> str:
    from runmgr.cli.chart import small_chart  # It imports NumPy, which `ls` does without.

    width = terminal_width() or 80
    status = styled(run["status"], STATUS_COLOURS.get(run["status"]))
    lines = [f"{styled(printable(run['name']), 'bold')}: {status} at step {run['step']}"]
    values = flatten(without_settings(run["hparams"]))
    fields = [("hparams", " ".join(f"{key}={hparam_cell(value)}" for key, value in values.items()))]
    variables = run["attempts"][-1]["environment"] if run["attempts"] else {}
    fields.append(("environment", ", ".join(f"{k}={v}" for k, v in variables.items() if v)))
    fields += [
        ("note", f"{' '.join(note['text'].split())} ({time_cell(note['time'], '%b %d')})")
        for note in run["notes"]
    ]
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
    fields.append(("pinned", ", ".join(f"step {step}" for step in run["pinned"])))
    own = (f"{name} ({size(count)})" for name, count in run["files"].items())
    fields.append(("files", listed(own, 12) if run["files"] else ""))
    fields.append(("size", size(run["size"])))
    fields.append(("trouble", trouble(run)))
    if run["status"] == "failed":
        fields.append(("failure", run["attempts"][-1]["reason"] or ""))
    lines += [_field(label, text, width) for label, text in fields if text]
    if run["not_finite"]:
        lines.append(way_back(run["name"], run["not_finite"]))
    if run["attempts"]:
        lines += ["", _attempts_table(run)]
    for each in run["attempts"]:
        notes = [f"From step {each['first_step']}: {note}." for note in each["notes"]]
        lines += [f"\n{printable_lines(text)}" for text in (*each["findings"], *notes)]
    for name, curve in run["curves"].items():
        odd = len(curve["values"]) - sum(map(math.isfinite, curve["values"]))
        note = f"last {number(curve['values'][-1])}" + (f", {odd} not finite" if odd else "")
        note += ", scored later" if name in run["scored_later"] else ""
        lines += [
            "",
            f"{styled(printable(name), 'bold')}  {note}",
            *small_chart(curve["steps"], curve["values"], width),
        ]
    return "\n".join(lines)


def diff_page(diff: Report) -> str:
    lines = []
    for part in ("hparams", "code", "metrics"):
        lines.append(styled(part, "bold") + ("" if diff[part] else ": the same"))
        for change in diff[part]:
            lines.append(f"  {printable(Change.from_json(change))}")
            lines += [f"    {printable(line)}" for line in change.get("patch", ())]
    if tensors := diff["tensors"]:
        found = tensors["differing"]
        lines.append(f"{styled('tensors', 'bold')}: {len(found)} of {tensors['compared']} differ")
        if shown := found[:_MOST_TENSORS]:
            columns = [
                TableColumn("tensor", [each["key"] for each in shown]),
                TableColumn(
                    "max |A-B|", [_cell(each.get("max_abs")) for each in shown], right=True
                ),
                TableColumn(
                    "|A-B|/|A|", [_cell(each.get("relative")) for each in shown], right=True
                ),
                TableColumn("", [each.get("note", "") for each in shown]),
            ]
            lines.append(textwrap.indent(render(columns), "  "))
        if len(found) > len(shown):
            lines.append(f"  and {len(found) - len(shown)} more; see --json")
    return "\n".join(lines)
