"""What kills at random times cost under each `save_every`, on a simulated clock."""

import random
import time
from pathlib import Path
from statistics import median

import torch

import runmgr
from benchmarks.harness import in_new_process, print_table
from runmgr.attempt.pacing import Pacer

_KILLS = 1000
_STEP = 0.5  # Seconds.


def _measured(scratch: Path) -> float:
    """Until 1 GB is on the disk. To count all of that as lost is the worst case."""
    with runmgr.Run(scratch / "kills", {"runmgr": {"keep_last": 1}}) as run:
        run.restore(state=(state := [torch.zeros(1_000_000_000 // 320) for _ in range(80)]))
        times = []
        for _ in range(4):
            torch._foreach_add_(state, 1)
            began = time.perf_counter()
            run.save(wait=True)
            times.append(time.perf_counter() - began)
    return median(times[1:])


def _lost(cost: float, is_auto: bool) -> float:
    """Seconds an hour, to saves and to repeated steps, with a kill an hour."""
    chance, lost, total = random.Random(0), 0.0, 0.0
    for _ in range(_KILLS):
        life, pacer, now, saved = chance.expovariate(1 / 3600), Pacer(0.0), 0.0, 0.0
        while now < life:
            is_due = pacer.is_due(now, False, saved) if is_auto else now - saved >= 600
            if is_due and now + cost < life:
                pacer.begin(now, is_interim=True)
                pacer.go_on(saved := (now := now + cost))
                lost += cost
            pacer.step()
            now += _STEP
        lost, total = lost + life - saved, total + life
    return 3600 * lost / total


def compare(scratch: Path) -> None:
    durable = in_new_process(_measured, scratch)
    rows = []
    for cost in (durable, 0.5, 0.25):
        auto, fixed = _lost(cost, True), _lost(cost, False)
        rows.append([f"{cost:.2f}", f"{auto:.0f}", f"{fixed:.0f}", f"{auto / fixed:.2f}"])
    print_table(
        f"Seconds lost in an hour, over {_KILLS} kills. The first cost is a whole write of 1 GB.",
        ["a save costs, s", "`auto`", "`10m`", "ratio"],
        rows,
    )
