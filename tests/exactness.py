"""The check behind the main promise, for any training."""

import signal

from runmgr import Run
from tests.support import IS_THOROUGH, curve, in_child, outcome
from tests.trainings import train


def stop_at_every_step(training, how=signal.SIGTERM, workers=(0, 2), sample=1, **options):
    """Workers change at each resume, each way in turn. Returns what the resumes said.

    Outside a full sweep it takes one step in `sample`, and others for a kill than for SIGTERM.
    """
    in_child(train, "unbroken", training, **options)
    expected, said = outcome("unbroken"), ""
    assert expected["step"] >= 6
    stride = 1 if IS_THOROUGH else sample
    steps = range(expected["step"] - (stride // 2 if how == signal.SIGTERM else 0), 0, -stride)
    for turn, step in enumerate(steps):
        path, (before, after) = f"at{step}", workers if turn % 2 else workers[::-1]
        code = 75 if how == signal.SIGTERM else -how
        in_child(train, path, training, workers=before, stop_at=step, how=how, code=code, **options)
        if how == signal.SIGTERM:
            assert Run(path).latest().step == step
        said += in_child(train, path, training, workers=after, **options).err
        assert outcome(path) == expected, f"stopped at step {step}"
        assert curve(path, "loss") == curve("unbroken", "loss")
    return said
