"""`rehearse`: whether an experiment resumes exactly, found out in a minute rather than a week."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from runmgr import credentials
from runmgr.commands.entry import check_entry
from runmgr.commands.plans import new_script
from runmgr.config import experiment as experiments
from runmgr.config import yaml_io
from runmgr.config.hparams import Values, diff, same
from runmgr.errors import EXIT_STOPPED, ConfigError, RunError
from runmgr.messages import listed, notice
from runmgr.store import logs
from runmgr.store.paths import PathLike, RunFolder
from runmgr.store.record import read_record
from runmgr.store.snapshot import read_snapshot

_FEWEST_STEPS = 6
_SCRATCH = "runmgr-rehearsal-"


class Rehearsal(NamedTuple):
    """The result of a rehearsal."""

    outcome: str  # exact, nondeterministic or inexact.
    text: str
    step: int | None = None  # The first step that differs.
    culprit: str | None = None  # What differs at that step.


class _Observed(NamedTuple):
    """What one run of a rehearsal has shown."""

    records: dict[int, dict[str, Any]]  # The state after each step, and the next batch.
    rows: dict[int, list[dict[str, Any]]]
    unseeded: list[str]
    warnings: list[str]
    findings: list[str]  # What the checks on each resume found.
    suspects: list[str]  # What could not be put back.
    is_cut_short: bool  # Whether the experiment has more steps.
    failure: str | None  # The output of a resumed process that failed.
    own_path: str | None  # The path that a script chose for its run, if it chose one.
    hparams: Values
    is_script: bool
    gradients: list[str]  # Of an adopted script: a digest of each loss that it has differentiated.


def rehearse(experiment: PathLike, overrides: Sequence[str] = (), *, steps: int = 18) -> Rehearsal:
    """Run `steps` steps unbroken, twice, and then with interruptions, and compare them all.

    Passes over the data are cut to a third of `steps`, so that epochs end. `experiment` may be a
    script, as for `launch`.
    """
    if steps < _FEWEST_STEPS:
        raise ConfigError(f"A rehearsal needs at least {_FEWEST_STEPS} steps.")
    job: dict[str, Any] = {"steps": steps, "longest_pass": steps // 3}
    if experiments.is_script(experiment):
        entry, script = new_script(experiment, overrides)
        job |= {"entry": entry, "script": asdict(script)}
    else:
        found = experiments.load(experiments.find(experiment), overrides)
        job |= {"entry": found.entry, "hparams": yaml_io.dump(found.values)}
    check_entry(job["entry"])
    with tempfile.TemporaryDirectory(prefix=_SCRATCH) as scratch:
        notice("running unbroken")
        unbroken = _perform(job, Path(scratch, "first"), [])
        stops = _stops(unbroken)
        notice("running unbroken again")
        again = _perform(job, Path(scratch, "second"), [])
        if fickle := _other_start(unbroken, again):
            headline = f"{experiment} would not find its run again."
            return _failure("inexact", headline, 0, *fickle)
        if difference := _first_difference(unbroken, again):
            step, culprit = difference
            cause = _why_nondeterministic(unbroken, again, step, culprit)
            headline = f"{experiment} is not deterministic, even without interruptions."
            return _failure("nondeterministic", headline, step, culprit, cause)
        if unbroken.gradients and (number := _first_unlike_python(job, Path(scratch))):
            text = (
                f"{experiment} trains otherwise under runmgr than under plain python, from its "
                f"call number {number} of backward on."
            )
            return Rehearsal("inexact", text, None, "the loss")
        *most, last = (f"step {step} ({place})" for step, place in stops.items())
        plan = f"{', '.join(most)} and {last}" if most else last
        notice(f"running with stops after {plan}")
        resumed = _perform(job, Path(scratch, "resumed"), list(stops))

    headline = f"{experiment} does not resume exactly, when stopped after {plan}."
    if difference := _first_difference(unbroken, resumed):
        step, culprit = difference
        verdict = _failure("inexact", headline, step, culprit, _why_inexact(resumed, culprit))
    elif resumed.findings:  # A lost value may take more steps than these to show.
        culprit = listed(resumed.suspects) if resumed.suspects else "state that is not restored"
        cause = _why_inexact(resumed, culprit)
        verdict = _failure("inexact", headline, min(stops), culprit, cause)
    else:
        done = f"{max(unbroken.records)} steps, stopped after {plan}"
        lines = [f"{experiment} resumes exactly: {done}.", *_unseen(unbroken)]
        lines[0] += " Its losses are the same as under plain python." * bool(unbroken.gradients)
        verdict = Rehearsal("exact", "\n  Not seen: ".join(lines))
    return verdict._replace(text=verdict.text + _what_was_said(unbroken, resumed))


def _first_unlike_python(job: dict[str, Any], scratch: Path) -> int | None:
    """Both runs read whole passes, as plain Python cannot be made to cut one short."""
    notice("running beside plain python")
    ours = _perform(job | {"longest_pass": job["steps"] + 1}, scratch / "whole", []).gradients
    theirs = _perform(job | {"gradients": len(ours)}, scratch / "plain", []).gradients
    pairs = enumerate(itertools.zip_longest(ours, theirs), 1)
    return next((number for number, (a, b) in pairs if a != b), None)


def _perform(job: dict[str, Any], folder: Path, stops: list[int]) -> _Observed:
    trace = folder.with_suffix(".jsonl")
    trace.touch()
    failure = None
    command = [sys.executable, "-P", "-m", "runmgr.commands.rehearsal_probe"]
    for stop_at in [*stops, None]:
        request = json.dumps(job | {"folder": str(folder), "trace": str(trace), "stop_at": stop_at})
        result = subprocess.run(
            command,
            input=request,
            env=os.environ | {"RUNMGR_MIRROR": "off"} | credentials.for_a_child(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if result.returncode != (EXIT_STOPPED if stop_at else 0):
            failure = result.stdout[-6000:]
            if not stops or stop_at == stops[0]:
                ending = f"The experiment ended with status {result.returncode}, before any stop"
                raise RunError(f"{ending}:\n{failure}")
            break
    notes = [json.loads(line) for line in trace.read_bytes().splitlines()]
    rows = itertools.groupby(logs.read_rows(RunFolder(folder)), key=lambda row: row["step"])
    findings = [text for each in read_record(RunFolder(folder)).attempts for text in each.findings]

    def noted(key: str) -> list[Any]:
        return [note[key] for note in notes if key in note]

    return _Observed(
        records={note["step"]: note for note in notes if "step" in note},
        rows={step: list(group) for step, group in rows},
        unseeded=list(dict.fromkeys(noted("unseeded"))),
        warnings=list(dict.fromkeys(noted("warning"))),
        findings=findings,
        suspects=list(dict.fromkeys(name for each in noted("suspects") for name in each)),
        is_cut_short=any(noted("is_cut_short")),
        failure=failure,
        own_path=next(iter(noted("own_path")), None),
        hparams=read_snapshot(RunFolder(folder)) or {},
        is_script="script" in job,
        gradients=noted("gradient"),
    )


def _stops(trace: _Observed) -> dict[int, str]:
    """Where to stop: after an epoch's last step, and after an odd and an even step within one."""
    records = trace.records
    usable = [step for step in records if {step - 1, step + 1} <= records.keys()]
    if not usable:
        raise RunError(
            "The experiment took fewer than two steps of run.steps: there is nothing to rehearse."
        )
    ends = [step for step in usable if records[step]["epoch"] != records[step - 1]["epoch"]]
    middles = [step for step in usable if step not in ends]
    later = [step for step in middles if step > (ends[0] + 1 if ends else len(usable) // 2)]
    stops = dict.fromkeys(ends[:1], "an epoch's end")
    for parity in (0, 1):  # Code that acts on every second step is exact after only one of them.
        fitting = [step for step in (*later, *middles) if step % 2 == parity]
        stops |= dict.fromkeys(fitting[:1], "mid-epoch")
    return dict(sorted(stops.items()))


def _other_start(a: _Observed, b: _Observed) -> tuple[str, str] | None:
    """What differs between two starts of a script but must not, and the advice for it."""
    if a.own_path != b.own_path:
        found = f"it opened {a.own_path}, and then {b.own_path}"
        return "the run's folder", (
            f"{found}. Leave the path out, so that runmgr chooses it: Run(hparams=args)."
        )
    # A value that holds a path in the run's folder differs only because our scratch folders do.
    if changes := [each for each in diff(a.hparams, b.hparams) if _SCRATCH not in str(each.old)]:
        return f"the hyperparameter {listed(change.key for change in changes)}", (
            f"it is new at every start ({changes[0]}). Give it a fixed value, or leave it out of "
            "hparams."
        )
    return None


def _first_difference(a: _Observed, b: _Observed) -> tuple[int, str] | None:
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


def _failure(outcome: str, headline: str, step: int, culprit: str, cause: str) -> Rehearsal:
    when = f"at step {step}" if step else "before the first step"
    text = f"{headline}\n  First difference: {culprit}, {when}.\n  Likely cause: {cause}"
    return Rehearsal(outcome, text, step, culprit)


def _unseeded_generators(a: _Observed, b: _Observed, until: int) -> dict[str, str]:
    """The generators in use that differ by step `until`, with their classes."""
    return {
        name: kind
        for step in a.records.keys() & b.records.keys()
        for name, (kind, state) in a.records[step]["generators"].items()
        if step <= until and b.records[step]["generators"].get(name, [kind, state])[1] != state
    }


def _named(suspects: dict[str, str]) -> str:
    return listed(f"`{name}` ({kind})" for name, kind in suspects.items())


def _why_nondeterministic(a: _Observed, b: _Observed, step: int, culprit: str) -> str:
    generators = _unseeded_generators(a, b, step)
    remedy = "Seed it."
    if a.unseeded and generators:
        held = f", held in {_named(generators)}"
        return f"np.random.default_rng() is unseeded at {listed(a.unseeded)}{held}. {remedy}"
    if generators:
        return f"{_named(generators)} is unseeded. {remedy}"
    if a.records.get(step, {}).get("kinds", {}).get(culprit) == "generator":
        return f"{culprit} is unseeded."
    if culprit.startswith("the metric"):
        return "it depends on the clock. Send timings to run.tensorboard instead."
    if a.is_script and not step:
        return (
            f"{culprit} is built from random generators that are not seeded. Entering the run "
            "seeds them, so build it inside the `with`, or call torch.manual_seed first."
        )
    where = f" (as at {listed(a.unseeded)})" if a.unseeded else ""
    return (
        f"the clock, an unseeded generator{where}, the order of a set or a folder, or a kernel "
        "that is not deterministic (see torch.use_deterministic_algorithms)."
    )


def _why_inexact(resumed: _Observed, culprit: str) -> str:
    if resumed.suspects:
        return f"{listed(resumed.suspects)} cannot be put back. See below."
    if resumed.warnings or resumed.failure:
        return "see below."
    if culprit == "the batch":
        return (
            "the data keeps a state of its own. Have it draw random numbers from the global "
            "generators of torch, NumPy or Python."
        )
    return (
        "state that no check can see, such as that of a C extension, a file or a library's "
        "globals. Give it state_dict() and load_state_dict(), and pass it to run.restore."
    )


def _what_was_said(unbroken: _Observed, resumed: _Observed) -> str:
    """The warnings of the unbroken run, and what the first resume that found anything found."""
    places = [re.search(r"resumed at step \d+, but (not exactly. )?", t) for t in resumed.warnings]
    pairs = list(zip(resumed.warnings, places, strict=True))
    first = next((place[0].partition(",")[0] + "," for place in places if place), "")
    texts = [*unbroken.warnings, *(text for text, place in pairs if not place)]
    for text, place in pairs:
        if place and place[0].startswith(first) and text[place.end() :] not in texts:
            texts.append(f"It {text[place.start() :]}")
    texts += [f"A resume failed:\n{resumed.failure}"] if resumed.failure else []
    return "".join(f"\n\n{textwrap.indent(text, '  ')}" for text in dict.fromkeys(texts))


def _unseen(trace: _Observed) -> list[str]:
    """What the steps have not put to the test."""
    first, last = trace.records[min(trace.records)], trace.records[max(trace.records)]
    steps = f"in these {last['step']} steps"
    idle = [
        name
        for name, state in last["states"].items()
        if name in last["kinds"]
        and all(r["states"].get(name) == state for r in trace.records.values())
    ]
    gaps = [
        (not last["updates"], f"no optimizer stepped {steps}."),
        (last["epoch"] == first["epoch"], f"no epoch ended {steps}."),
        (idle, f"{listed(idle)} did not change {steps}."),
        (
            trace.is_cut_short,
            f"what the code does after step {last['step']}. Raise --steps to see more.",
        ),
    ]
    return [text for is_missing, text in gaps if is_missing]
