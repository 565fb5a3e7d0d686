"""Which run a script opens: the one that its launcher named, or one named by its command line."""

import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import asdict, replace
from typing import NamedTuple

from runmgr import credentials
from runmgr.config import arguments as words
from runmgr.config import hydra
from runmgr.config.experiment import entry_file, script_entry
from runmgr.config.hparams import SETTINGS_KEY, Values, merge, without_settings
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError
from runmgr.messages import notice
from runmgr.store import provenance, series, snapshot
from runmgr.store.claim import Origin, claimed
from runmgr.store.paths import RunFolder, named_run, runs_root, shown, split_reference
from runmgr.store.record import ScriptRecord, read_record, recorded_entry

# In the environment, so that it reaches the ranks that a script starts by itself.
_VARIABLE = "RUNMGR_LAUNCH"


class Launch(NamedTuple):
    """A script's run, and how the script was started."""

    path: str
    name: str
    entry: str | None  # None for a program that is neither a .py file nor a module.
    script: ScriptRecord
    version: tuple[str | None, bool | None] | None = None  # Of a frozen copy.
    is_rehearsal: bool = False
    first: str | None = None  # These three are as in `Origin`.
    is_named_by_us: bool = False
    is_resume: bool = False

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path, self.name)

    @property
    def allows_changes(self) -> bool:
        return self.script.untried is not None

    @property
    def origin(self) -> Origin:
        """What an attempt records as it begins."""
        added = words.extended(self.script.added, self.script.untried or [])
        script = replace(self.script, added=added, untried=None, has_returned=False, trains_in=None)
        return Origin(self.entry, None, None, self.version, script, *self[-3:])

    def as_variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self._asdict() | {"script": asdict(self.script)})}

    def values(self, given: Values | None, folder: RunFolder) -> Values:
        """The script's hyperparameters, under the settings from the launcher's command line."""
        values = with_settings(stored_values(folder) if given is None else given, self.script)
        source, directory = read_settings(values).warm_start, self.script.directory
        if source and directory != os.getcwd():  # It is read later, from where the script has gone.
            path = os.path.join(directory, source)
            if os.path.exists(path) or os.path.exists(split_reference(path)[0]):
                return merge(values, {SETTINGS_KEY: {"warm_start": path}})
        return values

    def point_to(self, folder: RunFolder) -> None:
        """A batch script knows only the planned run, and has to find the attempts from there."""
        is_only_planned = self.folder.exists() and not read_record(self.folder).attempts
        if is_only_planned and folder.path != self.folder.path:
            assert self.origin.script
            with claimed(self.folder) as claim:
                claim.record.script = replace(self.origin.script, trains_in=str(folder.path))
                claim.write()


def stored_values(folder: RunFolder) -> Values:
    """A run's hyperparameters, less the settings that came from the last command line."""
    record = read_record(folder)
    values = snapshot.settle(folder, record, None, False)[0]
    last = record.script.settings if record.script else {}
    own = {key: each for key, each in (values.get(SETTINGS_KEY) or {}).items() if key not in last}
    return without_settings(values) | ({SETTINGS_KEY: own} if own else {})


def with_settings(values: Values, script: ScriptRecord) -> Values:
    return merge(values, {SETTINGS_KEY: script.settings}) if script.settings else values


@contextmanager
def where_started(script: ScriptRecord) -> Iterator[None]:
    """Relative paths in its arguments and settings mean that directory."""
    if not os.path.isdir(script.directory):
        raise ConfigError(
            f"The script was started in {script.directory}, which does not exist. Launch it again "
            "from where it is now, with the same arguments."
        )
    with chdir(script.directory):
        yield


def announced() -> Launch | None:
    """Set while `launch`, `resume`, `submit` or `rehearse` is running a script."""
    if not (text := os.environ.get(_VARIABLE)):
        return None
    fields = json.loads(text)
    return Launch(**fields | {"script": ScriptRecord(**fields["script"])})


def for_this_process(name: str | None, allow_changes: bool) -> Launch:
    """What `Run()` opens. Under plain `python`, it is the run that `launch` would have named."""
    job = hydra.current_job()
    if launch := announced():
        if job and job.is_one_of_many:
            raise ConfigError(
                "Hydra's --multirun would train all its jobs in one run. Leave the sweep to "
                "runmgr:  --sweep lr=1e-3,3e-4 -- lr={lr}"
            )
        return launch
    main = sys.modules["__main__"]
    if not os.path.isfile(file := getattr(main, "__file__", None) or ""):
        raise ConfigError(
            "Run() takes its name from the script, and here there is none. Give it a folder: "
            'Run("runs/NAME", hparams).'
        )
    directory, arguments = (
        job.directory if job else os.getcwd(),
        credentials.hide_arguments(sys.argv[1:]),
    )
    if job and job.is_one_of_many:
        options = [word for word in arguments if word not in ("-m", "--multirun")]
        arguments = [*words.without_overrides(options), *credentials.hide_arguments(job.overrides)]
    file = os.path.abspath(os.path.join(directory, file))
    module = main.__spec__ and main.__spec__.name.removesuffix(".__main__")
    entry = script_entry(module or file) if file.endswith(".py") else None
    stem = module.rpartition(".")[2] if module else file
    first = named_run(name or words.script_name(stem, arguments), directory / runs_root(None))
    folder = series.latest(first)
    if entry and not name:
        require_same_script(folder, entry)
    if not (name or allow_changes) and (edited := series.edited_since_finishing(folder, entry)):
        folder, finished = series.following(first), folder
        if provenance.launched_ranks()[0] == 0:
            notice(series.why_anew(finished, edited, folder))
    if not allow_changes:
        require_same_arguments(folder, arguments)
    launch = Launch(str(folder.path), folder.name, entry, ScriptRecord(directory, arguments))
    return launch._replace(first=first.path.name, is_named_by_us=not name)


def arguments_of(script: ScriptRecord) -> list[str]:
    return words.extended(words.extended(script.arguments, script.added), script.untried or [])


def require_same_script(folder: RunFolder, entry: str, experiment: str | None = None) -> None:
    """Scripts, or experiments, in two folders may have one name."""
    record = read_record(folder)
    old, new = (entry_file(each or "") for each in (recorded_entry(folder, record), entry))
    is_another = old and new and old.exists() and old.resolve() != new.resolve()
    if old and new and is_another and not snapshot.is_unstarted(folder, record):
        raise ConfigError(
            f"{folder} belongs to another {'experiment' if experiment else 'script'}, "
            f"{shown(old)}. Give this run a name of its own:  "
            f"runmgr launch {shlex.quote(experiment or shown(new))} --name NAME\n"
            f"Or carry that run on with this code:  --name {folder.argument()}"
        )


def require_same_arguments(folder: RunFolder, arguments: list[str]) -> ScriptRecord | None:
    """The hyperparameters may not show all that they do. Returns what the run was started with."""
    record = read_record(folder)
    if not (script := record.script) or snapshot.is_unstarted(folder, record):
        return None
    known = script.arguments, words.extended(script.arguments, script.added)
    if words.essence(arguments) not in map(words.essence, known):
        raise ConfigError(
            f"{folder} was started with other arguments:\n"
            f"  then:  {shlex.join(known[1])}\n  now:   {shlex.join(arguments)}\n"
            f"Carry it on, with more arguments if you like:  runmgr resume {folder.argument()} -- "
            "ARGUMENTS\nOr start another run, with another --name."
        )
    return script
