"""What is known of a run without reading all of its logs: the data behind one row of `ls`."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from runmgr.commands import parallel
from runmgr.commands.fields import Report, metrics_among
from runmgr.config.hparams import SETTINGS_KEY, Values, without_settings
from runmgr.config.settings import Settings, read_settings
from runmgr.errors import RunError
from runmgr.messages import listed, notice, warn
from runmgr.store import catalog, health, logs, retention, usage
from runmgr.store.annotations import Annotations, read_annotations
from runmgr.store.catalog import Entry
from runmgr.store.frozen_names import is_frozen
from runmgr.store.paths import PathLike, RunFolder
from runmgr.store.record import RunRecord, read_record, status, verdict_of
from runmgr.store.snapshot import checkpoint_hparams, read_snapshot

if TYPE_CHECKING:
    from runmgr.mirror.address import Address
    from runmgr.mirror.view import MirrorView


class Needs(NamedTuple):
    """The parts of a summary that cost time, and are read only on request."""

    names: Sequence[str] = ()  # The metrics among these are searched for in the whole log.
    size: bool = True


class KeptCheckpoints(NamedTuple):
    """A run's sound checkpoints, oldest first, and its pins, notes and later scores."""

    entries: list[Entry]
    annotations: Annotations


def saved_on_disk(folder: RunFolder, record: RunRecord) -> KeptCheckpoints:
    found = catalog.scan(folder, record.id)
    for problem in (*found.broken.values(), *found.annotations.problems):
        warn(str(problem))
    return KeptCheckpoints(found.entries, found.annotations)


def saved_in_mirror(found: "MirrorView") -> KeptCheckpoints:
    for cause in found.damage.values():
        warn(cause)
    return KeptCheckpoints(found.entries, read_annotations(found))


def _latest(
    folder: RunFolder, saved: KeptCheckpoints, names: list[str], end: int | None
) -> logs.Row:
    """The run's step, and the last value of each metric, whether it was logged or scored later."""
    later = saved.annotations.rows()
    rows: list[logs.Row] = [{**m.metrics, "step": m.step} for _, m in saved.entries]
    rows = [{"step": 0}, *rows, *later]
    known: logs.Row = {}
    for row in sorted(rows, key=lambda row: row["step"]):
        known |= row
    scored = {name for row in later for name in row}
    wanted = [name for name in (*known, *names) if name not in scored and name != "step"]
    logged = logs.last_values(folder, wanted, end)
    step = max(logged.get("step", 0), saved.entries[-1].manifest.step if saved.entries else 0)
    for row in later:  # A later score replaces what was logged at the same step.
        logged |= row if row["step"] >= step else {}
    return known | logged | {"step": step}


def summary(
    name: str,
    folder: RunFolder,
    record: RunRecord,
    saved: KeptCheckpoints,
    names: Sequence[str] = (),
    state: str | None = None,
    unfetched: int = 0,
) -> Report:
    """`unfetched`: how many bytes are missing from the start of a mirrored run's metrics file."""
    values: Values = read_snapshot(folder) or {}
    settings, state = read_settings(values), state or status(folder, record)
    entries = saved.entries
    latest = entries[-1].manifest if entries else None
    is_idle = (
        state == "finished"
        and not record.is_stripped
        and latest
        and any(a.changes for a in record.attempts[latest.attempt :])
    )
    if latest and is_idle:  # It has trained no step with the new values.
        values = without_settings(checkpoint_hparams(latest)) | {
            k: v for k, v in values.items() if k == SETTINGS_KEY
        }
    # What an interrupted attempt logged after its last checkpoint is dropped when it resumes.
    kept = latest.logs.metrics - unfetched if latest else 0
    end = None if state in ("running", "finished") else kept
    metrics = _latest(folder, saved, metrics_among(names, values), end)
    step = metrics.pop("step")
    times = [latest.created.isoformat(timespec="seconds")] if latest else []
    times += [attempt.started for attempt in record.attempts[-1:]]
    return {
        "name": name,
        "path": str(folder.path),
        "entry": record.entry,
        "code": record.code,
        "follows": record.follows,
        "status": state,
        "slurm": None,
        "verdict": verdict_of(record),
        "step": step,
        "epoch": latest.epoch if latest else 0,
        "updated": max(times, default=None),
        "checkpoints": len(entries),
        "hparams": values,
        "metrics": metrics,
        "notes": [
            {"time": note.time.isoformat(timespec="seconds"), "text": note.text}
            for note in saved.annotations.notes
        ],
        **health.summary(folder, record, state, entries),
        "best": record.best or best_of(entries, settings),
    }


def best_of(entries: list[Entry], settings: Settings) -> Report | None:
    if (best := retention.best([entry.manifest for entry in entries], settings)) is None:
        return None
    return {
        "metric": settings.best_metric,
        "mode": settings.best_mode,
        "value": best.metrics[settings.best_metric or ""],
        "step": best.step,
        "metrics": best.metrics,
    }


def current(runs: list[Report], patterns: Sequence[PathLike]) -> list[Report]:
    """Without the runs that a later `NAME.2` among them has superseded, unless they were named."""

    def place(run: Report) -> tuple[str, int]:
        if not (first := run.get("follows")):
            return run["path"], 1
        number = run["path"].rpartition(".")[2]
        return f"{run['path'].rpartition('/')[0]}/{first}", int(number) if number.isdecimal() else 0

    newest, named = dict(sorted(map(place, runs))), {os.fspath(each) for each in patterns}
    left = [run for run in runs if newest[place(run)[0]] > place(run)[1] > 0]
    if hidden := dict.fromkeys(run["name"] for run in left if run["name"] not in named):
        notice(
            f"superseded by a later run of the same command (--all shows them): {listed(hidden)}"
        )
    return [run for run in runs if run["name"] not in hidden]


def add_jobs(runs: Iterable[tuple[Report, RunFolder, RunRecord]]) -> None:
    """Fill in each run's Slurm job. It calls squeue once, and only if a run has used Slurm."""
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
    except RunError:  # The runs are being read on a machine without Slurm.
        return
    for (report, _, _), jobs in zip(candidates, ids, strict=True):
        for job in (job for job in jobs if job in states):
            report["slurm"] = {"job": job, **states[job]._asdict()}
            if report["status"] != "running" and (
                states[job].state == "PENDING" or report["status"] == "new"
            ):
                report["status"] = "queued"


def _unreadable(name: str, path: object, error: Exception) -> Report:
    warn(str(error))
    return {"name": name, "path": str(path), "status": "unreadable"}


def _one_on_disk(
    needs: Needs, run: tuple[str, RunFolder]
) -> tuple[Report, RunFolder, RunRecord] | tuple[Report]:
    name, folder = run
    try:
        record = read_record(folder)
        report = summary(name, folder, record, saved_on_disk(folder, record), needs.names)
        report |= {"size": usage.size_of(folder)} if needs.size else {}
    except (RunError, OSError) as error:
        return (_unreadable(name, folder.path, error),)
    return (report,) if report["status"] == "finished" else (report, folder, record)


def on_disk(runs: Mapping[str, RunFolder], needs: Needs) -> list[Report]:
    found = parallel.mapped(functools.partial(_one_on_disk, needs), runs.items(), len(runs) / 1000)
    add_jobs(each for each in found if len(each) == 3)
    return [each[0] for each in found]


def in_mirror(runs: Mapping[str, "Address"], needs: Needs) -> list[Report]:
    # Imported late, so that listing a disk stays quick.
    from runmgr.mirror import stores, view

    def one(name: str) -> Report:
        try:
            return view.look_at(runs[name], lambda found: _mirrored(name, found, needs))
        except RunError as error:
            return _unreadable(name, runs[name], error)

    return list(stores.in_parallel(one, runs))


def _mirrored(name: str, found: "MirrorView", needs: Needs) -> Report:
    log, unfetched = found.head.logs.get(found.metrics.name, []), 0
    if log and metrics_among(needs.names, read_snapshot(found) or {}):
        found.fetch_log(found.metrics.name, found.metrics)
    else:
        found.fetch_last_rows()
        unfetched = sum(piece.size for piece in log) - found.metrics.stat().st_size
    state = "running" if found.is_live else None
    report = summary(
        name, found, found.known, saved_in_mirror(found), needs.names, state, unfetched
    )
    return report | {"path": str(found)} | ({"size": _mirrored_size(found)} if needs.size else {})


def _mirrored_size(found: "MirrorView") -> int:
    """What the run takes on a disk. The mirror may need less, as it stores equal pieces once."""
    texts = [*found.head.texts.values(), *(index.manifest for index in found.indexes.values())]
    sizes = [len(text.encode(errors="surrogateescape")) for text in texts]
    sizes += [piece.size for log in found.head.logs.values() for piece in log]
    files = [each for entry in found.entries for each in entry.manifest.files.items()]
    shared = {(name, digest) for name, digest in files if is_frozen(name)}
    sizes += [digest.size for name, digest in files if not is_frozen(name)]
    return sum(sizes) + sum(digest.size for _, digest in shared)
