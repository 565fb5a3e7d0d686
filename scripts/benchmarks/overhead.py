"""What the loop and logging cost between saves."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.tensorboard import SummaryWriter

import runmgr
from benchmarks.harness import print_table

_BATCHES = 500
_CALLS = 2000
_ROUNDS = 9


class _Slow(Dataset[int]):
    """A batch keeps the processor busy for a millisecond."""

    def __len__(self) -> int:
        return 32 * _BATCHES

    def __getitems__(self, indices: list[int]) -> list[int]:
        until = time.perf_counter() + 0.001
        while time.perf_counter() < until:
            pass
        return indices


def _per_item(items: Iterable[Any], work: Callable[[Any], Any] = lambda item: None) -> float:
    began = time.perf_counter()
    count = 0
    for item in items:
        work(item)
        count += 1
    return (time.perf_counter() - began) / count


def compare(scratch: Path) -> None:
    loader, loss = DataLoader(_Slow(), 32, shuffle=True), torch.tensor(0.5)
    rounds = []
    with (
        runmgr.Run(scratch / "overhead", {"runmgr": {"untracked": "all"}}) as run,
        SummaryWriter(scratch / "plain") as writer,
    ):
        run.restore(state={})
        for _ in run.epochs(_ROUNDS):
            times = [_per_item(run.steps(loader)), _per_item(loader)]
            times.append(_per_item(range(_CALLS), lambda _: run.log(loss=loss)))
            run.metrics()  # So that writing them out does not slow what follows.
            times.append(_per_item(range(_CALLS), lambda at: writer.add_scalar("loss", loss, at)))
            writer.flush()
            rounds.append(times)
    steps, bare, log, add = (1e6 * median(column) for column in zip(*rounds, strict=True))
    print_table(
        f"Between saves. Medians in µs, of {_ROUNDS} rounds.",
        ["what", "runmgr", "without", "ratio"],
        [
            [what, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}"]
            for what, ours, theirs in (
                ("a 1 ms batch: `run.steps`, bare DataLoader", steps, bare),
                ("one scalar: `run.log`, `add_scalar`", log, add),
            )
        ],
    )
