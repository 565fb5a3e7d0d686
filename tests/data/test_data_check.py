"""A resume that meets other data says so, and one that meets the same does not."""

import functools
import itertools
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from runmgr import Run
from runmgr.objects.loaders.batches import digest, is_same
from tests.data.attempts import assert_exact, attempt, over, resumed
from tests.support import files_in


class CountsPasses(IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(8).tolist())


class ShufflesInPlace(IterableDataset):
    def __init__(self):
        self.items = list(range(8))

    def __iter__(self):
        random.shuffle(self.items)
        yield from self.items


class OwnGenerator(IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return (self.rng.random() for _ in range(8))


@pytest.mark.parametrize("kind", [CountsPasses, ShufflesInPlace, OwnGenerator])
def test_a_stream_with_state_that_has_no_name_is_exact(kind):
    assert_exact(over(lambda: DataLoader(kind(), 4)))


def test_a_sampler_with_a_counter_that_has_no_name_is_exact():
    assert_exact(over(lambda: DataLoader(range(8), 4, sampler=CountsPasses())))


def test_the_same_across_two_outermost_loops():
    def loop(run):
        loader = DataLoader(CountsPasses(), 4)
        for _ in range(3):
            yield from run.steps(loader)

    assert_exact(loop)


def test_a_new_iterator_in_each_epoch_is_exact():
    def loop(run):
        for epoch in run.epochs(3):
            batches = itertools.cycle(range(5))
            yield from run.steps(batches, until=2 * epoch + 2)

    assert_exact(loop)


def test_a_generator_that_only_draws_may_go_on_across_epochs():
    def noise():
        while True:
            yield torch.rand(2)

    def loop(run):
        batches = noise()
        for _ in run.epochs(3):
            yield from run.steps(itertools.islice(batches, 2))

    assert_exact(loop)


class Lines(IterableDataset):
    def __iter__(self):
        return iter(Path("lines").read_text().split())


@pytest.mark.parametrize(
    ("stop_at", "text", "match"),
    [
        (1, "a x c", "differs at batch 2"),
        (2, "a", "ended before the 2 batches"),
        (6, "a b c d", "had 4 batches in this pass, and 3"),
        (7, "a b", "had 2 batches in this pass, and 3"),
    ],
)
def test_data_that_has_changed_is_reported_once(stop_at, text, match):
    Path("lines").write_text("a b c")
    attempt(over(Lines, 4), "run", stop_at)
    Path("lines").write_text(text)
    (said,) = attempt(over(Lines, 4), "run")[1]
    assert said.startswith("The data of run.steps, the Lines,")
    assert match in said


def test_a_list_of_another_length_is_reported():
    (said,) = resumed(over(lambda size=4: list(range(size))), 1, size=5)[1]
    assert "has 5 batches, and had 4" in said


class Harmless(IterableDataset):
    def __init__(self):
        self.opened = self.at = 0
        self.rng = random.Random()

    def __iter__(self):
        self.opened += 1
        self.at = 0
        self.rng.seed(3)
        while self.at < 2:
            self.at += 1
            yield self.rng.random()


class RandomLength(IterableDataset):
    def __iter__(self):
        return iter(range(random.randint(2, 3)))


def growing(run):
    def batches(count):
        yield from range(count)

    for epoch in run.epochs(4):
        yield from run.steps(batches(2 + epoch // 3))


@pytest.mark.parametrize(
    "loop", [over(Harmless), over(RandomLength, 6), growing], ids=["counts", "random", "growing"]
)
def test_what_differs_by_nature_is_no_difference(loop):
    assert_exact(loop)


def test_clock_readings_addresses_and_changes_by_the_step_are_no_difference():
    def batches():
        for index in range(3):
            readings = time.time(), time.time_ns(), time.perf_counter(), repr(object())
            yield {
                "x": torch.full((2,), index),
                "read": readings,
                "load_time": random.SystemRandom().random(),
            }

    def loop(run):
        for batch in run.steps(batches()):
            yield batch.pop("x").add_(1)

    assert_exact(loop)


def test_a_checkpoint_holds_no_text_of_the_data():
    with Run("run") as run:
        for _ in run.steps([{"secret key": "secret value"}] * 3):
            run.save()
    assert not any(b"secret" in content for content in files_in("run").values())


def test_a_digest_is_bounded_and_calls_no_code_of_the_batch():
    class Touchy(dict):
        def __getattribute__(self, name):
            raise AssertionError(name)

        __iter__ = __len__ = __repr__ = __getattribute__

    huge = torch.ones(()).expand(10**6, 10**6)
    odd = [torch.eye(2).to_sparse(), torch.empty(2, device="meta"), np.array([None]), {1}]
    (endless_list := []).append(endless_list)
    batch = Touchy(a=huge, b=odd, c=endless_list, d=[[{"x": "y"}] * 10**4] * 10**4)
    assert len(digest(batch)) <= 64
    assert is_same(digest(batch), digest(batch))
    assert not is_same(digest(Touchy(a=huge)), digest(Touchy(a=torch.zeros(()).expand_as(huge))))
    assert not is_same(*(digest(torch.full((3,), x, dtype=torch.bfloat16)) for x in (1, 2)))


class Augmented(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + self.draw()


def own_generator(workers=2):
    dataset = Augmented(np.random.default_rng(0).random)
    return DataLoader(dataset, 2, shuffle=True, num_workers=workers)


def test_a_dataset_with_a_generator_in_its_workers_is_exact():
    assert_exact(over(own_generator, 2), (1, 3, 4, 6))


def test_a_dataset_that_changes_in_another_way_in_its_workers_is_loaded_again(capfd):
    make = lambda: DataLoader(Augmented(itertools.count().__next__), 2, num_workers=1)  # noqa: E731
    assert_exact(over(make, 2), (3, 6))
    assert "replaying 3 batches" in capfd.readouterr().err


DRAWS = {
    "NumPy's method": lambda: np.random.default_rng(0).random,
    "a built-in method": lambda: random.Random(0).random,
    "a partial": lambda: functools.partial(random.Random(0).uniform, 0, 1),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_so_it_is_where_the_workers_persist(draw):
    options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    loop = over(lambda: DataLoader(Augmented(DRAWS[draw]()), 2, **options), 2)
    assert_exact(loop, (2, 4, 6))


@pytest.mark.parametrize("draw", [random.random, float])
def test_persistent_workers_inside_a_zip_are_exact(draw):
    def loop(run):
        loader = DataLoader(Augmented(draw), 4, num_workers=1, persistent_workers=True)
        for _ in run.epochs(2):
            yield from run.steps(zip(loader, range(2), strict=True))

    assert_exact(loop)
