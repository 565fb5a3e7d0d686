"""Data whose own thread reads ahead, and draws its random numbers whenever it gets to them."""

import queue
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from runmgr.data import read_ahead
from tests.stops import attempts, resumed


class Samples:
    def __len__(self):
        return 14

    def __getitem__(self, index):
        time.sleep(0.003)
        return index + np.random.rand()


class Background(threading.Thread):
    def __init__(self, batches, size=2):
        super().__init__(daemon=True)
        self.batches, self.queue = iter(batches), queue.Queue(size)
        self.start()

    def run(self):
        for batch in self.batches:
            self.queue.put(batch)
        self.queue.put(None)

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := self.queue.get()) is None:
            raise StopIteration
        return batch


def in_a_generator(loader):
    yield from Background(loader)


class Prefetched:
    def __init__(self, loader, noise=0):
        self.loader, self.noise = loader, noise

    def __iter__(self):
        for batch in Background(self.loader):
            yield batch + torch.rand(2) if self.noise else batch


def training_on(wrap, samples):
    def training(run, tick):
        np.random.seed(0), torch.manual_seed(0)
        own, seen = torch.Generator().manual_seed(1), []
        loader = DataLoader(samples, 2, shuffle=True, generator=own)
        for _ in run.epochs(2):
            for batch in run.steps(wrap(loader)):
                seen.append([*batch.tolist(), torch.rand(1).item()])
                tick()
        found.append([seen, np.random.rand(), own.get_state().tolist()])

    found = []
    return training, found


class Plain:
    epochs, steps = staticmethod(range), staticmethod(iter)


WRAPPERS = {
    "an iterable": (Prefetched, Samples()),
    "a generator": (in_a_generator, Samples()),
    "an iterator that has begun": (Background, Samples()),
    "with numbers from the steps' generator": (lambda data: Prefetched(data, 1), range(14)),
}


@pytest.mark.parametrize("stop_at", [2, 5, 9])
@pytest.mark.parametrize(("wrap", "samples"), WRAPPERS.values(), ids=WRAPPERS)
def test_it_gives_the_plain_loops_batches(wrap, samples, stop_at):
    training, found = training_on(wrap, samples)
    training(Plain, lambda: None)
    assert resumed(training, stop_at, save_every=2).said == ""
    assert found[1] == found[0]
    assert attempts()[-1].verdict == "exact"


def test_a_thread_that_draws_and_never_rests_is_not_called_exact(monkeypatch):
    class Endless:
        def __iter__(self):
            return Background(self.numbers(), size=0)

        def numbers(self):
            while not is_over.wait(0.001):
                yield np.random.rand() * 0

    def training(run, tick):
        for _ in run.steps(Endless(), until=4):
            tick()

    is_over = threading.Event()
    monkeypatch.setattr(read_ahead, "_PATIENCE", 0.3)
    try:
        resumed(training, 2)
    finally:
        is_over.set()
    assert attempts()[-1].verdict == "unchecked"
    assert read_ahead.DOUBT in attempts()[-1].notes
