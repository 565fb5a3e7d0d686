"""What the script's datasets hold as its first loop begins, so that other data is noticed."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from runmgr.data import isolation
from runmgr.objects import files, rng
from runmgr.objects.baseline import Baseline, label
from runmgr.objects.loaders import batches

Facts = dict[str, Any]

_MOST = 8  # Datasets, the nearest to a variable first.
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


def open_files(baseline: Baseline) -> list[Any]:
    """The paths of those that the set-up has left open for reading, or has mapped."""
    opened = (each for _, each in baseline.of_kind(io.IOBase) if files.position(each) is not None)
    mapped = (each.filename for _, each in baseline.of_kind(np.memmap) if each.mode == "r")
    return [*(files.origin(each)[0] for each in opened), *mapped]


def is_inert(dataset: Any) -> bool:
    return is_inert(dataset.dataset) if type(dataset) is Subset else type(dataset) in _INERT


def _outline(dataset: Any) -> Facts:
    facts: Facts = {}
    with suppress(Exception):  # Training will say so, if it matters.
        facts["length"] = len(dataset)
        if type(dataset) is Subset:
            facts["split"] = batches.hashed(np.asarray(dataset.indices).tobytes())
    return facts


def _sample(dataset: Any, before_loading: Callable[[], None]) -> Facts:
    digests = []
    with suppress(Exception):
        for _ in range(2):
            before_loading()
            digests.append(batches.digest(dataset[len(dataset) - 1]))
        return {"sample": digests[0] if batches.is_same(*digests) else None}
    return {}


def describe(datasets: Mapping[str, Any], is_void: Callable[[], bool]) -> dict[str, Facts]:
    """The length and the last sample of each. `is_void`: whether they depend on the run's count."""
    inert = {name: each for name, each in datasets.items() if is_inert(each)}
    found = {name: _outline(each) | _sample(each, lambda: None) for name, each in inert.items()}
    if not (rest := {name: each for name, each in datasets.items() if name not in found}):
        return found

    def answers() -> Iterator[dict[str, Facts]]:
        torch.set_num_threads(1)
        facts = {name: _outline(each) for name, each in rest.items()}
        yield {} if is_void() else facts
        for name, each in rest.items() if isolation.is_complete() else ():
            facts[name] |= _sample(each, _seed)
            yield {} if is_void() else facts

    return found | (isolation.last_of(answers()) or {})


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
