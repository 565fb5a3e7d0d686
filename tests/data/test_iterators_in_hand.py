"""An iterator over a DataLoader, on which the steps call `next` themselves."""

import os
import random
import sqlite3
import struct
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset

from runmgr import Run
from runmgr.objects import rng
from tests import stops
from tests.data.attempts import assert_exact, attempt, plain_loop, restarting


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples, self.stride, self.weights, self.buffer = samples, 1, [0.5, 0.5], []

    def __iter__(self):
        return self.samples(self)


def from_bytes():
    """No checkpoint can hold this iterator."""
    return (row[0] for row in struct.iter_unpack("b", bytes(range(13))))


def strided(stream, numbers=lambda: range(13)):
    yield from (each for each in numbers() if each % stream.stride == 0)


def buffered(stream, numbers=lambda: range(13)):
    for each in numbers():
        stream.buffer.append(each)
        if len(stream.buffer) > 3:
            yield stream.buffer.pop(random.randrange(4))


def mixed(stream):
    sources = iter(range(99)), iter(range(100, 199))
    for _ in range(9):
        yield next(random.choices(sources, stream.weights)[0])


def averaged(stream):
    total = 0
    for _ in range(9):
        yield (total := total / 2 + stream.weights[0])


def connected(stream):
    stream.connection = sqlite3.connect(":memory:")
    for each in range(9):
        yield stream.connection.execute("select ?", (each,)).fetchone()[0]
    stream.connection.close()


def stored_at_first(stream):
    yield from strided(stream)
    yield from from_bytes()


def taking(samples, **options):
    return restarting(lambda: DataLoader(Stream(samples), 2, **options), on_step)


def on_step(loader, step):
    loader.dataset.stride = 1 + step % 3
    loader.dataset.weights[0] = random.random() ** 9 + step % 2 * 9


STREAMS = {
    "a number that steps assign": strided,
    "a list that steps change": mixed,
    "a sum of what steps gave": averaged,
    "a buffer": buffered,
    "a connection": connected,
    "that number, in a replay": lambda stream: strided(stream, from_bytes),
    "that buffer, in a replay": lambda stream: buffered(stream, from_bytes),
}


@pytest.mark.parametrize("samples", STREAMS.values(), ids=STREAMS)
def test_it_gives_the_plain_loops_batches(samples):
    assert assert_exact(loop := taking(samples), stops=(1, 2, 4, 7)) == plain_loop(loop)


def test_a_replay_knows_of_the_attempts_in_which_the_stream_was_stored():
    loop = taking(stored_at_first)
    for stop_at in (1, 2, 3, 6, None):
        seen, _ = attempt(loop, "run", stop_at)
    assert seen == plain_loop(loop)


def test_a_stored_one_is_not_read_again(capsys):
    attempt(loop := taking(strided), "run", stop_at=3)
    attempt(loop, "run")
    assert "replaying" not in capsys.readouterr().err


def test_one_that_holds_a_large_array_is_read_again_and_not_stored(capsys):
    def from_a_shard(stream):
        shard = np.arange(1 << 20)
        for at in range(99):
            yield shard[at]

    attempt(loop := taking(from_a_shard), "run", stop_at=3)
    assert sum(map(os.path.getsize, Run("run").latest().path.iterdir())) < 1 << 20
    assert attempt(loop, "run")[0] == plain_loop(loop)
    assert "replaying 3 batches" in capsys.readouterr().err


def from_a_file(stream):
    return (each + len(Path("data").read_text()) for each in from_bytes())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_replay_that_gives_another_batch_stops_the_resume(workers):
    def training(run, tick):
        for _ in taking(from_a_file, num_workers=workers)(run):
            tick()

    Path("data").write_text("first")
    stops.attempt(training, stop_at=3)
    Path("data").write_text("edited")
    said = stops.attempt(training).said
    assert "gives another batch" in said
    assert "Nothing was saved" in said


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("samples", [strided, buffered, None], ids=["strided", "buffer", "indices"])
def test_it_may_be_opened_before_the_run_is_entered(samples, workers):
    def opened():
        rng.seed_all(0)
        data = Stream(samples) if samples else range(9)
        loader = DataLoader(data, 2, shuffle=not samples, num_workers=workers)
        return restarting(lambda: loader, on_step if samples else lambda *_: None, iter(loader))

    expected = plain_loop(opened(), seeds=False)
    for stop_at in (1, 3):
        attempt(opened(), f"run{stop_at}", stop_at)
        assert attempt(opened(), f"run{stop_at}") == (expected, [])
        assert stops.attempts(f"run{stop_at}")[-1].verdict == "exact"
