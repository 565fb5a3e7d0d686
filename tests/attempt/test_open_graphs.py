"""A graph that spans several steps cannot be stored, so a save waits for the update after it."""

import os
import signal

import pytest
import torch
from torch import nn

from runmgr import Run
from runmgr.attempt import boundary
from tests.state.resuming import beside_plain
from tests.stops import Crash, attempt, attempts, resumed
from tests.support import on_ranks


def through_time(run, tick, is_named=False, asks=False):
    cell = nn.RNNCell(2, 2)
    optimizer = torch.optim.Adam(cell.parameters())
    state = {"hidden": None, "losses": []}
    run.restore(state=state if is_named else None)
    for step in run.steps(until=12):
        state["hidden"] = cell(torch.randn(3, 2), state["hidden"])
        state["losses"].append(state["hidden"].square().mean())
        if step % 4 == 0:
            sum(state["losses"]).backward()
            optimizer.step()
            optimizer.zero_grad()
            state.update(hidden=state["hidden"].detach(), losses=[])
        if asks:
            run.save()
        tick()
    return cell.weight_hh.tolist()


@pytest.mark.parametrize("is_named", [False, True])
def test_a_stop_waits_for_the_update(is_named):
    found, expected = beside_plain(lambda run, tick: through_time(run, tick, is_named))
    assert found == expected
    assert [(e.first_step, e.verdict) for e in attempts()[1:]] == [(4, "exact"), (8, "exact")]


def test_even_past_the_end_of_an_epoch():
    def training(run, tick):
        policy, scores = nn.Linear(2, 1), []
        optimizer = torch.optim.Adam(policy.parameters())
        for _ in run.epochs(4):
            for _ in run.steps(range(2)):
                scores.append(policy(torch.randn(2)).sin())
                if len(scores) == 3:
                    sum(scores).backward()
                    optimizer.step()
                    scores.clear()
                tick()
        return policy.weight.tolist()

    found, expected = beside_plain(training)
    assert found == expected
    assert [each.first_step for each in attempts()[1:]] == [3, 6]


def test_so_does_a_save_that_is_due_by_the_count():
    outcome = resumed(through_time, 7, Crash, save_every=3)
    assert outcome[:2] == (attempt(through_time, "unbroken").result, "")
    assert attempts()[1].first_step == 4


@pytest.mark.parametrize("cause", ["time", "run.save"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_checkpoint_that_could_not_wait_stops_the_resume(is_named, cause, monkeypatch):
    if cause == "time":
        monkeypatch.setattr(boundary, "_PATIENCE", 0)
    outcome = resumed(lambda run, tick: through_time(run, tick, is_named, cause != "time"), 1)
    assert "whose autograd graph no checkpoint can hold" in outcome.said
    assert attempts()[1].first_step == (2 if cause == "time" else 1)
    assert not is_named or Run("run").latest().load("state.hidden").shape == (3, 2)


def test_gradients_that_add_up_are_no_cause_to_wait():
    def training(run, tick):
        layer = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(layer.parameters())
        for step in run.steps(until=8):
            (loss := layer(torch.randn(2)).sum()).backward()
            if step % 4 == 0 and loss.isfinite():
                optimizer.step()
            tick()
        return layer.weight.tolist()

    found, expected = beside_plain(training)
    assert found == expected
    assert [each.first_step for each in attempts()[1:]] == [2, 3]


def test_all_ranks_wait_if_one_holds_a_graph():
    def train():
        with Run("run") as run:
            layer, held = nn.Linear(2, 2), []
            optimizer = torch.optim.SGD(layer.parameters())
            for step in run.steps(until=8):
                held += [layer(torch.ones(2))] * run.rank
                if step == 1 and not run.rank:
                    os.kill(os.getpid(), signal.SIGTERM)
                if step == 3:
                    optimizer.step()
                    held.clear()

    on_ranks(2, train, code=75)
    assert Run("run").step == 3
