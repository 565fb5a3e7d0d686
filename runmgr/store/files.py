"""Writing that survives a kill or a power cut.

A process may freeze right after it has checked its lease, and wake when another process holds it.
So a write first creates its scratch file or opens its descriptor, and only then checks the lease,
by calling its *fence*. A process that takes over deletes all scratch files and replaces the files
that may be open. A write that comes late then fails, or goes to a file that nobody reads.
"""

import errno
import fcntl
import itertools
import json
import mmap
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

BLOCK = 4096
_CHUNK = 256 << 20  # After each, this thread has to wait for a core that training is using.
_SCRATCH = re.compile(r"\.runmgr-[0-9a-f]{16}")


class Digest(NamedTuple):
    size: int
    xxh3: str


class Aligned(NamedTuple):
    """Bytes that start on a block boundary, in memory and in the file."""

    data: memoryview


Piece = bytes | memoryview | Aligned
Fence = Callable[[], None]  # Raises if the lease is lost.


def unfenced() -> None:
    """For what no other process writes to."""


def scratch_name() -> str:
    """A hidden name, of the one shape that `clear_leftovers` removes."""
    return f".runmgr-{os.urandom(8).hex()}"


def clear_leftovers(folder: Path, fence: Fence) -> None:
    """Remove what dead writers left."""
    names = os.listdir(folder) if folder.is_dir() else []
    fence()
    for name in filter(_SCRATCH.fullmatch, names):
        discard(folder / name)


def fresh_listing(folder: Path) -> list[str]:
    """The names in a folder that another host may just have made. Empty if there is none."""
    for is_second_try in (False, True):
        try:
            return os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            # NFS remembers that a name was missing, until the folder around it is opened again.
            if is_second_try or folder.name not in fresh_listing(folder.parent):
                break
    return []


def discard(path: Path) -> None:
    """Remove a scratch file or folder as far as possible; the next attempt clears the rest."""
    # Rename first: a frozen writer that wakes must not be able to commit half of its folder.
    with suppress(FileNotFoundError):
        doomed = path.with_name(scratch_name())
        os.rename(path, doomed)
        if doomed.is_dir():
            shutil.rmtree(doomed, ignore_errors=True)
        else:
            os.unlink(doomed)


def remove(paths: list[Path], fence: Fence) -> None:
    """Remove entries of one folder. Each vanishes at once, and is never seen half-deleted."""
    if not paths:
        return
    trash = paths[0].with_name(scratch_name())
    os.mkdir(trash)
    try:
        fence()
        for path in paths:
            if path.exists():
                os.rename(path, trash / path.name)
        sync(trash.parent)
    finally:
        discard(trash)


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def sync(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network filesystems cannot sync a folder, and say so this way.
            if error.errno != errno.EINVAL:
                raise


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        with suppress(FileExistsError):
            os.mkdir(path)
        sync(path.parent)


def write_file(path: Path, pieces: Iterable[Piece]) -> Digest:
    """Create a file, and return its size and hash once it is on the disk."""
    hasher, size = xxhash.xxh3_128(), 0
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        for piece in pieces:
            if isinstance(piece, Aligned):
                _write_aligned(descriptor, piece.data, hasher)
                size += len(piece.data)
            else:
                hasher.update(piece)
                write_all(descriptor, piece)
                size += len(piece)
        os.fsync(descriptor)
    return Digest(size, hasher.hexdigest())


def _write_aligned(descriptor: int, data: memoryview, hasher: xxhash.xxh3_128) -> None:
    """Write past the page cache, which would cost training a core and a second copy."""
    hashing = threading.Thread(target=hasher.update, args=(data,), daemon=True)
    hashing.start()
    done, whole = 0, len(data) // BLOCK * BLOCK
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        while done < whole:
            done += os.write(descriptor, data[done : min(done + _CHUNK, whole)])
    except OSError as error:
        if error.errno != errno.EINVAL:  # The filesystem has no direct writes, or larger blocks.
            raise
    finally:
        hashing.join()
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    write_all(descriptor, data[done:])


def read_pieces(path: Path, limit: int | None = None) -> Iterator[bytes]:
    with open(path, "rb") as file:
        left = os.fstat(file.fileno()).st_size if limit is None else limit
        while piece := file.read(min(left, 4 << 20)):
            left -= len(piece)
            yield piece


def read_uncached(descriptor: int, size: int, buffers: int) -> Iterator[memoryview]:
    """Read past the page cache, in pieces of whole blocks. The buffers for them take turns."""
    # Shared, since a fork would otherwise move a page away from under a read in flight.
    ring = [memoryview(mmap.mmap(-1, size)) for _ in range(buffers)]
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    for turn, buffer in enumerate(itertools.cycle(ring)):
        try:
            if not turn:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
            count = os.readv(descriptor, [buffer])
        except OSError as error:
            if error.errno != errno.EINVAL:  # The filesystem has no direct reads, or not from here.
                raise
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
            count = os.readv(descriptor, [buffer])
        if not count:
            return
        yield buffer[:count]


def digest_of(path: Path) -> Digest:
    hasher, size = xxhash.xxh3_128(), 0
    for piece in read_pieces(path):
        hasher.update(piece)
        size += len(piece)
    return Digest(size, hasher.hexdigest())


@contextmanager
def replacing(path: Path, fence: Fence = unfenced) -> Iterator[Path]:
    """Yield a scratch path, whose file or folder becomes `path` whole or not at all."""
    scratch = path.with_name(scratch_name())
    try:
        yield scratch
        fence()
        os.replace(scratch, path)
    except BaseException:
        with suppress(OSError):
            discard(scratch)
        raise
    sync(path.parent)


def replace_text(path: Path, text: str, fence: Fence = unfenced) -> None:
    with replacing(path, fence) as scratch:
        write_file(scratch, [text.encode(errors="surrogateescape")])


def replace_json(path: Path, value: Any, fence: Fence = unfenced) -> None:
    replace_text(path, json.dumps(value, indent=2) + "\n", fence)
