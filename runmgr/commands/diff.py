"""`diff`: how two runs, or two checkpoints, differ."""

from typing import Any

from runmgr.checkpoint import Checkpoint, find_checkpoint, names_checkpoint
from runmgr.config import hparams
from runmgr.config.hparams import Values
from runmgr.store import logs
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
    }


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
    if names_checkpoint(a, root) or names_checkpoint(b, root):
        first, second = find_checkpoint(a, root), find_checkpoint(b, root)
        old, new, tensors = _of_checkpoint(first), _of_checkpoint(second), _tensors(first, second)
    else:
        old, new = _of_run(find_run(a, root)), _of_run(find_run(b, root))
    changes = {
        part: [each.as_json() for each in hparams.diff(old[part], new[part])] for part in old
    }
    return {**changes, "tensors": tensors}
