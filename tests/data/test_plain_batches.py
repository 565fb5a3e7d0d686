"""Every kind of data gives the batches of the plain loop, between the same draws of the steps."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

from runmgr import Run
from runmgr.objects.loaders import draws
from runmgr.store.record import read_record
from tests.data.attempts import assert_exact, attempt, plain_loop


def noise():
    return torch.rand(()).item() + np.random.normal() + random.random()


class Augmented:
    def __init__(self, size=10):
        self.size, self.own = size, np.random.default_rng(1)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        info = get_worker_info()
        return index + noise() + self.own.random() + (info.seed % 7 if info else 0)


class Buffered(IterableDataset):
    """What it gives depends on all that it has drawn, and on its earlier passes."""

    def __init__(self):
        self.passes, self.files = 0, list(range(5))

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.files)
        return self._samples()

    def _samples(self):
        held = []
        for index in self.files:
            held.append(index + self.passes + noise())
            if len(held) == 3:
                yield held.pop(random.randrange(3))
        yield from held


class DrawsAsItGoes:
    def __iter__(self):
        left = list(range(10))
        while left:
            yield left.pop(random.randrange(len(left)))


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "shuffled": lambda **options: DataLoader(Augmented(), 3, True, **options),
    "own generator": lambda **options: DataLoader(
        Augmented(9), 3, True, generator=seeded(), **options
    ),
    "own sampler": lambda **options: DataLoader(Augmented(), 2, sampler=DrawsAsItGoes(), **options),
    "stream": lambda **options: DataLoader(Buffered(), 2, **options),
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2, "prefetch_factor": 1},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
WRAPPERS = {
    "enumerate": enumerate,
    "tqdm in enumerate": lambda loader: enumerate(tqdm(loader, disable=True)),
    "enumerate in tqdm": lambda loader: tqdm(enumerate(loader), disable=True),
    "zip": lambda loader: zip(loader, DataLoader(Augmented(), 2, True), range(3), strict=False),
    "islice": lambda loader: itertools.islice(loader, 1, 3),
}


def training(make, wrap=lambda loader: loader, leaves_at=None):
    def loop(run, **options):
        loader, held_out = make(**options), make(**options)
        for _ in run.epochs(3):
            count = 0
            for batch in run.steps(wrap(loader)):
                yield batch, noise()
                if (count := count + 1) == leaves_at:
                    break
            torch.manual_seed(int(sum(map(sum, held_out)) * 1e6) + torch.randint(99, ()))

    return loop


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_gives_the_plain_loops_batches_after_any_stop(kind, workers):
    loop = training(lambda: LOADERS[kind](**WORKERS[workers]))
    assert assert_exact(loop, None if workers == "none" else (1, 3, 4, 5, 7)) == plain_loop(loop)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_so_it_does_inside_a_wrapper(wrapper, workers):
    loop = training(lambda: LOADERS["own generator"](**WORKERS[workers]), WRAPPERS[wrapper])
    assert assert_exact(loop, (1, 2, 3, 5)) == plain_loop(loop)


def test_persistent_workers_finish_the_batches_that_a_break_has_left_them():
    loop = training(lambda: LOADERS["shuffled"](**WORKERS["persistent"]), leaves_at=2)
    assert assert_exact(loop) == plain_loop(loop)


@pytest.mark.parametrize("workers", ["none", "two"])
def test_torchdatas_loader_does_too(workers):
    loop = training(lambda: StatefulDataLoader(range(10), 3, True, **WORKERS[workers]))
    assert assert_exact(loop, (1, 4, 6)) == plain_loop(loop)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", ["shuffled", "own sampler", "stream"])
def test_an_iterator_that_the_code_holds_does_too(kind, workers):
    def loop(run):
        batches = iter(loader := LOADERS[kind](**WORKERS[workers]))
        for _ in run.steps(range(9)):
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(loader))
            yield batch, noise()

    assert assert_exact(loop, (1, 2, 4, 6)) == plain_loop(loop)


class Noted(Augmented):
    def __getitem__(self, index):
        with open("loaded", "a") as file:
            file.write(f"{index}\n")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", ["none", "two"])
@pytest.mark.parametrize("wrapper", [None, "enumerate", "tqdm in enumerate", "enumerate in tqdm"])
def test_a_resume_loads_no_earlier_batch(wrapper, workers):
    def loop(run):
        loader = DataLoader(Noted(40), 2, **WORKERS[workers])
        yield from run.steps(WRAPPERS[wrapper](loader) if wrapper else loader)

    attempt(loop, "run", stop_at=9)
    Path("loaded").unlink()
    seen = attempt(loop, "run")[0]
    assert sorted(set(map(int, Path("loaded").read_text().split()))) == list(range(18, 40))
    assert seen == plain_loop(loop)


def verdict(path="run"):
    return read_record(Run(path)._folder).attempts[-1].verdict


@pytest.mark.parametrize("stop_at", [2, 4])
def test_another_number_of_workers_is_a_change(stop_at):
    loop = training(LOADERS["shuffled"])
    attempt(loop, "run", stop_at)
    assert not attempt(loop, "run", num_workers=1)[1]
    assert verdict() == "changed"


def test_a_stream_that_has_drawn_more_than_is_kept_is_not_called_exact(monkeypatch):
    monkeypatch.setattr(draws, "_MOST_NOTED", 20)

    def loop(run):
        for batch in run.steps(noise() for _ in range(40)):
            yield batch, noise()

    attempt(loop, "run", stop_at=30)
    assert attempt(loop, "run") == (plain_loop(loop), [])
    assert verdict() == "unchecked"


def test_persistent_workers_that_have_left_their_stream_are_reported():
    class Endless(IterableDataset):
        def __iter__(self):
            return (noise() for _ in itertools.count())

    def loop(run):
        loader = DataLoader(Endless(), num_workers=1, persistent_workers=True)
        for _ in run.epochs(2):
            yield from run.steps(itertools.islice(loader, 2))

    attempt(loop, "run", stop_at=2)
    attempt(loop, "run")
    assert verdict() == "inexact"
