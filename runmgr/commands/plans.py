"""From a command line to the runs that it means. Nothing here changes a run."""

import enum
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runmgr import credentials
from runmgr.adopting import environment
from runmgr.checkpoint import Checkpoint
from runmgr.config import arguments, yaml_io
from runmgr.config import experiment as experiments
from runmgr.config import overrides as overriding
from runmgr.config.hparams import SETTINGS_KEY, Values, diff, merge, without_settings
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError, DamagedCheckpointError, RunError
from runmgr.messages import listed, notice, warn
from runmgr.mirror.joining import fetch_missing
from runmgr.store import catalog, launcher, provenance, series, snapshot
from runmgr.store.claim import Origin
from runmgr.store.launcher import arguments_of
from runmgr.store.paths import PathLike, RunFolder, all_runs, find_run, named_run
from runmgr.store.record import (
    ScriptRecord,
    read_record,
    recorded_entry,
    recorded_script,
    status,
    trained_in,
)


class LaunchPlan(NamedTuple):
    folder: RunFolder
    values: Values | None  # None means the values in the run's snapshot.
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
        """Whether the run is finished, with nothing changed and its last checkpoint intact."""
        if script := self.origin.script:
            last = read_record(self.folder).script
            if not (last and last.has_returned):
                return False
            if arguments.essence(arguments_of(last)) != arguments.essence(arguments_of(script)):
                return False
        return not self.settled()[1] and _is_finished(trained_in(self.folder))

    def with_settings(self, settings: Values) -> "LaunchPlan":
        values = self.settled()[0] if self.values is None else self.values
        values = merge(values, {SETTINGS_KEY: settings}) if settings else values
        read_settings(values)
        if script := self.origin.script:
            script = replace(script, settings=merge(script.settings, settings))
        return self._replace(values=values, origin=self.origin._replace(script=script))


def _is_finished(folder: RunFolder) -> bool:
    record = read_record(folder)
    if status(folder, record) != "finished":
        return False
    found = catalog.scan(folder, record.id)
    if record.is_stripped or not found.entries:
        return not found.broken
    try:
        (latest := Checkpoint(*found.entries[-1])).verify()
    except DamagedCheckpointError:
        return False
    return latest.step >= (record.attempts[-1].last_step or 0)


class Anew(enum.Enum):
    """What the user has said about runs that exist."""

    IF_EDITED = enum.auto()
    AGAIN = enum.auto()  # Train them from the start.
    KEEP = enum.auto()  # Leave those that have finished with other code.

    @classmethod
    def of(cls, again: bool, keep: bool) -> "Anew":
        if again and keep:
            raise ConfigError("--again and --keep contradict each other.")
        return cls.AGAIN if again else cls.KEEP if keep else cls.IF_EDITED


class _Chooser(NamedTuple):
    """From the name that a command gives to the run that it means."""

    anew: Anew
    is_named: bool  # By the user.
    is_sweep: bool

    def choose(
        self, first: RunFolder, entry: str, experiment: str | None
    ) -> tuple[RunFolder, Origin]:
        origin = Origin(
            entry, first=first.path.name, is_named_by_us=not (self.is_named or self.is_sweep)
        )
        folder = series.latest(first)
        if not self.is_named:
            launcher.require_same_script(folder, entry, experiment)
        if self.anew is Anew.AGAIN and not provenance.is_restart():
            has_begun = read_record(trained_in(folder)).attempts
            return series.following(first) if has_begun else folder, origin
        if self.anew is Anew.KEEP or provenance.is_restart():
            return folder, origin._replace(is_resume=True)
        edited = series.edited_since_finishing(folder, entry)
        if edited:
            what = listed(edited)
        elif variables := environment.changes_since_finishing(folder):
            what = f"the environment ({listed(variables)})"
        else:
            return folder, origin
        # A variable may be the machine's, so that alone begins no training.
        if not (edited and origin.is_named_by_us) or trained_in(folder).path != folder.path:
            raise series.refusal(
                trained_in(folder),
                f"{what} changed",
                ("Train from the start, in a new run", "add --again"),
                *[("Leave the runs that have finished", "add --keep")] * self.is_sweep,
                ("Go on with this code", f"{series.resume_command(folder)} OVERRIDES"),
            )
        if provenance.launched_ranks()[0] == 0:
            notice(series.why_anew(folder, edited, series.following(first)))
        return series.following(first), origin


def plan_launch(
    experiment: PathLike,
    overrides: Sequence[str],
    name: str | None,
    sweep: Sequence[str],
    root: PathLike | None,
    anew: Anew = Anew.IF_EDITED,
) -> list[LaunchPlan]:
    plans: dict[Path, LaunchPlan] = {}
    chooser = _Chooser(anew, name is not None, bool(sweep))
    if experiments.is_script(experiment):
        for pairs, filled in arguments.swept(overrides, sweep):
            plan = _launched_script(experiment, filled, pairs, name, root, chooser)
            if plans.setdefault(plan.folder.path, plan).origin != plan.origin:
                raise ConfigError(
                    f"Two runs of this sweep would share {plan.folder}. Give a --name."
                )
        return list(plans.values())
    for combination in overriding.combinations(sweep):
        command = credentials.hide_arguments([os.fspath(experiment), *overrides, *combination])
        plan = _restarted(command, name, root) or _launched(
            command, combination, name, root, chooser
        )
        plans.setdefault(plan.folder.path, plan)
    return list(plans.values())


def _launched(
    command: list[str],
    combination: list[str],
    name: str | None,
    root: PathLike | None,
    chooser: _Chooser,
) -> LaunchPlan:
    experiment = experiments.load(experiments.find(command[0]), command[1:])
    first = named_run(experiments.run_name(experiment, command[1:], combination, name), root)
    values = credentials.hide_values(experiment.values)
    is_named = chooser.is_named or read_settings(values).name is not None
    folder, origin = chooser._replace(is_named=is_named).choose(first, experiment.entry, command[0])
    origin = origin._replace(command=command, launched=values)
    record, current = read_record(folder), snapshot.read_snapshot(folder)
    is_as_launched = record.launched and not diff(
        yaml_io.parse(record.launched, "run.json")[0], values
    )
    if is_as_launched and current and (changes := diff(values, current)):
        notice(f"{folder} keeps what `resume` changed: {'; '.join(map(str, changes))}")
        values = without_settings(current) | {k: v for k, v in values.items() if k == SETTINGS_KEY}
    return LaunchPlan(folder, values, origin)


def _launched_script(
    file: PathLike,
    words: list[str],
    pairs: list[str],
    name: str | None,
    root: PathLike | None,
    chooser: _Chooser,
) -> LaunchPlan:
    entry, script = new_script(file, words)
    name = read_settings({SETTINGS_KEY: script.settings}).name if name is None else name
    own = (
        arguments.script_name(file, script.arguments)
        if name is None
        else name + arguments.label(pairs)
    )
    chooser = chooser._replace(is_named=name is not None)
    folder, origin = chooser.choose(named_run(own, root), entry, None)
    return script_plan(folder, origin, script)


def new_script(file: PathLike, words: Sequence[str]) -> tuple[str, ScriptRecord]:
    """The script's entry, and a record of how it is called from the current folder."""
    settings, given = arguments.split_settings(credentials.hide_arguments(words))
    script = ScriptRecord(os.getcwd(), given, settings=_script_settings({}, settings))
    return experiments.script_entry(os.path.abspath(file)), script


def continued(script: ScriptRecord, words: Sequence[str]) -> ScriptRecord:
    """The script's record with the settings and arguments in `words` added.

    New arguments replace any that were added earlier but that the script never accepted.
    """
    settings, more = arguments.split_settings(credentials.hide_arguments(words))
    script = replace(script, settings=_script_settings(script.settings, settings))
    if not arguments.essence(more):  # At most a credential, which is given anew.
        is_known = {*more} <= {*script.arguments, *script.added}
        return script if is_known else replace(script, added=arguments.extended(script.added, more))
    return replace(script, untried=None if script.added[-len(more) :] == more else more)


def _script_settings(before: Values, overrides: Sequence[str]) -> Values:
    values = overriding.apply({SETTINGS_KEY: before}, overrides)
    settings = read_settings(values)
    if settings.entry or settings.base:
        raise ConfigError("runmgr.entry and runmgr.base are for experiments, and not for scripts.")
    return values[SETTINGS_KEY]


def script_plan(folder: RunFolder, origin: Origin, script: ScriptRecord) -> LaunchPlan:
    """The plan for a script.

    It keeps the stored hyperparameters, as new ones show only at run time.
    """
    last = launcher.require_same_arguments(folder, script.arguments)
    if last and last.added != script.added:
        if arguments.essence(script.arguments) == arguments.essence(last.arguments):
            notice(f"{folder} keeps what `resume` added: {shlex.join(last.added)}")
            script = replace(script, added=last.added)
        else:  # The command already includes the added arguments.
            script = replace(script, arguments=last.arguments, added=last.added)
    values = launcher.with_settings(launcher.stored_values(folder), script)
    return LaunchPlan(folder, values, origin._replace(script=script))


def _restarted(command: list[str], name: str | None, root: PathLike | None) -> LaunchPlan | None:
    """The plan of a requeued job, which finds its run by the job's id.

    The YAML cannot be relied on: by now it may be broken, or name another run.
    """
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
                warn(
                    f"{error}\nThe job was restarted, so it goes on with the values in "
                    f"{folder}/hparams.yaml."
                )
                values = None
            return LaunchPlan(
                folder, values, Origin(recorded_entry(folder, record), is_resume=True)
            )
    return None


def plan_resume(run: PathLike, overrides: Sequence[str], root: PathLike | None) -> LaunchPlan:
    fetch_missing(run, root)
    folder = find_run(run, root)
    record = read_record(folder)
    entry = recorded_entry(folder, record)
    if entry and (script := recorded_script(folder, record)):
        return script_plan(folder, Origin(entry, is_resume=True), continued(script, overrides))
    before, _ = snapshot.settle(folder, record, None, False)
    values = overriding.apply(before, overrides)
    if (named := read_settings(values).entry) and (
        named != read_settings(before).entry or not entry
    ):
        entry = experiments.absolute_entry(named, Path())
    if not entry:
        raise ConfigError(
            f"{folder} was not made by `runmgr launch`, so its code is not known. Run its script "
            f"again, or name the code: runmgr resume {folder.argument()} runmgr.entry=FILE.py:main"
        )
    return LaunchPlan(
        folder,
        values if overrides else None,
        Origin(entry, is_resume=True),
        allow_changes=bool(overrides),
    )
