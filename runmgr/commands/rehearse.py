"""`rehearse`: whether an experiment resumes exactly, found out in a minute rather than a week."""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runmgr.commands.entry import check_entry
from runmgr.config import experiment as experiments
from runmgr.config import yaml_io
from runmgr.config.hparams import same
from runmgr.errors import EXIT_STOPPED, ConfigError, RunError
from runmgr.messages import listed, notice
from runmgr.store import logs
from runmgr.store.paths import PathLike, RunFolder

_FEWEST_STEPS = 6


class Verdict(NamedTuple):
    outcome: str  # exact, nondeterministic or inexact.
    text: str
    step: int | None = None  # The first that differs,
    culprit: str | None = None  # and what does.


class _Trace(NamedTuple):
    records: dict[int, dict[str, Any]]  # The state after each step, and the next batch.
    rows: dict[int, list[dict[str, Any]]]
    unseeded: list[str]


def rehearse(experiment: PathLike, overrides: Sequence[str] = (), *, steps: int = 18) -> Verdict:
    """Run `steps` steps unbroken, twice, and then with interruptions, and compare them all.

    Passes over the data are cut to a third of `steps`, so that epochs end.
    """
    if steps < _FEWEST_STEPS:
        raise ConfigError(f"A rehearsal needs at least {_FEWEST_STEPS} steps.")
    found = experiments.load(experiments.find(experiment), [*overrides, "runmgr.keep_last=1"])
    check_entry(found.entry)
    job = {
        "entry": found.entry,
        "hparams": yaml_io.dump(found.values),
        "steps": steps,
        "longest_pass": steps // 3,
    }
    with tempfile.TemporaryDirectory(prefix="runmgr-rehearsal-") as scratch:
        notice("running unbroken")
        unbroken = _perform(job, Path(scratch, "first"), [])
        stops = _stops(unbroken)
        notice("running unbroken again")
        again = _perform(job, Path(scratch, "second"), [])
        if difference := _first_difference(unbroken, again):
            step, culprit = difference
            cause = _why_nondeterministic(unbroken, again, step, culprit)
            headline = f"{experiment} is not deterministic even unbroken."
            return _failure("nondeterministic", headline, step, culprit, cause)
        plan = " and ".join(f"step {step} ({place})" for step, place in stops.items())
        notice(f"running with stops after {plan}")
        resumed = _perform(job, Path(scratch, "resumed"), list(stops))

    # A forgotten schedule may take more steps than these to show in the weights.
    forgotten = _suspects(unbroken, resumed, steps, ("optimizer", "scheduler"))
    difference = _first_difference(unbroken, resumed) or next(
        ((at, name) for name, (at, _) in forgotten.items()), None
    )
    if difference is None:
        done = f"{max(unbroken.records)} steps, stopped after {plan}"
        return Verdict("exact", f"{experiment} resumes exactly: {done}.")
    step, culprit = difference
    cause = _why_inexact(unbroken, resumed, step, culprit)
    headline = f"{experiment} does not resume exactly, when stopped after {plan}."
    return _failure("inexact", headline, step, culprit, cause)


def _perform(job: dict[str, Any], folder: Path, stops: list[int]) -> _Trace:
    trace = folder.with_suffix(".jsonl")
    trace.touch()
    command = [sys.executable, "-P", "-m", "runmgr.commands.rehearsal_probe"]
    for stop_at in [*stops, None]:
        request = json.dumps(job | {"folder": str(folder), "trace": str(trace), "stop_at": stop_at})
        result = subprocess.run(
            command,
            input=request,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if result.returncode != (EXIT_STOPPED if stop_at else 0):
            when = "after a resume" if stops and stop_at != stops[0] else "before any stop"
            ending = f"The experiment ended with status {result.returncode}, {when}"
            raise RunError(f"{ending}:\n{result.stdout[-6000:]}")
    notes = [json.loads(line) for line in trace.read_bytes().splitlines()]
    rows = itertools.groupby(logs.read_rows(RunFolder(folder)), key=lambda row: row["step"])
    return _Trace(
        {note["step"]: note for note in notes if "step" in note},
        {step: list(group) for step, group in rows},
        list(dict.fromkeys(note["unseeded"] for note in notes if "unseeded" in note)),
    )


def _stops(trace: _Trace) -> dict[int, str]:
    """After an epoch's last step, and in the middle of one; each with steps still to come."""
    records = trace.records
    usable = [step for step in records if {step - 1, step + 1} <= records.keys()]
    if not usable:
        raise RunError(
            "The experiment took fewer than two steps of run.steps: there is nothing to rehearse."
        )
    ends = [step for step in usable if records[step]["epoch"] != records[step - 1]["epoch"]]
    middles = [step for step in usable if step not in ends]
    later = [step for step in middles if step > (ends[0] + 1 if ends else len(usable) // 2)]
    stops = dict.fromkeys(ends[:1], "an epoch's end") | dict.fromkeys(
        (later or middles)[:1], "mid-epoch"
    )
    return dict(sorted(stops.items()))


def _first_difference(a: _Trace, b: _Trace) -> tuple[int, str] | None:
    for step in sorted(a.records.keys() | b.records.keys()):
        if step not in a.records or step not in b.records:
            return step, "the number of steps"
        ours, theirs = a.records[step], b.records[step]
        for name in ours["states"] | theirs["states"]:
            if ours["states"].get(name) != theirs["states"].get(name):
                return step, name
        if not same(a.rows.get(step, []), b.rows.get(step, [])):
            logged = [
                {k: v for row in each.rows.get(step, []) for k, v in row.items()} for each in (a, b)
            ]
            names = [
                k for k in logged[0] | logged[1] if not same(logged[0].get(k), logged[1].get(k))
            ]
            return step, f"the metric {listed(names)}" if names else "the number of logged rows"
        if ours["batch"] != theirs["batch"]:
            return step + 1, "the batch"
    return None


def _failure(outcome: str, headline: str, step: int, culprit: str, cause: str) -> Verdict:
    when = f"at step {step}" if step else "before the first step"
    text = f"{headline}\n  First difference: {culprit}, {when}.\n  Likely cause: {cause}"
    return Verdict(outcome, text, step, culprit)


def _suspects(
    a: _Trace, b: _Trace, until: int, kinds: Sequence[str] = ()
) -> dict[str, tuple[int, str]]:
    """Untracked objects that differ by that step: from when, and their class."""
    found: dict[str, tuple[int, str]] = {}
    for step in sorted(step for step in a.records.keys() & b.records.keys() if step <= until):
        theirs = b.records[step]["untracked"]
        for name, (kind, type_name, state) in a.records[step]["untracked"].items():
            if name in theirs and theirs[name][2] != state and (kind in kinds or not kinds):
                found.setdefault(name, (step, type_name))
    return found


def _named(suspects: dict[str, tuple[int, str]]) -> str:
    return listed(f"`{name}` ({type_name})" for name, (_, type_name) in suspects.items())


def _why_nondeterministic(a: _Trace, b: _Trace, step: int, culprit: str) -> str:
    generators = _suspects(a, b, step, ["generator"])
    remedy = "Seed it, and pass it to run.restore."
    if a.unseeded:
        held = f", held in {_named(generators)}" if generators else ""
        return f"np.random.default_rng() is unseeded at {listed(a.unseeded)}{held}. {remedy}"
    if generators:
        return f"{_named(generators)} is unseeded. {remedy}"
    if a.records.get(step, {}).get("kinds", {}).get(culprit) == "generator":
        return f"{culprit} is unseeded."
    if culprit.startswith("the metric"):
        return "it depends on the clock. Send timings to run.tensorboard instead."
    return (
        "the clock, an unseeded generator, the order of a set or a folder, or a kernel that is "
        "not deterministic (see torch.use_deterministic_algorithms)."
    )


def _why_inexact(a: _Trace, b: _Trace, step: int, culprit: str) -> str:
    if suspects := _suspects(a, b, step):
        return f"{_named(suspects)} changes in training, but was never passed to run.restore."
    if culprit == "the batch":
        return "the data keeps a state of its own. Have it draw from the global generators."
    return (
        "a plain variable (a counter, a running sum, a best score) carries over from step to "
        "step. Keep it in a dict, and pass that to run.restore."
    )
