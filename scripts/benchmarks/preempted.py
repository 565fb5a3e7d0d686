"""The same job, preempted ten times by signal, with runmgr and with its framework's checkpoints."""

import importlib
import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.harness import in_new_process, print_table
from runmgr.objects.compare import fingerprint

_PREEMPTIONS = 10
_WIDTHS = 256, 640
_GRACE = 10.0  # Seconds from SIGTERM to SIGKILL.


class _Plan(NamedTuple):
    train: Callable[[Any], Any]
    way: str
    folder: Path
    steps: int
    interval: int
    width: int


class _Start(NamedTuple):
    """How one process ended."""

    steps: list[int]  # That it completed.
    was_preempted: bool
    weights: str | None  # Their hash, if it completed the last step and returned.
    modules: list[str]  # That it had imported by then.


class _Outcome(NamedTuple):
    seconds: float
    preemptions: int
    twice: int
    weights: str
    modules: list[str]


def _job(plan: _Plan, pipe: Connection) -> None:
    from benchmarks.jobs import Job

    with open(plan.folder.with_suffix(".log"), "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    model = plan.train(Job(*plan[1:], lambda *event: pipe.send(event)))
    pipe.send(("returned", (fingerprint(model.state_dict()), list(sys.modules))))


def _start(plan: _Plan, point: int | None) -> _Start:
    """Run the job until it ends. As step `point` begins it gets SIGTERM, and later SIGKILL."""
    events, pipe = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_job, args=(plan, pipe))
    process.start()
    pipe.close()
    steps, deadline, weights, modules = [], None, None, []
    with events, suppress(EOFError):
        while events.poll(deadline and max(0.0, deadline - time.monotonic())):
            event, value = events.recv()
            if event == "end":
                steps.append(value)
            elif event == "returned" and plan.steps in steps:
                weights, modules = value
            elif event == "begin" and point and value >= point and deadline is None:
                process.terminate()
                deadline = time.monotonic() + _GRACE
    process.join(deadline and max(0.0, deadline - time.monotonic()))
    process.kill()
    process.join()
    if deadline is None and weights is None:
        log = plan.folder.with_suffix(".log").read_text()
        raise RuntimeError(f"The job with {plan.way} failed:\n{log[-3000:]}")
    if process.exitcode == -signal.SIGKILL:
        print(f"The job with {plan.way} was killed at step {point}.")
    return _Start(steps, deadline is not None, weights, modules)


def _finish(plan: _Plan, points: Sequence[int]) -> _Outcome:
    """Start the job again at once after each preemption, until it has finished."""
    plan.folder.mkdir()
    os.sync()  # The earlier job's writes must not slow this one.
    starts: list[_Start] = []
    began = time.perf_counter()
    while not (starts and starts[-1].weights):
        starts.append(_start(plan, points[len(starts)] if len(starts) < len(points) else None))
    seconds = time.perf_counter() - began
    shutil.rmtree(plan.folder)
    steps, last = [step for start in starts for step in start.steps], starts[-1]
    assert last.weights
    assert set(steps) == set(range(1, plan.steps + 1))
    preemptions = sum(start.was_preempted for start in starts)
    return _Outcome(seconds, preemptions, len(steps) - plan.steps, last.weights, last.modules)


def _import_what_it_needs(plan: _Plan) -> None:
    """Try a short job, so that no way is timed on importing what its library imports late."""
    for name in _finish(plan._replace(steps=3, interval=1), [2]).modules:
        if name not in sys.modules:
            with suppress(ImportError):
                importlib.import_module(name)


def _rows(plans: dict[str, _Plan], points: list[int], rounds: int) -> list[list[str]]:
    """A row for each way. The first is ours."""
    for plan in plans.values():
        _import_what_it_needs(plan)
    unbroken = {way: _finish(plan, []) for way, plan in plans.items()}
    broken: dict[str, list[_Outcome]] = {way: [] for way in plans}
    for number in range(rounds):
        for way in list(plans)[:: -1 if number % 2 else 1]:
            broken[way].append(_finish(plans[way], points))
    seconds = {way: median(each.seconds for each in tries) for way, tries in broken.items()}
    ours = next(iter(seconds.values()))
    return [
        [
            way,
            f"{unbroken[way].seconds:.1f}",
            ", ".join(f"{each.seconds:.1f}" for each in tries),
            f"{seconds[way] / ours:.2f}",
            str(min(each.preemptions for each in tries)),
            str(min(each.twice for each in tries)),
            "yes" if all(each.weights == unbroken[way].weights for each in tries) else "no",
        ]
        for way, tries in broken.items()
    ]


def _compare(scratch: Path, rounds: int, steps: int, interval: int, width: int) -> None:
    # Jobs are forked from this process, which imports the libraries and never computes.
    os.environ["HF_HUB_OFFLINE"] = "1"
    from benchmarks.jobs import FRAMEWORKS, WAYS

    points = [turn * steps // (_PREEMPTIONS + 1) for turn in range(1, _PREEMPTIONS + 1)]
    rows = []
    for framework, train in FRAMEWORKS.items():
        plans = {way: _Plan(train, way, scratch / "job", steps, interval, width) for way in WAYS}
        rows += [[framework, *row] for row in _rows(plans, points, rounds)]
    columns = ["unbroken", "preempted", "of runmgr's", "preemptions", "steps trained twice"]
    print_table(
        f"{steps} steps of a GPT-2 of width {width}, saved every {interval}. Seconds to finish.",
        ["framework", "checkpoints", *columns, "same weights"],
        rows,
    )


def compare(scratch: Path, rounds: int, steps: int = 77, interval: int = 10) -> None:
    for width in _WIDTHS:
        in_new_process(_compare, scratch, rounds, steps, interval, width)
