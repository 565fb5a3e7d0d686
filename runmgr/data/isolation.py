"""Running the user's code in a forked process, so that it can draw, count and read in vain.

A fork alone leaves much shared: the place in each open file, connections, and shared memory.
"""

import ctypes
import fcntl
import json
import mmap
import os
import select
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_PATIENCE = 60  # Seconds.
_PROCESS = Path("/proc/self")


def is_complete() -> bool:
    """Only Linux lists what a process shares."""
    return _PROCESS.exists()


def last_of(answers: Iterator[Any]) -> Any:
    """The last that it gives in time, and before it writes into shared memory. Or else None."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            if is_complete():
                _take_own_files(apart_from=writing)
                _end_at_a_shared_write()
            for answer in answers:
                os.write(writing, json.dumps(answer).encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writing)
    said, deadline = b"null\n", time.monotonic() + _PATIENCE
    (poll := select.poll()).register(reading, select.POLLIN)
    try:
        while poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            if not (more := os.read(reading, 1 << 16)):
                break
            said += more
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return json.loads(said.split(b"\n")[-2])


def _take_own_files(apart_from: int) -> None:
    """A file can only be read, from the same place. Other output and connections lead nowhere."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir(_PROCESS / "fd"))) - {apart_from, nowhere}:
        own = nowhere
        with suppress(OSError):
            is_output = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
            if stat.S_ISREG(os.fstat(number).st_mode) and not (is_output or number in (1, 2)):
                own = os.open(_PROCESS / f"fd/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, number)
        if own != nowhere:
            os.close(own)


def _end_at_a_shared_write() -> None:
    """Taking one of `multiprocessing`'s locks is such a write too."""
    libc, address = ctypes.CDLL(None), ctypes.c_size_t
    libc.signal(signal.SIGSEGV, libc._exit)
    for span, access, *_ in map(bytes.split, (_PROCESS / "maps").read_bytes().splitlines()):
        if access == b"rw-s":
            start, end = (int(each, 16) for each in span.split(b"-"))
            libc.mprotect(address(start), address(end - start), mmap.PROT_READ)
