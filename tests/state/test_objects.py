import copy
import inspect
import random
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

from runmgr import CheckpointError, ConfigError, Run, RunWarning
from runmgr.objects.compare import fingerprint
from tests.state.resuming import load, save
from tests.support import same_weights

OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if inspect.isclass(kind) and kind is not torch.optim.Optimizer
]
SCHEDULERS = {
    "LambdaLR": lambda o: (lambda n: 0.9**n,),
    "MultiplicativeLR": lambda o: (lambda n: 0.9,),
    "StepLR": lambda o: (2,),
    "MultiStepLR": lambda o: ([2, 4],),
    "ConstantLR": lambda o: (),
    "LinearLR": lambda o: (),
    "ExponentialLR": lambda o: (0.9,),
    "PolynomialLR": lambda o: (9,),
    "CosineAnnealingLR": lambda o: (6,),
    "CosineAnnealingWarmRestarts": lambda o: (2,),
    "CyclicLR": lambda o: (0.01, 0.1, 2),
    "OneCycleLR": lambda o: (0.1, 7),
    "ReduceLROnPlateau": lambda o: ("max", 0.5, 1),
    "SequentialLR": lambda o: ([schedulers.LinearLR(o), schedulers.ExponentialLR(o, 0.9)], [4]),
    "ChainedScheduler": None,
}


def resumes_exactly(build):
    def train(path, *stops):
        for until in stops:
            with Run(path) as run:
                model, optimizer, scheduler = build()
                tracked = {"optimizer": optimizer, "model": model} | (
                    {"scheduler": scheduler} if scheduler else {}
                )
                run.restore(tracked)
                for _ in run.steps(until=until):
                    x = torch.randint(4, (5,))

                    def closure(x=x, model=model, optimizer=optimizer):
                        optimizer.zero_grad()
                        (loss := model(x).float().square().sum()).backward()
                        return loss

                    loss = optimizer.step(closure)
                    if scheduler:
                        scheduler.step(
                            *[loss.item()] * isinstance(scheduler, schedulers.ReduceLROnPlateau)
                        )
        return {name: fingerprint(value.state_dict()) for name, value in tracked.items()}

    assert train("stopped", 3, 6) == train("unbroken", 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_optimizer_in_torch_resumes_exactly(kind, dtype):
    def build():
        model = nn.Embedding(4, 3, sparse=kind is torch.optim.SparseAdam).to(dtype)
        return model, kind(model.parameters(), lr=0.01), None

    resumes_exactly(build)


@pytest.mark.parametrize(
    "options",
    [{"fused": True}, {"foreach": True, "amsgrad": True}, {"lr": torch.tensor(0.01)}],
    ids=str,
)
def test_adams_variants_resume_exactly(options):
    def build():
        model = nn.Embedding(4, 3)
        optimizer = torch.optim.Adam(model.named_parameters(), **copy.deepcopy(options))
        return model, optimizer, schedulers.ExponentialLR(optimizer, 0.9)

    resumes_exactly(build)


@pytest.mark.parametrize("name", sorted(set(schedulers.__all__) - {"LRScheduler"}))
def test_every_scheduler_in_torch_resumes_exactly(name):
    def build():
        model = nn.Embedding(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        if name == "ChainedScheduler":
            arguments = (
                [schedulers.LinearLR(optimizer), schedulers.ExponentialLR(optimizer, 0.9)],
            )
        else:
            arguments = (optimizer, *SCHEDULERS[name](optimizer))
        return model, optimizer, getattr(schedulers, name)(*arguments)

    resumes_exactly(build)


def test_a_lazy_module_resumes_exactly():
    def build():
        model = nn.Sequential(nn.Embedding(4, 3), nn.LazyLinear(2))
        return model, torch.optim.Adam(model.parameters()), None

    resumes_exactly(build)


class HasModule(nn.Module):
    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.module = wrap(nn.Linear(2, 2))


WRAPPERS = {
    "plain": HasModule,
    "DataParallel": lambda: nn.DataParallel(HasModule()),
    "compile": lambda: torch.compile(nn.DataParallel(HasModule()), backend="eager"),
    "inner compile": lambda: HasModule(lambda module: torch.compile(module, backend="eager")),
}


@pytest.mark.parametrize("saver", WRAPPERS)
def test_wrappers_load_each_others_checkpoints_and_a_child_named_module_keeps_its_name(saver):
    model = WRAPPERS[saver]()
    checkpoint = save(model=model)
    assert set(safetensors.torch.load_file(checkpoint.path / "model.safetensors")) == {
        "module.weight",
        "module.bias",
    }
    for build in WRAPPERS.values():
        load(model=(other := build()))
        assert all(map(torch.equal, other.parameters(), model.parameters()))


def test_tied_weights_are_stored_once():
    def build():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    checkpoint = save(model=(model := build()))
    assert list(safetensors.torch.load_file(checkpoint.path / "model.safetensors")) == ["0.weight"]
    assert same_weights(checkpoint.load(), model.state_dict())


def test_modes_frozen_parameters_gradients_and_extra_state_come_back():
    class Noted(nn.Linear):
        note = None

        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

    model, other = (nn.Sequential(Noted(2, 2), nn.Dropout()) for _ in range(2))
    model[0].bias.requires_grad_(False)
    model(torch.ones(2)).sum().backward()
    model[1].eval()
    model[0].note = (1, "a")
    save(model=model)
    load(model=other)
    assert (other.training, other[1].training, other[0].note) == (True, False, (1, "a"))
    assert not other[0].bias.requires_grad
    assert torch.equal(other[0].weight.grad, model[0].weight.grad)


def test_generators_and_the_global_random_state_come_back():
    def generators():
        return {
            "a": torch.Generator(),
            "b": np.random.default_rng(),
            "c": np.random.RandomState(),
            "d": random.Random(),
        }

    def draw(a, b, c, d):
        own = [torch.rand(1, generator=a).item(), b.normal(), c.randn(), d.gauss(0, 1)]
        return [*own, torch.rand(1).item(), np.random.randn(), random.gauss(0, 1)]

    with Run("run") as run:
        run.restore(**(first := generators()))
        draw(**first)
        run.save()
        expected = draw(**first)
    with run:
        run.restore(**(second := generators()))
        assert draw(**second) == expected


def test_containers_are_updated_in_place_and_may_grow_or_hold_modules():
    @dataclass
    class State:
        model: nn.Module
        history: list
        total: torch.Tensor
        scale: nn.Parameter

    first = State(nn.Linear(1, 1), [1, {"a": (2,)}], torch.ones(2), nn.Parameter(torch.tensor(2.0)))
    save(state=first, counts={"a": 1, "b": torch.ones(3)})
    second, counts = (
        State(nn.Linear(1, 1), [], torch.zeros(2), nn.Parameter(torch.tensor(0.0))),
        {"b": torch.ones(1), "c": 0},
    )
    before = dict(vars(second))
    load(state=second, counts=counts)
    assert all(getattr(second, name) is value for name, value in before.items())
    assert (second.history, second.total.tolist(), second.scale.item()) == (
        [1, {"a": (2,)}],
        [1, 1],
        2,
    )
    assert same_weights(second.model.state_dict(), first.model.state_dict())
    assert (list(counts), len(counts["b"])) == (["a", "b"], 3)


def test_a_container_that_starts_as_the_models_own_tensors_does_not_overwrite_them():
    model = nn.Linear(1, 1)
    best = {"weights": {key: value + 1 for key, value in model.state_dict().items()}}
    save(model=model, best=best)
    other = nn.Linear(1, 1)
    other_best = {"weights": other.state_dict()}
    load(model=other, best=other_best)
    assert same_weights(other.state_dict(), model.state_dict())
    assert same_weights(other_best["weights"], best["weights"])


def test_a_module_of_other_keys_or_shapes_is_an_error_before_anything_changes():
    save(model=nn.Linear(2, 2), state={"n": 1})
    state = {"n": 0}
    with pytest.raises(CheckpointError, match=r"weight \(\[2, 2\] stored, \[3, 2\] here\)"):
        load(state=state, model=nn.Linear(2, 3))
    with pytest.raises(CheckpointError, match="not in the module: bias"):
        load(model=nn.Linear(2, 2, bias=False))
    assert state == {"n": 0}


def test_what_cannot_be_tracked_fails_at_restore():
    with Run("run") as run:
        with pytest.raises(CheckpointError, match="Cannot store state/hook"):
            run.restore(state={"hook": print})
        with pytest.raises(CheckpointError, match="Cannot track best: a float"):
            run.restore(best=0.5)
        with pytest.raises(ConfigError, match="trainer_state"):
            run.restore(trainer_state={})


def test_any_name_stays_inside_the_checkpoint():
    checkpoint = save(**{"../gan/é": (model := nn.Linear(1, 1))})
    assert len(list(checkpoint.path.iterdir())) == 3
    assert same_weights(checkpoint.load(), model.state_dict())


def test_an_object_that_is_no_longer_restored_is_not_lost_and_a_renamed_model_is_refused():
    def train(until, **objects):
        with Run("run") as run:
            run.restore(**objects)
            for _ in run.steps(until=until):
                pass
        return run.latest()

    train(1, model=nn.Linear(1, 1), notes={"a": torch.ones(2)})
    with pytest.warns(RunWarning, match="also holds notes"):
        assert train(2, model=nn.Linear(1, 1)).load("notes")["a"].tolist() == [1, 1]
    with pytest.raises(CheckpointError, match="holds the module model"):
        train(3, net=nn.Linear(1, 1))


@pytest.mark.parametrize("in_background", [True, False])
def test_quantization_observers_may_resize_their_buffers(in_background):
    def observer():
        return nn.Sequential(torch.ao.quantization.PerChannelMinMaxObserver())

    with Run("run", {"runmgr": {"background_save": in_background}}) as run:
        run.restore(model=(trained := observer()))
        run.save()
        trained(torch.randn(3, 2))
        run.save()
    load(model=(resumed := observer()))
    run.latest().load_into(loaded := observer())
    assert all(same_weights(each.state_dict(), trained.state_dict()) for each in (resumed, loaded))


def test_a_buffer_that_only_shares_an_observers_name_must_fit():
    def network(width):
        model = nn.Sequential(torch.ao.quantization.PerChannelMinMaxObserver())
        model.register_buffer("min_val", torch.zeros(width))
        return model

    with Run("run") as run:
        run.restore(model=network(2))
        run.save()
    with pytest.raises(CheckpointError, match="other shapes than the module: min_val"):
        run.latest().load_into(network(3))
