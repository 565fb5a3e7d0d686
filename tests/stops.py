"""Stopping and resuming a small training within this process, which is quick."""

import contextlib
import signal
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from runmgr import Run, RunError, RunWarning
from runmgr.objects.compare import fingerprint
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record
from tests.support import out_of_sight


class Crash(BaseException):
    pass


class Outcome(NamedTuple):
    result: Any  # None if it was stopped.
    said: str  # Warnings and errors.
    ticks: int


def attempt(training, path="run", stop_at=None, how=signal.SIGTERM, hparams=None, **settings):
    """`training(run, tick)` is stopped at that call of `tick`, by a signal or by `Crash`."""
    own, result, said = out_of_sight(), None, []
    own.ticks = 0

    def tick():
        own.ticks += 1
        if own.ticks == stop_at:
            if how is Crash:
                raise Crash
            signal.raise_signal(how)

    def train():  # A frame of its own, from which a resume cannot reach the caught warnings.
        with Run(path, {**(hparams or {}), "runmgr": settings}, allow_changes=True) as run:
            returned = training(run, tick)
        return digest(returned), run.metrics()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with contextlib.suppress(Crash, SystemExit):
                result = train()
        except Exception as error:
            result = repr(error)
            said += [str(error)] * isinstance(error, RunError)
    said += [str(each.message) for each in caught if each.category is RunWarning]
    return Outcome(result, "\n".join(said), own.ticks)


def digest(value):
    if isinstance(value, tuple):
        return tuple(map(digest, value))
    return fingerprint(dict(value.state_dict()) if isinstance(value, nn.Module) else value)


def resumed(training, stop_at, how=signal.SIGTERM, path="run", **settings):
    """The result after one stop, and all that the two attempts said."""
    first = attempt(training, path, stop_at, how, **settings)
    if first.result is not None:
        return first
    second = attempt(training, path, **settings)
    return second._replace(said=f"{first.said}\n{second.said}".strip())


def every_resume(training, places=3, **settings):
    """Yields whether each resume ends as the unbroken run does, and what was said."""
    unbroken = attempt(training, "unbroken", **settings)
    assert isinstance(unbroken.result, tuple), unbroken
    stops = {1 + (unbroken.ticks - 1) * (index + 1) // places for index in range(places)}
    for stop in sorted(stops):
        for how, more in ((signal.SIGTERM, {}), (Crash, {"save_every": 2})):
            at = stop - (how is Crash)
            outcome = resumed(training, at, how, f"at{at}-{len(more)}", **more | settings)
            yield outcome.result == unbroken.result, outcome.said


def assert_exact(training, places=3, **settings):
    outcomes = set(every_resume(training, places, **settings))
    assert outcomes == {(True, "")}, outcomes


def attempts(path="run"):
    return read_record(RunFolder(path)).attempts


def parts(size=12, optimizer=torch.optim.Adam, **options):
    data = TensorDataset(torch.randn(size, 3), torch.randn(size, 1))
    model = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.25), nn.Linear(5, 1))
    loader = DataLoader(data, 3, shuffle=True, **options)
    return loader, model, optimizer(model.parameters(), lr=0.02)


def learn(model, optimizer, batch, scale=1.0):
    loss = scale * (model(batch[0]) - batch[1]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def size(model):
    return sum(each.norm().item() for each in model.parameters()) / 5
