"""What a save pays for data that training can reach and never changes."""

import pickle
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import runmgr
from benchmarks.harness import in_new_process, print_table
from benchmarks.workload import Workload

_SAVES = 9
_DATA: dict[str, Callable[[], Any]] = {
    "nothing": lambda: None,
    "a million tuples": lambda: [(f"{index}.jpg", index % 1000) for index in range(10**6)],
    "a million dicts": lambda: [{"text": f"row {index}", "label": index} for index in range(10**6)],
    "an array of 1 GB": lambda: np.ones(10**9 // 4, np.float32),
    "100,000 small tensors": lambda: [torch.zeros(10, 3) for _ in range(10**5)],
    "an Arrow table of 1 GB": lambda: import_module("pyarrow").table([np.ones(10**9 // 8)], ["x"]),
}


def _measure(folder: Path, name: str, is_named: bool) -> tuple[float, float, int, float]:
    """Seconds to the first step; seconds that a save blocks; its bytes; seconds to pickle."""
    with runmgr.Run(folder, {"runmgr": {"keep_last": 1}}) as run:
        work, data, marks = Workload(0.01, 80), _DATA[name](), [time.perf_counter()]
        if is_named:
            run.restore(model=work.model, optimizer=work.optimizer)
        for _ in run.steps(until=_SAVES + 3):
            marks.append(time.perf_counter())
            work.step()
            run.checkpoints()  # Waits for the last save.
            run.save()
            marks.append(time.perf_counter())
        began = time.perf_counter()
        pickle.dumps(data, pickle.HIGHEST_PROTOCOL)
        pickling = time.perf_counter() - began
    first, *blocked = np.diff(marks)[::2]
    size = sum(path.stat().st_size for path in run.checkpoints()[-1].path.iterdir())
    return first, median(blocked[2:]), size, pickling


def compare(scratch: Path) -> None:
    cases = [("nothing", True), *((name, False) for name in _DATA)]
    results = [
        in_new_process(_measure, scratch / f"untouched-{index}", *case)
        for index, case in enumerate(cases)
    ]
    _, least_blocked, least_size, _ = results[1]
    rows = [
        [
            name + ", with run.restore" * is_named,
            f"{first:.2f}",
            f"{1e3 * blocked:.1f}",
            "" if name == "nothing" else f"{(blocked - least_blocked) / pickling:.2f}",
            f"{size - least_size:+,}",
        ]
        for (name, is_named), (first, blocked, size, pickling) in zip(cases, results, strict=True)
    ]
    print_table(
        f"10 MB of model and optimizer, beside untouched data. Medians of {_SAVES} saves.",
        [
            "the data",
            "s to the first step",
            "ms a save blocks",
            "added / pickle.dumps",
            "bytes added",
        ],
        rows,
    )
