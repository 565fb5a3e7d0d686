"""The host memory that four ranks need to start, and to resume."""

import multiprocessing
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import runmgr
from benchmarks.harness import print_table
from benchmarks.workload import Workload

_RANKS, _GIGABYTES = 4, 0.5


def _train(folder: Path, rank: int, store: str, until: int) -> None:
    counts = {"WORLD_SIZE": str(_RANKS), "LOCAL_WORLD_SIZE": str(_RANKS), "RUNMGR_STORE": store}
    os.environ.update(counts, RANK=str(rank), LOCAL_RANK=str(rank), CUDA_VISIBLE_DEVICES="")
    # No buffer for background saves, which would hide what a resume takes before there is one.
    with runmgr.Run(folder, {"runmgr": {"background_save": False}}) as run:
        work = Workload(_GIGABYTES, 80)
        run.restore(model=work.model, optimizer=work.optimizer)
        for _ in run.steps(until=until):
            work.step()


def _share(pid: int | None) -> int:
    """Its memory, with each page that it shares divided among the sharers."""
    with suppress(OSError):
        if match := re.search(r"Pss:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()):
            return 1024 * int(match[1])
    return 0


def _peak(folder: Path, until: int) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        make = multiprocessing.get_context("fork").Process
        jobs = [(folder, rank, f"{scratch}/store", until) for rank in range(_RANKS)]
        ranks, peak = [make(target=_train, args=job) for job in jobs], 0
        for rank in ranks:
            rank.start()
        while any(rank.is_alive() for rank in ranks):
            peak = max(peak, sum(_share(rank.pid) for rank in ranks))
            time.sleep(0.005)
    assert not any(rank.exitcode for rank in ranks)
    return peak


def compare(scratch: Path) -> None:
    start, resume = (_peak(scratch / "memory", until) / 1e9 for until in (3, 6))
    print_table(
        f"{_RANKS} ranks on the CPU, each with the same {_GIGABYTES} GB of state. Peak of the sum.",
        ["start, GB", "resume, GB", "extra copies"],
        [[f"{start:.2f}", f"{resume:.2f}", f"{(resume - start) / _GIGABYTES:.2f}"]],
    )
