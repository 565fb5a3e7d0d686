"""The verdict on a resume: what a checkpoint notes for it, and when each check runs."""

import dis
from collections.abc import Callable, Mapping
from typing import Any

import torch

from runmgr.errors import RunError
from runmgr.logs.logbook import arrived
from runmgr.messages import listed, number
from runmgr.objects import frames, rng, stacks
from runmgr.objects.compare import fingerprint
from runmgr.ranks.lead import Role
from runmgr.resume import autocast, kernels, putting_back, surroundings
from runmgr.resume.findings import Findings
from runmgr.resume.kernels import Kernels
from runmgr.resume.repeats import MOST_ROWS, Mismatch, Repeats, is_measurement
from runmgr.resume.start import Start
from runmgr.resume.wrappers import Wrappers
from runmgr.store.record import Verdict
from runmgr.tracked import modules
from runmgr.tracked.kinds.base import MODULE
from runmgr.tracked.unnamed import Unnamed

# How far a metric may differ through rounding alone: kernels on an accelerator sum in any order.
_NOISE_ON_CPU = 1e-5
_NOISE_ELSEWHERE = 1e-2

_TORN = (
    "Its checkpoint was saved after an exception, so it may hold the state of half a step. To go "
    "back to the previous checkpoint, delete the newest folder in checkpoints/."
)


_OTHER_BRANCH = (
    "the code has come to another `for` over run.steps than the one that was running, or to "
    "another call of it. An `if` on the way sees the checkpoint's state, and has taken another "
    "branch. Test the epoch's number there, or put the test inside the loop."
)


class Checks:
    """The checks of one attempt. `Keeper`, `Loops` and `Replay` tell it what the code is doing."""

    def __init__(
        self, role: Role, device: torch.device, unnamed: Unnamed, start: Start, findings: Findings
    ) -> None:
        self.findings = findings
        self.is_compared: Callable[[str], bool] = lambda metric: True
        self._role = role
        self._device = device
        self._unnamed = unnamed
        self._start = start
        self._then: dict[str, Any] = start.records.get("checks", {})
        self._repeats = Repeats((), self._may_vary)
        self._tolerance = _NOISE_ON_CPU if device.type == "cpu" else _NOISE_ELSEWHERE
        self._first_counts: Any = self._then.get("first_counts")
        self._kernels = Kernels(self._then.get("kernels", 0))  # Of the earlier attempts.
        self._has_saved = False
        self._rows = 0
        warn = None if unnamed.untracked.is_all else role.warn_once
        self._warn = warn
        self.copies = autocast.Copies(unnamed.tracker)
        self.wrappers = Wrappers(unnamed.variables, warn, self._pulse)
        unnamed.around = self.wrappers.to_state
        if start.restorer:
            start.restorer.on_backward = findings.report

    def _pulse(self) -> Any:
        """Something that changes whenever training does anything."""
        tracker = self._unnamed.tracker
        grads = [p.grad is None for p in tracker.lookup().parameters.values() if p.is_leaf]
        random_state = fingerprint(rng.capture(torch.device("cpu"), alone=True))
        return self._rows, random_state, grads, modules.stamps(tracker.of_kind(MODULE))

    def to_record(self, is_torn: bool) -> dict[str, Any]:
        doubts = self.wrappers.doubts() + [_TORN] * is_torn
        if self._warn and self.copies.are_stale():
            self._warn(autocast.STALE)
            doubts.append(autocast.STALE)
        self._judge_kernels(made := kernels.so_far())
        return {
            "kernels": int(max(made, self._kernels)),
            "surroundings": surroundings.describe(self._device),
            "doubts": doubts,
            "place": (place := self.wrappers.place()),
            "sequel": self.wrappers.sequel(place),
            "first_counts": self._first_counts,
        }

    def _judge_kernels(self, in_use: Kernels) -> None:
        """If no earlier attempt has compiled, this one meets the sizes as an unbroken run would."""
        if self._kernels and in_use is Kernels.FREE:
            self.doubt_rounding(kernels.DOUBT)

    def doubt_rounding(self, why: str) -> None:
        self._tolerance = _NOISE_ELSEWHERE
        self.findings.lower(Verdict.UNCHECKED, why)

    def before_own_save(self) -> None:
        """A `run.save` before any of our loops: it may be inside a loop of the user's own."""
        if self._has_saved:
            return
        self._has_saved, counts = True, self._own_counts()
        if counts and counts == self._first_counts:
            self.findings.report(
                f"its loop has started from the beginning: {listed(counts)} has the same value as "
                "at the run's first save. Loop over run.epochs or run.steps, or keep the counter "
                "in a dict that you pass to run.restore.",
                goes_on=True,
            )
        self._first_counts = self._first_counts or counts

    def _own_counts(self) -> dict[str, int]:
        """The counters of the loops around this call. None, if one goes by what is restored."""
        counts, tracker = dict[str, int](), self._unnamed.tracker
        for frame in self._unnamed.variables.frames().values():
            values, steps = frames.variables(frame), list(dis.get_instructions(frame.f_code))
            for loop in frames.loops_around(frame.f_code, frame.f_lasti):
                if loop[0].offset <= self._unnamed.variables.entered_at(frame):
                    continue
                lines = {
                    step.positions and step.positions.lineno
                    for step in (loop[0], loop[-1])
                    if step.opname != "JUMP_BACKWARD"
                }
                header = [s for s in steps if s.positions and s.positions.lineno in lines]
                used = {
                    name for step in header for names in frames.accesses(step) for name in names
                }
                if tracker.names_of(values[name] for name in used & values.keys()):
                    return {}
                assigned = {name for step in loop for name in frames.accesses(step)[1]}
                counts |= {
                    k: values[k] for k in sorted(used & assigned) if type(values.get(k)) is int
                }
        return counts

    # The resume.

    def on_resume(self, is_in_loops: bool) -> None:
        """All ranks come here, with all state loaded and the logs not yet cut back."""
        start, findings, restorer = self._start, self.findings, self._start.restorer
        assert restorer
        outcome, is_same_setup = restorer.outcome, not start.changes and start.has_same_ranks
        if then := self._then.get("surroundings"):
            self._compare_surroundings(then)
        if is_in_loops:
            self._judge_kernels(self._kernels)
        for text in self._then.get("doubts", ()):
            findings.report(text)
        sequel = self._then.get("sequel") if start.goes_on_alike else None
        if not start.changes and self.wrappers.is_elsewhere(self._then.get("place", []), sequel):
            findings.report(_OTHER_BRANCH)
        if outcome.losses:
            findings.report(putting_back.describe(outcome))
        findings.share()
        if outcome.differences and is_same_setup:
            self._role.note(
                f"{listed(dict.fromkeys(outcome.differences))}: not as before, and now as today's "
                "code makes it"
            )
        if outcome.missing_services:
            self._role.note(
                f"training had made {listed(dict.fromkeys(outcome.missing_services))}: a service, "
                "which is now as the code makes it"
            )
        # Formats 1 and 2 gave the data other random numbers than plain Python does.
        is_older = "data" in start.records or "marks" in start.records["position"]
        is_older &= "entry" not in start.records
        is_same_setup &= not (outcome.differences or restorer.has_new_settings or is_older)
        is_same_setup &= not findings.is_changed
        if is_same_setup and is_in_loops:
            self._repeats = Repeats(start.rows_to_cut(MOST_ROWS), self._may_vary)
        is_known = restorer.knows_unnamed and stacks.can_be_read()
        is_known &= all(map(self._unnamed.untracked, outcome.unreadable))
        own = (
            Verdict.CHANGED
            if not is_same_setup
            else Verdict.EXACT
            if is_known
            else Verdict.UNCHECKED
        )
        findings.conclude(own)

    def _compare_surroundings(self, then: Mapping[str, str]) -> None:
        if changes := surroundings.changes(then, surroundings.describe(self._device)):
            self._tolerance = _NOISE_ELSEWHERE
            self._role.note(f"results may now round differently: {', '.join(changes)}")

    def on_log(self, step: int, values: Mapping[str, Any]) -> None:
        self._rows += 1
        if self._repeats.is_waiting(step):
            self._repeats.compare(step, {name: arrived(value) for name, value in values.items()})

    def _may_vary(self, metric: str) -> bool:
        untracked = self._unnamed.untracked
        return (
            not self.is_compared(metric)
            or is_measurement(metric)
            or untracked.is_all
            or untracked(metric)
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
            f"and is {shown[1]} now. Either it depends on something outside the program, or the "
            "code or the data has changed; `runmgr rehearse` can show which.\n"
            f"If {name} is meant to vary:  runmgr.untracked: "
            f"[{', '.join(each.name for each in found)}]",
            goes_on=True,
        )

    def explain(self, error: BaseException, is_replaying: bool) -> None:
        """Say what a resume has to do with an error that the program would not have had."""
        restorer = self._start.restorer
        if not restorer or not isinstance(error, Exception) or isinstance(error, RunError):
            return
        if is_replaying:
            self._role.warn_once(
                f"The {type(error).__name__} came from code that a resume runs again on its way to "
                "the checkpoint. There, loops that had ended yield nothing, and not all their "
                "results are kept. Let it do without, as in `torch.cat(found) if found else None`. "
                "The checkpoint replaces what it computes."
            )
        elif missing := restorer.outcome.missing_services:
            self._role.warn_once(
                f"Training had made {listed(missing)} before the checkpoint. A resume leaves "
                "files, connections and other services as the code makes them, so make it before "
                "the loop, or whenever it is None."
            )
