"""Dicts, lists and dataclasses, which are updated in place."""

from collections import deque
from collections.abc import Iterable, MutableMapping
from typing import Any

import numpy as np
import torch

from runmgr.state import sharded
from runmgr.state.codec import Placeholder, dataclass_fields, is_dataclass_instance


def is_container(value: Any) -> bool:
    mutable = MutableMapping | list | set | deque | np.ndarray
    return isinstance(value, mutable) or is_dataclass_instance(value)


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, MutableMapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    return dataclass_fields(value).items() if is_dataclass_instance(value) else ()


class Updater:
    """Writes saved values into live ones, so that whoever holds a reference sees them."""

    def __init__(self, weights: set[int]) -> None:
        """`weights`: addresses of tensors that belong to modules."""
        # `{"best": model.state_dict()}` starts out as the model's own memory, and `[[]] * 2`
        # as one list. What is shared now was not when it was saved, so it is replaced instead.
        self._addresses = set(weights)
        self._written: set[int] = set()

    def update(self, live: Any, saved: Any) -> Any:
        """Returns `live` where it could be updated, else what should replace it."""
        if saved is Placeholder.TRACKED:
            return live
        if isinstance(saved, torch.Tensor | sharded.Shards):
            return self._tensor(live, sharded.fit(saved, live))
        if type(saved) is tuple:
            return tuple(self._items(live if isinstance(live, tuple) else (), saved))
        if not is_container(live) or id(live) in self._written:
            return sharded.fit_tree(saved)
        self._written.add(id(live))
        if is_dataclass_instance(live) and (isinstance(saved, dict) or type(saved) is type(live)):
            for name, value in children(saved):
                object.__setattr__(live, name, self.update(getattr(live, name, None), value))
        elif isinstance(live, MutableMapping) and isinstance(saved, dict):
            values = {key: self.update(live.get(key), value) for key, value in saved.items()}
            live.clear()
            for key, value in values.items():
                live[key] = value
        elif isinstance(live, list) and isinstance(saved, list):
            live[:] = self._items(live, saved)
        elif isinstance(live, set) and isinstance(saved, set):
            live.clear()
            live.update(saved)
        elif isinstance(live, deque) and isinstance(saved, deque):
            live.clear()
            live.extend(saved)
        elif _same_array_kind(live, saved):
            live[...] = saved
        else:
            return sharded.fit_tree(saved)
        return live

    def _items(self, live: Any, saved: Any) -> list[Any]:
        return [
            self.update(live[i] if i < len(live) else None, item) for i, item in enumerate(saved)
        ]

    def _tensor(self, live: Any, saved: torch.Tensor) -> torch.Tensor:
        if not isinstance(live, torch.Tensor) or live.is_sparse or saved.is_sparse:
            return saved
        address = address_of(live)
        fits = (live.shape, live.dtype) == (saved.shape, saved.dtype) and live.is_contiguous()
        if not fits or address in self._addresses or live.is_inference():
            return saved
        self._addresses.add(address)
        live.detach().copy_(saved)
        return live


def address_of(tensor: torch.Tensor) -> int:
    has_none = tensor.is_sparse or tensor.device.type == "xla" or torch.nn.parameter.is_lazy(tensor)
    return id(tensor) if has_none else sharded.local(tensor).data_ptr() or id(tensor)


def _same_array_kind(live: Any, saved: Any) -> bool:
    both = isinstance(live, np.ndarray) and isinstance(saved, np.ndarray)
    return both and (live.shape, live.dtype) == (saved.shape, saved.dtype) and live.flags.writeable
