"""Loops as people write them. Each resumes exactly and quietly, or says why not."""

import collections
import copy
import functools
import heapq
import itertools
import random
import re
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from tests.stops import assert_exact, every_resume, learn, parts

EXACT, NAMED = [], []


def exact(shape):
    EXACT.append(shape)


def says(pattern):
    return lambda shape: NAMED.append(pytest.param(shape, pattern, id=shape.__name__))


def tracked(run, **more):
    loader, model, optimizer = parts()
    run.restore(model=model, optimizer=optimizer, **more)
    return loader, model, optimizer


def twice(run, loader):
    """A generator of the user's own, around both loops."""
    for _ in run.epochs(2):
        yield from run.steps(loader)


@exact
def both_loops_inside_a_generator(run, tick):
    loader, model, optimizer = tracked(run)
    for batch in twice(run, loader):
        learn(model, optimizer, batch)
        tick()
    return model


@exact
def a_held_progress_bar_that_is_left_in_each_epoch(run, tick):
    loader, model, optimizer = tracked(run)
    for _ in run.epochs(2):
        bar = tqdm(run.steps(loader), disable=True)
        for batch in bar:
            learn(model, optimizer, batch)
            tick()
            if run.step % 2 == 0:
                break
        shift = torch.randn(())
        for x, y in run.steps(parts(6)[0]):
            learn(model, optimizer, (x + shift, y))
            tick()
    return model


@exact
def next_in_a_while_loop(run, tick):
    loader, model, optimizer = tracked(run)
    batches = iter(run.steps(loader, until=7))
    while (batch := next(batches, None)) is not None:
        learn(model, optimizer, batch)
        tick()
    return model


@exact
def phases_that_count_from_where_they_begin(run, tick):
    loader, model, optimizer = tracked(run)
    for scale in (1.0, 0.5, 0.1):
        for batch in run.steps(loader, until=run.step + 3):
            learn(model, optimizer, batch, scale)
            tick()
    return model


@exact
def totals_counts_and_a_clock(run, tick):
    loader, model, optimizer = tracked(run)
    for epoch in run.epochs(2):
        total, began = 0.0, time.perf_counter()
        for index, batch in enumerate(run.steps(loader)):
            total += learn(model, optimizer, batch)
            if index % 2:
                print(f"{epoch}/{index}: {total / (index + 1):.3f}")
            tick()
        print(time.perf_counter() - began)
    return model


@exact
def a_buffer_that_each_step_refills(run, tick):
    loader, model, optimizer = tracked(run)
    noise, staging = torch.empty(3, 3), np.zeros((3, 1), "f")
    for x, y in run.steps(loader, until=7):
        noise.normal_()
        staging[:] = y.numpy()
        learn(model, optimizer, (x + noise, torch.from_numpy(staging)))
        tick()
    return model


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.mask, self.last_input = None, None

    def forward(self, x):
        self.last_input = x
        if self.mask is None:
            self.mask = torch.ones(3, 3).tril()
        return super().forward(self.last_input @ self.mask)


@exact
def a_module_that_builds_a_mask_on_first_use(run, tick):
    model = Masked()
    run.restore(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
    for batch in run.steps(parts()[0], until=7):
        learn(model, optimizer, batch)
        tick()
    return model


class Remembering(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.cache.setdefault(index, (torch.full((3,), index / 9), torch.ones(1)))


@exact
def a_dataset_that_caches_its_samples(run, tick):
    _, model, optimizer = tracked(run)
    for batch in run.steps(DataLoader(Remembering(), 3, shuffle=True), until=7):
        learn(model, optimizer, batch)
        tick()
    return model


@exact
def an_inner_optimizer_for_each_step(run, tick):
    loader, model, optimizer = tracked(run)
    inner = None
    for x, y in run.steps(loader, until=5):
        delta = torch.zeros_like(x, requires_grad=True)
        inner = torch.optim.Adam([delta], lr=0.1, maximize=True)
        learn(model, inner, (x + delta, y))
        learn(model, optimizer, (x + delta.detach(), y))
        tick()
    return model


@exact
def code_that_knows_it_was_resumed(run, tick):
    loader, model, optimizer = parts()
    checkpoint = run.restore(model=model, optimizer=optimizer)
    start, is_resumed, folder = (
        run.step,
        checkpoint is not None,
        f"plots-{random.SystemRandom().random()}",
    )
    for batch in run.steps(loader, until=7):
        learn(model, optimizer, batch)
        types.SimpleNamespace(speed=run.step - start, note=is_resumed, folder=folder)
        tick()
    return model


@exact
def a_wrapper_bound_to_the_tracked_name(run, tick):
    loader, model, optimizer = parts()
    run.restore(model=model, optimizer=optimizer)
    model = nn.DataParallel(model)
    for batch in run.steps(loader, until=7):
        learn(model, optimizer, batch)
        tick()
    return model


@exact
def a_heap_of_hard_examples_in_a_tracked_list(run, tick):
    loader, model, optimizer = tracked(run, hardest=(hardest := []))
    for x, y in run.steps(loader, until=7):
        heapq.heappush(hardest, (-learn(model, optimizer, (x, y)), run.step, x, y))
        learn(model, optimizer, hardest[0][2:])
        tick()
    return model


@exact
def early_stopping_by_break_and_then_a_test(run, tick):
    loader, model, optimizer = tracked(run)
    for epoch in run.epochs(9):
        for batch in run.steps(loader):
            loss = learn(model, optimizer, batch)
            tick()
        run.save(loss=loss)
        if epoch == 1:
            break
    tick()
    return model


@exact
def a_generator_for_each_epoch_from_its_number(run, tick):
    loader, model, optimizer = tracked(run)
    for epoch in run.epochs(2):
        order = np.random.default_rng(epoch).permutation(12).reshape(4, 3)
        for rows in run.steps(order):
            learn(model, optimizer, loader.dataset[rows])
            tick()
    return model


@exact
def a_float_that_decays(run, tick):
    loader, model, optimizer = tracked(run)
    temperature = 1.0
    for batch in run.steps(loader, until=7):
        learn(model, optimizer, batch, temperature)
        temperature *= 0.9
        tick()
    return model


CALLS = collections.Counter()


def warm_up():
    CALLS["warm_up"] += 1
    return min(1, CALLS["warm_up"] / 9)


@exact
def a_global_that_only_a_helper_uses(run, tick):
    CALLS.clear()
    loader, model, optimizer = tracked(run)
    for batch in run.steps(loader, until=7):
        learn(model, optimizer, batch, warm_up())
        tick()
    return model


def running_mean():
    mean = 0.0

    def update(value):
        nonlocal mean
        return (mean := 0.5 * mean + value)

    return update


@exact
def a_closure_with_a_memory(run, tick):
    loader, model, optimizer = tracked(run)
    smooth = running_mean()
    for batch in run.steps(loader, until=7):
        learn(model, optimizer, batch, smooth(batch[1].abs().mean().item()))
        tick()
    return model


@exact
def a_class_attribute(run, tick):
    class Noise:
        level = 1.0

        def __call__(self, x):
            type(self).level /= 2
            return x + self.level

    loader, model, optimizer = tracked(run)
    noise = Noise()
    for x, y in run.steps(loader, until=7):
        learn(model, optimizer, (noise(x), y))
        tick()
    return model


@exact
def a_schedule_that_is_a_generator(run, tick):
    loader, model, optimizer = tracked(run)
    schedule = (0.9**power for power in itertools.count())
    for batch in run.steps(loader, until=7):
        learn(model, optimizer, batch, next(schedule))
        tick()
    return model


@exact
def a_cycle_of_scales(run, tick):
    loader, model, optimizer = tracked(run)
    scales = itertools.cycle([1.0, 0.5, 0.25, 2.0, 3.0])
    for batch in run.steps(loader, until=8):
        learn(model, optimizer, batch, next(scales))
        tick()
    return model


@exact
def a_function_that_is_switched_in_an_earlier_epoch(run, tick):
    loader, model, optimizer = tracked(run)
    criterion = nn.functional.mse_loss
    for epoch in run.epochs(3):
        for x, y in run.steps(loader):
            criterion(model(x), y).backward()
            optimizer.step()
            tick()
        if epoch == 0:
            criterion = nn.functional.l1_loss
    return model


@says("target: .* make it before run.restore")
def a_target_network_that_is_copied_after_restore(run, tick):
    loader, model, optimizer = tracked(run)
    target = copy.deepcopy(model).eval()
    for x, y in run.steps(loader, until=8):
        learn(model, optimizer, (x, y + target(x).detach()))
        if run.step % 3 == 0:
            target.load_state_dict(model.state_dict())
        tick()
    return model


@exact
def a_base_rate_that_is_read_after_restore(run, tick):
    loader, model, optimizer = tracked(run)
    base_rate = optimizer.param_groups[0]["lr"]
    for batch in run.steps(loader, until=7):
        optimizer.param_groups[0]["lr"] = base_rate / run.step
        learn(model, optimizer, batch)
        tick()
    return model


class Forgetful:
    def __init__(self):
        self.steps, self.gain = 0, 1.0

    def step(self):
        self.steps, self.gain = self.steps + 1, self.gain * 0.8
        return self.gain

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@exact
def a_state_dict_that_leaves_something_out(run, tick):
    loader, model, optimizer = tracked(run, control=(control := Forgetful()))
    for batch in run.steps(loader, until=7):
        learn(model, optimizer, batch, control.step())
        tick()
    return model


class Smoother:
    def __call__(self, x):
        self.previous = x + getattr(self, "previous", 0) / 2
        return self.previous


@exact
def an_attribute_that_is_made_on_first_use(run, tick):
    loader, model, optimizer = tracked(run)
    smoother = Smoother()
    for x, y in run.steps(loader, until=7):
        learn(model, optimizer, (smoother(x), y))
        tick()
    return model


@exact
def a_variable_that_only_an_earlier_step_defines(run, tick):
    loader, model, optimizer = tracked(run)
    for x, y in run.steps(loader, until=7):
        learn(model, optimizer, (x - previous if run.step > 1 else x, y))  # noqa: F821
        previous = x  # noqa: F841
        tick()
    return model


@exact
def a_variable_that_starts_as_none(run, tick):
    loader, model, optimizer = tracked(run)
    previous = None
    for x, y in run.steps(loader, until=7):
        learn(model, optimizer, (x if previous is None else x - previous, y))
        previous = x
        tick()
    return model


@exact
def a_large_table_that_changes_in_few_places(run, tick):
    loader, model, optimizer = tracked(run)
    visits = np.ones(30_000)
    for batch in run.steps(loader, until=7):
        visits[at := 12_345 + run.step % 2] += 1
        learn(model, optimizer, batch, 1 / visits[at])
        tick()
    return model


@exact
def accumulation_by_enumerate_through_a_progress_bar(run, tick):
    loader, model, optimizer = tracked(run)
    for _ in run.epochs(2):
        for index, (x, y) in enumerate(tqdm(run.steps(loader), disable=True)):
            (model(x) - y).square().mean().backward()
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
            tick()
    return model


@exact
def rates_that_are_zipped_with_the_epochs(run, tick):
    loader, model, optimizer = tracked(run)
    for _, scale in zip(run.epochs(3), [1.0, 0.5, 0.1, 0.0], strict=False):
        for batch in run.steps(loader):
            learn(model, optimizer, batch, scale)
            tick()
    return model


class Prefetcher:
    def __init__(self, batches):
        self.batches = iter(batches)
        self.ready = next(self.batches, None)

    def take(self):
        batch, self.ready = self.ready, next(self.batches, None)
        return batch


@says(r"run\.steps\(prefetch\(loader\)\)")
def a_prefetcher_that_is_a_class(run, tick):
    loader, model, optimizer = tracked(run)
    for _ in run.epochs(2):
        prefetcher = Prefetcher(run.steps(loader))
        while (batch := prefetcher.take()) is not None:
            learn(model, optimizer, batch)
            tick()
    return model


@says("takes batches from run.steps")
def pairs_of_consecutive_batches(run, tick):
    loader, model, optimizer = tracked(run)
    for first, second in itertools.pairwise(run.steps(loader, until=8)):
        learn(model, optimizer, (first[0] + second[0], first[1]))
        tick()
    return model


@says("gathers results of the loop")
def a_sum_over_a_generator_expression(run, tick):
    loader, model, optimizer = tracked(run)
    for _ in run.epochs(2):
        run.save(loss=sum((learn(model, optimizer, b), tick())[0] for b in run.steps(loader)))
    return model


@exact
def a_mean_over_a_comprehension(run, tick):
    loader, model, optimizer = tracked(run)
    for _ in run.epochs(2):
        losses = [(learn(model, optimizer, batch), tick())[0] for batch in run.steps(loader)]
        run.save(loss=np.mean(losses))
    return model


@says("did not come back to where that was")
def a_budget_that_is_checked_at_the_top_of_each_epoch(run, tick):
    loader, model, optimizer = tracked(run)
    for _ in run.epochs(9):
        if run.step >= 5:
            break
        for batch in run.steps(loader):
            learn(model, optimizer, batch)
            tick()
    return model


@says("its loop has started from the beginning: epoch")
def a_loop_of_ones_own_that_only_saves(run, tick):
    loader, model, optimizer = tracked(run)
    for epoch in range(4):
        tick()
        for batch in loader:
            learn(model, optimizer, batch)
        run.save(epoch=epoch)
    return model


class Trainer:
    def __init__(self, run, tick):
        self.run, self.tick, self.patience = run, tick, 3
        self.loader, self.model, self.optimizer = tracked(run)

    def epoch(self):
        for batch in self.run.steps(self.loader):
            learn(self.model, self.optimizer, batch, self.patience)
            self.tick()
        self.patience -= 1

    def fit(self):
        for _ in self.run.epochs(3):
            self.epoch()
        return self.model


@exact
def a_trainer_class_with_a_counter(run, tick):
    return Trainer(run, tick).fit()


@exact
def a_generator_inside_a_partial(run, tick):
    loader, model, optimizer = tracked(run)
    jitter = functools.partial(torch.randn, 3, generator=torch.Generator().manual_seed(1))
    for x, y in run.steps(loader, until=7):
        learn(model, optimizer, (x + jitter(), y))
        tick()
    return model


@exact
def a_generator_behind_a_built_in_method(run, tick):
    loader, model, optimizer = tracked(run)
    draw = random.Random(1).random
    for batch in run.steps(loader, until=7):
        learn(model, optimizer, batch, draw())
        tick()
    return model


@exact
def a_hook_that_an_earlier_epoch_registers(run, tick):
    loader, model, optimizer = tracked(run)
    for epoch in run.epochs(3):
        for batch in run.steps(loader):
            learn(model, optimizer, batch)
            tick()
        if epoch == 0:
            model[0].register_forward_hook(lambda module, x, y: y / 2)
    return model


@exact
def a_default_argument_that_fills_up(run, tick):
    def blend(x, history=[]):  # noqa: B006
        history.append(x)
        return sum(history) / len(history)

    loader, model, optimizer = tracked(run)
    for x, y in run.steps(loader, until=7):
        learn(model, optimizer, (blend(x), y))
        tick()
    return model


@pytest.mark.parametrize("shape", EXACT, ids=lambda shape: shape.__name__)
@pytest.mark.slow
def test_it_resumes_exactly_and_nothing_is_said(shape):
    assert_exact(shape)


@pytest.mark.parametrize(("shape", "pattern"), NAMED)
@pytest.mark.slow
def test_every_resume_that_differs_names_the_cause(shape, pattern):
    differing = [said for is_exact, said in every_resume(shape) if not is_exact]
    assert differing
    for said in differing:
        assert re.search(pattern, said), said
