"""What the script's datasets hold as its first loop begins, so that other data is noticed."""

import json
import os
import select
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from runmgr.objects import rng
from runmgr.objects.baseline import Baseline, label
from runmgr.objects.loaders import batches

Facts = dict[str, Any]

_MOST = 8  # Datasets, the nearest to a variable first.
_PATIENCE = 60  # Seconds for their samples.
_INERT = TensorDataset, list, tuple, range, torch.Tensor, np.ndarray


def in_baseline(baseline: Baseline) -> dict[str, tuple[str, Any]]:
    """The map-style datasets by their labels, each with the root that leads to it."""
    found: dict[int, tuple[list[str], Any]] = {}
    for number, value in baseline.of_kind((DataLoader, Dataset)):
        path, is_loader = baseline.path(number), not issubclass(type(value), Dataset)
        dataset = value.dataset if is_loader else value
        kind = type(dataset)
        if (
            hasattr(kind, "__getitem__")
            and hasattr(kind, "__len__")
            and not issubclass(kind, IterableDataset)
        ):
            found[id(dataset)] = min(
                found.get(id(dataset), (path, dataset)),
                (path, dataset),
                key=lambda each: (len(each[0]), each[0]),
            )
    nearest = sorted(found.values(), key=lambda each: (len(each[0]), each[0]))[:_MOST]
    return {label(path): (path[0], dataset) for path, dataset in nearest}


def is_inert(dataset: Any) -> bool:
    return is_inert(dataset.dataset) if type(dataset) is Subset else type(dataset) in _INERT


def _facts(dataset: Any, before_loading: Callable[[], None]) -> Facts:
    facts: Facts = {}
    with suppress(Exception):  # Training will say so, if it matters.
        facts["length"] = length = len(dataset)
        if type(dataset) is Subset:
            facts["split"] = batches.hashed(np.asarray(dataset.indices).tobytes())
        digests = []
        for _ in range(2):
            before_loading()
            digests.append(batches.digest(dataset[length - 1]))
        facts["sample"] = digests[0] if batches.is_same(*digests) else None
    return facts


def describe(datasets: Mapping[str, Any], is_void: Callable[[], bool]) -> dict[str, Facts]:
    """The length and the last sample of each. `is_void`: whether they depend on the run's count.

    The user's code runs in a forked process, so that it can draw, count and open files in vain.
    """
    found = {name: _facts(each, lambda: None) for name, each in datasets.items() if is_inert(each)}
    if not (rest := {name: each for name, each in datasets.items() if name not in found}):
        return found
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            facts = {name: _facts(each, _seed) for name, each in rest.items()}
            os.write(writing, json.dumps({} if is_void() else facts).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe, suppress(ValueError):
        try:
            (poll := select.poll()).register(pipe, select.POLLIN)
            found |= json.loads(pipe.read(1 << 16) if poll.poll(_PATIENCE * 1000) else b"")
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return found


def _seed() -> None:
    for name in ("python", "numpy", "torch"):
        rng.seed_global(name, 0)


def differences(then: Mapping[str, Facts], now: Mapping[str, Facts]) -> list[str]:
    found = []
    for name in (name for name in now if name in then):
        old, new = then[name], now[name]
        if (lengths := (old.get("length"), new.get("length")))[0] != lengths[
            1
        ] and None not in lengths:
            found.append(f"{name} has {lengths[1]:,} samples, and had {lengths[0]:,}")
        elif old.get("split") != new.get("split") and "split" in old and "split" in new:
            found.append(f"{name} is another split of its dataset")
        elif (
            old.get("sample")
            and new.get("sample")
            and not batches.is_same(old["sample"], new["sample"])
        ):
            found.append(f"{name} holds other samples")
    return found
