"""What persistent workers carry from pass to pass, on its way through a checkpoint.

For the moment of a save it is an attribute of the loader, and so comes back like any other.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from runmgr.objects.loaders import components, taps
from runmgr.objects.loaders.taps import MEMORY, Memory


def _likeness(loader: Any) -> tuple[Any, ...]:
    length = (
        len(loader.dataset)
        if hasattr(loader.dataset, "__getitem__") and hasattr(loader.dataset, "__len__")
        else None
    )
    return (
        type(loader.dataset).__qualname__,
        length,
        loader.batch_size,
        type(loader.sampler).__name__,
    )


def _memory(loader: Any) -> Memory | None:
    memory = taps.memory_of(loader)
    return memory and memory | {"loader": _likeness(loader)}


def _persistent(values: Iterable[Any]) -> list[Any]:
    return [
        x for x in values if issubclass(type(x), DataLoader) and vars(x).get("persistent_workers")
    ]


def of(*data: Any) -> list[Memory | None]:
    """For a Trainer, which builds loaders during training and knows which is which."""
    return [_memory(each) for each in _persistent(components.parts(*data))]


def give(stored: list[Memory | None], *data: Any) -> None:
    """The reverse of `of`."""
    for loader, memory in zip(_persistent(components.parts(*data)), stored, strict=False):
        vars(loader)[MEMORY] = memory


@contextmanager
def attached() -> Iterator[list[Memory]]:
    """Around a save. Yields them all, for loaders that are no part of the stored state."""
    found = {each: memory for each in taps.watch.persistent if (memory := _memory(each))}
    for loader, memory in found.items():
        vars(loader)[MEMORY] = memory
    try:
        yield list(found.values())
    finally:
        for loader in (each for each in found if each._iterator is not None):
            del vars(loader)[MEMORY]


def take_effect(stored: list[Memory], is_restored: Callable[[Any], bool]) -> None:
    """A resume goes live. Workers that the replay has started give way to the checkpoint's.

    A loader that is no part of the restored state gets the memory that was left by its like.
    """
    if not stored:
        return
    gc.collect()  # The loaders of an earlier run in this process are alike too.
    loaders = {each: vars(each).get(MEMORY) for each in _persistent(gc.get_objects())}
    left = [each for each in stored if each not in loaders.values()]
    for loader, memory in list(loaders.items()):
        is_new = not memory and (MEMORY in vars(loader) or is_restored(loader))
        if is_new or loader in taps.watch.placed:
            del loaders[loader]
            vars(loader).pop(MEMORY, None)
    waiting: list[Any] = [_likeness(each) for each, memory in loaders.items() if not memory]
    for loader, memory in loaders.items():
        likeness = None if memory else _likeness(loader)
        alike = [each for each in left if each["loader"] == likeness]
        if len(alike) * waiting.count(likeness) > 1:
            taps.watch.listeners[-1].on_doubt()
        elif memory or alike:
            taps.start_from(loader, memory or alike[0])
            taps.watch.persistent.add(loader)
