"""What the digest of the user's variables adds to a save."""

import collections
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import runmgr
from benchmarks.harness import in_new_process, print_table
from benchmarks.workload import Workload
from runmgr.resume.checks.checks import Checks

_SAVES = 9


def _large() -> dict[str, Any]:
    return {
        "transitions": collections.deque((np.ones(4), step, 1.0) for step in range(500_000)),
        "tensors": [torch.ones(1_000_000) for _ in range(200)],
        "vocabulary": {str(index): index for index in range(1_000_000)},
        "nested": [[[{"a": [1.0] * 99}] * 99] * 99] * 99,
    }


def _measure(folder: Path, is_large: bool) -> tuple[float, float]:
    """The median seconds of the checks, and of all that a save blocks for, at 1 GB."""
    to_record, checking, blocked = Checks.to_record, [], []

    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        record = to_record(*arguments)
        checking.append(time.perf_counter() - began)
        return record

    Checks.to_record = timed  # type: ignore[method-assign, assignment]
    with runmgr.Run(folder, {"runmgr": {"keep_last": 1}}) as run:
        work, variables = Workload(1, 80), _large() if is_large else {}
        run.restore(model=work.model, optimizer=work.optimizer)
        asked = None
        for step in run.steps(until=_SAVES + 3):
            blocked += [time.perf_counter() - asked] if asked else []
            work.step()
            run.checkpoints()  # Waits for the last save.
            if step > 2:
                run.save()
                asked = time.perf_counter()
        variables.clear()
    return median(checking[1:]), median(blocked)


def compare(scratch: Path) -> None:
    rows = []
    for name, is_large in (("a model and an optimizer", False), ("also 1 GB of containers", True)):
        checks, blocked = in_new_process(_measure, scratch / f"checks-{is_large}", is_large)
        rest = blocked - checks
        rows.append([name, f"{1e3 * checks:.1f}", f"{1e3 * rest:.1f}", f"{checks / rest:.2f}"])
    print_table(
        f"The checks in a save of 1 GB. Medians in ms, of {_SAVES} saves.",
        ["the user's variables", "checks", "the rest of the save", "ratio"],
        rows,
    )
