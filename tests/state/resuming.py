"""Comparing a training that is stopped after every step with the same code under plain loops."""

import signal
import warnings

import pytest

from runmgr import Run, RunWarning
from runmgr.objects.compare import fingerprint
from tests import stops
from tests.support import out_of_sight, unseed


class PlainLoops:
    """What `Run` stands for in a script that has no runmgr."""

    step = epoch = 0

    def restore(self, **objects):
        pass

    def save(self):
        pass

    def epochs(self, n):
        while self.epoch < n:
            yield self.epoch
            self.epoch += 1

    def steps(self, data=None, until=None):
        for item in range(self.step + 1, until + 1) if data is None else data:
            self.step += 1
            yield item


def attempt(training, stop=None, path="run", **hparams):
    """`training(run, tick)` is stopped by the `tick()` in step `stop`. None if it was."""

    def tick():
        if run.step == stop:
            signal.raise_signal(signal.SIGTERM)

    try:
        with Run(path, hparams, allow_changes=True) as run:
            return training(run, tick)
    except SystemExit as stopped:
        assert stopped.code == 75
    return None


def plainly(training):
    from runmgr.objects.rng import seed_all

    seed_all(0)
    result = training(loops := PlainLoops(), lambda: None)
    unseed()  # A run leaves alone what has been seeded.
    return result, loops.step


def resumes_exactly(training):
    """Returns the result. One run is stopped in every step, and others once each."""
    expected, steps = plainly(training)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RunWarning)
        for stop in range(1, steps):
            assert attempt(training, stop) is None
        results = {"at every step": attempt(training)}
        for stop in (steps // 2, steps - 1):
            attempt(training, stop, f"once{stop}")
            results[f"at step {stop}"] = attempt(training, path=f"once{stop}")
    for when, result in results.items():
        assert fingerprint(result) == fingerprint(expected), f"{when}: {result} != {expected}"
    return expected


def each(*trainings):
    return pytest.mark.parametrize("training", trainings, ids=lambda each: each.__name__)


def save(**objects):
    with Run("run") as run:
        run.restore(**objects)
        run.save()
    return run.latest()


def load(**objects):
    with Run("run") as run:
        return run.restore(**objects)


def beside_plain(training, places=(2, 1)):
    """Its result under plain loops, and after stops at these places, of which nothing is said."""
    results = out_of_sight()

    def noting(run, tick):
        results.last = training(run, tick)

    plainly(noting)
    expected = results.last
    said = {stops.attempt(noting, stop_at=at).said for at in (*places, None)}
    assert said == {""}, said
    assert results.last is not expected
    return results.last, expected
