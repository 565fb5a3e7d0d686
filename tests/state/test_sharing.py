"""Containers: what is one thing at the save is one again, and nothing else is written to."""

import copy
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import runmgr
from runmgr.commands.weights import export
from tests.state.resuming import attempt, each, load, resumes_exactly, save
from tests.support import same_weights


def fit(model, optimizer):
    (model(torch.randn(3, 2)) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def lists_that_become_shared(run, tick):
    episodes, state = [], {"current": None, "twice": [[], []]}
    run.restore(episodes=episodes, state=state)
    for step in run.steps(until=5):
        if step % 3 == 1:
            episodes.append([])
            state["current"], state["twice"] = episodes[-1], [[]] * 2
        state["current"].append(step)
        state["twice"][0].append(step)
        tick()
    assert (episodes, state["twice"]) == ([[1, 2, 3], [4, 5]], [[4, 5], [4, 5]])


def starts_from_constants(run, tick):
    zeros, data, tasks = torch.zeros(2), np.arange(8.0).reshape(4, 2), [1, 2, 3]
    state = {"hidden": zeros, "row": data[0], "todo": tasks, "sum": 0.0}
    run.restore(state=state)
    for _ in run.epochs(2):
        state["hidden"], state["todo"] = zeros, tasks
        for index in run.steps(range(3)):
            state["sum"] += float(state["hidden"].sum() + state["row"].sum()) + state["todo"][0]
            state["hidden"], state["row"] = state["hidden"] + 1, data[index] * 2
            state["todo"] = state["todo"][1:]
            tick()
    assert (zeros.tolist(), data[0].tolist(), tasks) == ([0, 0], [0, 1], [1, 2, 3])
    return state["sum"]


def swaps_two_buffers(run, tick):
    a, b = torch.zeros(1), torch.ones(1)
    state = {"front": a, "back": b}
    run.restore(state=state)
    for _ in run.steps(until=4):
        state["front"] += state["back"]
        state["front"], state["back"] = state["back"], state["front"]
        tick()
    assert (a.item(), b.item()) == (3, 5)


def keeps_a_view_of_a_tracked_tensor(run, tick):
    state = {"table": torch.zeros(3, 2), "counts": np.zeros(4)}
    run.restore(state=state)
    for step in run.steps(until=4):
        if step == 1:
            state |= {"column": state["table"][1:, 1], "half": state["counts"][2:]}
        state["column"] += 1
        state["half"] += 1
        tick()
    assert (state["table"][:, 1].tolist(), state["counts"].tolist()) == ([0, 4, 4], [0, 0, 4, 4])


def computes_a_rollout_above_the_steps(run, tick):
    model, state = nn.Linear(2, 1), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.restore(model=model, optimizer=optimizer, state=state)
    for _ in run.epochs(2):
        state["targets"] = targets = model(torch.ones(2)).detach() + torch.arange(3)
        for index in run.steps(range(3)):
            (model(torch.ones(2)) - targets[index]).square().backward()
            optimizer.step()
            tick()
    return model.state_dict()


def replaces_the_best_model(run, tick):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer, state = torch.optim.Adam(model.parameters(), 0.1), {"best": model}
    run.restore(model=model, optimizer=optimizer, state=state)
    for step in run.steps(until=5):
        fit(model, optimizer)
        if step in (2, 3):
            state["best"] = copy.deepcopy(model).eval()
        tick()
    return model.state_dict(), state["best"].state_dict(), state["best"](torch.ones(1, 2)).detach()


class Member(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.cell, self.squash = nn.Linear(2, 2), nn.LSTM(2, 2), nn.functional.gelu

    def forward(self, x):
        return self.cell(self.squash(self.layer(x)))[0]


def grows_a_population(run, tick):
    population = []
    run.restore(population=population)
    for step in run.steps(until=4):
        if step % 2:
            optimizer = torch.optim.Adam((model := Member()).parameters(), 0.1)
            population.append((model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)))
        for model, optimizer, scheduler in population:
            fit(model, optimizer)
            scheduler.step()
        tick()
    return [model.state_dict() for model, _, _ in population]


def replaces_the_models_parameters_in_a_dict(run, tick):
    model = nn.Linear(2, 1)
    fast = dict(model.named_parameters())
    run.restore(model=model, fast=fast)
    for _ in run.steps(until=3):
        loss = torch.func.functional_call(model, fast, torch.ones(2)).square().sum()
        for key, grad in zip(list(fast), torch.autograd.grad(loss, [*fast.values()]), strict=True):
            fast[key] = (fast[key] - 0.1 * grad).detach().requires_grad_()
        tick()
    return model.state_dict(), [each.detach() for each in fast.values()]


def keeps_the_state_dict_without_a_copy(run, tick):
    model, state = nn.Linear(2, 1), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.restore(model=model, optimizer=optimizer, state=state)
    for step in run.steps(until=4):
        fit(model, optimizer)
        if step == 1:
            state["best"] = model.state_dict()
        tick()
    assert same_weights(state["best"], model.state_dict())


def rolls_the_optimizer_back(run, tick):
    model, state = nn.Linear(2, 1), {}
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    run.restore(model=model, optimizer=optimizer, state=state)
    for step in run.steps(until=7):
        fit(model, optimizer)
        if step == 1:
            state["kept"] = copy.deepcopy(optimizer.state_dict())
        elif step % 2 == 0:
            optimizer.load_state_dict(state["kept"])
        tick()
    return model.state_dict()


def draws_from_a_set(run, tick):
    pool, drawn = set(range(0, 900, 9)), []
    run.restore(pool=pool, drawn=drawn)
    for _ in run.steps(until=6):
        for _ in range(15):
            drawn.append(random.choice(list(pool)))
            pool.discard(drawn[-1])
        tick()
    return drawn


@each(
    lists_that_become_shared,
    starts_from_constants,
    swaps_two_buffers,
    keeps_a_view_of_a_tracked_tensor,
    computes_a_rollout_above_the_steps,
    replaces_the_best_model,
    grows_a_population,
    replaces_the_models_parameters_in_a_dict,
    keeps_the_state_dict_without_a_copy,
    rolls_the_optimizer_back,
    draws_from_a_set,
)
def test_containers_resume_exactly(training):
    resumes_exactly(training)


def test_a_structure_that_contains_itself_comes_back():
    (state := {"ring": []})["ring"].append(state["ring"])
    checkpoint = save(state=state)
    load(state=(state := {}))
    assert state["ring"][0] is state["ring"]
    assert list(checkpoint.load("state")) == ["ring"]


def test_a_dict_of_parameters_is_loaded_and_exported_as_tensors():
    layer = nn.Linear(2, 1)
    checkpoint = save(adapter=dict(layer.named_parameters()))
    assert same_weights(checkpoint.load("adapter"), layer.state_dict())
    export(checkpoint, "adapter.safetensors")
    assert same_weights(safetensors.torch.load_file("adapter.safetensors"), layer.state_dict())


def test_a_model_that_replaced_another_is_exported_under_its_place():
    _, best, _ = attempt(replaces_the_best_model)
    export("./run", "best.pt", module="state.best")
    assert same_weights(torch.load("best.pt"), best)
    with pytest.raises(runmgr.CheckpointError, match=r"no state\.worst"):
        runmgr.Run("run").latest().load("state.worst")
