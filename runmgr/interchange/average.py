"""The mean of many sets of weights, with only one set in memory at a time."""

from collections.abc import Mapping
from typing import Any

import torch

from runmgr.errors import CheckpointError
from runmgr.messages import listed


class Average:
    """A running mean in 64 bits. Integers, bools and extra state are taken from the last set."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: dict[str, torch.Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._others: dict[str, Any] = {}
        self._layout: dict[str, tuple[str, Any]] = {}

    def add(self, weights: Mapping[str, Any], source: str) -> None:
        owners: dict[int, str] = {}
        layout = {
            key: (owners.setdefault(id(value), key) if _has_mean(value) else key, _shape(value))
            for key, value in weights.items()
        }
        if self._count and layout != self._layout:
            odd = [key for key in layout | self._layout if layout.get(key) != self._layout.get(key)]
            raise CheckpointError(
                f"{source} differs from the others in keys or shapes: {listed(odd)}."
            )
        self._layout = layout
        self._count += 1
        for key, value in weights.items():
            if not _has_mean(value):
                self._others[key] = value
            elif layout[key][0] == key:  # Tied weights are summed once.
                self._dtypes[key] = value.dtype
                wide = value.to(
                    torch.complex128 if value.is_complex() else torch.float64, copy=True
                )
                self._sums[key] = self._sums[key].add_(wide) if key in self._sums else wide

    def result(self) -> dict[str, Any]:
        means = {
            key: (total / self._count).to(self._dtypes[key]) for key, total in self._sums.items()
        }
        values = self._others | means
        return {key: values[owner] for key, (owner, _) in self._layout.items()}


def _has_mean(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _shape(value: Any) -> Any:
    return value.shape if isinstance(value, torch.Tensor) else None
