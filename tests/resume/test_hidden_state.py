"""State that no plain attribute shows, or that looks harmless, comes back all the same."""

import array
import collections
import copy
import ctypes
import decimal
import io
import queue
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
)

from tests.stops import assert_exact, attempts, every_resume, learn, parts, resumed


def table():
    return pytest.importorskip("pandas").DataFrame({"weight": [1.0, 2.0]}, dtype="Sparse[float]")


def scaler():
    return pytest.importorskip("sklearn.preprocessing").StandardScaler()


def grow(holder, key):
    holder[key] = holder[key] + 1


def counted(holder, key=0):
    grow(holder, key)
    return str(holder[key])


def fitted(held):
    return held.partial_fit(np.random.rand(2, 2)).mean_.tolist()


HELD = {
    "namespace": (lambda: types.SimpleNamespace(n=0), lambda held: counted(vars(held), "n")),
    "bytearray": (lambda: bytearray(1), counted),
    "array": (lambda: array.array("d", [0]), counted),
    "complex": (lambda: [1j], counted),
    "decimal": (lambda: [decimal.Decimal(0)], counted),
    "queue": (queue.Queue, lambda held: (held.put(1), held.qsize())),
    "bytes": (lambda: io.BytesIO(bytes(range(99))), lambda held: held.read(3)),
    "file": (lambda: open(__file__, "rb"), lambda held: held.read(3)),  # noqa: SIM115
    "seeds": (lambda: np.random.SeedSequence(1), lambda held: held.spawn(1)[0].spawn_key),
    "fitted": (scaler, fitted),
}


def changing(make, change):
    def training(run, tick):
        held, seen = make(), []
        for _ in run.steps(until=4):
            seen.append(change(held))
            tick()
        return tuple(seen)

    return training


@pytest.mark.parametrize("kind", HELD)
def test_a_value_that_the_steps_change(kind):
    assert_exact(changing(*HELD[kind]), places=2)


def test_a_sparse_table_that_the_steps_change_stops_the_resume():
    outcome = resumed(changing(table, lambda held: counted(held, "weight")), 2)
    assert "Training has made or changed held (a SparseArray)" in outcome.said
    assert (outcome.ticks, attempts()[-1].verdict) == (0, "inexact")


def test_an_address_cannot_be_looked_into():
    outcome = resumed(changing(ctypes.c_void_p, lambda held: held.value), 2)
    assert "cannot look into held" in outcome.said
    assert attempts()[-1].verdict == "unchecked"


CHANGES = {
    "loader": lambda loader, **_: loader.dataset.tensors[1].mul_(2),
    "loader ": lambda loader, **_: setattr(loader, "collate_fn", lambda batch: plain(batch)),
    "model": lambda model, **_: model[0].weight.register_hook(lambda grad: 2 * grad),
    "model ": lambda model, **_: setattr(model[1], "forward", torch.tanh),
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
        return model

    assert_exact(training)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("copies_model", [False, True])
def test_an_optimizer_that_replaces_another_in_an_attribute_has_its_own_state(
    is_named, copies_model
):
    def training(run, tick):
        loader, model, optimizer = parts()
        job = types.SimpleNamespace(model=model, optimizer=optimizer)
        if is_named:
            run.restore(model=model, optimizer=optimizer)
        for _ in run.epochs(3):
            for batch in run.steps(loader):
                learn(job.model, job.optimizer, batch)
                if run.step == 3:
                    job.model = copy.deepcopy(model) if copies_model else model
                    job.optimizer = torch.optim.Adam(job.model.parameters(), 0.1)
                tick()
        return job.model

    assert_exact(training)


def test_a_group_that_this_epoch_has_added_gets_the_settings_that_its_steps_gave_it():
    def training(run, tick):
        loader, model, _ = parts()
        optimizer = torch.optim.Adam(model[0].parameters(), 0.02)
        run.restore(model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            if epoch == 1:
                optimizer.add_param_group({"params": model[2].parameters()})
            for batch in run.steps(loader):
                learn(model, optimizer, batch)
                optimizer.param_groups[-1]["lr"] *= 0.9
                tick()
        return model

    assert_exact(training, places=6)


def test_an_optimizers_state_that_is_taken_during_a_save_and_kept():
    def training(run, tick):
        loader, model, optimizer = parts()
        moments = None
        for _ in run.epochs(3):
            for batch in run.steps(loader):
                moments = optimizer.state if run.step == 3 else moments
                scale = 1 if moments is None else moments[model[0].bias]["exp_avg"].norm() + 1
                learn(model, optimizer, batch, scale)
                tick()
        return model

    assert_exact(training, save_every=1)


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
        return model

    assert_exact(training)


class Curriculum(Dataset):
    def __init__(self):
        self.level = self.noise = 0

    def set_noise(self, noise):
        self.noise = noise

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.full((3,), index * self.level * self.noise), torch.ones(1)


def test_what_each_epoch_or_each_forward_pass_sets_anew():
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
        return model

    outcomes = set(every_resume(training))
    assert all(is_exact or "Nothing was saved" in said for is_exact, said in outcomes)


def test_a_samplers_weights():
    def training(run, tick):
        run.restore(nothing={})
        sampler = WeightedRandomSampler(torch.ones(8), 8)
        for indices in run.steps(DataLoader(range(8), 2, sampler=sampler), until=8):
            sampler.weights[indices] *= 1.5
            tick()
        return sampler.weights

    assert_exact(training)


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
        return model

    assert_exact(training)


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

    assert_exact(training)


TWINS = {
    "detach": (lambda: torch.zeros(4), lambda owner: owner.detach()),
    "data": (lambda: torch.zeros(4), lambda owner: owner.data[1:]),
    "numpy": (lambda: torch.zeros(4), lambda owner: owner.numpy()[::2]),
    "from_numpy": (lambda: np.zeros((2, 2)), lambda owner: torch.from_numpy(owner[1])),
}


@pytest.mark.parametrize("is_owner_new", [False, True])
@pytest.mark.parametrize("kind", TWINS)
def test_memory_that_training_has_come_to_share(kind, is_owner_new):
    def training(run, tick):
        owner, twin, total = TWINS[kind][0](), None, 0.0
        for step in run.steps(until=4):
            if twin is None:
                owner = TWINS[kind][0]() if is_owner_new else owner
                twin = TWINS[kind][1](owner)
            owner += step
            total += float(twin.sum())
            tick()
        return total

    assert_exact(training, places=2)


def test_a_weight_that_is_given_the_memory_of_its_copy():
    def training(run, tick):
        loader, model, optimizer = parts()
        first = nn.Parameter(model[0].weight.detach().clone())
        for batch in run.steps(loader, until=7):
            learn(model, optimizer, batch)
            if run.step % 3 == 2:
                model[0].weight.data = first.data
            tick()
        return model

    assert_exact(training)


class Mix(IterableDataset):
    share = 0.5

    def __iter__(self):
        while True:
            yield torch.rand(3) * self.share, torch.rand(1 + (self.share > 0.7)).sum(0, True)


@pytest.mark.parametrize("accumulate", [None, 2])
def test_a_stream_that_the_steps_change(accumulate):
    def training(run, tick):
        _, model, optimizer = parts()
        loader = DataLoader(mix := Mix(), 3)
        for taken in run.steps(loader, until=7, accumulate=accumulate):
            for batch in taken if accumulate else [taken]:
                mix.share = learn(model, optimizer, batch) % 1
            tick()
        return model

    assert_exact(training)


def test_a_teacher_that_is_given_the_memory_of_its_student():
    def training(run, tick):
        loader, model, optimizer = parts()
        teacher = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
        for x, y in run.steps(loader, until=7):
            learn(model, optimizer, (x, y + teacher(x).detach()[:, :1]))
            if run.step % 4 == 1:
                teacher[0].weight.data = model[0].weight.data
            tick()
        return model

    assert_exact(training)


def test_models_that_swap_roles_in_each_epoch_are_trained_by_the_right_optimizer():
    def training(run, tick):
        loader, model, _ = parts()
        other = None
        for _ in run.epochs(3):
            model, other = other or parts()[1], model
            optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.8)
            for batch in run.steps(loader):
                learn(model, optimizer, (batch[0], other(batch[0]).detach()))
                tick()
        return model, other

    assert_exact(training, places=6)


def test_a_new_optimizers_state_at_the_address_of_a_dead_dict_is_not_taken_for_that():
    def update(scaler):
        """Returns a new dict at the address of the one that an update drops, if that is free."""
        address = id(scaler._per_optimizer_states)
        scaler.update()
        many = [collections.defaultdict(dict) for _ in range(10_000)]
        return next((each for each in many if id(each) == address), many[0])

    def training(run, tick):
        loader, model, optimizer = parts()
        scaler = torch.amp.GradScaler("cpu")
        run.restore(model=model, scaler=scaler)
        for x, y in run.steps(loader, until=8):
            scaler.scale((model(x) - y).square().mean()).backward()
            scaler.step(optimizer)
            if run.step == 1:
                state, optimizer = update(scaler), torch.optim.Adam(model.parameters(), 0.1)
                optimizer.state = state
            else:
                scaler.update()
            tick()
        return model

    assert_exact(training)
