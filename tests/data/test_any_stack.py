"""Random stacks of hand-made iterators give the plain loop's batches, wherever they are stopped."""

import random

import pytest

from tests.data.attempts import attempt, loop_over, plain_loop
from tests.stops import attempts

PIECES = """
import itertools
from itertools import islice

def endless(data):
    while True:
        for batch in data:
            yield batch

def noisy(data):
    for batch in data:
        yield batch, generator.random(), random.random()

class ShufflesFirst:
    def __init__(self):
        self.rows = np.arange(4)

    def __iter__(self):
        np.random.shuffle(self.rows)
        self.at = 0
        return self

    def __next__(self):
        if self.at == 4:
            raise StopIteration
        self.at += 1
        return int(self.rows[self.at - 1])

class ShufflesLast:
    def __init__(self):
        self.rows = np.arange(4)

    def __iter__(self):
        yield from self.rows.tolist()
        np.random.shuffle(self.rows)

class Stream(IterableDataset):
    def __iter__(self):
        generator.shuffle(order)
        yield from order.tolist()

class Wraps:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        self.batches = iter(self.data)
        return self

    def __next__(self):
        return next(self.batches)

class Ahead(Wraps):
    def __iter__(self):
        self.ready = next(super().__iter__().batches, None)
        return self

    def __next__(self):
        if self.ready is None:
            raise StopIteration
        batch, self.ready = self.ready, next(self.batches, None)
        return batch

class Keeps:
    def __init__(self, data):
        self.batches = endless(data)

    def __iter__(self):
        return islice(self.batches, 3)
"""
SOURCES = (
    *("ShufflesFirst()", "ShufflesLast()", "[1, 2, 3, 4]"),
    *("DataLoader(range(8), 2, shuffle=True)", "DataLoader(Stream(), 2)"),
)
LASTING = "{}", "Wraps({})", "Ahead({})", "Keeps({})", "endless({})", "itertools.cycle({})"
EACH_PASS = "made", "enumerate(made)", "noisy(made)", "zip(range(9), made)", "Ahead(made)"
STEPS = "None", "generator.random()", "random.random()"


@pytest.mark.parametrize("seed", range(40))
def test_a_resume_is_exact(seed):
    choose = random.Random(seed).choice
    lasting, each_pass = choose(LASTING).format(choose(SOURCES)), choose(EACH_PASS)
    if lasting.startswith(("endless", "itertools")):
        each_pass = f"islice({each_pass}, 3)"
    source = f"made = {lasting}\ndata = lambda: {each_pass}\nstep = lambda: {choose(STEPS)}"
    loop = loop_over(PIECES + source)
    expected = plain_loop(loop)
    for stop_at in {len(expected) // 3, choose(range(1, len(expected))), len(expected) - 2}:
        attempt(loop, path := f"run{stop_at}", stop_at)
        assert attempt(loop, path) == (expected, []), f"{source}\nstopped at {stop_at}"
        assert attempts(path)[-1].verdict == "exact"
