"""`ls`, `history` and `show`, as data. None of them imports torch."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from runmgr.config.hparams import Values
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError, RunError
from runmgr.messages import listed, suggestion, warn
from runmgr.store import catalog, health, logs, retention
from runmgr.store.catalog import Entry
from runmgr.store.paths import PathLike, RunFolder, all_runs, existing_run, find_run
from runmgr.store.record import RunRecord, read_record, status, verdict_of
from runmgr.store.snapshot import read_snapshot

if TYPE_CHECKING:
    from runmgr.mirror.view import View

Report = dict[str, Any]


def _entries(folder: RunFolder, record: RunRecord) -> list[Entry]:
    found = catalog.scan(folder, record.id)
    for error in found.broken.values():
        warn(str(error))
    return found.entries


def _summary(
    name: str, folder: RunFolder, record: RunRecord, entries: list[Entry], state: str | None = None
) -> Report:
    values: Values = read_snapshot(folder) or {}
    settings, state = read_settings(values), state or status(folder, record)
    latest = entries[-1].manifest if entries else None
    step, metrics = latest.step if latest else 0, dict[str, float]()
    for entry in entries:
        metrics |= entry.manifest.metrics
    # What a killed attempt logged after its last checkpoint will be cut back.
    for row in logs.last_rows(folder) if state in ("running", "finished") else ():
        step = max(step, row.pop("step"))
        metrics |= row
    times = [latest.created.isoformat(timespec="seconds")] if latest else []
    times += [attempt.started for attempt in record.attempts[-1:]]
    best = retention.best([entry.manifest for entry in entries], settings)
    return {
        "name": name,
        "path": str(folder.path),
        "status": state,
        "slurm": None,
        "verdict": verdict_of(record),
        "step": step,
        "epoch": latest.epoch if latest else 0,
        "updated": max(times, default=None),
        "checkpoints": len(entries),
        "hparams": values,
        "metrics": metrics,
        **health.summary(folder, record, state, entries),
        "best": best
        and {
            "metric": settings.best_metric,
            "mode": settings.best_mode,
            "value": best.metrics[settings.best_metric or ""],
            "step": best.step,
        },
    }


def _add_jobs(runs: Iterable[tuple[Report, RunFolder, RunRecord]]) -> None:
    """One call of squeue for all of them, and none if no run has ever seen Slurm."""
    candidates = [
        (report, folder, record)
        for report, folder, record in runs
        if report["status"] != "finished"
        and (folder.job.exists() or any(a.job for a in record.attempts[-1:]))
    ]
    if not candidates:
        return
    from runmgr.cluster import slurm

    ids = [slurm.job_ids(folder, record) for _, folder, record in candidates]
    try:
        states = slurm.states(job for jobs in ids for job in jobs)
    except RunError:  # The runs are being read somewhere else.
        return
    for (report, _, _), jobs in zip(candidates, ids, strict=True):
        for job in (job for job in jobs if job in states):
            report["slurm"] = {"job": job, **states[job]._asdict()}
            if report["status"] != "running" and (
                states[job].state == "PENDING" or report["status"] == "new"
            ):
                report["status"] = "queued"


def is_under_way(folder: RunFolder) -> bool:
    record = read_record(folder)
    report = {"status": status(folder, record), "slurm": None}
    _add_jobs([(report, folder, record)])
    return report["status"] == "running" or report["slurm"] is not None


def sort_value(run: Report, metric: str) -> float | None:
    """Its best value if runs are judged by this metric, else its latest."""
    best = run.get("best")
    value = (
        best["value"] if best and best["metric"] == metric else run.get("metrics", {}).get(metric)
    )
    return value if value == value else None


def _unreadable(name: str, path: object, error: Exception) -> Report:
    warn(str(error))
    return {"name": name, "path": str(path), "status": "unreadable"}


def _on_disk(root: PathLike | None) -> list[Report]:
    reports, readable = [], []
    for name, folder in all_runs(root).items():
        try:
            record = read_record(folder)
            reports.append(_summary(name, folder, record, _entries(folder, record)))
            readable.append((reports[-1], folder, record))
        except (RunError, OSError) as error:
            reports.append(_unreadable(name, folder.path, error))
    _add_jobs(readable)
    return reports


def _mirrored_entries(found: "View") -> list[Entry]:
    for cause in found.damage.values():
        warn(cause)
    return found.entries


def _in_mirror(url: PathLike) -> list[Report]:
    # Imported late, so that listing a disk stays quick.
    from runmgr.mirror import address, stores, view

    def summary(name: str) -> Report:
        def read(found: view.View) -> Report:
            found.fetch_last_rows()
            state = "running" if found.is_live else None
            report = _summary(name, found, found.known, _mirrored_entries(found), state)
            return report | {"path": str(found)}

        try:
            return view.look_at(runs[name], read)
        except RunError as error:
            return _unreadable(name, runs[name], error)

    runs = view.all_runs(address.parse(url))
    return list(stores.in_parallel(summary, runs))


def ls(
    url: PathLike | None = None,
    *,
    sort: str | None = None,
    reverse: bool = False,
    root: PathLike | None = None,
) -> list[Report]:
    """Every run, by name; or by the metric `sort`, best first. `url`: those in a mirror."""
    reports = _on_disk(root) if url is None else _in_mirror(url)
    if sort is None or not reports:
        return reports[::-1] if reverse else reports

    known = dict.fromkeys(metric for run in reports for metric in run.get("metrics", ()))
    if sort not in known:
        raise ConfigError(
            f"No run has the metric {sort}.{suggestion(sort, known)} There are: {listed(known)}."
        )
    bests = [run["best"] for run in reports if run.get("best")]
    is_max = any(best["metric"] == sort and best["mode"] == "max" for best in bests)
    sign = -1 if is_max != reverse else 1
    return sorted(reports, key=lambda run: ((v := sort_value(run, sort)) is None, sign * (v or 0)))


def history(run: PathLike, *, root: PathLike | None = None) -> list[Report]:
    """A run's checkpoints, oldest first. `run` may be the URL of one in a mirror."""
    if not existing_run(run, root):
        from runmgr.mirror import address, view

        if address.is_mirrored(run):
            return view.look_at(address.parse(run), _mirrored_history)
    folder = find_run(run, root)
    return _history(folder, _entries(folder, read_record(folder)))


def _mirrored_history(found: "View") -> list[Report]:
    rows = _history(found, _mirrored_entries(found))
    return [row | {"path": f"{found}@{row['step']}"} for row in rows]


def _history(folder: RunFolder, entries: list[Entry]) -> list[Report]:
    settings = read_settings(read_snapshot(folder) or {})
    best = retention.best([entry.manifest for entry in entries], settings)
    return [
        {
            "path": str(entry.path),
            "step": entry.manifest.step,
            "epoch": entry.manifest.epoch,
            "created": entry.manifest.created.isoformat(),
            "metrics": entry.manifest.metrics,
            "size": entry.manifest.size,
            "latest": entry is entries[-1],
            "best": entry.manifest is best,
            "not_finite": health.divergence(folder, entries[: index + 1]),
        }
        for index, entry in enumerate(entries)
    ]


def show(run: PathLike, *, root: PathLike | None = None) -> Report:
    """A run's summary, lineage, attempts and curves."""
    folder = find_run(run, root)
    record = read_record(folder)
    entries = _entries(folder, record)
    report = _summary(folder.path.name, folder, record, entries)
    _add_jobs([(report, folder, record)])

    attempts = [asdict(attempt) for attempt in record.attempts]
    # How far an attempt got that recorded no end is known to its successor, or its checkpoints.
    for attempt, successor in itertools.pairwise(attempts):
        if not attempt["ending"]:
            attempt["last_step"] = successor["first_step"]
    for _, manifest in entries:
        if 0 < manifest.attempt <= len(attempts) and not attempts[manifest.attempt - 1]["ending"]:
            known = {
                "last_step": manifest.step,
                "seconds": manifest.seconds,
                "blocked": manifest.blocked,
            }
            attempts[manifest.attempt - 1] |= known
    seconds = sum(attempt["seconds"] or 0 for attempt in attempts)
    blocked = sum(attempt["blocked"] or 0 for attempt in attempts)

    curves: dict[str, dict[str, list[float]]] = {}
    for row in logs.read_rows(folder):
        step = row.pop("step")
        for metric, value in row.items():
            curve = curves.get(metric) or curves.setdefault(metric, {"steps": [], "values": []})
            curve["steps"].append(step)
            curve["values"].append(value)
    return report | {
        "entry": record.entry,
        "lineage": record.lineage,
        "attempts": attempts,
        "pending_changes": record.pending_changes,
        "seconds": seconds,
        "checkpoint_share": blocked / seconds if seconds else None,
        "curves": curves,
    }
