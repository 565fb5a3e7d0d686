"""A process for each measurement, its memory, and tables."""

import multiprocessing
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
# In another process, so that it adds nothing to this one's peak.
_TOUCH = """
import mmap, sys
memory = mmap.mmap(-1, size := int(sys.argv[1]), mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_HUGEPAGE)
memory[::4096] = bytes(-(-size // 4096))
"""


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    # Forked from one that has only imported, so it is quick and still has no threads or GPU.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def warm_memory(size: int) -> None:
    """Touch that much and free it, so that the next to ask for memory gets those pages.

    A virtual machine gives idle memory back to its host, and is slow to touch it again. That would
    count against whichever way needs fresh memory, the page cache included.
    """
    subprocess.run([sys.executable, "-S", "-c", _TOUCH, str(size)], check=True)


def peak_memory() -> int:
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match
    return 1024 * int(match[1])


def reset_peak_memory() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
