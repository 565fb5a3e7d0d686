import copy
import errno
import os
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from runmgr import Run, RunError, RunWarning
from runmgr.objects.compare import fingerprint
from runmgr.store import commit
from runmgr.tensors.snapshot import Snapshot
from tests.support import memory_growth


def build(run, kind=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = kind(model.parameters())
    run.restore(model=model, optimizer=optimizer)
    return model, optimizer


def step(model, optimizer):
    model(torch.randn(8, 4)).pow(3).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_of(model, optimizer):
    return [fingerprint(dict(model.state_dict())), fingerprint(optimizer.state_dict())]


def stored(checkpoint):
    return [fingerprint(checkpoint.load()), fingerprint(checkpoint.load("optimizer"))]


def hold(monkeypatch, owner, name):
    """The writer waits at this function until the event is set."""
    gate, original = threading.Event(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (gate.wait(30), original(*arguments))[1])
    return gate


def test_a_held_writer_saves_the_state_of_the_moment_of_the_save(monkeypatch):
    gate = hold(monkeypatch, commit, "stage")
    with Run("run") as run:
        model, optimizer = build(run)
        step(model, optimizer)
        expected = state_of(model, optimizer)
        run.save()
        step(model, optimizer)
        model[0].weight.data.zero_()
        model[1].running_mean.add_(1)
        optimizer.state[model[0].bias]["exp_avg"].data.fill_(9)
        assert not Run("run").checkpoints()
        gate.set()
        assert stored(run.latest()) == expected  # The read waits.


CHANGES = {
    "step": step,
    "state": lambda model, optimizer: optimizer.state[model[0].bias]["exp_avg"].data.zero_(),
    "state_dict": lambda model, optimizer: optimizer.state_dict()["state"][0]["step"].data.add_(5),
    "clear": lambda model, optimizer: optimizer.state.clear(),
    "deepcopy": lambda model, optimizer: copy.deepcopy(optimizer).step(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_touching_optimizer_state_waits_for_its_late_copy(monkeypatch, change):
    gate = hold(monkeypatch, Snapshot, "complete")
    with Run("run") as run:
        model, optimizer = build(run)
        step(model, optimizer)
        expected = state_of(model, optimizer)
        run.save()
        model[0].weight.data.zero_()  # Weights were copied at once.
        threading.Timer(0.1, gate.set).start()
        CHANGES[change](model, optimizer)
        assert gate.is_set()
    assert stored(run.latest()) == expected
    assert isinstance(optimizer.state, dict)


def test_a_save_torn_through_an_old_reference_is_dropped_and_taken_again(monkeypatch):
    gate = hold(monkeypatch, Snapshot, "complete")
    with pytest.warns(RunWarning, match="changed outside"), Run("run") as run:
        model, optimizer = build(run)
        step(model, optimizer)
        moment = optimizer.state[model[0].bias]["exp_avg"]
        run.save()
        moment.add_(1)
        gate.set()
        assert run.checkpoints() == []
    assert stored(run.latest()) == state_of(model, optimizer)


def test_an_unknown_optimizer_is_copied_at_once(monkeypatch):
    class Unknown(torch.optim.Adam):
        pass

    gate = hold(monkeypatch, Snapshot, "complete")
    with Run("run") as run:
        model, optimizer = build(run, Unknown)
        step(model, optimizer)
        expected, moment = state_of(model, optimizer), optimizer.state[model[0].bias]["exp_avg"]
        run.save()
        moment.data.add_(1)
        gate.set()
    assert stored(run.latest()) == expected


def test_a_writers_failure_is_raised_in_the_loop_and_the_earlier_checkpoint_stays(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        pytest.raises(RunError, match=r"save step 4 .*No space left"),
        Run("run", {"runmgr": {"keep_last": 1}}) as run,
    ):
        model, optimizer = build(run)
        for number in run.steps(until=10**7):
            step(model, optimizer)
            if number in (2, 4):
                run.save(wait=number == 2)
            if number == 3:
                monkeypatch.setattr(commit, "write_manifest", full)
    assert [path.name[-5:] for path in Path("run/checkpoints").iterdir()] == ["step2"]
    run.latest().verify()


@pytest.mark.parametrize(("background", "most"), [(True, 1.1), (False, 0.1)])
def test_saving_needs_one_copy_at_most_however_often(background, most):
    model = nn.ParameterList(torch.ones(1_000_000) for _ in range(16))

    def save_often(model):
        settings = {"keep_last": 1, "background_save": background}
        with Run(type(model).__name__, {"runmgr": settings}) as run:
            run.restore(model=model)
            for _ in range(100 if background else 3):
                run.save()

    without_state = memory_growth(save_often, nn.Linear(1, 1))
    assert memory_growth(save_often, model) - without_state < most * 64e6
