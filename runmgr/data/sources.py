"""What kind of data `run.steps` was given, and so how a resume finds its place in it."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from runmgr.data import components
from runmgr.data.libraries import is_bar, only_passes_on
from runmgr.objects import iterators, rng
from runmgr.tracked.kinds.stateful import has_state

END: Any = object()


def without_bar(data: Any) -> Any:
    return without_bar(data.iterable) if is_bar(data) else data


def unwrapped(data: Any) -> Any:
    """The data itself, if it is inside a progress bar, or a loader that Accelerate has wrapped."""
    data = without_bar(data)
    is_wrapped = only_passes_on(data) and is_indexed(data.base_dataloader)
    return data.base_dataloader if is_wrapped else data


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


def _has_only_a_place(sampler: Any) -> bool:
    return _is_torchs(sampler) or type(sampler).__module__.startswith("accelerate.")


def is_indexed(data: Any) -> bool:
    """Whether lists of indices fully determine its batches."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    if type(data).__iter__ is DataLoader.__iter__:
        return not has_state(data)
    # If a StatefulDataLoader's state is only its position, skipping indices is better: that state
    # lacks the workers' random numbers, and fits only the same number of workers.
    return (
        type(data).__iter__.__module__.startswith("torchdata.")
        and not has_state(data.dataset)
        and all(map(_has_only_a_place, samplers(data)))
    )


def place_keepers(data: Any) -> list[Any]:
    """The objects whose state is only a position in the pass. Skipping indices replaces it."""
    return [data, *filter(_is_torchs, samplers(data))] if is_indexed(data) else []


def order_sources(data: Any) -> list[Any]:
    """The samplers and what they hold. Not the dataset, whose state may be of any size."""
    data = unwrapped(data)
    found = samplers(data) if is_indexed(data) else []
    found += [value for sampler in found for value in getattr(sampler, "__dict__", {}).values()]
    return [value for value in found if value is not data.dataset]


def readers(data: Any) -> list[Any]:
    """The objects that reading a pass may change, and that decide what it gives."""
    data = unwrapped(data)
    if is_indexed(data):
        return order_sources(data)
    is_replayed = state_holder(data) is None and type(data) not in (list, tuple)
    found = components.parts(data) if is_replayed else []
    return found + [each for part in found for each in iterators.generators_of(part)]


def held_generators(loader: Any) -> dict[tuple[int, str], Any]:
    """The generators that the samplers hold, by sampler number and attribute name."""
    return {
        (index, name): value
        for index, sampler in enumerate(samplers(loader))
        for name, value in getattr(sampler, "__dict__", {}).items()
        if isinstance(value, rng.GENERATOR_TYPES) and value is not torch.default_generator
    }


def reseeded_generators(data: Any) -> list[Any]:
    """The generators of a loader and its samplers, which every pass seeds anew."""
    if not isinstance(data, DataLoader):
        return []
    return [each for each in (data.generator, *held_generators(data).values()) if each is not None]


def state_holder(data: Any) -> Any:
    """The object whose `state_dict` holds the position in the data, or None."""
    if is_indexed(data):
        return None
    # Accelerate's loader has the methods even where it keeps no state.
    if has_state(data) and getattr(data, "use_stateful_dataloader", True):
        return data
    in_process = isinstance(data, DataLoader) and not data.num_workers
    return data.dataset if in_process and has_state(data.dataset) else None


def workers_of(data: Any) -> int:
    data = unwrapped(data)
    return data.num_workers if isinstance(data, DataLoader) else 0


def batch_size_of(data: Any) -> int | None:
    """The batch size, or None unless torch's code makes the batches, so that we can rebatch."""
    if issubclass(type(data), DataLoader) and data.batch_sampler is not None:
        is_torchs = type(data).__iter__.__module__.startswith(("torch.", "torchdata."))
        if is_torchs and _is_torchs(data.batch_sampler):
            return getattr(data.batch_sampler, "batch_size", None)
    return None


def length(data: Any) -> int | None:
    """The length in batches, or None if it is not known."""
    inner = unwrapped(data)
    # len() of a loader over an IterableDataset makes torch check it, and warn.
    if is_indexed(inner) or not isinstance(inner, DataLoader):
        with suppress(TypeError):
            return len(inner)
    return data.total if is_bar(data) and type(data.total) is int else None


def describe(data: Any) -> str:
    """For a message, such as "the DataLoader over Shards"."""
    over = f" over {type(data.dataset).__name__}" if isinstance(data, DataLoader) else ""
    kind = f"generator {data.__name__}" if inspect.isgenerator(data) else type(data).__name__
    return f"the {kind}{over}"
