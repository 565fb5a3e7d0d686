import multiprocessing
import os
import threading

import pytest
import torch
from torch import nn

from runmgr import Run, forks
from runmgr.tensors import snapshot
from tests.stops import attempts
from tests.support import in_child, on_ranks


def save_twice():
    with Run("run", {"runmgr": {"save_every": 2}}) as run:
        model = nn.Linear(2, 2)
        run.restore(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        for _ in run.steps(until=4):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            run.log(loss=1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_our_threads_call_torch_only_while_forks_are_held_off(ranks):
    def watch():
        calls = {True: set(), False: set()}

        def note(frame, event, function):
            owner = (
                getattr(function, "__module__", None)
                or type(getattr(function, "__self__", None)).__module__
            )
            if event == "c_call" and owner.startswith("torch") and function.__name__ != "wait":
                calls[forks._gate._is_owned()].add(function.__name__)

        threading.setprofile(note)
        save_twice()
        assert "frombuffer" in calls[True]
        assert not calls[False]

    on_ranks(ranks, watch) if ranks > 1 else in_child(watch)


def test_a_fork_waits_for_the_copy_and_not_for_the_disk(monkeypatch):
    is_copying, may_go_on, may_write = threading.Event(), threading.Event(), threading.Event()
    copy, files = snapshot._copy, snapshot.Snapshot._files

    def slow_copy(*arguments):
        if threading.current_thread() is not threading.main_thread():
            is_copying.set()
            may_go_on.wait(30)
        copy(*arguments)

    def slow_files(self):
        may_write.wait(30)
        yield from files(self)

    monkeypatch.setattr(snapshot, "_copy", slow_copy)
    monkeypatch.setattr(snapshot.Snapshot, "_files", slow_files)
    with Run("run") as run:
        run.restore(model=nn.Linear(2, 2))
        run.save()
        is_copying.wait(30)
        threading.Timer(0.2, may_go_on.set).start()
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
        assert may_go_on.is_set()
        assert not Run("run").checkpoints()
        may_write.set()


def test_terminating_a_child_as_it_starts_does_not_stop_the_run():
    def train():
        with Run("run") as run:
            run.restore(state={})
            for _ in run.steps(until=10):
                child = multiprocessing.get_context("fork").Process(target=threading.Event().wait)
                child.start()
                child.terminate()
                child.join()

    in_child(train)
    assert (attempts()[-1].ending, attempts()[-1].cause) == ("finished", None)
