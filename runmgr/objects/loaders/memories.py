"""What persistent workers carry from pass to pass, on its way through a checkpoint.

For the moment of a save it is an attribute of the loader, and so comes back like any other.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from runmgr.objects.loaders import taps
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


@contextmanager
def attached() -> Iterator[list[Memory]]:
    """Around a save. Yields them all, for loaders that are no part of the stored state."""
    found = {each: taps.memory_of(each) for each in taps.watch.persistent}
    found = {each: memory | {"loader": _likeness(each)} for each, memory in found.items() if memory}
    for loader, memory in found.items():
        vars(loader)[MEMORY] = memory
    try:
        yield list(found.values())  # type: ignore[arg-type]
    finally:
        for loader in (each for each in found if each._iterator is not None):
            del vars(loader)[MEMORY]


def take_effect(stored: list[Memory]) -> None:
    """A resume goes live. Workers that the replay has started give way to the checkpoint's."""
    if not stored:
        return
    loaders = [
        x
        for x in gc.get_objects()
        if issubclass(type(x), DataLoader) and vars(x).get("persistent_workers")
    ]
    taken = [vars(each).get(MEMORY) for each in loaders]
    for loader, memory in zip(loaders, taken, strict=True):
        alike = (
            []
            if memory
            else [
                each for each in stored if each not in taken and each["loader"] == _likeness(loader)
            ]
        )
        if loader in taps.watch.placed:
            vars(loader).pop(MEMORY, None)
        elif len(alike) > 1:
            taps.watch.listeners[-1].on_doubt()
        elif memory or alike:
            taps.start_from(loader, memory or alike[0])
            taps.watch.persistent.add(loader)
