"""Streams lose and repeat no sample, whatever their `state_dict` is worth."""

import io
import random

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from runmgr import Run, RunError, Stopped
from tests import stops
from tests.data.attempts import (
    assert_exact,
    attempt,
    cycling,
    over,
    plain_loop,
    restarting,
    resumed,
)
from tests.trainings import Cursor, NoisyStream

pytestmark = pytest.mark.slow


def flat(batches):
    return [sample for batch in batches for sample in batch]


def hugging_face(is_shuffled):
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"i": range(12)}).to_iterable_dataset(num_shards=2)
    return stream.shuffle(seed=1, buffer_size=4) if is_shuffled else stream


LOADERS = {
    "bare": lambda stream: stream,
    "DataLoader": lambda stream: DataLoader(stream, 3),
    "with workers": lambda stream: DataLoader(stream, 3, num_workers=2),
    "stateful": lambda stream: StatefulDataLoader(stream, 3),
    "stateful with workers": lambda stream: StatefulDataLoader(stream, 3, num_workers=2),
    "stateful with persistent workers": lambda stream: StatefulDataLoader(
        stream, 3, num_workers=1, persistent_workers=True
    ),
}


@pytest.mark.parametrize("sets_epoch", [False, True], ids=["", "set_epoch"])
@pytest.mark.parametrize("is_shuffled", [False, True], ids=["in order", "shuffled"])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_hugging_face_stream_gives_the_plain_loops_batches(loader, is_shuffled, sets_epoch):
    def loop(run):
        data = LOADERS[loader](stream := hugging_face(is_shuffled))
        for epoch in run.epochs(3):
            if sets_epoch:
                stream.set_epoch(epoch)
            yield from run.steps(data)

    stops = (3, 12, 17) if loader == "bare" else (3, 4, 5)
    assert assert_exact(loop, stops) == plain_loop(loop)


@pytest.mark.parametrize("how", ["tracked", "in a new loader each time", "in two loops"])
def test_a_hugging_face_stream_starts_over_in_later_passes(how):
    def loop(run):
        loader = DataLoader(stream := hugging_face(False), 4)
        run.restore(**{"stream": stream} if how == "tracked" else {})
        for _ in run.epochs(2):
            yield from run.steps(StatefulDataLoader(stream, 4) if "new" in how else loader)
            yield from run.steps(loader) if "two" in how else ()

    assert assert_exact(loop) == plain_loop(loop)


def shards():
    webdataset = pytest.importorskip("webdataset")
    for shard in range(3):
        with webdataset.TarWriter(f"{shard}.tar") as writer:
            for index in range(4 * shard, 4 * shard + 4):
                writer.write({"__key__": str(index), "cls": index})
    return webdataset


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["by the clock", "detshuffle", "resampled", "WebLoader"])
def test_a_webdataset_resumes_exactly(kind, workers):
    webdataset = shards()

    def make():
        options = {"detshuffle": kind == "detshuffle", "resampled": kind == "resampled"}
        shuffle = False if kind == "resampled" else 3
        stream = webdataset.WebDataset("{0..2}.tar", shardshuffle=shuffle, **options)
        stream = stream.shuffle(5, initial=5).decode().map(lambda sample: sample["cls"])
        stream = stream.with_epoch(12 // (workers or 1)) if kind == "resampled" else stream
        return (webdataset.WebLoader if kind == "WebLoader" else DataLoader)(
            stream, 4, num_workers=workers
        )

    samples = flat(assert_exact(over(make, 2), (2, 3, 4)))
    assert samples[:12] != samples[12:]
    assert kind == "resampled" or sorted(samples) == sorted([*range(12)] * 2)


class Counting(IterableDataset):
    """Its state is the count of what it has read, which a buffer may run ahead of."""

    def __init__(self, buffer=1, is_sticky=False, size=12):
        self.buffer, self.is_sticky, self.size = buffer, is_sticky, size
        self.start, self.read, self.loaded = 0, 0, []

    def __iter__(self):
        held, self.read = [], self.start
        self.start = self.start if self.is_sticky else 0
        for index in range(self.read, self.size):
            self.read += 1
            self.loaded.append(index)
            held.append(index)
            if len(held) == self.buffer:
                yield held.pop(random.Random(index).randrange(len(held)))
        yield from held

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = self.read = state["read"]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("options", [{"buffer": 2}, {"buffer": 3}, {"is_sticky": True}], ids=str)
def test_a_state_that_falls_short_is_not_trusted(kind, options):
    loop = over(lambda: kind(Counting(size=8, **options)), 3)
    assert assert_exact(loop) == plain_loop(loop)


@pytest.mark.parametrize("how", ["in a new loader each time", "in two loops"])
@pytest.mark.parametrize("options", [{}, {"buffer": 2}, {"is_sticky": True}], ids=str)
def test_nor_is_it_in_later_passes_over_the_same_dataset(how, options):
    def loop(run):
        dataset = Counting(size=6, **options)
        for _ in run.epochs(3) if "new" in how else range(3):
            yield from run.steps((StatefulDataLoader if "new" in how else DataLoader)(dataset, 2))

    assert assert_exact(loop) == plain_loop(loop)


def test_a_state_that_is_borne_out_spares_the_replay():
    attempt(over(lambda: DataLoader(Counting(size=100), 2), 1), "run", stop_at=30)
    dataset = Counting(size=100)
    assert flat(attempt(over(lambda: DataLoader(dataset, 2), 1), "run")[0]) == [*range(100)]
    assert min(dataset.loaded) == 60


@pytest.mark.parametrize(
    "make",
    [
        lambda: StatefulDataLoader(Counting(), 2),
        lambda: DataLoader(Counting(is_sticky=False), 2),
        lambda: DataLoader(Cursor(30), 2),
        lambda: DataLoader(hugging_face(False), 2),
    ],
    ids=["loader starts over", "dataset starts over", "goes on", "Hugging Face"],
)
def test_a_pass_that_was_left_early_is_followed_as_in_an_unbroken_run(make):
    def loop(run):
        loader = make()
        for epoch in run.epochs(3):
            yield from run.steps(loader, until=2 * epoch + 2)

    assert_exact(loop)


def test_random_numbers_in_the_workers_of_a_stateful_loader_are_replayed():
    assert_exact(over(lambda: StatefulDataLoader(NoisyStream(), 3, num_workers=1), 2), (1, 6))


class Seldom(Counting):
    """Only samples 1 and 40 draw a random number, so few batches show what a worker has lost."""

    def __iter__(self):
        for index in super().__iter__():
            yield index + (torch.rand(1).item() if index in (1, 40) else 0.0)


class KeepsItsNumbers(Seldom):
    def state_dict(self):
        return super().state_dict() | {"random": torch.get_rng_state()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        torch.set_rng_state(state["random"])


class OwnNumbers(Counting):
    def __iter__(self):
        numbers = random.Random(0)
        return (index + numbers.random() for index in super().__iter__())


@pytest.mark.parametrize(("kind", "replays"), [(Seldom, True), (KeepsItsNumbers, False)])
def test_a_state_is_trusted_only_if_it_has_the_numbers_that_workers_drew(kind, replays, capfd):
    loop = over(lambda: StatefulDataLoader(kind(size=44), 2, num_workers=1), 1)
    assert assert_exact(loop, [3]) == plain_loop(loop)
    assert ("replaying 3 batches" in capfd.readouterr().err) == replays


def test_a_state_is_tried_on_every_worker():
    loop = over(lambda: StatefulDataLoader(OwnNumbers(size=2), 1, num_workers=10), 1)
    assert assert_exact(loop, [1]) == plain_loop(loop)


@pytest.mark.parametrize("stop_at", [2, 4, 6, 8])
def test_persistent_workers_that_seldom_draw_are_not_taken_for_unchanged(stop_at):
    def train(path, stop_at=None):
        loader, seen = DataLoader(Seldom(size=9), num_workers=1, persistent_workers=True), []
        with Run(path) as run:
            for _ in run.epochs(3):
                for batch in run.steps(loader):
                    seen.append(batch.item())
                    if run.step == stop_at:
                        run.stop()
                    if batch == 3:  # The pass is left before its end.
                        break
        return seen

    with pytest.raises(Stopped):
        train("run", stop_at)
    if stop_at < 4:
        assert train("run") == train("unbroken")
    else:
        with pytest.raises(RunError, match="persistent workers"):
            train("run")


class Numbers(IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(range(info.id, 23, info.num_workers) if info else range(23))


SIZED = {
    "map-style": lambda size: DataLoader(range(23), size, shuffle=True),
    "own batches": lambda size: DataLoader(
        range(23), batch_sampler=list(BatchSampler(range(23), size, False))
    ),
    "stream": lambda size: DataLoader(Numbers(), size),
    "stream in workers": lambda size: DataLoader(Numbers(), size, num_workers=2),
    "stream with state": lambda size: StatefulDataLoader(Counting(size=23), size),
    "stream with a buffer": lambda size: DataLoader(Counting(3, size=23), size),
}


@pytest.mark.parametrize("kind", SIZED)
def test_another_batch_size_carries_on_at_the_right_sample(kind):
    loop, done = over(SIZED[kind], 2), 0
    for size, stop_at in (3, 2), (4, 3), (4, 4), (3, 5), (5, None):
        batches, said = attempt(loop, "run", stop_at, size=size)
        assert not said
        assert kind == "own batches" or len(batches[done]) == size
        done, seen = len(batches), flat(batches)
    assert seen[:23] == flat(attempt(loop, size=3)[0])[:23]
    assert sorted(seen[23:]) == [*range(23)]


def test_a_loader_is_seen_through_tqdm_whose_bar_advances():
    tqdm = pytest.importorskip("tqdm").tqdm
    bars, fetched = [], []

    def loop(run, wrap=lambda loader: tqdm(loader, file=io.StringIO())):
        loader = DataLoader(range(8), 2, shuffle=True, collate_fn=lambda x: fetched.append(x) or x)
        for _ in run.epochs(2):
            steps = run.steps(bar := wrap(loader))
            assert len(steps) == 4
            for batch in steps:
                bars.append(getattr(bar, "n", None))
                yield batch

    expected = attempt(loop, wrap=lambda loader: loader)[0]
    bars.clear(), fetched.clear()
    assert resumed(loop, 6) == (expected, [])
    assert (bars, fetched) == ([1, 2, 3, 4] * 2, expected)


def test_a_stream_with_state_is_seen_through_tqdm():
    tqdm = pytest.importorskip("tqdm").tqdm

    def loop(run):
        loader = DataLoader(Cursor(), 3)
        for _ in run.epochs(2):
            yield from run.steps(tqdm(loader, disable=True))

    assert assert_exact(loop) == plain_loop(loop)


@pytest.mark.parametrize("taking", [restarting, cycling])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_stream", [False, True])
def test_the_steps_may_call_next_on_torchdatas_iterator(is_stream, workers, taking):
    def make():
        data = NoisyStream() if is_stream else range(11)
        return StatefulDataLoader(data, 3, shuffle=not is_stream, num_workers=workers)

    assert assert_exact(loop := taking(make), stops=(2, 4, 6)) == plain_loop(loop)


def test_its_persistent_workers_stop_a_resume_in_a_later_pass():
    def training(run, tick):
        options = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
        for _ in cycling(lambda: StatefulDataLoader(range(7), 2, **options))(run):
            tick()

    stops.attempt(training, stop_at=6)
    assert "Set persistent_workers=False" in stops.attempt(training).said
