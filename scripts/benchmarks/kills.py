"""What kills at random times cost under each `save_every`, on a simulated clock."""

import random
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import saving
from benchmarks.harness import in_new_process, print_table
from runmgr.attempt.pacing import Pacer

_KILLS = 1000
_SAVES = 8
_STEP = 0.5  # Seconds.


def _measured(scratch: Path) -> float:
    """The training time that a save of 1 GB loses."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        return median(in_new_process(saving.save, "runmgr", Path(folder), 1, 80, _SAVES)["lost"])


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
    rows = []
    for cost in (_measured(scratch), 0.25):
        auto, fixed = _lost(cost, True), _lost(cost, False)
        rows.append([f"{cost:.2f}", f"{auto:.0f}", f"{fixed:.0f}", f"{auto / fixed:.2f}"])
    print_table(
        f"Seconds lost in an hour, over {_KILLS} kills. The first cost is measured.",
        ["a save costs, s", "`auto`", "`10m`", "ratio"],
        rows,
    )
