"""Telling whether, and where, two states differ."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import xxhash

from runmgr.objects.encoder import Around, Encoder
from runmgr.objects.graph import Scope
from runmgr.objects.records import children
from runmgr.tensors.blocks import parts_of
from runmgr.tensors.tensorfile import as_bytes

_ALONE = Scope()


def fingerprint(state: Any, around: Around = None) -> str:
    """Equal for states that are the same bit for bit."""
    encoder = Encoder(is_for_comparing=True)
    tree = encoder.encode(state, "state", _ALONE if around is None else around)
    hasher = xxhash.xxh3_128(json.dumps(tree).encode())
    for tensor in encoder.document(tree).tensors.values():
        for part in parts_of(tensor):
            hasher.update(as_bytes(part))
    return hasher.hexdigest()


def tensors_in(
    state: Any, path: str, within: tuple[int, ...] = ()
) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(state, torch.Tensor):
        yield path, state
    for key, item in () if id(state) in within else children(state):
        yield from tensors_in(item, f"{path}.{key}", (*within, id(state)))


def difference(a: torch.Tensor | None, b: torch.Tensor | None) -> dict[str, Any] | None:
    """None for tensors that are the same bit for bit."""
    if a is None or b is None:
        return {"note": f"only in {'B' if a is None else 'A'}"}
    if a.shape != b.shape:
        return {"note": f"shape {list(a.shape)} -> {list(b.shape)}"}
    a, b = a.to_dense(), b.to_dense()
    if a.dtype == b.dtype and as_bytes(a) == as_bytes(b):
        return None
    found: dict[str, Any] = {} if a.dtype == b.dtype else {"note": f"{a.dtype} -> {b.dtype}"}
    if a.numel():
        wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
        gap, norm = (a.to(wide) - b.to(wide)).abs(), a.to(wide).abs().norm()
        found |= {"max_abs": gap.max().item(), "relative": (gap.norm() / norm).item()}
    return found
