"""`hparams.yaml`, and what happens when a run is given other hyperparameters."""

import os
import shlex

from runmgr import credentials
from runmgr.config import yaml_io
from runmgr.config.hparams import ABSENT, SETTINGS_KEY, Change, Values, diff, plain
from runmgr.config.settings import read_settings, require_best_mode
from runmgr.errors import ConfigError
from runmgr.messages import warn
from runmgr.store import catalog, files, provenance
from runmgr.store.manifest import Manifest
from runmgr.store.paths import RunFolder
from runmgr.store.record import RunRecord

_LASTING = "keep_", "best_", "mirror"


def read_snapshot(folder: RunFolder) -> Values | None:
    if not os.path.exists(folder.hparams):
        return None
    values, places = yaml_io.read_mapping(folder.hparams)
    read_settings(values, places)
    return values


def write_snapshot(folder: RunFolder, values: Values, fence: files.Fence = files.unfenced) -> None:
    files.replace_text(folder.hparams, yaml_io.dump(credentials.hide_values(values)), fence)


def checkpoint_hparams(manifest: Manifest) -> Values:
    values = plain(yaml_io.parse(manifest.hparams, manifest.name)[0])
    return values if isinstance(values, dict) else {}


def settle(
    folder: RunFolder, record: RunRecord, given: Values | None, allow_changes: bool
) -> tuple[Values, list[Change]]:
    """The hyperparameters to go on with, and how they differ from the snapshot. Writes nothing."""
    snapshot, given = map(credentials.hide_values, (read_snapshot(folder), given))
    if snapshot is None and (entries := catalog.scan(folder, record.id).entries):
        snapshot = checkpoint_hparams(entries[-1].manifest)
    if given is not None and _best_of(given) != _best_of(snapshot or {}):
        require_best_mode(with_lasting_settings(snapshot or {}, given))
    if snapshot is None or given is None:
        return snapshot or given or {}, []
    if record.script and not (record.attempts or record.lineage):
        # Planned, so only the settings were known.
        return with_lasting_settings(snapshot, given), []
    changes = diff(snapshot, given)
    # A script goes by its own values, whichever the run keeps.
    if provenance.is_restart() and not allow_changes and not record.script:
        if changes:
            warn(
                f"{_differences(folder, changes)}\nThe job was restarted, so it keeps the old ones."
            )
        return snapshot, []
    if changes and not allow_changes and not is_unstarted(folder, record):
        raise ConfigError(_refusal(folder, record, changes))
    return with_lasting_settings(snapshot, given), changes


def _best_of(values: Values) -> str | None:
    return read_settings(values).best_metric


def with_lasting_settings(snapshot: Values, values: Values) -> Values:
    """These stay until they are changed: merely leaving out `keep_last: all` must not prune."""
    before = snapshot.get(SETTINGS_KEY) or {}
    settings = {key: value for key, value in before.items() if key.startswith(_LASTING)}
    if read_settings(snapshot).mirror == "off":
        del settings["mirror"]
    if _best_of(snapshot) and _best_of(values) not in (None, _best_of(snapshot)):
        settings.pop("best_mode", None)  # It was the other metric's.
    settings |= values.get(SETTINGS_KEY) or {}
    return values | {SETTINGS_KEY: settings} if settings else values


def is_unstarted(folder: RunFolder, record: RunRecord) -> bool:
    """Whether there is no training for other values to clash with."""
    if not record.attempts:
        if record.lineage:
            return record.lineage[-1]["kind"] == "import" and not folder.job.exists()
        return record.id is not None and not folder.job.exists()
    return record.attempts[-1].ending == "failed" and not catalog.has_checkpoints(folder)


def _differences(folder: RunFolder, changes: list[Change]) -> str:
    lines = "".join(f"\n  {change}" for change in changes)
    return f"{folder} was started with other hyperparameters:{lines}"


def _refusal(folder: RunFolder, record: RunRecord, changes: list[Change]) -> str:
    if record.script:
        return (
            f"{_differences(folder, changes)}\n"
            f"Carry on with the new values:  runmgr resume {folder.argument()} -- ARGUMENTS\n"
            "                          or:  Run(hparams=..., allow_changes=True)\n"
            "Or start another run:          runmgr launch SCRIPT --name NAME -- ARGUMENTS\n"
            "If a value is new at every start, as a port may be, give its earlier one among the "
            "ARGUMENTS of resume, or leave it out of hparams."
        )
    if not record.command:
        return (
            f"{_differences(folder, changes)}\n"
            "Carry on with the new values:  Run(path, hparams, allow_changes=True)\n"
            "Or start another run, in another folder."
        )
    overrides = [
        f"{'+' if old is ABSENT else ''}{key}={yaml_io.dump_inline(new)}"
        for key, old, new in changes
        if new is not ABSENT
    ]
    resume = f"runmgr resume {folder.argument()} {shlex.join(overrides)}".rstrip()
    return (
        f"{_differences(folder, changes)}\n"
        f"Carry on with the new value:  {resume}\n"
        f"Or start another run:         runmgr launch {shlex.join(record.command)} --name NAME"
    )
