"""How much more memory this process may use before the kernel kills it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def spare() -> float:
    """In bytes. We must ask: over a job's limit, allocating succeeds and touching is fatal."""
    limits = [math.inf]
    with suppress(OSError, KeyError):
        limits.append(_numbers(PROC / "meminfo")["MemAvailable"] * 1024)
        limits += _in_control_groups()
    return min(limits)


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def _in_control_groups() -> Iterator[int]:
    """Files in the page cache do not count, as the kernel drops them first."""
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, KeyError, ValueError):  # No limit is spelled "max".
                if not controllers:
                    used = _numbers(CGROUPS / group / "memory.stat")
                    limit = int((CGROUPS / group / "memory.max").read_text())
                    yield limit - used["anon"] - used["shmem"]
                elif controllers == "memory":
                    used = _numbers(CGROUPS / "memory" / group / "memory.stat")
                    limit = used["hierarchical_memory_limit"]
                    yield limit - used["total_rss"] - used["total_shmem"]
