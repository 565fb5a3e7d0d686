"""What kind of data `run.steps` was given, and so how a resume finds its place in it."""

from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from runmgr.state import rng
from runmgr.state.objects import has_state

END: Any = object()


def samplers(loader: Any) -> list[Any]:
    found: list[Any] = []
    pending = [loader.batch_sampler, loader.sampler]
    while pending:
        if (sampler := pending.pop()) is not None and not any(sampler is s for s in found):
            found.append(sampler)
            pending += [getattr(sampler, name, None) for name in ("sampler", "batch_sampler")]
    return found


def _is_torchs(sampler: Any) -> bool:
    return type(sampler).__module__.startswith(("torch.", "torchdata."))


def is_indexed(data: Any) -> bool:
    """Whether its batches are fully told by lists of indices."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    if type(data).__iter__ is DataLoader.__iter__:
        return not has_state(data)
    # Where a StatefulDataLoader's state is only its place, indices do better: its own state
    # restores neither the workers' random numbers nor onto another number of them.
    return (
        type(data).__iter__.__module__.startswith("torchdata.")
        and not has_state(data.dataset)
        and all(map(_is_torchs, samplers(data)))
    )


def place_keepers(data: Any) -> list[Any]:
    """Those whose state is only a place in the pass, which skipping indices makes needless."""
    return [data, *filter(_is_torchs, samplers(data))] if is_indexed(data) else []


def order_sources(data: Any) -> list[Any]:
    """The samplers and what they hold. Not the dataset, whose state may be of any size."""
    found = samplers(data) if is_indexed(data) else []
    found += [value for sampler in found for value in getattr(sampler, "__dict__", {}).values()]
    return [value for value in found if value is not data.dataset]


def reseeded_generators(data: Any) -> list[Any]:
    """The generators of a loader and its samplers, which every pass seeds anew."""
    if not isinstance(data, DataLoader):
        return []
    held = [value for each in samplers(data) for value in getattr(each, "__dict__", {}).values()]
    return [value for value in (data.generator, *held) if isinstance(value, rng.GENERATOR_TYPES)]


def state_holder(data: Any) -> Any:
    """What knows its own place in the data, if anything does."""
    if is_indexed(data):
        return None
    # Accelerate's loader has the methods even where it keeps no state.
    if has_state(data) and getattr(data, "use_stateful_dataloader", True):
        return data
    in_process = isinstance(data, DataLoader) and not data.num_workers
    return data.dataset if in_process and has_state(data.dataset) else None


def workers_of(data: Any) -> int:
    return data.num_workers if isinstance(data, DataLoader) else 0


def is_unsharded(data: Any) -> bool:
    """Whether every rank would draw the same indices from it."""
    kinds = (torch.utils.data.RandomSampler, torch.utils.data.SequentialSampler)
    return is_indexed(data) and data.batch_size is not None and type(data.sampler) in kinds


def length(data: Any) -> int | None:
    # len() of a loader over an IterableDataset makes torch check it, and warn.
    with suppress(TypeError):
        return len(data) if is_indexed(data) or not isinstance(data, DataLoader) else None
    return None
