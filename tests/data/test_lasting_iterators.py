"""An iterator that goes on from pass to pass is stored, since no replay can go back to a pass."""

import functools
import heapq
import itertools
import queue
import struct
import threading
import types

import pytest
import torch
from torch.utils.data import DataLoader

from tests import stops
from tests.data.attempts import (
    assert_exact,
    assert_exact_or_reported,
    attempt,
    loop_over,
    plain_loop,
    verdict,
)


def endless(data):
    while True:
        yield from data


class Restarting:
    def __init__(self, data):
        self.data, self.batches = data, iter(data)

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := next(self.batches, None)) is None:
            batch = next(batches := iter(self.data))
            self.batches = batches
        return batch


def shuffled(size=10, **options):
    return DataLoader(range(size), 2, shuffle=True, **options)


PASSES = {
    "islice": lambda batches: itertools.islice(batches, 3),
    "zip with a range": lambda batches: zip(range(3), batches, strict=False),
    "zip with a loader": lambda batches: zip(shuffled(6), batches, strict=False),
    "a generator": lambda batches: (next(batches) + torch.rand(1) for _ in range(3)),
}


@pytest.mark.parametrize("make", [itertools.cycle, endless, Restarting])
@pytest.mark.parametrize("one_pass", PASSES.values(), ids=PASSES)
def test_it_gives_the_plain_loops_batches(make, one_pass):
    def loop(run):
        batches = make(shuffled())
        for _ in run.epochs(3):
            yield from run.steps(one_pass(batches))

    assert assert_exact(loop) == plain_loop(loop)


@pytest.mark.parametrize("make", [itertools.cycle, endless])
def test_each_epoch_may_take_it_up_to_a_later_step(make):
    def loop(run):
        batches = make(shuffled())
        for epoch in run.epochs(4):
            yield from run.steps(batches, until=2 * epoch + 2)

    assert_exact(loop)


def test_a_step_may_take_several_batches():
    def loop(run):
        batches = endless(shuffled())
        for _ in run.epochs(3):
            yield from run.steps(itertools.islice(batches, 5), accumulate=2)

    assert_exact(loop)


class StartsOver:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        self.batches = iter(self.data)
        return self

    def __next__(self):
        return next(self.batches)


class StartsOverAtItsEnd(Restarting):
    def __next__(self):
        if (batch := next(self.batches, None)) is None:
            self.batches = iter(self.data)
            raise StopIteration
        return batch


@pytest.mark.parametrize("make", [StartsOver, StartsOverAtItsEnd])
@pytest.mark.parametrize("wrap", [lambda batches: batches, enumerate], ids=["bare", "enumerate"])
@pytest.mark.parametrize("accumulate", [None, 2])
def test_one_that_starts_over_is_asked_no_more_than_a_for_would(make, wrap, accumulate):
    def loop(run, **options):
        batches = make(shuffled(6))
        for _ in run.epochs(4):
            yield from run.steps(wrap(batches), **options)

    expected = plain_loop(loop)
    if accumulate:
        passes = [expected[start : start + 3] for start in range(0, 12, 3)]
        expected = [step for each in passes for step in (each[:2], each[2:])]
    assert assert_exact(functools.partial(loop, accumulate=accumulate)) == expected


class Repeated:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return endless(self.sampler)


class KeepsItsWorkers(DataLoader):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.length = len(self.batch_sampler)
        vars(self)["batch_sampler"] = Repeated(self.batch_sampler)
        self.batches = super().__iter__()

    def __iter__(self):
        for _ in range(self.length):
            yield next(self.batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_may_keep_one_iterator_for_all_epochs(workers):
    def loop(run):
        loader = KeepsItsWorkers(range(6), 2, shuffle=True, num_workers=workers)
        try:
            for _ in run.epochs(3):
                yield from run.steps(loader)
        finally:
            del loader.batches  # The garbage collector would wait five seconds for each worker.

    assert assert_exact(loop, stops=(2, 3, 4, 8)) == plain_loop(loop)


class FromAThread:
    def __init__(self, data):
        self.batches, self.queue = iter(data), queue.Queue()
        threading.Thread(target=lambda: [*map(self.queue.put, [*self.batches, None])]).start()

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := self.queue.get()) is None:
            raise StopIteration
        return batch


def test_one_that_a_thread_feeds_is_read_again():
    def loop(run):
        batches = FromAThread(range(5))
        yield from run.steps(batches)

    assert assert_exact(loop) == [*range(5)]


class Prefetching:
    def __iter__(self):
        self.fed = FromAThread(range(4))
        return self

    def __next__(self):
        return next(self.fed)


def test_one_that_starts_a_thread_for_each_pass_gives_no_alarm():
    def training(run, tick):
        data, seen = Prefetching(), []
        for _ in run.epochs(2):
            for batch in run.steps(data):
                seen.append(batch)
                tick()
        return seen

    stops.assert_exact(training, places=4)


def test_it_may_be_a_global():
    loop = loop_over("""
        import itertools

        numbers = itertools.cycle(range(5))
        data = lambda: (next(numbers) for _ in range(3))
        """)
    assert assert_exact(loop) == plain_loop(loop)
    assert verdict(loop, 5) == "exact"


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_librarys_generator_that_each_epoch_makes_anew_may_stay_in_an_attribute(is_wrapped):
    def loop(run):
        trainer = types.SimpleNamespace()
        for epoch in run.epochs(3):
            trainer.batches = heapq.merge([1, 3], [2, 4])
            trainer.batches = endless(trainer.batches) if is_wrapped else trainer.batches
            yield from run.steps(trainer.batches, until=2 * epoch + 2)

    assert_exact(loop, stops=(2, 4))
    assert verdict(loop, 2) == "exact"


def test_one_that_no_checkpoint_can_hold_is_named():
    def loop(run):
        rows = struct.iter_unpack("b", b"abcd")
        for _ in run.epochs(2):
            yield from run.steps(itertools.islice(rows, 2))

    assert "same iterator again" in attempt(loop)[1][0]
    assert assert_exact_or_reported(loop, "iterator") == [2, 3]
