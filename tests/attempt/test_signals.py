import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch import nn
from torch.utils.data import DataLoader

from runmgr import Run
from runmgr.store import commit
from runmgr.store.lease import LeaseHolder
from runmgr.store.record import read_record
from tests.support import in_child, outcome, wait_until, write
from tests.trainings import train


def ending(path):
    attempt = read_record(Run(path)._folder).attempts[-1]
    return attempt.ending, attempt.reason


@pytest.mark.parametrize(
    "how", [signal.SIGUSR1, signal.SIGHUP, signal.SIGINT], ids=lambda how: how.name
)
def test_other_signals_to_the_whole_group_save_too(how):
    def interrupted():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with pytest.raises(KeyboardInterrupt if how == signal.SIGINT else SystemExit):
            train("run", workers=2, stop_at=3, how=how)

    in_child(interrupted)
    assert Run("run").latest().step == 3
    assert ending("run") == ("stopped", "Ctrl-C" if how == signal.SIGINT else f"signal {how.name}")


def test_signals_that_repeat_and_arrive_during_the_save_make_one_checkpoint():
    def signalled_again():
        stage = commit.stage
        commit.stage = lambda *arguments: (os.kill(os.getpid(), signal.SIGTERM), stage(*arguments))[
            1
        ]
        train("run", stop_at=1, settings={"keep_last": "all"})

    in_child(signalled_again, code=75)
    assert [each.step for each in Run("run").checkpoints()] == [1]


def test_a_second_ctrl_c_leaves_at_once_and_saves_nothing():
    with pytest.raises(KeyboardInterrupt), Run("run") as run:
        run.restore(model=nn.Linear(1, 1))
        for _ in run.steps(until=3):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            pytest.fail("the step went on")
    assert run.latest() is None


def test_ctrl_c_before_any_training_is_not_held_back():
    with pytest.raises(KeyboardInterrupt), Run("run"):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the set-up went on")


def test_handlers_and_streams_are_put_back():
    def state():
        return (
            [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)],
            sys.stdout,
            sys.stderr,
        )

    before = state()
    with Run("run"):
        assert state() != before
    assert state() == before


def test_a_forked_child_of_the_users_can_still_be_terminated():
    def terminate_one():
        with Run("run"):
            context = multiprocessing.get_context("fork")
            ready = context.Event()
            process = context.Process(target=lambda: (ready.set(), time.sleep(60)))
            process.start()
            ready.wait()
            process.terminate()
            process.join()
            assert process.exitcode == -signal.SIGTERM

    in_child(terminate_one)


def test_spawned_workers_survive_it_too():
    script = write(
        "spawned.py",
        """
        import subprocess, runmgr, torch

        if __name__ == "__main__":
            with runmgr.Run("run") as run:
                run.restore(model=torch.nn.Linear(1, 1))
                options = {"num_workers": 1, "multiprocessing_context": "spawn"}
                for epoch in run.epochs(2):
                    for index in run.steps(torch.utils.data.DataLoader(range(9), **options)):
                        pass
                    batches = iter(torch.utils.data.DataLoader(range(9), **options))
                    subprocess.run(["sh", "-c", "trap '' TERM; kill -TERM 0"])  # While it starts.
                    run.save(batches=len(list(batches)))
        """,
    )
    assert (
        subprocess.run([sys.executable, script], start_new_session=True, timeout=100).returncode
        == 75
    )
    assert outcome("run")["metrics"] == '{"step": 9, "batches": 9}\n'


def test_workers_do_not_outlive_a_parent_that_is_killed_as_they_start():
    def stuck(worker):
        Path("pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)  # Where torch's own watchdog never looks.

    def train():
        with Run("run") as run:
            list(run.steps(DataLoader(range(4), num_workers=1, worker_init_fn=stuck)))

    in_child(train, code=-9)
    worker = LeaseHolder(os.uname().nodename, int(Path("pid").read_text()), None)
    wait_until(worker.has_died, 20)
