"""Workers outlive a signal to the group. Their children, and they at the parent's word, do not."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
from torch.utils.data import DataLoader

from runmgr import Run
from tests.support import in_child, signal_own_group, wait_until


def without_sigtimedwait():
    del signal.sigtimedwait, signal.sigwaitinfo


def by_subprocess(number):
    with subprocess.Popen(["sleep", "60"]) as process:
        process.send_signal(number)
        return process.wait(20)


def by_multiprocessing(number):
    multiprocessing.current_process().daemon = False  # Or it may have no children.
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    process.start()
    os.kill(process.pid, number)
    process.join(20)
    return process.exitcode


@pytest.mark.parametrize("start", [by_subprocess, by_multiprocessing])
def test_a_datasets_child_process_can_be_terminated(start):
    def check():
        numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP]
        loader = DataLoader(numbers, None, collate_fn=start, num_workers=1)
        with Run("run") as run:
            run.restore(state={})
            assert list(run.steps(loader)) == list(loader) == [-number for number in numbers]

    in_child(check)


@pytest.mark.parametrize("has_sigtimedwait", [True, False])
def test_validation_workers_survive_a_signal_to_the_group(has_sigtimedwait):
    def train():
        if not has_sigtimedwait:
            without_sigtimedwait()
        with Run("run") as run:
            run.restore(state={})
            for _ in run.epochs(2):
                for index in DataLoader(range(20), num_workers=2):
                    if index == 3:
                        signal_own_group(signal.SIGTERM)
                run.save(val=1)

    in_child(train, code=75)
    assert Run("run").latest().metrics == {"val": 1}


def test_the_parent_can_end_a_worker_that_is_stuck():
    def check():
        with Run("run"):
            batches = iter(DataLoader([600], None, collate_fn=time.sleep, num_workers=1))
            (worker,) = multiprocessing.active_children()
            worker.terminate()
            wait_until(lambda: not worker.is_alive(), 20)
            assert (worker.exitcode, len(batches)) == (0, 1)
        sys.exit(0)

    in_child(check)


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_loader_that_is_made_anew_in_each_epoch_takes_its_workers_along(is_persistent):
    def train():
        gc.disable()  # As in a plain loop, no collection is needed.
        with Run("run") as run:
            run.restore(state={})
            for _ in run.epochs(5):
                loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=is_persistent)
                for _ in run.steps(loader):
                    assert len(multiprocessing.active_children()) <= 2

    in_child(train)
