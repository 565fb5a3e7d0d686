"""What the tests of pins, followers and pruning share."""

import os
from pathlib import Path

from runmgr import Run


def save_each_step(until, at=lambda run: None, path="run", **settings):
    """The checkpoint of each step holds its number. `at` is called before that is saved."""
    with Run(path, {"runmgr": {"keep_last": 1} | settings}) as run:
        run.restore(state=(state := {"step": 0}))
        for state["step"] in run.steps(until=until):
            at(run)
            run.save(wait=True)


def steps(path="run"):
    return [each.step for each in Run(path).checkpoints()]


def leftovers(path="run"):
    return [*Path(path).rglob(".runmgr-*"), *Path(path).rglob(".pruning-*")]


def pretend_to_be_on(host):
    """For a child process. Its pid then tells the others nothing."""
    real = os.uname()
    os.uname = lambda: os.uname_result((real[0], host, *real[2:]))
