"""What a module's or a scheduler's `state_dict` does not say about the tensors in it."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.state.resuming import resumes_exactly


def a_buffer_adds_up_its_gradient(layer, held):
    layer.scale.requires_grad_()


def a_buffer_becomes_a_parameter(layer, held):
    layer.scale = nn.Parameter(layer.scale)
    held.optimizer.add_param_group({"params": layer.scale})


def a_variable_is_a_view_of_a_weight(layer, held):
    held.row = layer.weight[1]


def a_scheduler_holds_a_weight(layer, held):
    held.scheduler.watched = layer.bias


def a_scheduler_shares_a_list(layer, held):
    held.scheduler.steps = held.steps


@pytest.mark.parametrize(
    "change",
    [
        a_buffer_adds_up_its_gradient,
        a_buffer_becomes_a_parameter,
        a_variable_is_a_view_of_a_weight,
        a_scheduler_holds_a_weight,
        a_scheduler_shares_a_list,
    ],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_it_is_as_under_plain_python(change, is_named):
    def training(run, tick):
        (layer := nn.Linear(2, 2)).register_buffer("scale", torch.ones(2))
        optimizer = torch.optim.Adam(layer.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)
        held, seen = SimpleNamespace(optimizer=optimizer, scheduler=scheduler, row=None), []
        held.steps = []
        if is_named:
            run.restore(layer=layer, optimizer=optimizer, scheduler=scheduler)
        for step in run.steps(until=6):
            (layer(torch.randn(2)) * layer.scale).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 2:
                change(layer, held)
            watched = layer.scale, layer.scale.grad, held.row, vars(scheduler).get("watched")
            seen += [each.tolist() for each in watched if each is not None]
            del watched
            held.steps.append(step)
            seen.append(len(vars(scheduler).get("steps", ())))
            tick()
        return seen

    resumes_exactly(training)


def test_a_buffer_that_stops_being_persistent_keeps_its_values():
    def training(run, tick):
        (layer := nn.Linear(2, 2)).register_buffer("count", torch.ones(1))
        optimizer = torch.optim.SGD(layer.parameters())
        for step in run.steps(until=5):
            optimizer.step()
            layer.count += 1
            if step == 2:
                layer.register_buffer("count", layer.count, persistent=False)
            tick()
        return layer.count

    resumes_exactly(training)


@pytest.mark.parametrize(
    "change",
    [
        "model.first, model.second = model.second, model.first",
        "model.first = model[1].deeper",
        "optimizer.first, model.second = model[1].deeper, optimizer.first",
        "model.a, model.b = model.b, model.a",
        "model.a = model.a * 2 if model.a is kept else kept",
    ],
)
def test_what_training_moves_within_a_named_object_is_moved_once(change):
    def training(run, tick):
        model, seen = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []
        optimizer = torch.optim.SGD(model.parameters())
        model.first, model.second, model[1].deeper, optimizer.first = [1], [2], [3], [4]
        model.register_buffer("a", kept := torch.zeros(1))
        model.register_buffer("b", torch.ones(1))
        run.restore(model=model, optimizer=optimizer)
        for step in run.steps(until=6):
            if step in (2, 5):
                exec(change, {"model": model, "optimizer": optimizer, "kept": kept})
            model[1].deeper.append(step), model.a.add_(1)
            seen.append(repr([model.first, model.second, optimizer.first, model.a, model.b, kept]))
            tick()
        return seen

    resumes_exactly(training)
