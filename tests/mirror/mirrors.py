"""What the tests of mirrors share."""

import functools
import json
import shutil
import signal
import tempfile
from pathlib import Path

import torch

from runmgr import Run
from runmgr.mirror import address, view
from tests.support import in_child, outcome
from tests.trainings import train


@functools.cache
def unbroken():
    with tempfile.TemporaryDirectory() as folder:
        in_child(train, folder, settings={"mirror": "off"})
        return outcome(folder)


def stopped(path, step, **options):
    return in_child(train, path, stop_at=step, code=75, **options)


def killed(path, step, **options):
    return in_child(train, path, stop_at=step, how=signal.SIGKILL, code=-9, **options)


def wipe(path="run"):
    shutil.rmtree(path)


def steps(path="run"):
    return [each.step for each in Run(path).checkpoints()]


def piece_of(url, step, name="model.safetensors"):
    """In a folder: the file that holds the start of one of a checkpoint's."""

    def read(found):
        entry = [each for each in found.entries if each.manifest.step == step][-1]
        return found.indexes[entry.path.name].files[name][0].key

    return Path(url, "pieces", view.look_at(address.parse(url), read))


def head_file(url):
    (path,) = Path(url).glob(".head/*/mirror.json")
    return path


def last_attempt(path="run"):
    return json.loads(Path(path, "run.json").read_text())["attempts"][-1]


def count(path, until, at=lambda run: None, floats=4, change=0, **settings):
    """The least that trains: a save in every step, whose score is best at step 2."""
    with Run(path, {"runmgr": {"untracked": "at", **settings}}) as run:
        model = torch.nn.ParameterDict({"fixed": torch.rand(floats)})
        run.restore(model=model)
        for step in run.steps(until=until):
            at(run)
            model.fixed.data.add_(change)
            run.save(score=abs(step - 2), wait=True)
