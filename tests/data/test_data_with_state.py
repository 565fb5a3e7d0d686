"""Data that reads or changes state, which a resume meets before it is back at its step."""

import signal
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from runmgr import Run, RunWarning
from tests.exactness import stop_at_every_step
from tests.support import in_child, on_ranks
from tests.trainings import Noisy, fit, network, noisy


class Stateful:
    """Its state is its whole numbers."""

    def state_dict(self):
        return {name: value for name, value in vars(self).items() if type(value) is int}

    def load_state_dict(self, state):
        vars(self).update(state)


class CountsItsPasses(Stateful, Sampler):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(9).tolist())


class KnowsItsPlace(Stateful, Sampler):
    def __init__(self, size=9):
        self.at, self.size = 0, size

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield self.at - 1
        self.at = 0


class CountsItsFetches(Stateful, Noisy):
    def __init__(self):
        super().__init__(9)
        self.fetches = 0

    def __getitem__(self, index):
        self.fetches += 1
        return noisy(index + self.fetches)


class Shifted(Noisy):
    def __init__(self, shift):
        super().__init__(9)
        self.shift = shift

    def __getitem__(self, index):
        return noisy(index + self.shift())


class Drawn(IterableDataset):
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        for index in self.rng.permutation(9).tolist():
            yield noisy(index + self.rng.random())


class Wrapper:
    """Like Accelerate's: it poses as a DataLoader, counts passes, and only seems to have state."""

    __class__ = DataLoader
    use_stateful_dataloader = False

    def __init__(self, loader):
        self.loader, self.passes = loader, 0

    def __getattr__(self, name):
        return getattr(self.loader, name)

    def __iter__(self):
        self.sampler.set_epoch(self.passes)
        yield from self.loader
        self.passes += 1

    def set_epoch(self, epoch):
        self.passes = epoch

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def prepared(run, tick, **tracked):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    run.restore(model=model, optimizer=optimizer, **tracked)
    return model, lambda batch: fit(run, model, optimizer, batch, tick)


def by_epochs(run, tick, loader, **tracked):
    _, step = prepared(run, tick, **tracked)
    for _ in run.epochs(2):
        for batch in run.steps(loader):
            step(batch)


def sampler_that_counts_passes(run, tick, workers):
    loader = DataLoader(Noisy(), 3, sampler=CountsItsPasses(), num_workers=workers)
    by_epochs(run, tick, loader, sampler=loader.sampler)


def sampler_that_knows_its_place(run, tick, workers):
    loader = DataLoader(Noisy(), 3, sampler=KnowsItsPlace(), num_workers=workers)
    by_epochs(run, tick, loader, sampler=loader.sampler)


def torchdatas_sampler(run, tick, workers):
    sampler = StatefulDistributedSampler(Noisy(9), num_replicas=1, rank=0)
    by_epochs(run, tick, DataLoader(Noisy(), 3, sampler=sampler), sampler=sampler)


def wrapped_loader(run, tick, workers):
    sampler = DistributedSampler(Noisy(9), num_replicas=1, rank=0)
    by_epochs(run, tick, Wrapper(DataLoader(Noisy(), 3, sampler=sampler)))


def dataset_that_counts_fetches(run, tick, workers):
    dataset = CountsItsFetches()
    by_epochs(run, tick, DataLoader(dataset, 3, shuffle=True), dataset=dataset)


def dataset_with_a_generator(run, tick, workers):
    rng = np.random.default_rng(0)
    by_epochs(run, tick, DataLoader(Shifted(rng.random), 3, shuffle=True), rng=rng)


def stream_with_a_generator(run, tick, workers):
    rng = np.random.default_rng(0)
    by_epochs(run, tick, DataLoader(Drawn(rng), 3), rng=rng)


def stream_with_a_generator_in_many_passes(run, tick, workers):
    rng = np.random.default_rng(0)
    _, step = prepared(run, tick, rng=rng)
    for batch in run.steps(DataLoader(Drawn(rng), 3), until=7):
        step(batch)


def list_reordered_in_place(run, tick, workers):
    order = list(range(3))
    _, step = prepared(run, tick, order=order)
    for _ in run.epochs(3):
        order.append(order.pop(0))
        for index in run.steps(order):
            step((torch.randn(2, 4), torch.full((2, 1), index)))


def curriculum(run, tick, workers):
    state = {"level": 0}
    _, step = prepared(run, tick, state=state)
    loader = DataLoader(Shifted(lambda: state["level"]), 3, num_workers=workers)
    for _ in run.epochs(2):
        state["level"] += 1
        for batch in run.steps(loader):
            step(batch)


def weights_from_the_model(run, tick, workers):
    sampler = WeightedRandomSampler(torch.ones(9), 9)
    model, step = prepared(run, tick, weights=sampler.weights)
    for _ in run.epochs(2):
        with torch.no_grad():
            sampler.weights.copy_(model[3].weight.sum().mul(torch.arange(9) * 1e3).sin() + 1)
        for batch in run.steps(DataLoader(Noisy(), 3, sampler=sampler, num_workers=workers)):
            step(batch)


def weights_that_steps_change(run, tick, workers):
    sampler = WeightedRandomSampler(torch.ones(9), 9)
    _, step = prepared(run, tick, weights=sampler.weights)
    for batch in run.steps(DataLoader(Noisy(), 3, sampler=sampler, num_workers=workers), until=6):
        step(batch)
        sampler.weights[run.step] = 9


def persistent_workers_for_validation(run, tick, workers):
    model, step = prepared(run, tick)
    held_out = DataLoader(torch.eye(4), 2, shuffle=True, num_workers=1, persistent_workers=True)
    for _ in run.epochs(3):
        for batch in run.steps(DataLoader(Noisy(4), 2)):
            step(batch)
        run.save(val=sum(model(x)[0] for x in held_out))


def persistent_workers_that_each_epoch_replaces(run, tick, workers):
    _, step = prepared(run, tick)
    loader = DataLoader(Noisy(4), 2, num_workers=1, persistent_workers=True)
    for _ in run.epochs(3):
        for batch in run.steps(loader):
            step(batch)
        loader = DataLoader(Noisy(4), 2, num_workers=1, persistent_workers=True)


def rollouts_from_the_model(run, tick, workers):
    model, step = prepared(run, tick, rollout=(rollout := {}))
    for _ in run.epochs(2):
        rollout["x"] = torch.randn(9, 4)
        rollout["y"] = model(rollout["x"]).detach() + 1
        for batch in run.steps(DataLoader(TensorDataset(*rollout.values()), 3, shuffle=True)):
            step(batch)


ALL = [
    persistent_workers_that_each_epoch_replaces,
    persistent_workers_for_validation,
    rollouts_from_the_model,
    sampler_that_counts_passes,
    sampler_that_knows_its_place,
    torchdatas_sampler,
    wrapped_loader,
    dataset_that_counts_fetches,
    dataset_with_a_generator,
    stream_with_a_generator,
    stream_with_a_generator_in_many_passes,
    list_reordered_in_place,
    curriculum,
    weights_from_the_model,
    weights_that_steps_change,
]


@pytest.mark.parametrize("training", ALL, ids=lambda training: training.__name__)
@pytest.mark.slow
def test_a_stop_at_any_step_changes_nothing(training):
    assert "Warning" not in stop_at_every_step(training)


def take(until, tracked=None, **options):
    with Run("run", {"runmgr": {"untracked": ["taken"], "on_inexact": "warn"}}) as run:
        run.restore(tracked or {"state": {}})
        taken = []
        for index in run.steps(DataLoader(range(200), **options), until=until):
            taken.append(int(index))
    return taken


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
def test_a_sampler_that_knows_its_place_is_right_however_far_workers_had_drawn(before, after):
    def check():
        taken = []
        for until, workers in (62, before), (200, after):
            sampler = KnowsItsPlace(200)
            taken += take(until, {"sampler": sampler}, sampler=sampler, num_workers=workers)
        assert taken == list(range(200))

    in_child(check)


def test_another_order_than_before_the_stop_is_reported_once():
    take(3, sampler=range(200))
    with pytest.warns(RunWarning, match="repeats some samples and misses others"):
        take(4, sampler=range(199, 0, -1))
    with warnings.catch_warnings(action="error"):
        take(5, sampler=range(199, 0, -1))


def test_another_batch_size_is_not_another_order():
    with warnings.catch_warnings(action="error"):
        for until, size in enumerate((3, 2, 2, 7, 1), 1):
            take(until, batch_size=size, shuffle=True, collate_fn=len)


def test_a_new_rank_does_not_repeat_the_numbers_of_rank_0():
    def draw():
        with Run("run") as run:
            run.restore(rng=(rng := np.random.default_rng(run.rank)))
            for _ in run.epochs(1):
                for _ in run.steps("ab"):
                    print(rng.random())
                    if run.step == 1:
                        signal.raise_signal(signal.SIGTERM)

    first = in_child(draw, code=75).out
    assert len({first, *(result.out for result in on_ranks(2, draw))}) == 3
