"""`fork`: a new run that carries on from any checkpoint."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from runmgr.checkpoint import find_checkpoint
from runmgr.commands.entry import recorded_entry
from runmgr.config import overrides as overriding
from runmgr.config.experiment import absolute_entry
from runmgr.config.hparams import diff
from runmgr.config.settings import read_settings
from runmgr.run import Run
from runmgr.store import commit, files, logs
from runmgr.store.creation import creating
from runmgr.store.manifest import check_digest
from runmgr.store.paths import PathLike, RunFolder, named_run
from runmgr.store.record import now, read_record
from runmgr.store.snapshot import checkpoint_hparams, write_snapshot


def fork(
    checkpoint: PathLike, overrides: Sequence[str] = (), *, name: str, root: PathLike | None = None
) -> Run:
    """Copy a checkpoint, and the logs up to it, into a new run. `resume` then trains that."""
    source, folder = find_checkpoint(checkpoint, root), named_run(name, root)
    manifest, parent = source._manifest, RunFolder(source.path.parent.parent)
    before = checkpoint_hparams(manifest)
    values = overriding.apply(before, overrides)
    entry = read_settings(values).entry
    parent_record = read_record(parent)
    is_in_parent = parent_record.id == manifest.run  # Else it has been copied out of its run.

    with creating(folder) as (draft, record):
        staging = draft.checkpoints / files.scratch_name()
        contents = ((each, files.read_pieces(source.path / each)) for each in manifest.files)
        for each, digest in commit.stage(staging, contents).items():
            check_digest(source.path, each, manifest, digest)
        copy = manifest._replace(run=record.id or "", attempt=0, seconds=0.0, blocked=0.0)
        commit.commit(draft, staging, copy, files.unfenced)
        write_snapshot(draft, values)
        if is_in_parent:
            logs.copy_logs(parent, draft, manifest.logs)
            if parent.code.is_dir():
                shutil.copytree(parent.code, draft.code, symlinks=True)
            record.lineage = parent_record.lineage
            record.set_entry(recorded_entry(parent, parent_record), folder)
        if entry and entry != read_settings(before).entry:
            record.set_entry(absolute_entry(entry, Path()), folder)
        record.pending_changes = [
            change.as_json() | {"step": source.step} for change in diff(before, values)
        ]
        origin = {"kind": "fork", "source": str(source.path), "run": parent.path.name}
        record.lineage.append(origin | {"step": source.step, "time": now()})
    return Run(folder.path)
