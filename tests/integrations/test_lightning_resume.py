"""A Lightning training is the one that Lightning would do, wherever it is stopped."""

import signal

import lightning as L
import pytest

from runmgr.integrations.lightning import Trainer
from tests.integrations.lit import assert_exact, attempt, everything, fit, weights
from tests.integrations.lit_variants import VARIANTS
from tests.stops import Crash


def test_a_signal_in_every_batch_changes_nothing():
    hows = (signal.SIGTERM, Crash)
    assert assert_exact(everything, hows=hows)["counts"] == [6, 2]


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_each_way_to_use_lightning_resumes_exactly(name):
    def training(folder, tick):
        return fit(folder, tick, **VARIANTS[name]())

    result = assert_exact(training, None)
    assert attempt(training, "unbroken")[:2] == (result, [])


@pytest.mark.parametrize("name", ["everything", *VARIANTS])
def test_without_randomness_it_trains_as_lightning_does(name):
    def training(kind):
        if name == "everything":
            return everything(kind.__module__, kind=kind, is_random=False)
        return fit(kind.__module__, kind=kind, is_random=False, **VARIANTS[name]())

    def facts(trainer):
        scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
        return weights(trainer.lightning_module), trainer.global_step, trainer.current_epoch, scores

    assert facts(training(Trainer)) == facts(training(L.Trainer))
