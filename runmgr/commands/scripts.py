"""Running a script that has its own command line, as `python SCRIPT ARGUMENTS` would."""

import contextlib
import importlib.util
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from runmgr import credentials
from runmgr.adopting.script import run_as_main
from runmgr.cluster import retries
from runmgr.commands.entry import search_path
from runmgr.commands.plans import LaunchPlan
from runmgr.config import hydra
from runmgr.config.experiment import entry_file
from runmgr.errors import ConfigError, RunBusyError
from runmgr.ranks import meeting
from runmgr.run import Host, Run, hosting, send_late_files
from runmgr.store import launcher, provenance
from runmgr.store.claim import claimed, note_script_failure
from runmgr.store.launcher import Launch
from runmgr.store.paths import RunFolder, shown
from runmgr.store.record import read_record, trained_in

_IMPORTS_HYDRA = re.compile(rb"^\s*(from |import ([\w., ]*, *)?)hydra\b", re.MULTILINE)


class _Launcher(Host):
    """Remembers the last run that the script has entered in this process."""

    last: RunFolder | None = None

    @contextlib.contextmanager
    def inside(self, run: Run) -> Iterator[None]:
        self.last = RunFolder(run.path)
        with super().inside(run):
            yield


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def call_script(launch: Launch, host: Host, is_driven: bool = True) -> None:
    """Run the script in this process, so that signals and exit statuses need no forwarding."""
    assert launch.entry
    with contextlib.ExitStack() as stack:
        stack.enter_context(launcher.where_started(launch.script))
        is_frozen = launch.version is not None
        entry = stack.enter_context(search_path(launch.folder, launch.entry, is_frozen))
        variables = launch.as_variables()
        if is_frozen:  # For the ranks that it starts by itself, as Lightning does.
            copies = [path for path in sys.path if Path(path).is_relative_to(launch.folder.code)]
            paths = filter(None, [*copies, os.environ.get("PYTHONPATH")])
            variables["PYTHONPATH"] = os.pathsep.join(paths)
        stack.enter_context(_environment(variables))
        stack.enter_context(hosting(host))
        stack.callback(setattr, sys, "argv", sys.argv)
        target, file = entry.rpartition(":")[0], entry_file(entry)
        sys.argv = [
            target,
            *credentials.reveal_values(launcher.arguments_of(launch.script), is_needed=True),
        ]
        if file and _IMPORTS_HYDRA.search(file.read_bytes()) and importlib.util.find_spec("hydra"):
            hydra.default_output_to(launch.folder.path / "hydra")
            stack.enter_context(hydra.saving_no_credentials())
        try:
            run_as_main(target, not file, launch, is_driven)
        except SystemExit as error:
            if error.code:
                raise
        send_late_files()


def run_script(plan: LaunchPlan) -> RunFolder | None:
    """Returns the folder that the script trained in, or None if it was called with --help."""
    assert plan.origin.script
    path, name = str(plan.folder.path), plan.folder.name
    launch = Launch(path, name, plan.entry, plan.origin.script, plan.origin.version)
    launch = launch._replace(
        first=plan.origin.first,
        is_named_by_us=plan.origin.is_named_by_us,
        is_resume=plan.origin.is_resume,
    )
    attempts, host = len(read_record(trained_in(plan.folder)).attempts), _Launcher()
    is_lead = provenance.launched_ranks()[0] == 0  # Before the script can change that.
    meeting.introduce(plan.folder)
    try:
        call_script(launch, host)
    except Exception:
        if host.last and is_lead and len(read_record(host.last).attempts) > attempts:
            note_script_failure(host.last)
        raise
    folder = host.last or trained_in(plan.folder)
    record = read_record(folder)
    # Its own children may have entered the run, as those of torch.multiprocessing.spawn do.
    if is_lead and not host.last and len(record.attempts) == attempts:
        if {"-h", "--help"} & {*launch.script.arguments}:
            return None
        raise no_run_opened(plan.entry)
    is_finished = any(each.ending == "finished" for each in record.attempts[-1:])
    if is_finished and is_lead:
        for each in {folder.path, plan.folder.path}:
            _note_return(RunFolder(each))
    elif is_finished and {retries.SUPERVISED, "SLURM_STEP_ID"} <= os.environ.keys():
        # Our srun ends all ranks a minute after the first has left, and rank 0 may have more to do.
        while (script := read_record(folder).script) and not script.has_returned:
            time.sleep(0.5)
    return folder


def _note_return(folder: RunFolder) -> None:
    if folder.exists():
        with contextlib.suppress(RunBusyError), claimed(folder) as claim:
            if script := claim.record.script:
                claim.record.script = replace(script, has_returned=True)
                claim.write()


def no_run_opened(entry: str) -> ConfigError:
    file = entry_file(entry) or Path(entry.rpartition(":")[0])
    advice = "It came to no loop that trains, no Trainer and no `with runmgr.Run()`."
    if os.path.isfile(yaml := file.with_suffix(".yaml")):
        advice += f" If it is an experiment's code, name the experiment instead: {shown(yaml)}."
    return ConfigError(f"{shown(file)} ended without opening a run. {advice}")
