"""The arrays or tensors of one column, end to end in one block of memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from runmgr.tensors.bulk import Numbers

_BATCH_BYTES, _BATCH_PIECES = 4 << 20, 4096
_SMALL_BYTES = 1024  # Below this, `tobytes` takes half the time of `concatenate`.


class Joined:
    """Pieces of one dtype and device. It stands in for their block until that is copied."""

    is_cuda = False  # Its pieces are copied in batches, which need no pinned memory.

    def __init__(self, pieces: list[Any], sizes: Numbers, is_uniform: bool) -> None:
        """`sizes`: the elements of each piece. `is_uniform`: whether all have one shape."""
        self._pieces = pieces
        self._is_uniform = is_uniform
        self._are_arrays = isinstance(pieces[0], np.ndarray)
        self._ends = np.cumsum(sizes * pieces[0].itemsize)  # In bytes.
        self.nbytes = int(self._ends[-1])
        self.dtype: torch.dtype = torch.uint8 if self._are_arrays else pieces[0].dtype
        self.numpy_dtype: np.dtype[Any] = (
            pieces[0].dtype if self._are_arrays else np.dtype(np.uint8)
        )
        self.shape = torch.Size([self.nbytes // self.dtype.itemsize])

    def _batches(self) -> Iterator[tuple[list[Any], int, int]]:
        """A few pieces at a time, with the bytes at which they start and end."""
        first = start = 0
        while first < len(self._pieces):
            last = int(np.searchsorted(self._ends, start + _BATCH_BYTES)) + 1
            last = min(last, first + _BATCH_PIECES, len(self._pieces))
            yield self._pieces[first:last], start, (end := int(self._ends[last - 1]))
            first, start = last, end

    def copy_into(self, target: torch.Tensor) -> None:
        if self._are_arrays:
            data = target.numpy()
            for pieces, start, end in self._batches():
                if end - start < _SMALL_BYTES * len(pieces):
                    data.data[start:end] = b"".join(map(np.ndarray.tobytes, pieces))
                else:
                    np.concatenate(pieces, axis=None, out=data[start:end].view(pieces[0].dtype))
            return
        size = self.dtype.itemsize
        with torch.no_grad():
            for pieces, start, end in self._batches():
                if self._is_uniform:
                    together = torch.stack(pieces).reshape(-1)
                else:
                    together = torch.cat(list(map(torch.flatten, pieces)))
                target[start // size : end // size].copy_(together)

    def parts(self) -> Iterator[torch.Tensor]:
        """The block, a few megabytes at a time. Each part overwrites the one before.

        glibc cannot give a freed aligned block to the next of its size, so new ones would pile up.
        """
        size = max(end - start for _, start, end in self._batches()) // self.dtype.itemsize
        buffer = torch.empty(size, dtype=self.dtype, device="cpu")
        for pieces, _, _ in self._batches():
            sizes = np.array([piece.nbytes // piece.itemsize for piece in pieces])
            part = Joined(pieces, sizes, self._is_uniform)
            part.copy_into(target := buffer[: part.shape[0]])
            yield target

    def tensor(self) -> torch.Tensor:
        self.copy_into(whole := torch.empty(self.shape, dtype=self.dtype, device="cpu"))
        return whole


def parts_of(stored: torch.Tensor | Joined) -> Iterable[torch.Tensor]:
    return stored.parts() if isinstance(stored, Joined) else [stored]
