"""From a command line to the runs that it means. Nothing here writes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runmgr.checkpoint import Checkpoint
from runmgr.config import experiment as experiments
from runmgr.config import overrides as overriding
from runmgr.config import yaml_io
from runmgr.config.hparams import SETTINGS_KEY, Values, diff, without_settings
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError, DamagedCheckpointError, RunError
from runmgr.messages import notice, warn
from runmgr.store import catalog, provenance, snapshot
from runmgr.store.claim import Origin
from runmgr.store.paths import PathLike, RunFolder, all_runs, find_run, named_run
from runmgr.store.record import read_record, recorded_entry, status


class Plan(NamedTuple):
    folder: RunFolder
    values: Values | None  # None: as the snapshot has them.
    origin: Origin
    allow_changes: bool = False

    @property
    def entry(self) -> str:
        assert self.origin.entry
        return self.origin.entry

    def settled(self) -> tuple[Values, bool]:
        """The hyperparameters that it would run with, and whether they are new to the run."""
        record = read_record(self.folder)
        values, changes = snapshot.settle(self.folder, record, self.values, self.allow_changes)
        return values, bool(changes)

    def is_finished(self) -> bool:
        """Unless something has changed, or its last checkpoint has been damaged or removed."""
        record = read_record(self.folder)
        if self.settled()[1] or status(self.folder, record) != "finished":
            return False
        found = catalog.scan(self.folder, record.id)
        if not found.entries:
            return not found.broken
        try:
            (latest := Checkpoint(*found.entries[-1])).verify()
        except DamagedCheckpointError:
            return False
        return latest.step >= (record.attempts[-1].last_step or 0)


def plan_launch(
    experiment: PathLike,
    overrides: Sequence[str],
    name: str | None,
    sweep: Sequence[str],
    root: PathLike | None,
) -> list[Plan]:
    plans: dict[Path, Plan] = {}
    for combination in overriding.combinations(sweep):
        command = [os.fspath(experiment), *overrides, *combination]
        plan = _restarted(command, name, root) or _launched(command, combination, name, root)
        plans.setdefault(plan.folder.path, plan)
    return list(plans.values())


def _launched(
    command: list[str], combination: list[str], name: str | None, root: PathLike | None
) -> Plan:
    experiment = experiments.load(experiments.find(command[0]), command[1:])
    folder = named_run(experiments.run_name(experiment, command[1:], combination, name), root)
    values = experiment.values
    record, current = read_record(folder), snapshot.read_snapshot(folder)
    is_as_launched = record.launched and not diff(
        yaml_io.parse(record.launched, "run.json")[0], values
    )
    if is_as_launched and current and (changes := diff(values, current)):
        notice(f"{folder} keeps what `resume` changed: {'; '.join(map(str, changes))}")
        values = without_settings(current) | {k: v for k, v in values.items() if k == SETTINGS_KEY}
    return Plan(folder, values, Origin(experiment.entry, command, experiment.values))


def _restarted(command: list[str], name: str | None, root: PathLike | None) -> Plan | None:
    """A requeued job finds its run by job id: by now the YAML may be broken, or name another."""
    if not (provenance.is_restart() and (job := provenance.job_id())):
        return None
    for folder in [named_run(name, root)] if name else all_runs(root).values():
        try:
            record = read_record(folder)
        except RunError:
            continue
        if record.command == command and any(attempt.job == job for attempt in record.attempts):
            try:
                values = experiments.load(experiments.find(command[0]), command[1:]).values
            except ConfigError as error:
                warn(f"{error}\nThe job was restarted, so it goes on from {folder}/hparams.yaml.")
                values = None
            return Plan(folder, values, Origin(recorded_entry(folder, record)))
    return None


def plan_resume(run: PathLike, overrides: Sequence[str], root: PathLike | None) -> Plan:
    folder = find_run(run, root)
    record = read_record(folder)
    before, _ = snapshot.settle(folder, record, None, False)
    values = overriding.apply(before, overrides)
    entry = recorded_entry(folder, record)
    if (named := read_settings(values).entry) and (
        named != read_settings(before).entry or not entry
    ):
        entry = experiments.absolute_entry(named, Path())
    if not entry:
        raise ConfigError(
            f"{folder} was not made by `runmgr launch`, so its code is not known. Run its script "
            f"again, or name the code: runmgr resume {folder.argument()} runmgr.entry=FILE.py:main"
        )
    return Plan(folder, values if overrides else None, Origin(entry), allow_changes=bool(overrides))
