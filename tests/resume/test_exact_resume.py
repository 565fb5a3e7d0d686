import shutil
import signal

import pytest

from runmgr import Run
from tests import trainings
from tests.exactness import stop_at_every_step
from tests.support import in_child, outcome
from tests.trainings import train

ALL = [
    trainings.classic,
    trainings.persistent,
    trainings.stateful_loader,
    trainings.stream,
    trainings.noisy_stream,
    trainings.noisy_stream_in_workers,
    trainings.stateful_stream,
    trainings.stateful_stream_in_workers,
    trainings.stateful_dataset,
    trainings.gan,
    trainings.two_phase,
    trainings.added_group,
    trainings.early_stopping,
    trainings.busy_above_the_loop,
    trainings.own_epochs,
    trainings.accumulating,
]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
@pytest.mark.parametrize("training", ALL, ids=lambda training: training.__name__)
@pytest.mark.slow
def test_a_stop_at_any_step_changes_nothing(training, how):
    stop_at_every_step(training, how)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
@pytest.mark.slow
def test_the_same_with_no_background_saves(how):
    settings = {"background_save": False}
    stop_at_every_step(trainings.classic, how, workers=(2, 0), settings=settings)


@pytest.mark.parametrize(
    "training",
    ALL,
    ids=lambda training: training.__name__,
)
@pytest.mark.slow
def test_one_run_stopped_at_every_step_and_run_again_when_finished(training):
    in_child(train, "unbroken", training)
    expected = outcome("unbroken")
    for step in range(1, expected["step"] + 1):
        in_child(train, "run", training, stop_at=step, code=75)
    for _ in range(2):
        in_child(train, "run", training)
        assert outcome("run") == expected


@pytest.mark.parametrize("training", ALL[9:], ids=lambda training: training.__name__)
def test_every_checkpoint_leads_to_the_same_end(training):
    settings = {"keep_last": "all"}
    in_child(train, "unbroken", training, settings=settings)
    expected = outcome("unbroken")
    for count in range(1, len(Run("unbroken").checkpoints())):
        shutil.copytree("unbroken", path := f"from{count}")
        for checkpoint in Run(path).checkpoints()[count:]:
            shutil.rmtree(checkpoint.path)
        in_child(train, path, training, settings=settings)
        assert outcome(path) == expected, f"from checkpoint {count}"


def test_another_seed_gives_other_weights():
    in_child(train, "a", seed=0)
    in_child(train, "b", seed=1)
    assert outcome("a")["model"] != outcome("b")["model"]
