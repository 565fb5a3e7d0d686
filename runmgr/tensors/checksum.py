"""Telling whether tensors still hold the same bytes, without copying them off their device.

An accelerator has no xxHash. There, each row of 32-bit words is multiplied by fixed random 64-bit
keys and summed modulo 2**64. Whatever the difference between two rows, at most one in 2**33 choices
of keys gives both the same sum. We use two sets of keys, which makes it one in 2**66. Only the sums
come to the host, where they are hashed in order.
"""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash

from runmgr.tensors import sharded, tensorfile

_PIECE = 16 << 20  # Bytes at a time. Their products with the keys take four times as much.
_ROW = 1 << 16  # Words for each pair of sums.
_WORTH_A_THREAD = 1 << 20
_THREADS = 8
_HASHED_ON_HOST = "cpu", "lazy", "xla"  # A lazy device would compile a graph for every shape.


def checksums(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Sixteen bytes for each tensor's content, whatever its strides. Of a DTensor, the local part.

    Compare only checksums of tensors with the same shape, dtype and type of device.
    """
    tensors = [sharded.local(tensor).detach() for tensor in tensors]
    by_device: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        by_device.setdefault(tensor.device, []).append(index)
    found: dict[int, bytes] = {}
    for device, indices in by_device.items():
        compute = _on_host if device.type in _HASHED_ON_HOST else _on_device
        found.update(zip(indices, compute([tensors[index] for index in indices]), strict=True))
    return [found[index] for index in range(len(tensors))]


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover it in order. Where they are cut depends on its shape, never its strides."""
    if tensor.nbytes <= _PIECE:
        yield tensor
    elif rows := _PIECE // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row)


def _flat_bytes(piece: torch.Tensor) -> torch.Tensor:
    if piece.itemsize == 1:
        piece = piece.resolve_neg().view(torch.uint8)  # torch cannot copy every narrow dtype.
    piece = piece.resolve_conj().resolve_neg().contiguous()
    # Not `flatten`, which lets a single element keep a stride that `view` refuses.
    return piece.as_strided((piece.numel(),), (1,)).view(torch.uint8)


def _hash(memory: memoryview) -> bytes:
    hasher = xxhash.xxh3_128()
    hasher.update(memory)  # This frees the GIL.
    return hasher.digest()


def _on_host(tensors: list[torch.Tensor]) -> list[bytes]:
    # The threads get plain memory. They must not call torch: see `forks`.
    large = {
        index: tensorfile.as_bytes(tensor)
        for index, tensor in enumerate(tensors)
        if tensor.is_cpu and tensor.nbytes >= _WORTH_A_THREAD and _is_as_stored(tensor)
    }
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        pending = {index: pool.submit(_hash, memory) for index, memory in large.items()}
        found = {i: _hash_in_pieces(each) for i, each in enumerate(tensors) if i not in large}
        found |= {index: future.result() for index, future in pending.items()}
    return [found[index] for index in range(len(tensors))]


def _is_as_stored(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _hash_in_pieces(tensor: torch.Tensor) -> bytes:
    hasher = xxhash.xxh3_128()
    for piece in _pieces(tensor.cpu()):
        hasher.update(tensorfile.as_bytes(piece if _is_as_stored(piece) else _flat_bytes(piece)))
    return hasher.digest()


@functools.cache
def _keys() -> torch.Tensor:
    """The same in every process and release, which a random generator does not promise."""
    stream = hashlib.shake_128(b"runmgr checksum").digest(2 * _ROW * 8)
    return torch.frombuffer(bytearray(stream), dtype=torch.int64).view(2, _ROW)


def _words(piece: torch.Tensor) -> torch.Tensor:
    flat = _flat_bytes(piece)
    if len(flat) % 4 or flat.storage_offset() % 4 or flat.data_ptr() % 4:
        flat = torch.cat([flat, flat.new_zeros(-len(flat) % 4)])
    return flat.view(torch.int32)


def _rows(piece: torch.Tensor) -> int:
    return -(-piece.nbytes // (4 * _ROW))


def _sum_rows(piece: torch.Tensor, keys: torch.Tensor, sums: torch.Tensor) -> None:
    words = _words(piece)
    whole, rest = divmod(len(words), _ROW)
    if whole:
        torch.sum(words[: whole * _ROW].view(whole, 1, _ROW) * keys, -1, out=sums[:whole])
    if rest:
        torch.sum(words[whole * _ROW :] * keys[:, :rest], -1, out=sums[whole])


def _on_device(tensors: list[torch.Tensor]) -> list[bytes]:
    """For tensors on one device, for which the host waits once."""
    keys = _keys().to(tensors[0].device, non_blocking=True)
    cut = [list(_pieces(tensor)) if tensor.numel() else [] for tensor in tensors]
    sums = keys.new_empty(sum(_rows(piece) for pieces in cut for piece in pieces), 2)
    bounds, row = [0], 0
    for pieces in cut:
        for piece in pieces:
            _sum_rows(piece, keys, sums[row:])
            row += _rows(piece)
        bounds.append(row * 2 * sums.itemsize)
    memory = tensorfile.as_bytes(sums)
    # Zeros add nothing to a sum, so the length is hashed too.
    return [
        xxhash.xxh3_128_digest(memory[start:end], seed=tensor.nbytes)
        for tensor, (start, end) in zip(tensors, itertools.pairwise(bounds), strict=True)
    ]
