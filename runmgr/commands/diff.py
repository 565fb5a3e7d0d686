"""`diff`: how two runs, or two checkpoints, differ."""

import difflib
from typing import Any

from runmgr.checkpoint import Checkpoint, find_checkpoint, names_checkpoint
from runmgr.config import hparams
from runmgr.config.hparams import Values
from runmgr.store import code, logs
from runmgr.store.paths import PathLike, RunFolder, find_run
from runmgr.store.record import read_record
from runmgr.store.snapshot import checkpoint_hparams, read_snapshot

Facts = dict[str, Values]


def _code(folder: RunFolder, attempt: int | None) -> Values:
    attempts = read_record(folder).attempts[:attempt]
    if not attempts:
        return {}
    return {
        "commit": attempts[-1].git_commit,
        "dirty": attempts[-1].git_dirty,
        **attempts[-1].versions,
        **{f"${k}": v for k, v in attempts[-1].environment.items() if v is not None},
    }


def _version(folder: RunFolder, attempt: int | None) -> tuple[code.StoredCode, code.Version]:
    record, stored = read_record(folder), code.StoredCode(folder)
    attempts = record.attempts[:attempt]
    name = attempts[-1].code if attempts and (attempt or not record.code) else record.code
    return stored, stored.versions.get(name or "", {})


def _edits(
    a: tuple[RunFolder, int | None], b: tuple[RunFolder, int | None]
) -> list[dict[str, Any]]:
    (ours, one), (theirs, other) = _version(*a), _version(*b)
    apart = sorted(one.keys() ^ other.keys()) if one and other else []
    found = []
    for name in [*code.differing(ours, one, theirs, other), *apart]:
        old, new = one.get(name), other.get(name)
        then, now = ((text or "").splitlines() for text in (ours.text(old), theirs.text(new)))
        patch = list(difflib.unified_diff(then, now, n=1, lineterm=""))[2:] if old and new else []
        sides = {side: each[:8] for side, each in (("old", old), ("new", new)) if each}
        found.append({"key": name, **sides, "patch": patch})
    return found


def _of_run(folder: RunFolder) -> Facts:
    metrics: Values = {}
    for row in logs.read_rows(folder):
        metrics.update(row)
    return {"hparams": read_snapshot(folder) or {}, "code": _code(folder, None), "metrics": metrics}


def _of_checkpoint(checkpoint: Checkpoint) -> Facts:
    manifest = checkpoint._manifest
    return {
        "hparams": checkpoint_hparams(manifest),
        "code": _code(RunFolder(checkpoint.path.parent.parent), manifest.attempt),
        "metrics": {"step": manifest.step, **manifest.metrics},
    }


def _tensors(a: Checkpoint, b: Checkpoint) -> dict[str, Any]:
    from runmgr.objects.compare import difference, tensors_in

    differing, total = [], 0
    for name in a._manifest.objects | b._manifest.objects:
        ours, theirs = (
            dict(tensors_in(each.load(name), name)) if name in each._manifest.objects else {}
            for each in (a, b)
        )
        for key in ours | theirs:
            total += 1
            if (found := difference(ours.get(key), theirs.get(key))) is not None:
                differing.append({"key": key, **found})
    return {"compared": total, "differing": differing}


def diff(a: PathLike, b: PathLike, *, root: PathLike | None = None) -> dict[str, Any]:
    """Hyperparameters, code and metrics; and the tensors, if either names a checkpoint."""
    tensors = None
    sources: list[tuple[RunFolder, int | None]]
    if names_checkpoint(a, root) or names_checkpoint(b, root):
        first, second = find_checkpoint(a, root), find_checkpoint(b, root)
        old, new, tensors = _of_checkpoint(first), _of_checkpoint(second), _tensors(first, second)
        sources = [(RunFolder(c.path.parent.parent), c._manifest.attempt) for c in (first, second)]
    else:
        sources = [(find_run(each, root), None) for each in (a, b)]
        old, new = (_of_run(folder) for folder, _ in sources)
    changes = {
        part: [each.as_json() for each in hparams.diff(old[part], new[part])] for part in old
    }
    changes["code"] += _edits(*sources)
    return {**changes, "tensors": tensors}
