"""Batches that the user's own code makes, from whatever it finds in its globals and attributes."""

import os
import textwrap

import pytest

from tests.data.attempts import assert_exact, assert_exact_or_reported, plain_loop

HEAD = """
import random
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

generator, order, count = np.random.default_rng(0), np.arange(8), 0
step = lambda: None
"""
STREAMS = {
    "a global generator": """
        def data():
            yield from generator.permutation(4)
        """,
    "a generator that the steps draw from too": """
        data = lambda own=generator: (own.integers(99) for _ in range(4))
        step = generator.random
        """,
    "a generator of a helper": """
        own = random.Random(0)
        pick = lambda: own.randrange(99)
        data = lambda: (pick() for _ in range(4))
        """,
    "a generator of a class": """
        class Config:
            own = torch.Generator().manual_seed(0)

        data = lambda: (torch.rand(1, generator=Config.own) for _ in range(4))
        """,
    "a global generator in a dataset": """
        class Stream(IterableDataset):
            def __iter__(self):
                yield from generator.permutation(8)

        data = lambda loader=DataLoader(Stream(), 2): loader
        """,
    "a global array, shuffled": """
        def data():
            np.random.shuffle(order)
            yield from order.reshape(4, 2)
        """,
    "a global list, shuffled": """
        rows = list(range(4))

        def data():
            random.shuffle(rows)
            yield from rows
        """,
    "a global tensor, replaced": """
        rows = torch.arange(4)

        def data():
            global rows
            rows = rows[torch.randperm(4)]
            yield from rows
        """,
    "a global count": """
        def data():
            global count
            for _ in range(4):
                yield (count := count + 3)
        """,
    "an attribute, replaced": """
        class Batches:
            def __init__(self):
                self.rows = np.arange(4)

            def __iter__(self):
                self.rows = np.random.permutation(self.rows)
                return iter(self.rows)

        data = lambda batches=Batches(): batches
        """,
    "its own iterator, which shuffles": """
        class Batches:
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
                return self.rows[self.at - 1]

        data = lambda batches=Batches(): batches
        """,
    "its own iterator, which starts over at its end": """
        class Batches:
            def __init__(self):
                self.at = self.laps = 0

            def __iter__(self):
                return self

            def __next__(self):
                self.at += 1
                if self.at > 4:
                    self.at, self.laps = 0, self.laps + 1
                    raise StopIteration
                return self.at, self.laps

        data = lambda batches=Batches(): batches
        """,
    "buffers that the steps fill": """
        ring, sums = [[0], [1], [2]], np.array([0, np.nan])
        data = lambda: (random.choice(ring) + [sums[0]] for _ in range(4))

        def step():
            sums[0] += 1
            ring[int(sums[0]) % 3] = [random.random()]
        """,
}
SAMPLERS = {
    "a global generator": "return iter(generator.permutation(8))",
    "a global array": "np.random.shuffle(order); return iter(order)",
    "buckets, each shuffled in its turn": """
        for bucket in self.buckets.values():
            np.random.shuffle(bucket)
            yield from bucket
        """,
}
# The batch after a stop looks right even if the state is lost, since only the last one shows it.
IN_WORKERS = {
    "a global generator": "return generator.random() if index in (0, 7) else 0.0",
    "one that the first batch makes": """
        self.own = getattr(self, "own", None) or random.Random(torch.initial_seed())
        return self.own.random() if index in (0, 7) else 0.0
        """,
    "a count": "self.count += 1; return self.count * (index == 7)",
    "a global count": "global count; count += 1; return count * (index == 7)",
}


def in_a_method(body):
    return textwrap.indent(textwrap.dedent(body).strip(), " " * 8)


def loop_over(source, epochs=3):
    def loop(run):
        space = {"__name__": "made"}
        exec(compile(HEAD + textwrap.dedent(source), os.path.abspath("made.py"), "exec"), space)
        data, step = space.pop("data"), space.pop("step")
        del space
        for _ in run.epochs(epochs):
            for batch in run.steps(data()):
                yield batch
                step()

    return loop


@pytest.mark.parametrize("source", STREAMS.values(), ids=STREAMS)
def test_a_stream_gives_the_plain_loops_batches(source):
    assert assert_exact(loop_over(source)) == plain_loop(loop_over(source))


@pytest.mark.parametrize("body", SAMPLERS.values(), ids=SAMPLERS)
def test_a_sampler_gives_the_plain_loops_batches(body):
    loop = loop_over(f"""
class Sampler:
    def __init__(self):
        self.buckets = {{"short": [0, 1, 2, 3], "long": np.arange(4, 8)}}

    def __iter__(self):
{in_a_method(body)}

data = lambda loader=DataLoader(range(8), 2, sampler=Sampler()): loader
""")
    assert assert_exact(loop) == plain_loop(loop)


@pytest.mark.parametrize("state", IN_WORKERS)
@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_workers_state_comes_back_although_the_next_batch_does_not_show_it(state, is_persistent):
    source = f"""
class Samples:
    def __init__(self):
        self.count = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
{in_a_method(IN_WORKERS[state])}

loader = DataLoader(Samples(), 2, num_workers=1, persistent_workers={is_persistent})
data = lambda: loader
"""
    loop = loop_over(source, epochs=2)
    is_limit = is_persistent and "makes" in state  # In a later pass, that stops the resume.
    assert assert_exact(loop, stops=(1, 2) if is_limit else (1, 2, 6)) == plain_loop(loop)


def test_an_array_that_is_too_large_to_copy_for_each_pass_stops_the_resume():
    source = """
        rows = np.arange(4 + (4 << 20)).reshape(4, -1)

        def data():
            np.random.shuffle(rows)
            yield from rows[:, 0]
        """
    assert assert_exact_or_reported(loop_over(source, epochs=1), "differs at batch")
