"""`fork`: a new run that carries on from any checkpoint."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runmgr import credentials
from runmgr.checkpoint import find_checkpoint
from runmgr.commands.plans import continued
from runmgr.config import overrides as overriding
from runmgr.config import yaml_io
from runmgr.config.experiment import absolute_entry
from runmgr.config.hparams import Values, diff, plain
from runmgr.config.settings import read_settings
from runmgr.messages import failing_to, notice
from runmgr.run import Run
from runmgr.store import catalog, commit, files, logs
from runmgr.store.annotations import Annotations, read_annotations
from runmgr.store.creation import creating
from runmgr.store.launcher import with_settings
from runmgr.store.manifest import Manifest, check_digest, read_manifest
from runmgr.store.paths import PathLike, RunFolder, named_run, shown
from runmgr.store.record import RunRecord, now, read_record, recorded_entry, recorded_script
from runmgr.store.snapshot import checkpoint_hparams, read_snapshot, write_snapshot


def fork(
    checkpoint: PathLike, overrides: Sequence[str] = (), *, name: str, root: PathLike | None = None
) -> Run:
    """Copy a checkpoint, and the logs up to it, into a new run. `resume` then trains that."""
    source, folder = find_checkpoint(checkpoint, root), named_run(name, root)
    with failing_to(f"read {shown(source.path)}"):
        manifest = read_manifest(source.path)  # As it was saved, without the later scores.
    parent = RunFolder(source.path.parent.parent)
    parent_record = read_record(parent)
    is_in_parent = parent_record.id == manifest.run  # Else it has been copied out of its run.
    saved = checkpoint_hparams(manifest)
    present = (is_in_parent and read_snapshot(parent)) or saved
    before = _inherited(parent, parent_record, manifest, present) if is_in_parent else saved
    # A script's hyperparameters come from its arguments, so the overrides are more of those.
    script = recorded_script(parent, parent_record) if is_in_parent else None
    script = script and continued(replace(script, untried=None, has_returned=False), overrides)
    values = with_settings(before, script) if script else overriding.apply(before, overrides)
    values, entry = credentials.hide_values(values), read_settings(values).entry

    with creating(folder) as (draft, record):
        staging = draft.checkpoints / files.scratch_name()
        contents = ((each, files.read_pieces(source.path / each)) for each in manifest.files)
        for each, digest in commit.stage(staging, contents).items():
            check_digest(source.path, each, manifest, digest)
        copy = manifest._replace(
            run=record.id or "", attempt=0, seconds=0.0, blocked=0.0, is_interim=False
        )
        copy = commit.commit(draft, staging, copy, files.unfenced).manifest
        write_snapshot(draft, values)
        if is_in_parent:
            logs.copy_logs(parent, draft, manifest.logs)
            _copy_later_scores(parent, manifest, draft, copy.name)
            if parent.code.is_dir():
                shutil.copytree(parent.code, draft.code, symlinks=True)
            for log in filter(Path.exists, (parent.code_log, parent.progress)):
                files.make_folder(draft.logs)
                shutil.copyfile(log, draft.logs / log.name)
            if parent.tokenizer.is_dir():
                shutil.copytree(parent.tokenizer, draft.tokenizer)
            saver = parent_record.attempts[manifest.attempt - 1 : manifest.attempt]
            maker = saver[0] if saver else parent_record
            record.code, record.environment = maker.code, maker.environment
            record.lineage, record.texts = parent_record.lineage, parent_record.texts
            record.set_entry(recorded_entry(parent, parent_record), folder)
            record.script = script
        if entry and entry != read_settings(before).entry:
            record.set_entry(absolute_entry(entry, Path()), folder)
        record.pending_changes = [
            change.as_json() | {"step": source.step} for change in diff(saved, values)
        ]
        origin = {"kind": "fork", "source": str(source.path), "run": parent.path.name}
        record.lineage.append(
            origin | {"step": source.step, "time": now(), "hparams": yaml_io.dump(values)}
        )

    overridden = {change.key for change in diff(before, values)}
    for verb, changes in (("keeps", diff(saved, before)), ("leaves out", diff(before, present))):
        if told := [str(change) for change in changes if change.key not in overridden]:
            what = f"what {parent} changed after step {source.step}"
            notice(f"{folder} {verb} {what}: {'; '.join(told)}")
    return Run(folder.path)


def _copy_later_scores(parent: RunFolder, source: Manifest, draft: RunFolder, name: str) -> None:
    """They are part of the curves. Pins and notes are about the parent, and stay with it."""
    own = Annotations(draft)
    own.write(
        own.line(
            "scores", checkpoint=name if each == source.name else each, step=step, metrics=scores
        )
        for each, step, scores in read_annotations(parent).scores_until(source.step)
    )


def _inherited(parent: RunFolder, record: RunRecord, manifest: Manifest, present: Values) -> Values:
    """The hyperparameters that a fork of this checkpoint starts from, before its overrides."""
    latest = catalog.scan(parent, record.id).entries[-1:]
    if latest and latest[0].manifest.name == manifest.name:
        return present  # What `resume` would go on with, though no checkpoint may have it yet.
    if manifest.attempt == 0 and record.lineage and "hparams" in record.lineage[-1]:
        # The parent was itself forked here, so this manifest has the grandparent's values.
        return plain(yaml_io.parse(record.lineage[-1]["hparams"], "run.json")[0])
    return checkpoint_hparams(manifest)
