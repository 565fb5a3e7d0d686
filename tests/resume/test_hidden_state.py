"""State that no plain attribute shows, or that looks harmless. The resume names it all the same."""

import array
import decimal
import io
import multiprocessing
import queue
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

from tests.stops import assert_exact, learn, parts, resumed
from tests.support import in_child


def assert_named(training, stop_at, name):
    assert f"\n  {name} " in resumed(training, stop_at).said


def table():
    return pytest.importorskip("pandas").DataFrame({"weight": [1.0, 2.0]})


def scaler():
    return pytest.importorskip("sklearn.preprocessing").StandardScaler()


def grow(holder, key):
    holder[key] = holder[key] + 1


HELD = {
    "namespace": (lambda: types.SimpleNamespace(n=0), lambda held: grow(vars(held), "n")),
    "bytearray": (lambda: bytearray(1), lambda held: grow(held, 0)),
    "array": (lambda: array.array("d", [0]), lambda held: grow(held, 0)),
    "complex": (lambda: [1j], lambda held: grow(held, 0)),
    "decimal": (lambda: [decimal.Decimal(0)], lambda held: grow(held, 0)),
    "shared memory": (lambda: multiprocessing.Array("d", 1), lambda held: grow(held, 0)),
    "table": (table, lambda held: grow(held, "weight")),
    "queue": (queue.Queue, lambda held: held.put(1)),
    "bytes": (lambda: io.BytesIO(bytes(99)), lambda held: held.read(3)),
    "file": (lambda: open(__file__, "rb"), lambda held: held.read(3)),  # noqa: SIM115
    "seeds": (lambda: np.random.SeedSequence(1), lambda held: held.spawn(1)),
    "fitted": (scaler, lambda held: held.partial_fit(np.random.rand(2, 2))),
}


@pytest.mark.parametrize("kind", HELD)
def test_a_value_that_the_steps_change(kind):
    make, change = HELD[kind]

    def training(run, tick):
        run.restore(nothing={})
        held = make()
        for _ in run.steps(until=4):
            change(held)
            tick()

    # In a process without other threads, any of which could be using a queue.
    in_child(assert_named, training, 2, "held")


CHANGES = {
    "loader": lambda loader, **_: loader.dataset.tensors[1].mul_(2),
    "loader ": lambda loader, **_: setattr(loader, "collate_fn", lambda batch: plain(batch)),
    "model": lambda model, **_: model[0].weight.register_hook(lambda grad: 2 * grad),
    "model ": lambda model, **_: setattr(model[1], "forward", torch.tanh),
    "optimizer": lambda optimizer, **_: optimizer.register_step_post_hook(lambda *_: None),
    "losses": lambda losses, **_: losses.update(main=nn.L1Loss()),
    "losses ": lambda losses, **_: setattr(losses["main"], "reduction", "sum"),
    "losses  ": lambda losses, **_: losses.update(cast=torch.autocast("cpu", torch.bfloat16)),
}
plain = torch.utils.data.default_collate


@pytest.mark.parametrize("name", CHANGES)
def test_what_an_earlier_epoch_has_changed(name):
    def training(run, tick):
        loader, model, optimizer = parts()
        losses = {"main": nn.MSELoss(), "cast": torch.autocast("cpu", enabled=False)}
        run.restore(model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            if epoch == 1:
                CHANGES[name](loader=loader, model=model, optimizer=optimizer, losses=losses)
            for x, y in run.steps(loader):
                with losses["cast"]:
                    loss = losses["main"](model(x).float(), y)
                loss.backward()
                optimizer.step()
                tick()

    assert_named(training, 10, name.strip())


def test_state_whose_name_is_that_of_a_clock_or_a_cache():
    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        time_step, feature_cache = 0.5, torch.zeros(3, 3)
        for x, y in run.steps(loader):
            learn(model, optimizer, (x * time_step + feature_cache, y))
            time_step *= 0.9
            feature_cache = 0.9 * feature_cache + x
            tick()

    said = resumed(training, 2).said
    assert "runmgr.untracked: [time_step, feature_cache]" in said


class Curriculum(Dataset):
    def __init__(self):
        self.level = self.noise = 0

    def set_noise(self, noise):
        self.noise = noise

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.full((3,), index * self.level * self.noise), torch.ones(1)


def test_what_each_epoch_or_each_forward_pass_sets_anew_is_no_fault():
    def training(run, tick):
        _, model, optimizer = parts()
        loader, features, last = DataLoader(Curriculum(), 3), {}, None

        def keep(module, inputs, output):
            features["hidden"] = output.detach()

        model[0].register_forward_hook(keep)
        run.restore(model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            loader.dataset.level = epoch + 1
            loader.dataset.set_noise(1 / (epoch + 2))
            for last in run.steps(loader):
                learn(model, optimizer, last)
                run.log(size=features["hidden"].norm())
                tick()
            learn(model, optimizer, last)
        return model

    assert_exact(training)


def test_data_that_is_made_from_the_model_above_the_steps():
    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        inputs = loader.dataset.tensors[0]
        for _ in run.epochs(2):
            for batch in run.steps(DataLoader(TensorDataset(inputs, model(inputs).detach()), 3)):
                learn(model, optimizer, batch, -1)
                tick()

    assert_named(training, 2, "data")


def test_a_samplers_weights():
    def training(run, tick):
        run.restore(nothing={})
        sampler = WeightedRandomSampler(torch.ones(8), 8)
        for indices in run.steps(DataLoader(range(8), 2, sampler=sampler), until=8):
            sampler.weights[indices] *= 1.000001
            tick()

    assert_named(training, 2, "data")


class Slot:
    value = 1.0

    def put(self, value):
        self.value = value

    def get(self):
        return self.value


def test_what_a_step_reads_before_it_sets_it():
    def training(run, tick):
        loader, model, optimizer = parts()
        a, b, earlier = Slot(), Slot(), {}

        def keep(module, inputs, output):
            earlier["mean"] = output.mean().item()

        model[0].register_forward_hook(keep)
        run.restore(model=model, optimizer=optimizer)
        for batch in run.steps(loader):
            loss = learn(model, optimizer, batch, a.get() * b.get() + earlier.get("mean", 0))
            a.value = loss
            b.put(loss)
            tick()

    assert "runmgr.untracked: [a, b, earlier]" in resumed(training, 2).said


def test_a_mode_a_lambda_and_a_counter_beside_something_large():
    def training(run, tick):
        run.restore(nothing={})
        large = {i: {j: list("abcdefghij") for j in range(60)} for i in range(60)}
        deep, noise, shape = [[[[0]]]], nn.Dropout(), lambda x: x
        for _ in run.steps(until=4):
            run.log(total=shape(noise(torch.ones(9))).sum() + deep[0][0][0][0] + len(large))
            deep[0][0][0][0] += 1
            noise.eval()
            shape = lambda x: 2 * x  # noqa: E731
            tick()

    assert "runmgr.untracked: [deep, noise, shape]" in resumed(training, 2).said
