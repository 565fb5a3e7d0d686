"""The check behind the main promise, for any training."""

import signal

from runmgr import Run
from tests.support import curve, in_child, outcome
from tests.trainings import train


def stop_at_every_step(training, how=signal.SIGTERM, workers=(0, 2), **options):
    """With each number of workers in turn. Returns what the resumes said."""
    for count in set(workers):
        in_child(train, f"unbroken{count}", training, workers=count, **options)
    last, said = outcome(f"unbroken{workers[0]}")["step"], ""
    assert last >= 6
    for turn, step in enumerate(range(last, 0, -1)):
        path, count = f"at{step}", workers[turn % 2]
        if step > outcome(unbroken := f"unbroken{count}")["step"]:
            continue
        code = 75 if how == signal.SIGTERM else -how
        in_child(train, path, training, workers=count, stop_at=step, how=how, code=code, **options)
        if how == signal.SIGTERM:
            assert Run(path).latest().step == step
        said += in_child(train, path, training, workers=count, **options).err
        assert outcome(path) == outcome(unbroken), f"stopped at step {step}"
        assert curve(path, "loss") == curve(unbroken, "loss")
    return said
