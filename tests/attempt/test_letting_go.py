"""A process may train many runs in turn, so an attempt must hold nothing once it has ended.

Python collects old cycles rarely, however much memory they hold. So these tests switch that off.
"""

import contextlib
import gc
import multiprocessing
import signal

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from runmgr import Run, Stopped
from tests import trainings
from tests.support import in_child, memory

USERS = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, DataLoader, Dataset


@pytest.mark.parametrize(
    "training",
    [trainings.classic, trainings.persistent, trainings.stateful_stream, trainings.gan],
    ids=lambda training: training.__name__,
)
def test_the_users_objects_and_workers_end_with_the_function_that_made_them(training):
    def alive():
        return {id(each): each for each in gc.get_objects() if issubclass(type(each), USERS)}

    def attempts():
        gc.disable()
        before = alive()  # What earlier tests have left. It is held, or it might end meanwhile.
        for stop_at in (5, None, None):
            with contextlib.suppress(Stopped), Run("run", {"runmgr": {"save_every": 2}}) as run:

                def tick(stop_at=stop_at):
                    if run.step == stop_at:
                        signal.raise_signal(signal.SIGTERM)

                training(run, tick, 2)
            assert alive().keys() == before.keys()
            assert not multiprocessing.active_children()

    in_child(attempts)


def test_no_copy_of_the_state_stays_behind():
    def train(path, until):
        with Run(path) as run:
            run.restore(model=torch.nn.Linear(4000, 4000))  # 64 MB.
            for _ in run.steps(until=until):
                run.save()

    def folds():
        gc.disable()
        train("first", 1)
        before = memory("VmRSS")
        for fold in range(2):
            train(f"fold{fold}", 1)
            train(f"fold{fold}", 2)
        assert memory("VmRSS") - before < 64e6

    in_child(folds)
