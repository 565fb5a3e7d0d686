"""What shares an object or memory with a model or an optimizer, where a copy would not do."""

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

from runmgr import Run
from tests.state.resuming import attempt, each, resumes_exactly
from tests.state.test_own_state_dicts import Net, either_way, held, trains


def with_momentum(holder, key, p):
    holder[key] = 0.9 * holder.get(key, 0) + p.grad
    p -= 0.01 * holder[key]


def keyed_by_parameter(optimizer, group, p):
    with_momentum(optimizer.state["all"], p, p)


def keyed_in_the_group(optimizer, group, p):
    with_momentum(group.setdefault("momenta", {}), p, p)


def keyed_by_id(optimizer, group, p):
    with_momentum(optimizer.state[id(p)], "momentum", p)


def holding_the_parameter(optimizer, group, p):
    optimizer.state[p].setdefault("own", p).sub_(0.01 * p.grad)


def holding_its_data(optimizer, group, p):
    optimizer.state[p].setdefault("own", p.data).sub_(0.01 * p.grad)


def holding_a_view(optimizer, group, p):
    if not (state := optimizer.state[p]):
        state.update(both=(both := torch.zeros(2, *p.shape)), second=both[1])
    state["second"] += p.grad
    p -= 0.01 * state["both"].sum(0)


def sharing_a_count(optimizer, group, p):
    count = optimizer.state[p].setdefault("count", group.setdefault("count", [0]))
    count[0] += 1
    p -= 0.01 * p.grad / count[0]


def sharing_with_an_attribute(optimizer, group, p):
    state = vars(optimizer).setdefault("states", {}).setdefault(p, optimizer.state[p])
    state["count"] = state.get("count", 0) + 1
    p -= 0.01 * p.grad / optimizer.state[p]["count"]


def holding_a_set(optimizer, group, p):
    group.setdefault("seen", set()).add(p)
    p -= 0.01 * p.grad / len(group["seen"])


def holding_code(optimizer, group, p):
    noise = optimizer.state[p].setdefault("noise", torch.Generator().manual_seed(1))
    scaled = optimizer.state[p].setdefault("scaled", lambda values: 0.01 * values)
    p -= scaled(p.grad + torch.randn(p.shape, generator=noise))


class Updating(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.update(self, group, p)


@either_way
@pytest.mark.parametrize(
    "update",
    [
        *(keyed_by_parameter, keyed_in_the_group, keyed_by_id, holding_the_parameter),
        *(holding_its_data, holding_a_view, sharing_a_count, sharing_with_an_attribute),
        *(holding_a_set, holding_code),
    ],
)
def test_an_optimizers_state_keeps_what_it_shares(is_named, update):
    def optimizer(parameters, lr):
        (made := Updating(parameters, {"lr": lr})).update = update
        return made

    resumes_exactly(trains(is_named, optimizer=optimizer))


def test_state_that_is_held_twice_is_written_once():
    def size(path, shares):
        def training(run, tick):
            model = nn.Linear(300, 300)
            optimizer = torch.optim.Adam(model.parameters())
            for _ in run.steps(until=2):
                model(torch.ones(300)).sum().backward()
                optimizer.step()
                optimizer.state["owner"]["weight"] = model.weight if shares else 1

        attempt(training, path=path)
        return sum(each.stat().st_size for each in Run(path).latest().path.iterdir())

    weight = 300 * 300 * 4
    assert size("shared", True) < size("apart", False) + 1.1 * weight
    assert Run("shared").latest().load("optimizer")["state"][0]["exp_avg"].shape == (300, 300)


def test_an_ordinary_optimizer_that_is_made_between_two_loops_is_copied_in_the_background():
    with Run("run") as run:
        model = Net()
        for limit in (2, 4):
            optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1))
            for _ in run.steps(until=limit):
                model(torch.randn(4, 3)).sum().backward()
                optimizer.step()
                run.save()
            assert run._attempt.tracker.objects["optimizer"].can_copy_late()
    assert len(run.latest().load("optimizer")["state"]) == 4


def cached_gradients(run, tick):
    model, gradients = Net(), None
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in run.steps(until=4):
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()
        gradients = gradients or [model.layer.weight.grad, model.norm.bias.grad.view(1, -1)]
        torch._foreach_zero_(gradients)
        tick()
    return held(model)


def so_many_that_they_are_packed(run, tick):
    weights, cached = nn.ParameterList(torch.ones(2) for _ in range(1100)), None
    optimizer = torch.optim.Adam(weights.parameters())
    for _ in run.steps(until=3):
        torch.stack([*weights]).square().sum().backward()
        optimizer.step()
        cached = cached or ([p.grad for p in weights], [optimizer.state[p] for p in weights])
        torch._foreach_zero_(cached[0])
        cached[1][-1]["step"] = cached[1][-1]["step"] + 5
        tick()
    return torch.stack([*weights]).detach()


def a_gradient_under_a_name(run, tick):
    run.restore(weight=(weight := torch.ones(2, requires_grad=True)), cache=(cache := {}))
    for _ in run.steps(until=4):
        weight.square().sum().backward()
        weight.data -= 0.1 * cache.setdefault("gradient", weight.grad)
        cache["gradient"].zero_()
        tick()
    return weight.detach()


def given_to_a_wrapper(run, tick):
    model, outputs = nn.DataParallel(Net()), []
    for step in run.steps(until=4):
        if step == 1:
            model.register_forward_hook(lambda module, given, output: 2 * output)
        model.count = getattr(model, "count", 0) + 1
        outputs.append(model.count * model(torch.randn(4, 3)).detach())
        tick()
    return outputs


def gradients_of_bare_tensors(run, tick):
    a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    flat, cached = torch.zeros(3), None
    a.grad = flat[1:]
    for _ in run.steps(until=4):
        (a * a * b).sum().backward()
        cached = b.grad if cached is None else cached
        a.data -= 0.1 * flat[1:]
        b.data -= 0.1 * cached
        flat.zero_(), cached.zero_()
        tick()
    return a.detach(), b.detach()


def weights_moved_into_a_vector(run, tick):
    model, vector = Net(), None
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in run.steps(until=4):
        if step == 1:
            vector = nn.utils.parameters_to_vector(model.parameters()).detach()
            nn.utils.vector_to_parameters(vector, model.parameters())
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()
        vector *= 0.9
        tick()
    return held(model), vector


def a_rate_in_a_variable(run, tick):
    model, rate = Net(), None
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in run.steps(until=4):
        if step == 1:
            rate = optimizer.param_groups[0]["lr"] = torch.tensor(0.2)
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()
        rate *= 0.5
        tick()
    return held(model)


def a_model_that_no_code_reads_again(run, tick):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in run.steps(until=4):
        fast = nn.Sequential(model, nn.Linear(3, 1))
        nn.utils.parametrize.register_parametrization(fast[1], "weight", nn.Tanh())
        (step * fast(torch.randn(4, 3))).sum().backward()
        optimizer.step()
        tick()
    return held(model)


@each(
    cached_gradients,
    so_many_that_they_are_packed,
    a_gradient_under_a_name,
    given_to_a_wrapper,
    gradients_of_bare_tensors,
    weights_moved_into_a_vector,
    a_rate_in_a_variable,
    a_model_that_no_code_reads_again,
)
def test_a_variable_keeps_what_it_shares(training):
    resumes_exactly(training)


def test_global_hooks_that_training_registers_come_back():
    hooks = modules._global_forward_hooks, _global_optimizer_pre_hooks
    before = [dict(each) for each in hooks]

    def as_in_a_new_process():
        for now, first in zip(hooks, before, strict=True):
            for key in now.keys() - first.keys():
                del now[key]

    def training(run, tick):
        as_in_a_new_process()
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in run.steps(until=4):
            if step == 1:
                modules.register_module_forward_hook(lambda module, given, output: 0.9 * output)
                register_optimizer_step_pre_hook(lambda own, *_: own.param_groups[0].update(lr=0.2))
            optimizer.param_groups[0]["lr"] = 0.1
            model(torch.randn(4, 3)).sum().backward()
            optimizer.step()
            tick()
        return held(model)

    try:
        resumes_exactly(training)
    finally:
        as_in_a_new_process()
