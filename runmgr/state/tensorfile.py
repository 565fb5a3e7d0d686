"""Safetensors files, written and read in one pass that also hashes them.

The safetensors library reads these files. It cannot hash while it reads, nor write without a
second copy, which is why the few lines of its format are spelled out here.
"""

import ctypes
import json
import math
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from runmgr.store import files
from runmgr.store.files import BLOCK, Digest

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_LARGE = 2 << 20
_BATCH_BYTES = 8 << 20
_BATCH_PARTS = 1024  # IOV_MAX
_READERS = 4
_MADV_WIPEONFORK = 18


class Slot(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    end: int


class Contents(NamedTuple):
    metadata: dict[str, str]
    tensors: dict[str, torch.Tensor]
    digest: Digest


Outline = list[tuple[str, torch.dtype, torch.Size]]


def outline(tensors: Mapping[str, torch.Tensor]) -> Outline:
    return [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]


def layout(tensors: Outline) -> list[Slot]:
    """The format allows no gaps, so wide types go first to keep every tensor aligned."""
    slots, start = [], 0
    for name, dtype, shape in sorted(tensors, key=lambda item: -item[1].itemsize):
        slots.append(Slot(name, dtype, tuple(shape), start, start + shape.numel() * dtype.itemsize))
        start = slots[-1].end
    return slots


def describe(slots: list[Slot]) -> str:
    """The tensors' part of a header, which stays the same from one save to the next."""
    return "".join(
        f',{json.dumps(name)}:{{"dtype":"{DTYPE_NAMES[dtype]}","shape":{list(shape)},'
        f'"data_offsets":[{start},{end}]}}'
        for name, dtype, shape, start, end in slots
    )


def header(described: str, metadata: dict[str, str]) -> bytes:
    """Padded so that the tensors start on a block boundary."""
    text = f'{{"__metadata__":{json.dumps({"format": "pt"} | metadata)}{described}}}'.encode()
    text += b" " * (-(len(text) + 8) % BLOCK)
    return len(text).to_bytes(8, "little") + text


def as_bytes(tensor: torch.Tensor) -> memoryview:
    return _memory(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous())


def _memory(flat: torch.Tensor) -> memoryview:
    # Not through NumPy, after which torch would refuse to resize the user's tensor.
    memory: Any = (ctypes.c_ubyte * flat.nbytes).from_address(flat.data_ptr())
    memory.owner = flat
    return memoryview(memory).cast("B") if flat.nbytes else memoryview(b"")


def stream(tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> Iterator[files.Piece]:
    """A whole file, holding at most one tensor's copy at a time."""
    slots = layout(outline(tensors))
    yield header(describe(slots), metadata)
    for slot in slots:
        yield as_bytes(tensors[slot.name])


def allocate(size: int, hide_from_children: bool = False) -> mmap.mmap:
    """Page-aligned memory, on huge pages where there are any: they are far faster to touch."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    if hide_from_children:
        # Otherwise each fork of a DataLoader worker makes the next save copy every page.
        with suppress(OSError):
            memory.madvise(_MADV_WIPEONFORK)
    return memory


def _parse(text: bytes, data_size: int) -> tuple[dict[str, str], list[Slot]]:
    try:
        entries = json.loads(text)
        metadata = dict(entries.pop("__metadata__", {}))
        slots = [
            Slot(name, _DTYPES[entry["dtype"]], tuple(entry["shape"]), *entry["data_offsets"])
            for name, entry in entries.items()
        ]
        slots.sort(key=lambda slot: slot[3:])
        end = 0
        for slot in slots:
            sound = all(type(side) is int and 0 <= side < 2**48 for side in slot.shape)
            if not sound or slot[3:] != (end, end + math.prod(slot.shape) * slot.dtype.itemsize):
                raise ValueError
            end = slot.end
        if end != data_size:
            raise ValueError
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("its header cannot be understood") from None
    return metadata, slots


def _empty(slot: Slot) -> tuple[torch.Tensor, memoryview]:
    size = int(slot.end - slot.start)
    if size >= _LARGE:
        memory = allocate(size)
        return torch.frombuffer(memory, dtype=slot.dtype).view(slot.shape), memoryview(memory)
    tensor = torch.empty(slot.shape, dtype=slot.dtype, device="cpu")
    return tensor, _memory(tensor)


def _batches(parts: Iterable[memoryview]) -> Iterator[tuple[list[memoryview], int]]:
    batch: list[memoryview] = []
    size = 0
    for whole in parts:
        for start in range(0, len(whole), _BATCH_BYTES):
            batch.append(whole[start : start + _BATCH_BYTES])
            size += len(batch[-1])
            if size >= _BATCH_BYTES or len(batch) == _BATCH_PARTS:
                yield batch, size
                batch, size = [], 0
    if batch:
        yield batch, size


def _fill(descriptor: int, batch: list[memoryview], offset: int, size: int) -> list[memoryview]:
    if os.preadv(descriptor, batch, offset) < size:
        # A network filesystem may answer with less than was asked for.
        for part in batch:
            while part:
                if not (count := os.preadv(descriptor, [part], offset)):
                    raise ValueError("it ends early")
                part, offset = part[count:], offset + count
    return batch


@torch.inference_mode(False)  # Or training could not change these tensors.
def read(path: Path, wanted: Callable[[str], bool] | None = None) -> Contents:
    """Read each byte once, into memory of its own: the file may be pruned while that is in use.

    Raises ValueError for a file that is not safetensors.
    """
    tensors: dict[str, torch.Tensor] = {}

    def parts(slots: list[Slot]) -> Iterator[memoryview]:
        for slot in slots:
            if wanted is None or wanted(slot.name):
                tensors[slot.name], memory = _empty(slot)
                yield memory
            else:
                for start in range(slot.start, slot.end, _BATCH_BYTES):
                    yield memoryview(bytearray(min(_BATCH_BYTES, slot.end - start)))

    def hash_next() -> None:
        for part in reading.popleft().result():
            hasher.update(part)

    with open(path, "rb") as file, ThreadPoolExecutor(_READERS) as pool:
        size = os.fstat(file.fileno()).st_size
        prefix = file.read(8)
        offset = 8 + int.from_bytes(prefix, "little")
        text = file.read(offset - 8) if offset <= size else b""
        metadata, slots = _parse(text, size - offset)
        hasher = xxhash.xxh3_128(prefix + text)
        reading: deque[Future[list[memoryview]]] = deque()
        for batch, length in _batches(parts(slots)):
            reading.append(pool.submit(_fill, file.fileno(), batch, offset, length))
            offset += length
            if len(reading) > _READERS:
                hash_next()
        while reading:
            hash_next()
    return Contents(metadata, tensors, Digest(size, hasher.hexdigest()))


def open_lazily(path: Path) -> Any:
    """For reading slices of a file that has been verified."""
    import safetensors

    return safetensors.safe_open(path, "pt")
