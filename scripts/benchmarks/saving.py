"""What a save costs a training loop, and how long a restore takes."""

import importlib
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.harness import (
    in_new_process,
    peak_memory,
    print_table,
    reset_peak_memory,
    warm_memory,
)
from benchmarks.ways import WAYS
from benchmarks.workload import Workload
from runmgr.store import files

Samples = dict[str, list[float]]
_QUIET_STEPS = 3
_RESTORES = 2
_WARM_COPIES = 3


class _Done(Exception):
    """Leaves a run without the save that a clean exit makes."""


def save(name: str, folder: Path, gigabytes: float, tensors: int, saves: int) -> Samples:
    work, found, in_hooks = Workload(gigabytes, tensors), defaultdict(list), []
    work.step(), work.step()
    memory = reset_peak_memory()
    work.step()
    memory = max(memory, peak_memory())
    # Around whatever hook the way adds, so that a wait there counts as blocked.
    work.optimizer.register_step_pre_hook(lambda *_: in_hooks.append(-work.now()))
    way = WAYS[name](work, folder)
    work.optimizer.register_step_pre_hook(lambda *_: in_hooks.append(work.now()))

    def step(target: Path | None = None) -> tuple[float, float]:
        """Its time, and the part that is not training."""
        in_hooks.clear()
        began = work.now()
        way.between_steps(target)
        between = work.now() - began
        work.step()
        return work.now() - began, between + sum(in_hooks)

    with suppress(_Done), way.stack:
        for _ in range(_QUIET_STEPS):
            step()
        for index in range(saves):
            (target := folder / str(index)).mkdir()
            quiet = median(step()[0] for _ in range(_QUIET_STEPS))
            warm_memory(_WARM_COPIES * work.size)
            way.durable_at, began = None, work.now()
            steps = [step(target)]
            while way.durable_at is None:
                steps.append(step())
            found["blocked" if index else "first"].append(sum(blocked for _, blocked in steps))
            if index:
                found["lost"].append(sum(seconds - quiet for seconds, _ in steps))
                found["durable"].append(way.durable_at - began)
            found["step"].append(quiet)
        found["memory"].append((peak_memory() - memory) / work.size)
        raise _Done
    return found


def _restore(name: str, folder: Path, gigabytes: float, tensors: int) -> float:
    for path in filter(Path.is_file, folder.rglob("*")):  # Into the page cache.
        files.digest_of(path)
    work = Workload(gigabytes, tensors)
    warm_memory(_WARM_COPIES * work.size)
    began = work.now()
    way = WAYS[name](work, folder)
    with suppress(_Done), way.stack:
        way.restore_and_step(folder / "0")
        seconds = way.stepped_at - began
        assert all(state["step"] > 1 for state in work.optimizer.state.values())
        raise _Done
    return seconds


def compare(
    scratch: Path, names: list[str], gigabytes: float, tensors: int, rounds: int, saves: int
) -> None:
    for library in filter(None, (WAYS[name].library for name in names)):
        importlib.import_module(library)
    samples: dict[str, Samples] = {name: defaultdict(list) for name in names}
    for _ in range(rounds):
        for name in names:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                arguments = name, Path(folder), gigabytes, tensors
                for key, values in in_new_process(save, *arguments, saves).items():
                    samples[name][key] += values
                for _ in range(_RESTORES if WAYS[name].can_restore else 0):
                    samples[name]["restore"].append(in_new_process(_restore, *arguments))
            files.sync(scratch)

    def cell(values: list[float]) -> str:
        return f"{1000 * median(values):,.0f}" if values else ""

    times = "blocked", "first", "lost", "durable", "restore"
    step = cell([seconds for each in samples.values() for seconds in each["step"]])
    print_table(
        f"{gigabytes:g} GB in {tensors:,} tensors; a step takes {step} ms. "
        f"Medians in ms, of {rounds} rounds of {saves} saves.",
        ["way", "blocked", "first save", "lost", "durable", "restore + step", "extra copies"],
        (
            [name, *(cell(each[key]) for key in times), f"{median(each['memory']):.2f}"]
            for name, each in samples.items()
        ),
    )
