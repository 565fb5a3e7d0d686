import collections
import copy
import functools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from runmgr import CheckpointError, Run
from runmgr.objects.compare import fingerprint
from runmgr.objects.records import everything_in
from runmgr.tracked.in_place import InPlace
from tests import cuda_stand_ins
from tests.state.resuming import attempt, each, plainly, resumes_exactly
from tests.support import in_child, out_of_sight, same_weights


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


def tensors_of(optimizer):
    settings = [{**group, "params": None} for group in optimizer.param_groups]
    found = everything_in([list(optimizer.state.values()), settings])
    return [each for each in found if isinstance(each, torch.Tensor)]


class Copies(torch.optim.Adam):
    """It loads copies of what it is given, as the optimizers of bitsandbytes do."""

    seen = out_of_sight()  # A resume holds on to all that an attribute leads to, even weakly.

    def load_state_dict(self, state):
        seen = self.seen
        seen.alive_at_load = [each for each in getattr(seen, "loaded", ()) if each() is not None]
        super().load_state_dict(copy.deepcopy(state))
        seen.loaded = [weakref.ref(each["exp_avg"]) for each in self.state.values()]


class Listed(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            sums = self.state[p].setdefault("sums", [torch.zeros(p.shape), (torch.zeros(()), 1)])
            p -= 0.1 * sums[0].add_(p.grad) / sums[1][0].add_(1)


def with_tensor_settings(parameters):
    betas = torch.tensor(0.9), torch.tensor(0.99)
    return torch.optim.Adam(parameters, torch.tensor(0.1), betas)


def low_bit(parameters):
    return pytest.importorskip("torchao.optim").AdamW8bit(parameters)


def warms_up(make, is_restored_first):
    def training(run, tick):
        optimizer = make(list((model := nn.Linear(64, 64)).parameters()))

        def step():
            model(torch.randn(3, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        if is_restored_first:
            run.restore(model=model, optimizer=optimizer)
        step()
        before = tensors_of(optimizer)
        run.restore(model=model, optimizer=optimizer)
        for _ in run.steps(until=4):
            assert set(map(id, tensors_of(optimizer))) == set(map(id, before))
            step()
            tick()
        return model.state_dict()

    return training


@pytest.mark.parametrize("is_restored_first", [False, True])
@pytest.mark.parametrize("make", [torch.optim.NAdam, Listed, with_tensor_settings, low_bit])
def test_state_that_exists_is_loaded_in_place(make, is_restored_first, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)  # It is slow.
    resumes_exactly(warms_up(make, is_restored_first))


@pytest.mark.parametrize("is_restored_first", [False, True])
def test_beside_a_graph_even_a_loader_that_copies_loads_in_place(is_restored_first):
    def beside_a_graph():
        cuda_stand_ins.install_graphs()
        graph = torch.cuda.CUDAGraph()
        resumes_exactly(warms_up(Copies, is_restored_first))
        del graph

    in_child(beside_a_graph)


@pytest.mark.parametrize("make", [Copies, Listed])
def test_a_third_partys_state_is_not_held_twice(make):
    attempt(trained_by(make), 2)
    with Run("run") as run:
        optimizer = make(list((model := nn.Linear(2, 2)).parameters()))
        run.restore(model=model, optimizer=optimizer)
        first = [weakref.ref(tensor) for tensor in tensors_of(optimizer) if make is Listed]
        for _ in run.steps(until=3):
            if make is Copies:
                assert len(Copies.seen.loaded) == 2 and not Copies.seen.alive_at_load
            else:
                assert {id(each()) for each in first} == set(map(id, tensors_of(optimizer)))


def test_no_tensor_is_overwritten_that_something_else_needs():
    weight, one, shared = torch.zeros(4), torch.zeros(2), torch.full((2,), 5.0)
    first, second = torch.ones(2), torch.full((2,), 2.0)
    saved = {"view": torch.ones(2), "a": torch.ones(2), "b": torch.full((2,), 3.0)}
    saved |= {"tied": [shared, shared], "swapped": [first, second], "other": weight[:2]}
    live = {"view": weight[2:], "a": one, "b": one, "tied": [torch.zeros(2), torch.zeros(2)]}
    live |= {"swapped": [second, first], "other": torch.zeros(2)}
    expected = fingerprint(saved)
    loaded = InPlace(saved, lambda: [weight]).put(live, saved)
    assert fingerprint(loaded) == expected and not weight.any()
    assert loaded["a"] is one and loaded["tied"][0] is loaded["tied"][1] is live["tied"][0]
    assert loaded["other"].data_ptr() == weight.data_ptr()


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


class Halving(lr_scheduler.LRScheduler):
    """It keeps its count in a list, and has a `state_dict` of its own."""

    def __init__(self, optimizer):
        self.calls = []
        super().__init__(optimizer)

    def get_lr(self):
        self.calls.append(0)
        return [rate / 2 ** (len(self.calls) - 1) for rate in self.base_lrs]

    def state_dict(self):
        return super().state_dict()


def in_sequence(optimizer):
    warm, decay = lr_scheduler.LinearLR(optimizer, 0.5, 1, 2), lr_scheduler.StepLR(optimizer, 1)
    return lr_scheduler.SequentialLR(optimizer, [warm, decay], [2])


SCHEDULES = {
    "steps": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9),
    "a function": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
    "a sequence": in_sequence,
    "the user's": Halving,
}


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
def test_a_changed_rate_gives_the_schedule_that_it_would_have_given(make, is_shared, is_named):
    def training(run, tick, lr):
        model, held, rates = nn.Linear(1, 1), None, []
        schedule = make(optimizer := torch.optim.SGD(model.parameters(), lr, momentum=0.5))
        run.restore(**{"model": model, "sgd": optimizer, "schedule": schedule} if is_named else {})
        for _ in run.steps(until=6):
            model(torch.ones(1)).backward()
            optimizer.step()
            schedule.step()
            held = optimizer.state[model.bias] if is_shared else None
            rates.append(optimizer.param_groups[0]["lr"])
            tick()
        return rates[3:], held is None

    attempt(functools.partial(training, lr=1.0), 3, lr=1.0)
    faster = functools.partial(training, lr=2.0)
    assert attempt(faster, lr=2.0) == plainly(faster)[0]
