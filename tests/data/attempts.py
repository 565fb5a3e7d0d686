"""Attempts in this process, whose only result is the batches that they were given."""

import os
import re
import signal
import tempfile
import textwrap
import warnings
from contextlib import suppress

from runmgr import Run, RunWarning, Stopped
from runmgr.objects import rng
from tests.stops import attempts
from tests.support import unseed

_ABOUT_DATA = re.compile("(The data of run.steps|run.steps was given the same|Every rank draws).*")
_HEAD = """
import random
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

generator, order, count = np.random.default_rng(0), np.arange(8), 0
step = lambda: None
"""


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


class WithoutRunmgr:
    """The plain loop, behind the same calls."""

    def restore(self, **objects):
        pass

    def epochs(self, count):
        return range(count)

    def steps(self, data=None, until=None):
        return data if until is None else range(1, until + 1)


def plain_loop(loop, seeds=True):
    if seeds:
        rng.seed_all(0)
    try:
        return [plain(batch) for batch in loop(WithoutRunmgr())]
    finally:
        unseed()


def attempt(loop, path=None, stop_at=None, **options):
    """`loop(run)` yields its batches. Returns those of all attempts, and the data's warnings."""
    seen, settings = [], {"background_save": False, "on_inexact": "warn"}
    settings["untracked"] = ["caught", "loaded"]  # They tell what this attempt has done.
    with warnings.catch_warnings(record=True) as caught, suppress(Stopped):
        warnings.simplefilter("always", RunWarning)
        with Run(path or tempfile.mkdtemp(dir=".") + "/run", {"runmgr": settings}) as run:
            run.restore(nothing={})
            for batch in loop(run, **options):
                seen.append(plain(batch))
                if run.step == stop_at:
                    signal.raise_signal(signal.SIGTERM)
    said = [str(each.message) for each in caught if each.category is RunWarning]
    return seen, [found[0] for text in said if (found := _ABOUT_DATA.search(text))]


def resumed(loop, stop_at, **changes):
    """The batches of two attempts, and the second one's warnings."""
    path = tempfile.mkdtemp(dir=".") + "/run"
    attempt(loop, path, stop_at)
    return attempt(loop, path, **changes)


def assert_exact(loop, stops=None):
    expected, said = attempt(loop)
    assert expected
    assert not said
    for stop_at in stops or range(1, len(expected)):
        assert resumed(loop, stop_at) == (expected, []), f"stopped at step {stop_at}"
    return expected


def assert_exact_or_reported(loop, match, stops=None):
    """Returns the stops that were reported. There is no report where nothing differs."""
    expected, reported = attempt(loop)[0], []
    for stop_at in stops or range(1, len(expected)):
        seen, said = resumed(loop, stop_at)
        said = [text for text in said if text.startswith("The data of run.steps")]
        assert bool(said) == (seen != expected), f"stopped at step {stop_at}: {said}"
        assert all(match in text for text in said)
        reported += [stop_at] if said else []
    return reported


def over(make, epochs=3):
    """A loop over the data that `make` builds."""

    def loop(run, **options):
        data = make(**options)
        for _ in run.epochs(epochs):
            yield from run.steps(data)

    return loop


def restarting(make, on_step=lambda loader, step: None, opened=None):
    """A loop whose steps call `next` on a loader's iterator, and open another at its end."""

    def loop(run):
        loader = make()
        batches = iter(loader) if opened is None else opened
        for step in run.steps(until=9):
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(loader))
            on_step(loader, step)
            yield batch

    return loop


def cycling(make):
    """The same through a generator."""

    def batches(loader):
        while True:
            yield from loader

    def loop(run):
        endless = batches(make())
        for _ in run.steps(until=9):
            yield next(endless)

    return loop


def loop_over(source, epochs=3):
    """The source has globals of its own, among them `data()` and perhaps `step()`."""

    def loop(run):
        space = {"__name__": "made"}
        exec(compile(_HEAD + textwrap.dedent(source), os.path.abspath("made.py"), "exec"), space)
        data, step = space.pop("data"), space.pop("step")
        del space
        for _ in run.epochs(epochs):
            for batch in run.steps(data()):
                yield batch
                step()

    return loop


def verdict(loop, stop_at):
    attempt(loop, path := f"run{stop_at}", stop_at)
    attempt(loop, path)
    return attempts(path)[-1].verdict
