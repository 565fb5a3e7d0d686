"""How a save, and a resume after a kill, depend on how much the run has kept."""

import itertools
import multiprocessing
import os
import shutil
import signal
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import torch

import runmgr
from benchmarks.harness import in_new_process, print_table
from runmgr.store import catalog
from runmgr.store.manifest import write_manifest
from runmgr.store.paths import RunFolder

_ROUNDS = 5
_SAVES = 40


def _hparams(**settings: Any) -> dict[str, Any]:
    return {"runmgr": {"save_every": "1h", "best_metric": "loss", "untracked": "times"} | settings}


def _prepare(path: Path, kept: int, settings: dict[str, Any]) -> None:
    """Quicker than training: all but the newest checkpoint are links to it, at earlier steps."""
    with runmgr.Run(path, _hparams(**settings)) as run:
        run.restore(model=torch.nn.Linear(64, 64))
        for _ in run.steps(until=(kept + 1) * 2):
            run.log(loss=2)
    ((newest, manifest),) = catalog.scan(RunFolder(path)).entries
    stamp = manifest.name.split("_")[1]
    for number in range(1, kept + 2):
        name = f"{number:06}_{stamp}_step{2 * number}"
        (folder := newest.with_name(f"{name}.new")).mkdir()
        for file in manifest.files:
            os.link(newest / file, folder / file)
        changes = {"name": name, "step": 2 * number, "metrics": {"loss": 1 + 1 / number}}
        write_manifest(folder, manifest._replace(**changes))
    newest.rename(path / "original")
    for folder in list(newest.parent.iterdir()):
        folder.rename(folder.with_suffix(""))


def _save(path: Path) -> list[float]:
    """Two saves at a time, since with `keep_every: 2` only every second one prunes."""
    times = []
    with runmgr.Run(path) as run:
        run.restore(model=torch.nn.Linear(64, 64))
        for step in run.steps(until=run.step + _SAVES):
            times.append(time.perf_counter())
            run.save(loss=1 + 1 / step, wait=True)
    return [(end - start) / 2 for start, end in zip(times[2::2], times[4::2], strict=False)]


def _compare_saves(scratch: Path, counts: tuple[int, ...]) -> None:
    ways = {
        "`keep_every`": lambda kept: {"keep_last": 1, "keep_every": 2},
        "`keep_last`": lambda kept: {"keep_last": kept},
    }
    paths = {(way, n): scratch / f"kept{i}-{n}" for i, way in enumerate(ways) for n in counts}
    for (way, kept), path in paths.items():
        in_new_process(_prepare, path, kept, ways[way](kept))
    samples = defaultdict(list)
    for _ in range(_ROUNDS):
        for key, path in paths.items():
            samples[key] += in_new_process(_save, path)
    print_table(
        f"Saving 17 kB with `wait=True`, and pruning. Medians of {_ROUNDS * _SAVES} saves.",
        ["kept by", "checkpoints at the start", "ms", f"of that with {counts[0]}"],
        (
            [
                way,
                f"{kept:,}",
                f"{1000 * median(each):.1f}",
                f"{median(each) / median(samples[way, counts[0]]):.2f}",
            ]
            for (way, kept), each in samples.items()
        ),
    )


def _train_until_killed(path: Path, megabytes: int) -> None:
    with runmgr.Run(path, _hparams()) as run:
        run.restore(model=torch.nn.Linear(64, 64))
        for step in run.steps(until=3):
            if step == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            for _ in range(50 * megabytes):  # Long names fill both logs quickly.
                run.log({"x" * 10_000: 0.0})
            run.save(loss=1, wait=True)


def _resume(path: Path) -> float:
    times = [time.perf_counter()]
    with runmgr.Run(path, _hparams()) as run:
        run.restore(model=torch.nn.Linear(64, 64))
        for _ in run.steps(until=3):
            times.append(time.perf_counter())
    return times[1] - times[0]


def _compare_resumes(scratch: Path, sizes: tuple[int, ...]) -> None:
    samples = defaultdict(list)
    for _, megabytes in itertools.product(range(_ROUNDS), sizes):
        arguments = (path := scratch / "killed"), megabytes
        child = multiprocessing.get_context("fork").Process(
            target=_train_until_killed, args=arguments
        )
        child.start()
        child.join()
        samples[megabytes].append(in_new_process(_resume, path))
        shutil.rmtree(path)
    unit = median(samples[sizes[0]])
    print_table(
        f"From `with run:` to the first step, after a kill on this host. Medians of {_ROUNDS}.",
        ["logs", "ms", f"of that with {sizes[0]} MB"],
        (
            [f"{megabytes} MB", f"{1000 * median(each):.0f}", f"{median(each) / unit:.2f}"]
            for megabytes, each in samples.items()
        ),
    )


def compare(
    scratch: Path, counts: tuple[int, ...] = (5, 500, 5000), megabytes: tuple[int, ...] = (1, 200)
) -> None:
    _compare_saves(scratch, counts)
    _compare_resumes(scratch, megabytes)
