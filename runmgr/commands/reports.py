"""`ls`, `history` and `show`, as data. None of them imports torch."""

import itertools
from dataclasses import asdict
from typing import TYPE_CHECKING

from runmgr.commands.fields import Report
from runmgr.commands.listing import Names, listing
from runmgr.commands.summaries import (
    KeptCheckpoints,
    add_jobs,
    saved_in_mirror,
    saved_on_disk,
    summary,
)
from runmgr.config.settings import read_settings
from runmgr.store import health, logs, own_files, retention, usage
from runmgr.store.paths import PathLike, RunFolder, existing_run, find_run
from runmgr.store.record import read_record, status
from runmgr.store.snapshot import read_snapshot

if TYPE_CHECKING:
    from runmgr.mirror.view import MirrorView


def is_under_way(folder: RunFolder) -> bool:
    record = read_record(folder)
    report = {"status": status(folder, record), "slurm": None}
    add_jobs([(report, folder, record)])
    return report["status"] == "running" or report["slurm"] is not None


def ls(
    url: PathLike | None = None,
    *patterns: PathLike,
    where: Names = (),
    columns: Names = (),
    mean_over: Names = (),
    sort: str | None = None,
    reverse: bool = False,
    all: bool = False,
    root: PathLike | None = None,
) -> list[Report]:
    """What `ls --json` prints: one dict for each run, or with `mean_over` for each group of runs.

    Each positional argument is a pattern of names, a path, or the URL of a mirror. With none,
    it lists every run under the root. `all` adds those that a later `NAME.2` has superseded.
    """
    patterns = patterns if url is None else (url, *patterns)
    return listing(patterns, where, columns, mean_over, sort, reverse, root, all).as_data()


def history(run: PathLike, *, root: PathLike | None = None) -> list[Report]:
    """A run's checkpoints, oldest first. `run` may be the URL of one in a mirror."""
    if not existing_run(run, root):
        from runmgr.mirror import address, view

        if address.is_mirrored(run):
            return view.look_at(address.parse(run), _mirrored_history)
    folder = find_run(run, root)
    return _history(folder, saved_on_disk(folder, read_record(folder)))


def _mirrored_history(found: "MirrorView") -> list[Report]:
    rows = _history(found, saved_in_mirror(found))
    return [row | {"path": f"{found}@{row['step']}"} for row in rows]


def _history(folder: RunFolder, saved: KeptCheckpoints) -> list[Report]:
    entries, annotations = saved
    settings = read_settings(read_snapshot(folder) or {})
    best = retention.best([entry.manifest for entry in entries], settings)
    return [
        {
            "path": str(entry.path),
            "step": entry.manifest.step,
            "epoch": entry.manifest.epoch,
            "created": entry.manifest.created.isoformat(),
            "metrics": entry.manifest.metrics,
            "scored_later": list(annotations.scores.get(entry.path.name, ())),
            "size": entry.manifest.size,
            "latest": entry is entries[-1],
            "best": entry.manifest is best,
            "pinned": entry.path.name in annotations.pins,
            "not_finite": entry.manifest.not_finite
            and health.divergence(folder, entries[: index + 1]),
        }
        for index, entry in enumerate(entries)
    ]


def show(run: PathLike, *, root: PathLike | None = None) -> Report:
    """A run's summary, lineage, attempts and curves."""
    folder = find_run(run, root)
    record = read_record(folder)
    entries, annotations = saved = saved_on_disk(folder, record)
    report = summary(folder.path.name, folder, record, saved)
    add_jobs([(report, folder, record)])

    attempts = [asdict(attempt) for attempt in record.attempts]
    # A killed attempt recorded no end. Its successor or its checkpoints tell how far it got.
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

    curves = logs.read_curves(folder, annotations.rows())
    scored = dict.fromkeys(name for scores in annotations.scores.values() for name in scores)
    return report | {
        "size": usage.size_of(folder),
        "pinned": [manifest.step for path, manifest in entries if path.name in annotations.pins],
        "scored_later": list(scored),
        "files": {name: each.st_size for name, each in own_files.listing(folder, record).items()},
        "lineage": record.lineage,
        "attempts": attempts,
        "pending_changes": record.pending_changes,
        "seconds": seconds,
        "checkpoint_share": blocked / seconds if seconds else None,
        "curves": {name: {"steps": x, "values": y} for name, (x, y) in curves.items()},
    }
