"""The safetensors format, and writing it. `tensorread.py` reads it.

The safetensors library reads these files. It cannot hash while it reads, nor write without a
second copy, which is why the few lines of its format are spelled out here.
"""

import ctypes
import json
import math
import mmap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from runmgr import credentials
from runmgr.store import files
from runmgr.store.files import BLOCK
from runmgr.tensors.blocks import parts_of

# A checkpoint stores tensors of other types as plain bytes, which every release can read.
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
_NEWER = {
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",  # Torch counts pairs of these, and the header single values.
}
ALL_DTYPE_NAMES = DTYPE_NAMES | {
    getattr(torch, kind): name for kind, name in _NEWER.items() if hasattr(torch, kind)
}
_DTYPES = {name: dtype for dtype, name in ALL_DTYPE_NAMES.items()}
_MADV_WIPEONFORK = 18


class Document(NamedTuple):
    """What goes into one file. Its tensors are still the live ones."""

    tree: Any
    tensors: dict[str, Any]  # A packed column's block is still a `Joined`.
    offsets: dict[str, list[int]]  # Where each tensor that is a shard lies in the whole.

    def metadata(self) -> dict[str, str]:
        return {
            "state": credentials.scrub(json.dumps(self.tree), 16),
            "offsets": json.dumps(self.offsets),
        }


class Slot(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    end: int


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
        f',{json.dumps(name)}:{{"dtype":"{ALL_DTYPE_NAMES[dtype]}",'
        f'"shape":{_in_values(shape, dtype)},"data_offsets":[{start},{end}]}}'
        for name, dtype, shape, start, end in slots
    )


def _in_values(shape: tuple[int, ...], dtype: torch.dtype) -> list[int]:
    return [*shape[:-1], 2 * shape[-1]] if ALL_DTYPE_NAMES[dtype] == "F4" else list(shape)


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
        yield from map(as_bytes, parts_of(tensors[slot.name]))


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


def _slot(name: str, entry: dict[str, Any]) -> Slot:
    shape = list(entry["shape"])
    if entry["dtype"] == "F4":
        shape[-1] = -1 if shape[-1] % 2 else shape[-1] // 2
    return Slot(name, _DTYPES[entry["dtype"]], tuple(shape), *entry["data_offsets"])


def parse(text: bytes, data_size: int) -> tuple[dict[str, str], list[Slot]]:
    """A header's metadata and tensors. Raises ValueError if it is not one."""
    try:
        entries = json.loads(text)
        metadata = dict(entries.pop("__metadata__", {}))
        slots = [_slot(name, entry) for name, entry in entries.items()]
        slots.sort(key=lambda slot: slot[3:])
        end = 0
        for slot in slots:
            sound = all(type(side) is int and 0 <= side < 2**48 for side in slot.shape)
            if not sound or slot[3:] != (end, end + math.prod(slot.shape) * slot.dtype.itemsize):
                raise ValueError
            end = slot.end
        if end != data_size:
            raise ValueError
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ValueError("its header cannot be understood") from None
    return metadata, slots
