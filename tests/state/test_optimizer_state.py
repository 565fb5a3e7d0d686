import collections

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from runmgr import CheckpointError
from tests.state.resuming import attempt, each, plainly, resumes_exactly
from tests.support import same_weights


def trained_by(make, dtype=torch.float32, width=2):
    def training(run, tick):
        model = nn.Linear(width, width, dtype=dtype)
        optimizer = make(list(model.parameters()))
        run.restore(model=model, optimizer=optimizer)
        for _ in run.steps(until=4):
            model(torch.randn(3, width, dtype=dtype)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            tick()
        return model.state_dict(), optimizer.state_dict()

    training.__name__ = make.__name__
    return training


class Projector:
    def __init__(self, parameter):
        self.basis, self.uses = torch.rand(parameter.shape), 0


class Tagged(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **(kwargs or {}))


class OddState(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not (state := self.state[p]):
                state["projector"], state["factors"] = Projector(p), [torch.zeros(p.shape)]
                state["recent"], state["counts"] = collections.deque(maxlen=2), np.zeros(2)
                state["tagged"] = torch.ones(1).as_subclass(Tagged)
            assert type(state["tagged"]) is Tagged
            state["projector"].uses += 1
            state["counts"] += 1
            state["recent"].append(p.grad.float() / 3)
            state["factors"][0].add_(sum(state["recent"]) * state["projector"].basis)
            p -= 0.1 * state["factors"][0] / state["projector"].uses


def momentum_in_float32(parameters):
    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9)
    for parameter in parameters:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros(parameter.shape)
    return optimizer


@each(trained_by(OddState, torch.bfloat16), trained_by(momentum_in_float32, torch.bfloat16))
def test_state_keeps_its_types(training):
    resumes_exactly(training)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_torchaos_low_bit_optimizers_resume_exactly(name, monkeypatch):
    kind = getattr(pytest.importorskip("torchao.optim"), name)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)  # It is slow.
    _, state = resumes_exactly(trained_by(kind, width=64))
    assert hasattr(state["state"][0]["exp_avg"], "codes")


def over(*names):
    def training(run, tick):
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "abc"})
        groups = [{"params": [model[name].weight for name in group]} for group in names]
        run.restore(model=model, optimizer=(optimizer := torch.optim.Adam(groups, 0.1)))
        for _ in run.steps(until=4):
            model.c(model.b(model.a(torch.randn(3, 2)))).square().mean().backward()
            optimizer.step()
            model.zero_grad()
            tick()
        return model.state_dict()

    return training


def test_state_goes_to_parameters_by_name():
    attempt(over("ab", "c"), 1)
    attempt(over("ca", "b"), 2)
    assert same_weights(attempt(over("ba", "c")), plainly(over("abc"))[0])


def test_an_optimizer_over_other_parameters_is_an_error():
    attempt(over("ab"), 2)
    with pytest.raises(CheckpointError, match=r"it trained model/b\.weight"):
        attempt(over("ac"))


def grows_a_list_of_parameters(run, tick):
    points = [nn.Parameter(torch.zeros(2))]
    optimizer = torch.optim.Adam(points, 0.1)
    run.restore(points=points, optimizer=optimizer)
    for step in run.steps(until=5):
        sum((point - index - 1).square().sum() for index, point in enumerate(points)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            points.append(nn.Parameter(torch.rand(3)))
            optimizer.param_groups[0]["params"].append(points[-1])
        elif step == 2:
            points.append(nn.Parameter(torch.rand(1)))
            optimizer.add_param_group({"params": points[-1]})
        elif step == 3:
            del optimizer.state[points[0]]
            points[0] = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.rand(4))
        tick()
    return [point.detach() for point in points]


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.after.step()


def has_a_scheduler_inside_a_scheduler(run, tick, names_both=False):
    optimizer, rates = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 1.0), []
    inner = lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    run.restore(model=model, optimizer=optimizer, outer=(outer := WarmUp(optimizer, inner)))
    run.restore(rates=rates, **({"inner": inner} if names_both else {}))
    for _ in run.steps(until=4):
        optimizer.step()
        outer.step()
        rates.append(optimizer.param_groups[0]["lr"])
        tick()
    assert (rates, outer.after is inner) == ([1, 0.5, 0.25, 0.125], True)


def names_the_inner_scheduler_too(run, tick):
    has_a_scheduler_inside_a_scheduler(run, tick, names_both=True)


@each(grows_a_list_of_parameters, has_a_scheduler_inside_a_scheduler, names_the_inner_scheduler_too)
def test_it_resumes_exactly(training):
    resumes_exactly(training)
