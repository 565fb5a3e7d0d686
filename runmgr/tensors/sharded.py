"""DTensors: each rank stores its own chunk, and any set of ranks can put them together again."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from runmgr.errors import CheckpointError


class Chunk(NamedTuple):
    offset: Sequence[int]
    shape: Sequence[int]
    read: Callable[[tuple[slice, ...]], torch.Tensor]


def _dtensor_type() -> Any:
    # We never import it, which takes a second. If nobody else has, no DTensor can exist.
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def may_exist() -> bool:
    return _dtensor_type() is not None


def is_sharded(value: Any) -> bool:
    return (kind := _dtensor_type()) is not None and isinstance(value, kind)


def local(tensor: Any) -> torch.Tensor:
    with torch.no_grad():
        return tensor.to_local() if is_sharded(tensor) else tensor


def _offset(tensor: Any) -> list[int]:
    # The protocol by which torch.distributed.checkpoint asks a tensor where its chunk lies.
    (chunk,) = tensor.__create_chunk_list__()
    return list(chunk.offsets)


def own_chunk(tensor: Any) -> tuple[list[int], torch.Tensor] | None:
    """What this rank stores: nothing if its part is empty, or another rank has the same."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None or not local(tensor).numel():
        return None
    if any(
        at and how.is_replicate() for at, how in zip(coordinate, tensor.placements, strict=True)
    ):
        return None
    return _offset(tensor), local(tensor)


class Shards:
    """A sharded tensor in a checkpoint, of which only the parts asked for are read."""

    def __init__(
        self, name: str, shape: list[int], dtype: torch.dtype, chunks: Callable[[], Iterable[Chunk]]
    ) -> None:
        self.name = name
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self._chunks = chunks

    def region(self, offset: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
        region = torch.empty(tuple(shape), dtype=self.dtype, device="cpu")
        missing = region.numel()
        chunks = iter(self._chunks())
        while missing and (chunk := next(chunks, None)):
            sides = zip(offset, shape, chunk.offset, chunk.shape, strict=True)
            overlap = [(max(a, b), min(a + m, b + n)) for a, m, b, n in sides]
            if all(start < end for start, end in overlap):
                part = chunk.read(_within(overlap, chunk.offset))
                region[_within(overlap, offset)] = part
                missing -= part.numel()
        if missing:
            raise CheckpointError(f"The stored shards of {self.name} do not cover it.")
        return region


def _within(bounds: list[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(bounds, origin, strict=True))


def fit(saved: Any, like: Any = None) -> Any:
    """`saved`, spread over the ranks as `like` is; whole if that is no DTensor of its shape."""
    if not isinstance(saved, Shards | torch.Tensor) or is_sharded(saved):
        return saved
    if not is_sharded(like) or like.shape != saved.shape:
        return (
            saved.region([0] * len(saved.shape), saved.shape)
            if isinstance(saved, Shards)
            else saved
        )
    offset, own = _offset(like), local(like)
    if isinstance(saved, Shards):
        part = saved.region(offset, own.shape)
    else:
        part = saved[
            tuple(slice(at, at + n) for at, n in zip(offset, own.shape, strict=True))
        ].clone()
    if own.device.type != like.device_mesh.device_type:
        # FSDP2 keeps offloaded shards on the CPU, and `from_local` would move this one to the GPU.
        fitted = torch.empty_like(like, dtype=part.dtype)
        local(fitted).copy_(part)
        return fitted
    return _dtensor_type().from_local(
        part.to(own.device),
        like.device_mesh,
        like.placements,
        shape=like.shape,
        stride=like.stride(),
    )
