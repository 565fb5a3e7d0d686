"""The user's calls of `set_epoch` do what they do in the plain loop, also across a resume."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.data.attempts import assert_exact, attempt, over, plain_loop


def distributed():
    return DataLoader(range(6), 3, sampler=DistributedSampler(range(6), 1, 0))


def with_another_value(run):
    loader = distributed()
    for epoch in run.epochs(3):
        loader.sampler.set_epoch(100 + epoch)
        yield from run.steps(loader)


def with_the_default_value_each_time(run):
    loader = distributed()
    for _ in run.epochs(3):
        loader.sampler.set_epoch(0)
        yield from run.steps(loader)


def once_before_all_loops(run):
    sampler = DistributedSampler(range(6), 1, 0)
    sampler.set_epoch(0)
    for epochs in (2, 3):
        for _ in run.epochs(epochs):
            yield from run.steps(DataLoader(range(6), 3, sampler=sampler))


def after_the_inner_loop(run):
    (loader := distributed()).sampler.set_epoch(7)
    for epoch in run.epochs(3):
        yield from run.steps(loader)
        loader.sampler.set_epoch(epoch=8 + epoch)


def in_some_epochs(run):
    loader = distributed()
    for epoch in run.epochs(4):
        if epoch != 2:
            loader.sampler.set_epoch(5 + epoch % 3)
        yield from run.steps(loader)


def for_two_loops_in_an_epoch(run):
    loader = distributed()
    for epoch in run.epochs(2):
        loader.sampler.set_epoch(epoch)
        yield from run.steps(loader)
        yield from run.steps(loader)


def on_a_new_sampler_in_each_epoch(run):
    for epoch in run.epochs(3):
        for offset in (10, 20):
            (loader := distributed()).sampler.set_epoch(epoch + offset)
            yield from run.steps(loader)


def on_a_wrapper_of_a_class_that_is_younger_than_the_run(run):
    class Batches:
        def __init__(self):
            self.sampler = DistributedSampler(range(6), 1, 0)

        def set_epoch(self, epoch):
            self.sampler.set_epoch(3 * epoch)

        def __iter__(self):
            return iter(torch.tensor(list(self.sampler)).view(2, 3).tolist())

    loader = DataLoader(range(6), batch_sampler=Batches())
    for _ in run.epochs(3):
        loader.batch_sampler.set_epoch(2)
        yield from run.steps(loader)


class Forwarding(DataLoader):
    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)


def beneath_a_wrapper(run):
    loader = Forwarding(range(6), 3, sampler=DistributedSampler(range(6), 1, 0))
    for epoch in run.epochs(3):
        loader.sampler.set_epoch(9 - epoch)
        yield from run.steps(loader)


class SeedsItsGenerator:
    def __init__(self):
        self.generator = torch.Generator()

    def set_epoch(self, epoch):
        self.generator.manual_seed(epoch)

    def __iter__(self):
        return iter(torch.randperm(6, generator=self.generator).tolist())


def on_a_sampler_that_seeds_its_generator(run):
    loader = DataLoader(range(6), 3, sampler=SeedsItsGenerator())
    for epoch in run.epochs(3):
        loader.sampler.set_epoch(epoch // 2)
        yield from run.steps(loader)


class Rotated(torch.utils.data.IterableDataset):
    shift = 0

    def set_epoch(self, epoch):
        self.shift = epoch

    def __iter__(self):
        return iter(torch.arange(6).roll(self.shift))


def on_a_dataset(run):
    loader = DataLoader(Rotated(), 3)
    for epoch in run.epochs(3):
        yield from run.steps(loader)
        loader.dataset.set_epoch(epoch + 1)


@pytest.mark.parametrize(
    "loop",
    [
        with_another_value,
        with_the_default_value_each_time,
        after_the_inner_loop,
        in_some_epochs,
        for_two_loops_in_an_epoch,
        on_a_new_sampler_in_each_epoch,
        on_a_wrapper_of_a_class_that_is_younger_than_the_run,
        beneath_a_wrapper,
        on_a_sampler_that_seeds_its_generator,
        on_a_dataset,
    ],
    ids=lambda loop: loop.__name__,
)
def test_the_users_call_gives_the_order_of_the_plain_loop(loop):
    assert assert_exact(loop) == plain_loop(loop)


def test_one_call_holds_for_all_loops():
    assert assert_exact(once_before_all_loops) == plain_loop(once_before_all_loops)[:6]


def test_a_call_in_an_earlier_loop_holds_in_the_next():
    def loop(run):
        loader = distributed()
        for _ in run.epochs(1):
            loader.sampler.set_epoch(4)
            yield from run.steps(loader)
        for _ in run.epochs(3):
            yield from run.steps(loader)

    assert assert_exact(loop) == plain_loop(loop)[:6]


def test_a_call_before_the_run_is_entered_wins_too():
    (loader := distributed()).sampler.set_epoch(5)
    assert attempt(over(lambda: loader))[0] == plain_loop(over(lambda: loader))


def test_without_a_call_each_pass_gets_its_number_in_every_run():
    def by_hand(run):
        loader = distributed()
        for epoch in run.epochs(3):
            loader.sampler.set_epoch(epoch)
            yield from run.steps(loader)

    shared = distributed()
    for _ in range(2):
        assert attempt(over(lambda: shared))[0] == plain_loop(by_hand)


def test_classes_are_as_they_were_after_the_run():
    before = vars(DistributedSampler)["set_epoch"], vars(DataLoader)["__init__"]
    attempt(with_another_value)
    assert (vars(DistributedSampler)["set_epoch"], vars(DataLoader)["__init__"]) == before


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_an_epoch_that_we_gave_and_a_resume_puts_back_is_not_taken_for_the_users(is_rebuilt):
    def loop(run):
        loader = distributed()
        for epoch in run.epochs(4):
            loader = distributed() if is_rebuilt and epoch == 1 else loader
            yield from run.steps(loader)

    batches = assert_exact(loop)
    assert batches[4:6] != batches[2:4]
