"""When each check runs, and what it keeps in a checkpoint."""

import ast
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec

import torch

from runmgr.config.settings import Settings
from runmgr.data.feeds import Feeds
from runmgr.errors import RunError
from runmgr.logs.logbook import arrived
from runmgr.messages import listed, number
from runmgr.ranks.lead import Role
from runmgr.resume.checks import derived, surroundings, turns
from runmgr.resume.checks.early import Early, weights
from runmgr.resume.checks.findings import Findings
from runmgr.resume.checks.frames import Frames
from runmgr.resume.checks.harmless import Harmless, is_exempt
from runmgr.resume.checks.looks import Sort
from runmgr.resume.checks.repeats import MOST_ROWS, Mismatch, Repeats
from runmgr.resume.checks.source import source_of
from runmgr.resume.checks.survey import Survey
from runmgr.resume.checks.variables import Variables
from runmgr.resume.checks.walk import DATA, DEEPEST, FEWEST_VALUES, SECONDS
from runmgr.resume.checks.wrappers import Wrappers
from runmgr.resume.start import Start
from runmgr.state import rng
from runmgr.state.compare import fingerprint
from runmgr.state.objects import MODULE
from runmgr.state.tracker import Tracker
from runmgr.store.record import Verdict

# How far a metric may differ through rounding alone: kernels on an accelerator sum in any order.
_NOISE_ON_CPU = 1e-5
_NOISE_ELSEWHERE = 1e-2
_AT_LEISURE = 10 * SECONDS  # The time for a survey that is taken once, and delays no save.

_TORN = (
    "Its checkpoint was saved after an exception, so it may hold the state of half a step. To go "
    "back to the previous checkpoint, delete the newest folder in checkpoints/."
)

_trackers: weakref.WeakSet[Tracker] = weakref.WeakSet()  # Of every run that is entered.


P = ParamSpec("P")


def _guarded(
    check: Callable[Concatenate["Checks", P], None],
) -> Callable[Concatenate["Checks", P], None]:
    """A fault in a check must not end the training."""

    @functools.wraps(check)
    def guarded(self: "Checks", /, *arguments: P.args, **options: P.kwargs) -> None:
        try:
            check(self, *arguments, **options)
        except (RunError, Warning):
            raise
        except Exception as error:
            self._is_blind = True
            self._role.warn_once(
                f"A check on resumes failed with a {type(error).__name__} and was skipped. "
                "Training goes on. To turn off the checks of variables:  runmgr.untracked: all"
            )

    return guarded


class Checks:
    """The checks of one attempt. `Keeper`, `Loops` and `Replay` tell it what the code is doing."""

    def __init__(
        self,
        settings: Settings,
        role: Role,
        device: torch.device,
        tracker: Tracker,
        feeds: Feeds,
        start: Start,
        findings: Findings,
    ) -> None:
        self.findings = findings
        self.frames = Frames()
        self.called: list[Any] = []  # Classes and functions that a framework's loop calls.
        self.held: Callable[[], Mapping[str, Any]] = dict  # The user's objects in that framework.
        self._untracked = settings.untracked
        self._role = role
        self._device = device
        self._tracker = tracker
        self._feeds = feeds
        self._start = start
        self._then: dict[str, Any] = start.records.get("checks", {})
        self.variables = Variables(Harmless(settings.untracked, start.changes))
        self._early = Early(settings.untracked)
        self._repeats = Repeats((), self._is_clock)
        self._tolerance = _NOISE_ON_CPU if device.type == "cpu" else _NOISE_ELSEWHERE
        self._files: list[ast.Module] = []
        self._first_turn: Any = self._then.get("first_turn")
        self._noted: dict[str, bytes] | None = None
        self._rows = 0
        self.wrappers = Wrappers(role, self.frames.is_users, self._pulse)
        self._done: set[Any] = set()  # What happens once in an attempt.
        self._is_second_look_due = False
        self._is_blind = False
        _trackers.add(tracker)

    def _once(self, what: Any) -> bool:
        is_new = what not in self._done
        self._done.add(what)
        return is_new

    def tracked(self) -> dict[str, Any]:
        return {name: each.value for name, each in self._tracker.objects.items()}

    def _survey(
        self, seconds: float = SECONDS, with_entry: bool = False, deepest: int = DEEPEST
    ) -> Survey:
        if is_exempt(self._untracked):
            return Survey([], {})
        others = [
            each.value for t in _trackers if t is not self._tracker for each in t.objects.values()
        ]
        running = self.frames.current(with_entry)
        skipped = [*others, *self._feeds.managed()]
        held = dict(self.held())
        if (loader := self._feeds.skipped_through()) is not None:
            held[DATA] = loader  # No variable may hold it, or only one that is assigned anew.
        return Survey(running, self.tracked(), skipped, seconds, self.called, deepest, held)

    def untracked_generators(self) -> dict[str, tuple[str, int]]:
        """The class and digest of each, by name. For a rehearsal, which looks for unseeded ones."""
        survey = self._survey(_AT_LEISURE)
        return {
            survey.shown(leaf): (type(leaf.value).__name__, leaf.digest)
            for leaf in survey.leaves.values()
            if issubclass(type(leaf.value), rng.GENERATOR_TYPES) and leaf.sort is Sort.VALUES
        }

    # What the code does.

    @_guarded
    def before_call(self) -> None:
        """Called before each restore, save or loop."""
        self.frames.note_caller()
        if self._once("given"):
            self.variables.note_given(survey := self._survey(_AT_LEISURE, with_entry=True))
            self._files = survey.files()  # Now, before the user edits them for another run.

    @_guarded
    def after_restore(self, named: Mapping[str, Any]) -> None:
        self._early.note_bindings(self._survey(deepest=1), named)

    @_guarded
    def before_loop(self) -> None:
        """Called before each outermost loop."""
        self.wrappers.clear()
        self._noted = None
        if self._once("loop"):
            self.variables.note_first_loop(self._survey(_AT_LEISURE))

    def between_steps(self, is_first: bool) -> None:
        """Called after each step and epoch. `is_first`: it is this attempt's first in its loop."""
        if is_first and self._once(self._call_site()):
            self._look_early()
        if self._is_second_look_due:
            self._is_second_look_due = False
            self._look_again()

    @_guarded
    def _look_again(self) -> None:
        if text := self.variables.compare_again(self._survey(_AT_LEISURE)):
            self.findings.report(text)

    def _call_site(self) -> Any:
        return tuple((frame.f_code, frame.f_lasti) for frame in self.frames.current())

    @_guarded
    def _look_early(self) -> None:
        self._warn_early(self._survey(_AT_LEISURE))

    def _warn_early(self, survey: Survey) -> None:
        for text in self._early.warnings(survey, self.tracked(), self._feeds.managed()):
            self._role.warn_once(text)

    def _pulse(self) -> Any:
        """Something that changes whenever training does anything."""
        leaves = Survey([], {}, extra=self.tracked().values()).leaves
        grads = [getattr(p, "grad", None) is None for p in self._tracker.parameters().values()]
        random_state = fingerprint(rng.capture(torch.device("cpu"), alone=True))
        first = itertools.islice(leaves.values(), FEWEST_VALUES)
        return (
            self._rows,
            random_state,
            grads,
            [leaf.digest for leaf in first],
            weights(self._tracker.of_kind(MODULE)),
        )

    @_guarded
    def on_break(self) -> None:
        """Record the variables as an outermost loop is left, as they are gone at a save on exit."""
        self._noted = self.variables.to_record(self._survey())

    # Checkpoints.

    @_guarded
    def _note_variables(self) -> None:
        self._noted = None
        self._warn_early(survey := self._survey())
        self._noted = self.variables.to_record(survey)

    def to_record(self, is_at_exit: bool, is_torn: bool) -> dict[str, Any]:
        if not is_at_exit:
            self._note_variables()
        return {
            "variables": self._noted,
            "surroundings": surroundings.describe(self._device),
            "doubts": self.wrappers.doubts() + [_TORN] * is_torn,
            "first_turn": self._first_turn,
        }

    @_guarded
    def before_own_save(self) -> None:
        """A `run.save` before any of our loops: it may be inside a loop of the user's own."""
        if not self._once("turn"):
            return
        names, digests = turns.turn(self._survey(deepest=0))
        if names and digests == self._first_turn:
            self.findings.report(
                f"its loop has started from the beginning: {listed(names)} has the same value as "
                "at the run's first save. Loop over run.epochs or run.steps, or keep the counter "
                "in a dict that you pass to run.restore."
            )
        self._first_turn = self._first_turn or digests

    # The resume.

    def on_resume(self, goes_on: bool | None) -> None:
        """All ranks come here, with all state loaded and the logs not yet cut back.

        `goes_on`: whether a step or an epoch follows; None for a checkpoint from before any loop.
        """
        start, findings = self._start, self.findings
        is_same_setup = not start.changes and start.has_same_ranks
        if then := self._then.get("surroundings"):
            self._compare_surroundings(then)
        for text in self._then.get("doubts", ()):
            findings.report(text)
        if goes_on is not None and self._then.get("variables") and start.has_same_ranks:
            self._compare_variables(goes_on)
        findings.share()
        if is_same_setup and goes_on is not None:
            self._repeats = Repeats(start.rows_to_cut(MOST_ROWS), self._is_clock)
        checked = Verdict.EXACT if self._then and not self._is_blind else Verdict.UNCHECKED
        findings.conclude(checked if is_same_setup else Verdict.CHANGED)

    @_guarded
    def _compare_variables(self, goes_on: bool) -> None:
        found = self.variables.compare(self._then["variables"], self._survey(_AT_LEISURE), goes_on)
        self._is_second_look_due = goes_on
        if found.printed:
            self._role.say(
                f"{listed(found.printed)}: not restored, so what is printed may differ; "
                "training does not depend on it"
            )
        if found.text:
            self.findings.report(found.text)

    def _compare_surroundings(self, then: Mapping[str, str]) -> None:
        if changes := surroundings.changes(then, surroundings.describe(self._device)):
            self._tolerance = _NOISE_ELSEWHERE
            self._role.note(f"results may now round differently: {', '.join(changes)}")

    def on_log(self, step: int, values: Mapping[str, Any]) -> None:
        self._rows += 1
        if self._repeats.is_waiting(step):
            self._repeats.compare(step, {name: arrived(value) for name, value in values.items()})

    def _is_clock(self, name: str) -> bool:
        sources = (source_of(frame.f_code) for frame in self.frames.current())
        files = {*self._files, *(found[0] for found in sources if found)}
        return (
            derived.sounds_like_a_measurement(name)
            or is_exempt(self._untracked, name)
            or any(f".{name}" in derived.from_the_clock(file) for file in files)
        )

    def has_findings(self) -> bool:
        """Whether this rank has something for `findings.share`. Asked before every save."""
        if self._repeats.mismatches:
            self._judge(self._repeats.first_mismatches())
        return bool(self.findings.pending or self.findings.failure)

    def _judge(self, found: list[Mismatch]) -> None:
        name, step, was, now = found[0]
        if any(each.is_within(self._tolerance) for each in found):
            self._role.note(f"step {step} was trained again, and differs by rounding only")
            return
        shown = (number(was), number(now)) if number(was) != number(now) else (was, now)
        self.findings.report(
            f"step {step} did not repeat itself: {name} was {shown[0]} before the run was cut off, "
            f"and is {shown[1]} now. Either some state was not passed to run.restore, or the code "
            "or the data has changed; `runmgr rehearse` can show which.\n"
            f"If {name} is meant to vary:  runmgr.untracked: "
            f"[{', '.join(each.name for each in found)}]"
        )

    @_guarded
    def explain(self, error: BaseException) -> None:
        """Explain a resumed attempt's error, if it is about a name that skipped code had set."""
        quoted = (
            re.findall(r"'(\w+)'", str(error))
            if isinstance(error, NameError | AttributeError)
            else []
        )
        if quoted and self.variables.lacks(name := quoted[-1]):
            self._role.warn_once(
                f"{name} had a value when the checkpoint was taken, but the code that set it does "
                "not run again on a resume. Keep it in a dict, and pass that to run.restore."
            )
