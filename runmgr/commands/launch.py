"""`launch` and `resume`."""

import os
import traceback
from collections.abc import Sequence

from runmgr.commands.entry import call_entry, check_entry
from runmgr.commands.local_ranks import needs_children, run_ranks
from runmgr.commands.plans import Anew, LaunchPlan, plan_launch, plan_resume, script_plan
from runmgr.commands.scripts import run_script
from runmgr.config.experiment import entry_file
from runmgr.errors import ConfigError, RunError, Stopped
from runmgr.messages import listed, notice, say
from runmgr.mirror.joining import catch_up
from runmgr.run import Run, for_command
from runmgr.store import provenance
from runmgr.store.claim import Origin, claimed
from runmgr.store.code import read_frozen
from runmgr.store.launcher import where_started
from runmgr.store.paths import PathLike, RunFolder
from runmgr.store.record import Cause, read_record
from runmgr.store.snapshot import read_snapshot


def launch(
    experiment: PathLike,
    overrides: Sequence[str] = (),
    *,
    name: str | None = None,
    sweep: Sequence[str] = (),
    nproc: int = 1,
    root: PathLike | None = None,
    again: bool = False,
    keep: bool = False,
) -> list[Run]:
    """Start the experiment's run, or carry it on; with `sweep`, each of its runs in turn.

    `experiment` may be a script. Then `overrides` are its arguments, but for `runmgr.KEY=VALUE`.
    """
    if again and provenance.launched_ranks()[1] > 1:
        raise ConfigError("--again cannot run under torchrun or srun. Use --nproc, or a --name.")
    plans = plan_launch(experiment, overrides, name, sweep, root, anew := Anew.of(again, keep))
    for plan in plans:
        check_entry(plan.entry)
    while any(map(_has_come_from_the_mirror, plans)):  # It may have finished with other code.
        plans = plan_launch(experiment, overrides, name, sweep, root, anew)
    if len(plans) == 1:
        return [_carry_out(plans[0], nproc)]
    is_script = bool(plans[0].origin.script)
    if is_script and provenance.launched_ranks()[1] > 1:
        raise ConfigError(
            "A script's sweep cannot run under torchrun or srun. Use --nproc, or runmgr submit."
        )
    for plan in plans:
        plan.settled()
    runs, failed = [], []
    for plan in plans:
        try:
            # What a script leaves behind in its modules must not reach the next run.
            runs.append(_carry_out(plan, nproc, in_child=is_script))
        except Exception as error:
            if provenance.launched_ranks()[1] > 1:  # The other ranks may not have failed with it.
                raise
            notice(str(error)) if isinstance(error, RunError) else traceback.print_exc()
            failed.append(plan.folder)
    if failed:
        raise RunError(f"{len(failed)} of {len(plans)} runs failed: {listed(failed)}.")
    return runs


def resume(
    run: PathLike,
    overrides: Sequence[str] = (),
    *,
    frozen: bool = False,
    nproc: int = 1,
    root: PathLike | None = None,
) -> Run:
    """Carry a run on from its snapshot. With `frozen`, on the code that `submit` copied."""
    plan = plan_resume(run, overrides, root)
    copy, file = read_frozen(plan.folder), entry_file(plan.entry)
    if frozen and not copy:
        raise ConfigError(f"{plan.folder} has no frozen code. `runmgr submit` makes that copy.")
    if copy and (frozen or (file and not file.exists())):
        # As recorded: the copy is found by the path that it was made from.
        entry = read_record(plan.folder).entry
        plan = plan._replace(
            origin=plan.origin._replace(entry=entry, version=(copy.commit, copy.dirty))
        )
    else:
        check_entry(plan.entry)
    return _carry_out(plan, nproc)


def _say(text: str) -> None:
    if provenance.launched_ranks()[0] == 0:
        say(text)


def _caught_up(plan: LaunchPlan) -> LaunchPlan:
    """The run's mirror may be further on than its folder."""
    arguments = plan.folder, plan.values, plan.origin, plan.allow_changes
    if not (script := plan.origin.script):
        return plan._replace(values=catch_up(*arguments))
    with where_started(script):
        catch_up(*arguments)
    return script_plan(plan.folder, plan.origin, script)


def _has_come_from_the_mirror(plan: LaunchPlan) -> bool:
    if plan.folder.exists():
        return False
    _caught_up(plan)
    return plan.folder.exists()


def _carry_out(plan: LaunchPlan, nproc: int, in_child: bool = False) -> Run:
    plan = _caught_up(plan)
    folder, frozen = plan.folder, plan.origin.version is not None
    run = for_command(folder.path, plan.values, plan.origin, plan.allow_changes)
    if plan.is_finished():
        if (
            plan.values is not None
            and plan.settled()[0] != read_snapshot(folder)
            and provenance.launched_ranks()[0] == 0
        ):
            with claimed(folder) as claim:  # Only settings can have changed.
                claim.configure(plan.values, plan.allow_changes, Origin())
        _say(f"{folder} is already finished.")
        return run
    if "RUNMGR_STORE" not in os.environ:
        _say(f"{folder}: {'carrying on' if folder.exists() else 'new run'}")
    if in_child or needs_children(plan, nproc):
        with claimed(folder) as claim:
            claim.configure(plan.values, plan.allow_changes, plan.origin)
            claim.write()
        run_ranks(folder, nproc, frozen)
        return run
    is_lead = provenance.launched_ranks()[0] == 0
    if not plan.origin.script:
        call_entry(run, plan.entry, frozen)
    elif trained := run_script(plan):
        run = Run(trained.path)
    else:
        return run
    if is_lead:
        _report_ending(run)
    return run


def _report_ending(run: Run) -> None:
    """The experiment's code has returned, perhaps after catching what ended its loop."""
    folder = RunFolder(run.path)
    attempt = read_record(folder).attempts[-1]
    if attempt.ending == "failed":
        raise RunError(f"{folder} is not finished: {attempt.reason}.")
    if attempt.ending == "stopped" and attempt.cause:
        raise KeyboardInterrupt if attempt.cause == Cause.INTERRUPT else Stopped
    _say(f"{folder} {attempt.ending} at step {run.step}.")
