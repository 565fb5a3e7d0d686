"""How an attempt begins and ends, from taking the lease to recording the ending."""

import platform
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from signal import Signals as SignalNumber

import numpy as np
import torch

from runmgr import credentials
from runmgr.attempt import prelude
from runmgr.attempt.attempt import Attempt, Observer
from runmgr.attempt.boundary import Due, Place, stop_for
from runmgr.attempt.iteration import Exit
from runmgr.attempt.signals import Signals
from runmgr.attempt.watchdog import Watchdog
from runmgr.config import yaml_io
from runmgr.config.hparams import Values
from runmgr.config.settings import read_settings
from runmgr.errors import NotFiniteError, RunError, Stopped
from runmgr.logs.output import Output
from runmgr.messages import failing_to, notice
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role, leading
from runmgr.store.claim import Origin
from runmgr.store.paths import RunFolder
from runmgr.store.record import Cause, Ending, now
from runmgr.tensors import cuda_graphs
from runmgr.version import __version__

_CTRL_C = Ending("stopped", Cause.INTERRUPT, "Ctrl-C")


@contextmanager
def attempt(
    folder: RunFolder,
    given: Values | None,
    allow_changes: bool,
    origin: Origin,
    signals: Signals,
    observer: Observer | None,
    may_seed: bool,
) -> Iterator[Attempt]:
    ranks, role = Ranks.join(folder), Role(folder)
    current: Attempt | None = None
    with ExitStack() as stack:
        stack.callback(ranks.leave)

        def take() -> str:
            nonlocal role
            arguments = folder, given, allow_changes, origin, ranks.size, _versions()
            role, values = stack.enter_context(leading(*arguments))
            return yaml_io.dump(values)

        values = yaml_io.parse(ranks.first(take), str(folder.hparams))[0]
        settings = read_settings(values)
        signals.catch(SignalNumber[f"SIG{settings.slurm.signal}"])
        output = Output(folder.output(ranks.rank))
        watchdog = Watchdog(settings.hang_timeout, role, ranks.rank, output)
        leaving: BaseException | None = None
        try:
            with failing_to(f"write to {folder}"):
                stack.enter_context(output)
            output.record(f"--- {now()} on {platform.node()}\n")
            stack.enter_context(watchdog)
            prelude.carry_out(values)
            credentials.note_environment()
            current = Attempt(values, ranks, role, signals, output, observer or Observer(), stack)
            current.take_random_state(stack, may_seed)
            watchdog.step = current.step_in_loop
            try:
                yield current
            except SystemExit as error:
                if not _is_orderly(current, error):
                    raise
                leaving = error
            finally:
                cuda_graphs.end_capture()
            ending = _complete(current)
            watchdog.close()  # A mirror or a tracker may take its time now.
            _record(role, current, ending)
        except BaseException as error:
            if isinstance(error, Exception):
                # At once: after a device-side assert, torch may abort as a tensor is freed.
                output.record("".join(traceback.format_exception(error)))
            ending = _abandon(current, error) if current else _ending_by(error)
            watchdog.close()
            is_by_signal = _may_follow_a_signal(error) and ending.cause is Cause.SIGNAL
            is_by_signal &= not (current and current.boundary.stop)
            Ranks.has_failed |= ending.state == "failed" or is_by_signal
            if ending.state == "failed" and not isinstance(error, Exception):  # As `sys.exit(1)`.
                output.record("".join(traceback.format_exception(error)))
            if signals.forced:
                role.hurry()
            with suppress(RunError):
                _record(role, current, ending)
            if current and current.boundary.stop:
                _leave_together(ranks)
            is_quiet = isinstance(error, SystemExit) and not error.code
            if is_by_signal or (is_quiet and ending.cause is Cause.SIGNAL):
                raise Stopped from error  # Another status would tell a scheduler not to requeue.
            raise
        _leave_together(ranks)
        # If a stop was asked for after the last loop, it is raised now.
        boundary = current.boundary
        if boundary.is_asked(Due.STOP) and not boundary.stop and boundary.may_stop():
            leaving = stop_for(boundary.why_stopping())
    if leaving:
        raise leaving


def _versions() -> dict[str, str]:
    return {
        "runmgr": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }


def _is_orderly(current: Attempt, error: SystemExit) -> bool:
    """Whether this is the user's `sys.exit(0)` after the loops, which is a way to finish."""
    current.signals.catch_up()
    current.loops.close()
    return not (error.code or current.signals.received or current.loops.exit is Exit.EXCEPTION)


def _complete(current: Attempt) -> Ending:
    """The `with` block has ended without an exception."""
    loops, boundary, position = current.loops, current.boundary, current.position
    loops.close()
    if boundary.stop or current.signals.forced:  # The user caught what was raised.
        current.logbook.close()
        return boundary.stop or _CTRL_C
    current.is_saving = True
    current.saver.wait()
    current.signals.catch_up()
    if loops.exit is Exit.EXCEPTION:
        return _after_caught_exception(current)
    current.replay.reach_exit()
    due = boundary.vote(Place.EXIT)
    was_left = loops.exit is Exit.BREAK and not position.has_loop_ended
    # A handler of the user's may have turned a signal into that `break`.
    is_cut_short = (
        was_left
        and not position.is_finished
        and due & Due.STOP
        and any(current.ranks.each(current.signals.is_taken_by_another))
    )
    if boundary.is_dirty or due & Due.SAVE:
        _save_at_exit(current, was_left, bool(is_cut_short))
    current.logbook.close()
    if is_cut_short:
        return boundary.why_stopping()
    cause = boundary.why_stopping().cause if due & Due.STOP else None
    if current.start.loss or (current.replay.is_replaying and not position.has_loop_ended):
        return Ending("stopped", cause, "ran no loop")
    current.saver.at_the_end()
    if found := current.saver.not_finite:
        return Ending("failed", Cause.NAN, f"{found.tensor} is not finite since step {found.since}")
    return Ending("finished", cause)


def _save_at_exit(current: Attempt, was_left: bool, is_cut_short: bool) -> None:
    """After a `break`, metrics go with the checkpoint only if the weights have not changed."""
    has_metrics = not was_left or current.keeper.rescored() == []
    is_over = current.position.is_finished or current.position.step == current.loops.until
    if was_left and not (is_over or is_cut_short or current.loops.is_adopted):
        current.role.say(
            f"The loop was left at step {current.position.step}, which is saved now"
            f"{'' if has_metrics else ', without metrics'}."
        )
    with current.keeper.saving(left=not is_cut_short if was_left else None):
        current.boundary.save_if(Due.ASKED | Due.WAIT, metrics=has_metrics)


def _after_caught_exception(current: Attempt) -> Ending:
    step = current.position.step
    current.logbook.close()
    if current.signals.received:
        current.boundary.ask(Due.SIGNAL)
        return current.boundary.why_stopping()
    current.role.warn_once(
        f"An exception ended the loop in step {step}, so the run is not finished, and the same "
        "command carries on from the last checkpoint. If the exception is your way to end "
        "training, call run.finish() where you catch it."
    )
    return Ending("failed", Cause.ERROR, f"an exception ended the loop in step {step}")


def _abandon(current: Attempt, error: BaseException) -> Ending:
    """Finish the save in flight, but start no other: the state may be that of half a step."""
    boundary, signals = current.boundary, current.signals
    current.loops.close()
    current.checks.explain(error, current.replay.is_replaying)
    # After a device-side assert, whatever touches the GPU fails. The ending is still recorded.
    if not signals.forced:
        try:
            current.saver.wait()
        except RunError as failure:
            notice(str(failure))
        except Exception as failure:
            notice(f"the last save was not completed: {_described(failure)}")
    with suppress(Exception):
        current.logbook.close()
    # Another run in this process has raised the stop, or a library's own handler has.
    if isinstance(error, SystemExit) and (signals.received or boundary.is_asked(Due.STOP)):
        return boundary.why_stopping()
    signals.catch_up()
    if signals.received and not boundary.stop and _may_follow_a_signal(error):
        notice(
            f"{_described(error)}. That came after {signals.received.name}, which may have ended "
            "a process that the step needs. The same command carries on from the last checkpoint."
        )
        boundary.ask(Due.SIGNAL)
        return boundary.why_stopping()
    return boundary.stop or _ending_by(error)


def _may_follow_a_signal(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, RunError)


def _ending_by(error: BaseException) -> Ending:
    if isinstance(error, KeyboardInterrupt):
        return _CTRL_C
    cause = Cause.NAN if isinstance(error, NotFiniteError) else Cause.ERROR
    return Ending("failed", cause, _described(error))


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]


def _record(role: Role, current: Attempt | None, ending: Ending) -> None:
    progress = current and {
        "last_step": current.position.step,
        "seconds": round(time.monotonic() - current.saver.began, 3),
        "blocked": round(current.saver.blocked, 3),
    }
    role.end(ending, progress or {})
    if current:
        current.logbook.end(ending)


def _leave_together(ranks: Ranks) -> None:
    # torchrun kills the other ranks when one exits, and rank 0 may still be recording.
    with suppress(RunError):
        ranks.first(lambda: None)
