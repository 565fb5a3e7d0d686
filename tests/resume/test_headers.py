"""The first line of a `for` runs again in a resume, and sees other state than it first did."""

import collections
import copy
import csv
import functools
import itertools
import os
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from tests.state.resuming import attempt, each
from tests.stops import assert_exact, every_resume, learn, parts, resumed, size


def trainer(run, tick, samples=6):
    loader, model, optimizer = parts(samples)
    run.restore(model=model, optimizer=optimizer)

    def train(scale=1.0, batches=None):
        for batch in run.steps(loader) if batches is None else batches(run.steps(loader)):
            learn(model, optimizer, batch, float(scale))
            tick()
        return size(model)

    return model, train


def a_generator(model):
    mean = 1.0
    yield from [size(model), size(model) + 1]
    for _ in range(2):
        yield (mean := (mean + size(model)) / 2)


class AnIterator:
    def __init__(self, model):
        self.model, self.scales = model, [1.0]

    def __iter__(self):
        return self

    def __next__(self):
        if len(self.scales) > 3:
            raise StopIteration
        self.scales.append(self.scales[-1] / 2 + size(self.model))
        return self.scales[-1]


def tables():
    import pandas

    return [pandas.DataFrame({"a": range(n)}) for n in (1, 2, 3)]


def lines():
    with open("numbers/1") as file:
        yield from file


COMPUTED = {
    "list": lambda model: [1, size(model), 2 * size(model)],
    "array": lambda model: np.array([1, size(model), 2]),
    "dict": lambda model: {"a": 1, "b": size(model), "c": 2}.values(),
    "deque": lambda model: collections.deque([1, size(model), 2]),
    "reversed": lambda model: reversed([size(model), 1, 2]),
    "tqdm": lambda model: tqdm([1, size(model), 2]),
    "map": lambda model: map(functools.partial(pow, size(model)), [0, 1, 2]),
    "starmap": lambda model: itertools.starmap(pow, itertools.product([size(model), 1], [1, 2])),
    "cycle": lambda model: itertools.islice(itertools.cycle([1, size(model)]), 4),
    "accumulate": lambda model: itertools.accumulate([1, size(model), 2]),
    "expression": lambda model: (each + 1 for each in [1, size(model), 2]),
    "generator": a_generator,
    "iterator": AnIterator,
}
# No checkpoint can hold most of these, and the code makes them alike.
READ = {
    "glob": lambda model: (int(path.name) for path in Path("numbers").glob("*")),
    "scandir": lambda model: map(len, map(str, os.scandir("numbers"))),
    "lines": lambda model: lines(),
    "csv": lambda model: itertools.chain.from_iterable(csv.reader(lines())),
    "tables": lambda model: map(len, tables()),
    "loader": lambda model: DataLoader([1.0, 2.0, 3.0], shuffle=True),
    "models": lambda model: map(size, [copy.deepcopy(model) for _ in range(3)]),
}


@pytest.mark.parametrize(
    ("items", "where"),
    [
        *itertools.product(COMPUTED | READ, ["epochs"]),
        *itertools.product(["list", "tqdm", "generator", "iterator", "lines"], ["first", "later"]),
        ("deque", "later"),
    ],
)
def test_the_items_that_a_plain_loop_has_yet_to_take_come_back(items, where):
    Path("numbers").mkdir()
    for name in "123":
        Path("numbers", name).write_text("1\n2\n3\n")
    make = (COMPUTED | READ)[items]

    def training(run, tick):
        model, train = trainer(run, tick)
        if where == "first":
            for scale in make(model):
                train(scale)
        else:
            for _ in run.epochs(2) if where == "epochs" else [train()]:
                for scale in make(model):
                    train(scale)
        return model

    assert_exact(training, places=2 + (where == "epochs"))


def tasks_by_their_loss(run, tick):
    model, train = trainer(run, tick)
    losses = dict.fromkeys([1, 2, 3], 0.0)
    for _ in run.epochs(3):
        for task in sorted(losses, key=losses.get):
            losses[task] = train(task) * 1000 % 1
    return model


def tasks_in_an_order_from_its_own_generator(run, tick):
    model, train = trainer(run, tick)
    generator, other = np.random.default_rng(0), random.Random(0)
    for _ in run.epochs(2):
        for index, (a, b) in enumerate(zip(generator.permutation(3), other.sample(range(9), 3))):  # noqa: B905
            train(1 + index + a + b)
    return model


def more_rounds_as_it_goes_on(run, tick):
    model, train = trainer(run, tick)
    for _ in run.epochs(3):
        for turn in range(1 + run.step // 2):
            train(1 + turn)
    return model


def a_dict_whose_later_values_change(run, tick):
    model, train = trainer(run, tick)
    scales = {"a": 1, "b": 1, "c": 1}
    for _ in run.epochs(2):
        for scale in scales.values():
            scales["c"] = train(scale)
    return model


def wrappers_that_are_given_changed_state(run, tick):
    model, train = trainer(run, tick, samples=15)

    def scaled(scale, batch):
        return [batch[0] * scale, batch[1]]

    for _ in run.epochs(2):
        train(batches=lambda steps: itertools.islice(steps, 2 + run.step % 3))
        train(batches=lambda steps: map(functools.partial(scaled, size(model)), steps))
        train(batches=lambda s: itertools.takewhile(lambda _, n=run.step: run.step < n + 3, s))
        train(batches=lambda s: itertools.chain(s, [[torch.ones(1, 3) * size(model)] * 2]))
    return model


def partners_that_are_made_from_changed_state(run, tick):
    loader, model, optimizer = parts(18)
    for _ in run.epochs(3):
        turns, scales = 2 + run.step // 2, itertools.repeat(size(model))
        for batch, turn, scale in zip(run.steps(loader), range(turns), scales, strict=False):
            learn(model, optimizer, batch, scale + turn)
            tick()
    return model


def counts_and_repeats(run, tick):
    loader, model, optimizer = parts(18)
    scales, odd = itertools.repeat(2, 4), itertools.count(1, 2)
    for batch, a, b in zip(run.steps(loader), itertools.count(3, 3), itertools.count(0.5, 0.1)):
        learn(model, optimizer, batch, next(scales, 1) + next(odd) + a + b)
        tick()
    return model


def partners_that_end_before_the_steps(run, tick):
    model, train = trainer(run, tick, 12)
    seen = []

    def paired(steps):
        for batch, *others in itertools.zip_longest(steps, [size(model)], (c for c in "ab")):
            seen.append(others)
            yield batch

    for _ in run.epochs(2):
        train(batches=paired)
    return model, seen


def a_total_that_the_first_for_carries(run, tick):
    model, train = trainer(run, tick)
    for scale in itertools.accumulate([1, 0.5, 0.25], lambda a, b: a * b + size(model)):
        train(scale)
    return model


def autocast_until_a_step(run, tick):
    model, train = trainer(run, tick, samples=12)
    for _ in run.epochs(2):
        with torch.autocast("cpu", enabled=run.step < 1, cache_enabled=False):
            train()
    return model


def longer_accumulations(run, tick):
    loader, model, optimizer = parts(36)
    for _ in run.epochs(3):
        for batches in run.steps(loader, accumulate=1 + run.step // 5):
            for batch in batches:
                learn(model, optimizer, batch, len(batches))
            tick()
    return model


def a_limit_that_each_epoch_raises(run, tick):
    loader, model, optimizer = parts()
    goal = 0
    for epoch in run.epochs(3):
        goal += 2 + epoch
        for batch in run.steps(loader, until=goal):
            learn(model, optimizer, batch)
            tick()
    return model


def limits_that_follow_from_the_weights(run, tick):
    loader, model, optimizer = parts()
    goal = 0
    for _ in range(3):
        digit = int(size(model) * 1e5)
        goal += 2 + digit % 4
        for batches in run.steps(loader, until=goal, accumulate=1 + digit % 3):
            learn(model, optimizer, batches[-1])
            tick()
    return model


class Shuffler:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)


def batches_in_an_order_that_the_top_of_the_epoch_draws(run, tick):
    loader, model, optimizer = parts()
    (x, y), shuffler, lengths = loader.dataset.tensors, Shuffler(), np.random.default_rng(0)
    for _ in run.epochs(3):
        order = torch.randperm(12, generator=shuffler.generator).split(3)
        batches = itertools.islice(((x[at], y[at]) for at in order), lengths.integers(2, 5))
        for batch in run.steps(batches):
            learn(model, optimizer, batch)
            tick()
    return model


def a_first_for_that_a_while_repeats(run, tick):
    loader, model, optimizer = parts(6)
    turn = 0
    while (turn := turn + 1) < 3:
        for scale in (1, size(model)):
            for batch in run.steps(loader):
                learn(model, optimizer, batch, scale)
                tick()
    return model


@each(
    a_limit_that_each_epoch_raises,
    limits_that_follow_from_the_weights,
    batches_in_an_order_that_the_top_of_the_epoch_draws,
    a_first_for_that_a_while_repeats,
    tasks_by_their_loss,
    tasks_in_an_order_from_its_own_generator,
    more_rounds_as_it_goes_on,
    a_dict_whose_later_values_change,
    wrappers_that_are_given_changed_state,
    partners_that_are_made_from_changed_state,
    counts_and_repeats,
    partners_that_end_before_the_steps,
    a_total_that_the_first_for_carries,
    autocast_until_a_step,
    longer_accumulations,
)
def test_what_a_header_made_from_earlier_state_comes_back(training):
    assert_exact(training, places=7)


@pytest.mark.parametrize(
    "call", [lambda f, xs: list(map(f, xs)), lambda f, xs: sorted(xs, key=lambda x: f(x) * 1e4 % 1)]
)
def test_a_call_that_gathers_results_out_of_sight_stops_the_resume(call):
    def training(run, tick):
        return call(trainer(run, tick)[1], [1, 2, 3, 4])

    outcomes = list(every_resume(training))
    assert all("gathers results" in said for is_same, said in outcomes if not is_same)
    assert not all(is_same for is_same, _ in outcomes)


def test_a_header_that_is_built_otherwise_in_the_replay_stops_the_resume():
    def training(run, tick):
        train, turns = trainer(run, tick)[1], []
        for _ in run.epochs(1):
            for turn in zip("ab", "cd", strict=True) if turns else enumerate("ab"):
                turns.append(turn)
                train()
        return turns

    assert "has made other items" in resumed(training, stop_at=1).said


def test_the_set_ups_loop_takes_a_count_that_no_hyperparameter_holds():
    def training(run, tick, turns):
        model, train = trainer(run, tick)
        return [train() for _ in tqdm(range(turns + len(model) - 3))]

    assert attempt(functools.partial(training, turns=2), stop=3) is None
    assert len(attempt(functools.partial(training, turns=3))) == 3


def test_a_later_loop_takes_a_changed_hyperparameter():
    def training(run, tick):
        train = trainer(run, tick)[1]
        train()
        return [train() for _ in range(run.hparams["turns"])]

    assert attempt(training, stop=3, turns=2) is None
    assert len(attempt(training, turns=3)) == 3


def test_the_credentials_that_a_loop_has_yet_to_take_are_not_stored():
    def training(run, tick):
        train = trainer(run, tick)[1]
        for _ in run.epochs(1):
            for api_key in os.environ["KEYS"].split():
                api_key = api_key.strip()
                train(len(api_key))

    with mock.patch.dict(os.environ, KEYS="0123456789abcdef-one fedcba9876543210-one"):
        assert attempt(training, stop=1) is None
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*.safetensors"))
    assert b"headers" in stored and b"-one" not in stored
