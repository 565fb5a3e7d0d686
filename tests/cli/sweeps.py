"""Real runs whose metrics are known beforehand."""

import contextlib

from runmgr import Run
from runmgr.store.annotations import read_annotations
from runmgr.store.paths import RunFolder


def val(lr, seed, step):
    """Lowest at step 3."""
    return lr * (1 + (step - 3) ** 2) + seed**2 / 100


def train(name, lr=0.1, seed=0, steps=6, fail_at=None, log=None, settings=None, **more):
    settings = (
        {"best_metric": "val", "best_mode": "min"}
        if settings is None and not log
        else settings or {}
    )
    run = Run(f"runs/{name}", {"lr": lr, "seed": seed, **more, "runmgr": settings})
    with contextlib.suppress(ZeroDivisionError), run:
        run.restore(state={})
        for step in run.steps(until=steps):
            run.log(log(step) if log else {"val": val(lr, seed, step), "acc": step + seed})
            if step == 3:
                run.save()
            if step == fail_at:
                raise ZeroDivisionError
    return run


def sweep():
    for lr in (0.1, 0.02):
        for seed in range(3):
            train(f"net_lr={lr}_seed{seed}", lr, seed, model={"width": 8})


def annotate(name, kind, **fields):
    known = read_annotations(RunFolder(f"runs/{name}"))
    known.write([known.line(kind, **fields)])
