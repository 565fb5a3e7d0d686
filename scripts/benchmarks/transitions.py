"""What a replay buffer of many small values costs to save and to resume, beside pickle."""

import collections
import dataclasses
import os
import pickle
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

import runmgr
from benchmarks.harness import in_new_process, peak_memory, print_table, reset_peak_memory

_SAVES = 3
_SETTINGS = {"runmgr": {"untracked": ["blocked", "asked", "empty", "full"], "keep_last": 1}}


class Step(NamedTuple):
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    done: Any


@dataclasses.dataclass
class Experience:
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    done: Any


def _separate(count: int) -> Iterator[Any]:
    return ((np.full(4, i, "f"), i % 3, i / 7, np.ones(4, "f"), False) for i in range(count))


def _chained(
    make: Callable[..., Any], observe: Callable[[int], Any]
) -> Callable[[int], Iterator[Any]]:
    """As an environment's loop makes them: each `next_obs` is the next item's `obs`."""

    def items(count: int) -> Iterator[Any]:
        obs = observe(0)
        for i in range(count):
            following = observe(i)
            yield make(obs, np.int64(i % 3), i / 7, following, i % 200 == 0)
            obs = following

    return items


def _vector(i: int) -> Any:
    return np.full(4, i, "f")


def _as_dict(*values: Any) -> dict[str, Any]:
    return dict(zip(Step._fields, values, strict=True))


class _Case(NamedTuple):
    container: Any
    items: Callable[[int], Iterator[Any]]
    counts: tuple[int, ...]


_CASES = {
    "a deque of tuples": _Case(collections.deque, _separate, (100_000, 1_000_000)),
    "a list of namedtuples that share arrays": _Case(list, _chained(Step, _vector), (100_000,)),
    "a deque of dicts": _Case(collections.deque, _chained(_as_dict, _vector), (100_000,)),
    "a deque of dataclasses": _Case(collections.deque, _chained(Experience, _vector), (100_000,)),
    "a deque of namedtuples of tensors": _Case(
        collections.deque, _chained(Step, lambda i: torch.full((1, 4), i / 7)), (100_000,)
    ),
    "a deque of stacked frames": _Case(
        collections.deque, _chained(Step, lambda i: np.full((4, 84, 84), i % 256, "u1")), (10_000,)
    ),
    "a list of floats": _Case(list, lambda count: (i / 7 for i in range(count)), (1_000_000,)),
}


class _Done(Exception):
    """Leaves a run without the save that a clean exit makes."""


def _timed(function: Callable[[Any], Any], argument: Any) -> float:
    began = time.perf_counter()
    result = function(argument)
    seconds = time.perf_counter() - began
    del result
    return seconds


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _save(folder: Path, name: str, count: int) -> tuple[float, float, float]:
    """The seconds blocked, those of `pickle.dumps`, and the extra memory over the buffer's."""
    buffer, blocked, asked = _CASES[name].container(), [], None
    with suppress(_Done), runmgr.Run(folder, _SETTINGS) as run:
        run.restore(buffer=buffer)
        for step in run.steps(until=_SAVES + 3):
            blocked += [time.perf_counter() - asked] if asked else []
            if step == 1:
                empty = _resident()
                buffer.extend(_CASES[name].items(count))
                full = reset_peak_memory()
            run.checkpoints()  # Waits for the last save.
            if len(blocked) == _SAVES:
                raise _Done
            if step > 2:
                run.save()
                asked = time.perf_counter()
    extra = (peak_memory() - full) / (full - empty)
    pickled = median(_timed(pickle.dumps, buffer) for _ in range(_SAVES))
    (folder / "pickle").write_bytes(pickle.dumps(buffer))
    return median(blocked), pickled, extra


def _resume(folder: Path, name: str, count: int) -> float:
    """The seconds from entering the run until its next step begins."""
    buffer, began = _CASES[name].container(), time.perf_counter()
    with suppress(_Done), runmgr.Run(folder, _SETTINGS) as run:
        run.restore(buffer=buffer)
        for _ in run.steps(until=_SAVES + 3):
            seconds = time.perf_counter() - began
            assert len(buffer) == count
            raise _Done
    return seconds


def _unpickle(folder: Path) -> float:
    return _timed(lambda path: pickle.loads(path.read_bytes()), folder / "pickle")


def compare(scratch: Path, shrink: int = 1, names: Sequence[str] = tuple(_CASES)) -> None:
    """`shrink` divides the number of items, for a quick try."""
    rows, folder = [], scratch / "transitions"
    for name in names:
        for count in (count // shrink for count in _CASES[name].counts):
            blocked, pickled, extra = in_new_process(_save, folder, name, count)
            resumed = in_new_process(_resume, folder, name, count)
            unpickled = in_new_process(_unpickle, folder)
            shutil.rmtree(folder)
            cells = [f"{1e3 * blocked:,.0f}", f"{1e3 * pickled:,.0f}", f"{blocked / pickled:.2f}"]
            cells += [f"{extra:.2f}", f"{1e3 * resumed:,.0f}", f"{1e3 * unpickled:,.0f}"]
            rows.append([name, f"{count:,}", *cells])
    columns = ["blocked", "`pickle.dumps`", "ratio", "extra copies", "resume", "`pickle.loads`"]
    print_table(
        f"Many small values. Times in ms; those of saving are medians of {_SAVES}.",
        ["buffer", "items", *columns],
        rows,
    )
