"""What a mirror on S3 costs training, and the memory that sending and fetching take."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

import runmgr
from benchmarks.harness import in_new_process, peak_memory, print_table, reset_peak_memory
from benchmarks.workload import Workload
from runmgr.commands.pull import pull
from runmgr.commands.reports import history
from runmgr.commands.upkeep import prune
from runmgr.mirror import bucket  # noqa: F401  Its import is not what is measured.
from tests import s3

_GIGABYTES = 0.25
_SECONDS = 10  # Of steps between two saves.
_SIZES = (0.1, 0.4, 1.6)


def _confine(cores: set[int]) -> None:
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))


def _steps_per_save(cores: set[int]) -> int:
    _confine(cores)
    work = Workload(_GIGABYTES, 80)
    work.step()
    began = time.thread_time()
    for _ in range(5):
        work.step()
    return max(2, round(_SECONDS * 5 / (time.thread_time() - began)))


def _train(
    folder: Path, mirror: str, cores: set[int], every: int, saves: int
) -> tuple[float, float]:
    """The seconds of a step, by the clock and in CPU time. Each save is followed by its steps."""
    _confine(cores)
    with runmgr.Run(folder, {"runmgr": {"keep_last": 1, "mirror": mirror}}) as run:
        work = Workload(_GIGABYTES, 80)
        run.restore(model=work.model, optimizer=work.optimizer)
        marks = []
        for step in run.steps(until=every * saves + 3):
            work.step()
            if step % every == 3 % every and step >= 3:
                marks.append((time.perf_counter(), time.process_time()))
                run.save()
    if mirror != "off":
        assert history(f"{mirror}/{folder.name}")[-1]["step"] == run.step
    shutil.rmtree(folder)
    wall, cpu = (
        (last - first) / (every * saves) for first, last in zip(*marks[::saves], strict=True)
    )
    return wall, cpu


def _save(folder: Path, gigabytes: float) -> int:
    with runmgr.Run(folder, {"runmgr": {"background_save": False}}) as run:
        run.restore(state={"values": torch.rand(int(gigabytes * 1e9 / 4))})
        run.save()
    return run.checkpoints()[0]._manifest.size


def _send(folder: Path) -> None:
    os.environ["RUNMGR_MIRROR"] = "s3://runs/sizes"
    prune(folder)


def _fetch(folder: Path) -> None:
    pull(f"s3://runs/sizes/{folder.name}", root=folder.parent)


def _cost(transfer: Callable[[Path], None], folder: Path) -> tuple[int, float]:
    before, began = reset_peak_memory(), time.process_time()
    transfer(folder)
    return peak_memory() - before, time.process_time() - began


def _compare_steps(scratch: Path, cores: set[int], rounds: int, saves: int) -> None:
    every = in_new_process(_steps_per_save, cores)
    found: dict[str, list[tuple[float, float]]] = {"off": [], "s3://runs/steps": []}
    for number in range(rounds):
        for mirror in sorted(found, reverse=bool(number % 2)):
            arguments = scratch / f"mirror-{number}", mirror, cores, every, saves
            found[mirror].append(in_new_process(_train, *arguments))
    rows = []
    for index, name in enumerate(("by the clock", "CPU time, all threads")):
        off, on = (median(each[index] for each in times) for times in found.values())
        rows.append([name, f"{1e3 * off:.1f}", f"{1e3 * on:.1f}", f"{on / off - 1:+.1%}"])
    print_table(
        f"A step in ms, with {_GIGABYTES:g} GB saved every {every} steps. Training and its uploads "
        f"share {len(cores)} of the cores, and the server has the others. Medians of {rounds}.",
        ["measured", "mirror off", "mirror on", "slower by"],
        rows,
    )


def _compare_memory(scratch: Path) -> None:
    rows = []
    for gigabytes in _SIZES:
        folder = scratch / f"size-{gigabytes}"
        size = in_new_process(_save, folder, gigabytes)
        rows.append([f"{size / 1e9:.1f}"])
        for transfer in (_send, _fetch):
            memory, seconds = in_new_process(_cost, transfer, folder)
            rows[-1] += [f"{memory / 1e6:.0f}", f"{seconds / size * 1e9:.2f}"]
            assert runmgr.Run(folder).latest()
            shutil.rmtree(folder)
    print_table(
        "One checkpoint to the mirror and back: the rise of peak memory, and our CPU time.",
        ["GB", "sending, MB", "sending, s per GB", "fetching, MB", "fetching, s per GB"],
        rows,
    )


def compare(scratch: Path, rounds: int, saves: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if not s3.is_installed() or len(cores) < 2:
        print(f"\nThe mirror is left out. It takes two cores, and {s3.NEEDS}")
        return
    os.sched_setaffinity(0, cores[len(cores) // 2 :])  # For the server to inherit.
    with s3.serving(scratch / "s3"):
        os.sched_setaffinity(0, cores)
        _compare_steps(scratch, set(cores[: len(cores) // 2]), rounds, saves)
        _compare_memory(scratch)
