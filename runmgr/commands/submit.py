"""`submit`: a run, or a sweep of them, as a Slurm job."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from runmgr import credentials
from runmgr.cluster import frozen
from runmgr.cluster import slurm as cluster
from runmgr.cluster.script import Script, compose
from runmgr.commands.entry import check_entry
from runmgr.commands.plans import Anew, LaunchPlan, plan_launch, plan_resume
from runmgr.config import experiment as experiments
from runmgr.config.hparams import plain
from runmgr.config.settings import SlurmSettings, read_settings
from runmgr.errors import ConfigError, RunBusyError
from runmgr.interchange.warm_start import find_source
from runmgr.messages import failing_to, notice
from runmgr.store import catalog, files, lease
from runmgr.store.claim import claimed
from runmgr.store.code import read_frozen
from runmgr.store.launcher import arguments_of
from runmgr.store.paths import PathLike, RunFolder, existing_run, runs_root
from runmgr.store.record import read_record


class Submission(NamedTuple):
    path: PathLike  # The run's folder.
    outcome: str  # submitted, finished, queued, running; or planned, in a dry run.
    job: str | None = None
    script: str | None = None


def submit(
    experiment: PathLike,
    overrides: Sequence[str] = (),
    *,
    name: str | None = None,
    sweep: Sequence[str] = (),
    slurm: Mapping[str, Any] | None = None,
    freeze: bool = True,
    refresh_code: bool = False,
    dry_run: bool = False,
    root: PathLike | None = None,
    again: bool = False,
    keep: bool = False,
) -> list[Submission]:
    """Queue each run that is neither finished nor in the queue.

    `experiment` may also be a run, or a script as for `launch`. The options in `slurm` override
    those in the setting `runmgr.slurm`.
    """
    if refresh_code and not freeze:
        raise ConfigError("--refresh-code and --no-freeze contradict each other.")
    plans = [
        plan.with_settings({"slurm": plain(slurm)} if slurm else {})
        for plan in _plans(experiment, overrides, name, sweep, root, Anew.of(again, keep))
    ]
    with ExitStack() as stack:
        if not dry_run:
            stack.enter_context(_taking_turns(root))
        results = _under_way(plans, dry_run)
        groups: dict[SlurmSettings, list[LaunchPlan]] = {}
        for plan in plans:
            if plan.folder.path not in results:
                groups.setdefault(_checked(plan), []).append(plan)
        entries = {plan.entry for group in groups.values() for plan in group} if freeze else set()
        sources = {entry: frozen.gather(entry, runs_root(root)) for entry in entries}

        for settings, group in groups.items():
            folders = [plan.folder for plan in group]
            label = folders[0].path.name if len(group) == 1 else os.path.basename(experiment)
            script = compose(folders, label, settings, freeze)
            jobs: Sequence[str | None] = [None] * len(group)
            if not dry_run:
                for plan in group:
                    _prepare(plan, script, sources.get(plan.entry), refresh_code)
                jobs = _queue(folders, script)
            for folder, job in zip(folders, jobs, strict=True):
                outcome = "planned" if dry_run else "submitted"
                results[folder.path] = Submission(folder.path, outcome, job, script.text)
    return [results[plan.folder.path] for plan in plans]


def _plans(
    target: PathLike,
    overrides: Sequence[str],
    name: str | None,
    sweep: Sequence[str],
    root: PathLike | None,
    anew: Anew,
) -> list[LaunchPlan]:
    if not experiments.is_script(target) or existing_run(target, root):
        try:
            experiments.find(target)
        except ConfigError:
            if name or sweep or anew is Anew.AGAIN or not existing_run(target, root):
                raise
            return [plan_resume(target, overrides, root)]
    return plan_launch(target, overrides, name, sweep, root, anew)


@contextmanager
def _taking_turns(root: PathLike | None) -> Iterator[None]:
    """Hold a lock, so that two submissions at once cannot both queue the same run."""
    with ExitStack() as stack:
        with failing_to(f"write to {runs_root(root)}"):
            files.make_folder(runs_root(root).absolute())
            while True:
                try:
                    stack.enter_context(lease.Lease(runs_root(root) / ".submitting", "the queue"))
                    break
                except RunBusyError:
                    time.sleep(lease.HEARTBEAT)
        yield


def _under_way(plans: list[LaunchPlan], dry_run: bool) -> dict[PathLike, Submission]:
    ids = {
        plan.folder.path: cluster.job_ids(plan.folder, read_record(plan.folder)) for plan in plans
    }
    states = {} if dry_run else cluster.states(job for jobs in ids.values() for job in jobs)
    found: dict[PathLike, Submission] = {}
    for plan in plans:
        path = plan.folder.path
        job = next((job for job in ids[path] if job in states), None)
        is_running = not dry_run and lease.live_holder(plan.folder.lease)
        if not is_running and (not job or states[job].state != "PENDING") and plan.is_finished():
            found[path] = Submission(path, "finished")
        elif is_running or job:
            found[path] = Submission(path, "running" if is_running else "queued", job)
    return found


def _checked(plan: LaunchPlan) -> SlurmSettings:
    """The plan's Slurm settings. Raises now for mistakes that would show only after queueing."""
    check_entry(plan.entry)
    settings, script = read_settings(values := plan.settled()[0]), plan.origin.script
    credentials.reveal_values(arguments_of(script) if script else values, is_needed=True)
    if settings.warm_start and not catalog.has_checkpoints(plan.folder):
        find_source(plan.folder, settings.warm_start)
    return settings.slurm


def _prepare(plan: LaunchPlan, script: Script, source: frozen.Source | None, refresh: bool) -> None:
    folder = plan.folder
    with claimed(folder) as claim, failing_to(f"write to {folder}"):
        # Code that has not trained anything yet is not worth keeping.
        is_kept = not refresh and read_frozen(folder) and catalog.has_checkpoints(folder)
        origin = (
            plan.origin._replace(entry=claim.record.entry) if source and is_kept else plan.origin
        )
        claim.configure(plan.values, plan.allow_changes, origin)
        claim.write()
        if source and is_kept:
            notice(f"{folder} keeps its frozen code; pass --refresh-code to use the current source")
        elif source:
            frozen.freeze(folder, source)
        files.make_folder(folder.logs)
        files.replace_text(folder.job_script, script.text, claim.lease.check)


def _queue(folders: list[RunFolder], script: Script) -> list[str]:
    job = cluster.submit(script.text, script.arguments)
    ids = [job] if len(folders) == 1 else [f"{job}_{index}" for index in range(len(folders))]
    for folder, each in zip(folders, ids, strict=True):
        entries = catalog.scan(folder).entries
        with failing_to(f"record job {each} in {folder}"):
            cluster.write_job(folder, cluster.Job(each, entries[-1].path.name if entries else None))
    return ids
