"""Reading a safetensors file in one pass that also hashes it."""

import ctypes
import itertools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
import xxhash

from runmgr.store.files import BLOCK, Digest
from runmgr.tensors.tensorfile import Slot, as_bytes, parse

_WORTH_MAPPING = 32 << 10
_WORTH_HUGE_PAGES = 4 << 20
_MADV_HUGEPAGE = 14
_BATCH_BYTES = 4 << 20
_BATCH_PARTS = 1024  # IOV_MAX
_READERS = 4
_madvise = ctypes.CDLL(None).madvise

Test = Callable[[str], bool]  # Of a tensor's name.


class FileContents(NamedTuple):
    metadata: dict[str, str]
    tensors: dict[str, torch.Tensor]
    digest: Digest | None  # None if the file was not hashed.


class Views:
    """Tensors whose memory is the page cache, which all processes on a host share.

    A write to one of them changes a private copy of the page, never the file.
    """

    def __init__(self) -> None:
        self._handed_out: list[weakref.ref[memoryview]] = []

    def tensor(self, data: memoryview, slot: Slot) -> torch.Tensor:
        if slot.end - slot.start < _WORTH_MAPPING:
            tensor, memory = _empty(slot)
            if memory:
                memory[:] = data[slot.start : slot.end]
            return tensor
        self._handed_out.append(weakref.ref(part := data[slot.start : slot.end]))
        return torch.frombuffer(part, dtype=slot.dtype).view(slot.shape)

    def detach(self) -> int:
        """Give those still in use memory of their own, and return how many bytes that took.

        On a network filesystem, reading a view of a file that has been deleted kills the process.
        """
        alive = [part for each in self._handed_out if (part := each()) is not None]
        self._handed_out = []
        for part in alive:
            pages = np.frombuffer(part, np.uint8)
            pages[::BLOCK] |= 0
            pages[-1:] |= 0
        return sum(map(len, alive))


def _empty(slot: Slot) -> tuple[torch.Tensor, memoryview]:
    tensor = torch.empty(slot.shape, dtype=slot.dtype, device="cpu")
    if tensor.nbytes >= _WORTH_HUGE_PAGES:  # They are several times as quick to touch.
        start = ctypes.c_void_p(tensor.data_ptr() + -tensor.data_ptr() % BLOCK)
        _madvise(start, ctypes.c_size_t(tensor.nbytes - BLOCK), _MADV_HUGEPAGE)
    return tensor, as_bytes(tensor)


def _mapped(file: BinaryIO) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _batches(parts: Iterable[memoryview | int]) -> Iterator[tuple[list[memoryview], int]]:
    """Where to read each stretch of the file to. A number counts bytes that are only hashed."""
    # One more than can be in flight, and one that is being filled.
    pages = [mmap.mmap(-1, _BATCH_BYTES, mmap.MAP_PRIVATE) for _ in range(_READERS + 2)]
    spares = itertools.cycle([memoryview(each) for each in pages])
    batch: list[memoryview] = []
    size, spare = 0, next(spares)
    for part in parts:
        done, length = 0, part if isinstance(part, int) else len(part)
        while count := min(length - done, _BATCH_BYTES - size):
            is_skipped = isinstance(part, int)
            target, start = (spare, size) if is_skipped else (part, done)
            batch.append(target[start : start + count])  # type: ignore[index]
            done, size = done + count, size + count
            if size == _BATCH_BYTES or len(batch) == _BATCH_PARTS:
                yield batch, size
                batch, size, spare = [], 0, next(spares)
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


def _read_and_hash(
    descriptor: int, offset: int, parts: Iterable[memoryview | int], hasher: xxhash.xxh3_128
) -> None:
    def hash_next() -> None:
        for part in reading.popleft().result():
            hasher.update(part)

    reading: deque[Future[list[memoryview]]] = deque()
    with ThreadPoolExecutor(_READERS) as pool:
        for batch, length in _batches(parts):
            reading.append(pool.submit(_fill, descriptor, batch, offset, length))
            offset += length
            if len(reading) > _READERS:
                hash_next()
        while reading:
            hash_next()


@torch.inference_mode(False)  # Or training could not change these tensors.
def read(
    path: Path,
    wanted: Test | None = None,
    views: Views | None = None,
    private: Callable[[dict[str, str]], Test] | None = None,
) -> FileContents:
    """The `wanted` tensors, in memory of their own. Raises ValueError if it is not safetensors.

    With `views`, they are views of the file instead, except for those that `private` picks, given
    the metadata. The whole file is read either way: a disk's error is then an exception, where
    through a view it would be a signal.
    """
    tensors: dict[str, torch.Tensor] = {}

    def parts() -> Iterator[memoryview | int]:
        is_private = private(metadata) if private else lambda name: False
        for slot in slots:
            length = int(slot.end - slot.start)
            if wanted and not wanted(slot.name):
                yield length
            elif views and length >= _WORTH_MAPPING and not is_private(slot.name):
                mapped.append(slot)
                yield length
            else:
                tensors[slot.name], memory = _empty(slot)
                yield memory

    mapped: list[Slot] = []
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        prefix = file.read(8)
        offset = 8 + int.from_bytes(prefix, "little")
        text = file.read(offset - 8) if offset <= size else b""
        metadata, slots = parse(text, size - offset)
        hasher = xxhash.xxh3_128(prefix + text)
        _read_and_hash(file.fileno(), offset, parts(), hasher)
        if views and mapped:
            data = _mapped(file)[offset:]
            tensors |= {slot.name: views.tensor(data, slot) for slot in mapped}
    return FileContents(metadata, tensors, Digest(size, hasher.hexdigest()))


@torch.inference_mode(False)
def view(content: Any, views: Views) -> FileContents:
    """The tensors of a file's content, or of the file at this path, without a hash."""
    if isinstance(content, Path):
        with open(content, "rb") as file:
            content = _mapped(file)
    whole = memoryview(content)
    offset = 8 + int.from_bytes(whole[:8], "little")
    metadata, slots = parse(bytes(whole[8:offset]), len(whole) - offset)
    data = whole[offset:]
    return FileContents(metadata, {slot.name: views.tensor(data, slot) for slot in slots}, None)
