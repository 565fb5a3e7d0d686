"""Caches, timers, gradients and modes come back like any other state, whatever they look like."""

import functools
import os
import random
import time
import types
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.state import resuming
from tests.state.resuming import resumes_exactly
from tests.stops import assert_exact, learn, parts
from tests.support import in_child


def scaled_by(make):
    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        scale = make()
        for batch in run.steps(loader, until=7):
            learn(model, optimizer, batch, scale(run.step % 3))
            tick()
        return model

    return training


def drawn_once():
    @functools.cache
    def cached_scale(key):
        return random.random()

    return cached_scale


def computed_once():
    return functools.cache(computed)


def computed(key):
    return np.random.default_rng(key).random()


def seeded_once():
    @functools.lru_cache(8)
    def scale(key):
        with torch.random.fork_rng():
            torch.manual_seed(key)
            return torch.rand(())

    return scale


class DrawnOnAMiss:
    def __init__(self):
        self.miss_cache = {}

    def __call__(self, key):
        if key not in self.miss_cache:
            value = np.random.rand()
            self.miss_cache[key] = value
        return self.miss_cache[key]


class DrawnAfterAReturn:
    def __init__(self):
        self.return_cache = {}

    def __call__(self, key):
        if key in self.return_cache:
            return self.return_cache[key]
        value = torch.empty(()).uniform_()
        self.return_cache[key] = value
        return value


class DrawnAfterTheLookup:
    def __init__(self):
        self.clean_cache = {}

    def __call__(self, key):
        if key not in self.clean_cache:
            self.clean_cache[key] = torch.rand((), generator=torch.Generator().manual_seed(key))
        return self.clean_cache[key] + torch.rand(())


class DrawnProperty:
    @functools.cached_property
    def gain(self):
        return torch.rand(())

    def __call__(self, key):
        return self.gain


class ComputedProperty(DrawnProperty):
    @functools.cached_property
    def gain(self):
        return torch.ones(()) / 3


class Counting:
    def __init__(self):
        self.times = {"seen": 0}

    def __call__(self, key):
        self.times["seen"] += 1
        return 1 / self.times["seen"]


class Timing:
    def __init__(self):
        self.times = {"calls": 0, "sum": 0}

    def __call__(self, key):
        self.times["calls"] += 1
        self.times["sum"] += time.perf_counter() % 1
        return 1.0


CACHES = drawn_once, DrawnOnAMiss, DrawnAfterAReturn, DrawnProperty, DrawnAfterTheLookup


@pytest.mark.parametrize(
    "make", [*CACHES, computed_once, seeded_once, ComputedProperty, Counting, Timing]
)
def test_a_cache_a_count_or_a_timer(make):
    assert_exact(scaled_by(make))


def under_no_grad(function):
    return torch.no_grad()(function)


def as_a_method(function):
    return types.MethodType(lambda self, *more, **options: function(*more, **options), Counting())


CALLS = {
    "one number": lambda cached, key: cached(key),
    "one tuple": lambda cached, key: cached((key, 1)),
    "keywords": lambda cached, key: cached(key, 1.0, scale=2, shift=key % 2),
    "only keywords": lambda cached, key: cached(scale=key),
}


@pytest.mark.parametrize(
    ("limit", "is_typed", "call", "wrap"),
    [
        *((limit, typed, call, None) for limit in (None, 3) for typed in (0, 1) for call in CALLS),
        *((n, 0, "keywords", wrap) for n in (None, 3) for wrap in (under_no_grad, as_a_method)),
    ],
)
def test_the_results_in_an_lru_cache_and_which_goes_next(limit, is_typed, call, wrap):
    def training(run, tick):
        def draw(*arguments, **options):
            return torch.rand(2)

        cached, seen = functools.lru_cache(limit, is_typed)(wrap(draw) if wrap else draw), []
        first = [CALLS[call](cached, key) for key in (0, 1)]
        for step in run.steps(until=9):
            seen.append(CALLS[call](cached, (1, 2, 0, 3, 2, 4, 1, 4, 0)[step - 1]).add_(1).tolist())
            tick()
        return seen, first, cached.cache_info().currsize

    resumes_exactly(training)


def test_a_cache_that_training_has_cleared():
    def training(run, tick):
        cached, seen = functools.lru_cache(4)(torch.rand), []
        cached(1)
        for step in run.steps(until=7):
            if step == 3:
                cached.cache_clear()
            seen.append(cached(1 + step // 3 % 2).tolist())
            tick()
        return seen

    resumes_exactly(training)


def test_a_credential_in_either_is_not_stored_and_the_resume_gets_todays(monkeypatch):
    def training(run, tick):
        @functools.lru_cache
        def get_api_key():
            return os.environ["KEY"]

        @functools.cache
        def connect(*, secret):
            return len(secret)

        password = ContextVar("password")
        for _ in run.steps(until=3):
            password.set(get_api_key())
            connect(secret=get_api_key())
            tick()
        return password.get()[-3:]

    monkeypatch.setenv("KEY", "0123456789abcdef-old")
    assert resuming.attempt(training, stop=1) is None
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*.safetensors"))
    assert b"unnamed" in stored and b"-old" not in stored
    monkeypatch.setenv("KEY", "0123456789abcdef-new")
    assert resuming.attempt(training) == "new"


def test_a_context_variable():
    def training(run, tick):
        total, for_a_moment = ContextVar("total", default=0), ContextVar("for_a_moment")
        for step in run.steps(until=5):
            for_a_moment.reset(for_a_moment.set(step))
            total.set(total.get() + step)
            tick()
        return total.get()

    assert resumes_exactly(training) == 15


def test_a_dataset_that_remembers_its_augmented_samples():
    def training(run, tick):
        class Noisy(Dataset):
            def __len__(self):
                return 9

            @functools.cache  # noqa: B019
            def __getitem__(self, index):
                return torch.randn(3), torch.ones(1)

        _, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        for batch in run.steps(DataLoader(Noisy(), 3), until=7):
            learn(model, optimizer, batch)
            tick()
        return model

    assert_exact(training)


@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_gradient_that_adds_up_over_an_epoch(make):
    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        gate = make(torch.ones(3))
        for _ in run.epochs(2):
            for x, y in run.steps(loader):
                learn(model, optimizer, (x * gate, y))
                tick()
            run.log(importance=gate.grad.norm())
            gate.grad = None
        return model

    assert_exact(training)


def test_gradients_that_each_step_clears_or_nothing_reads():
    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        first, second, unread = (torch.ones(3, requires_grad=True) for _ in range(3))
        teacher = nn.Linear(3, 1)
        for x, _ in run.steps(loader, until=7):
            first.grad = None
            if second.grad is not None:
                second.grad.zero_()
            learn(model, optimizer, (x * first * second * unread, teacher(x)))
            run.log(size=(first.grad + second.grad).norm())
            tick()
        return model

    assert_exact(training)


def test_a_count_that_reaches_the_value_of_an_argument_of_the_same_name():
    def training(run, tick):
        limits = types.SimpleNamespace(count=3)
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        seen = types.SimpleNamespace(count=0)
        for batch in run.steps(loader, until=7):
            seen.count = min(seen.count + 1, limits.count)
            learn(model, optimizer, batch, seen.count)
            tick()
        return model

    assert_exact(training)


def test_a_gradient_of_a_tracked_tensor_that_adds_up():
    def training(run, tick):
        loader, model, optimizer = parts()
        gate = torch.ones(3, requires_grad=True)
        run.restore(model=model, optimizer=optimizer, gate=gate)
        for x, y in run.steps(loader, until=7):
            learn(model, optimizer, (x * gate, y))
            run.log(importance=gate.grad.norm())
            tick()
        return model

    assert_exact(training)


def test_a_mode_that_one_step_switches():
    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        late, early = nn.Dropout().eval(), nn.Dropout()
        early.train()
        for x, y in run.steps(loader, until=7):
            if run.step == 1:
                late.train()
                early.eval()
            learn(model, optimizer, (late(x), early(y)))
            tick()
        return model

    assert_exact(training)


def test_a_mode_that_is_set_before_each_use():
    def training(run, tick):
        def validate():
            augment.eval()
            return model(augment(torch.ones(3))).item()

        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        augment, frozen, stepwise = nn.Dropout(), nn.Dropout(), nn.Dropout().eval()
        for _ in run.epochs(2):
            augment.train()
            for x, y in run.steps(loader):
                frozen.eval()
                stepwise.train()
                learn(model, optimizer, (stepwise(frozen(augment(x))), y))
                tick()
            run.save(score=validate())
            tick()
        return model

    assert_exact(training)


def test_switches_of_torch_that_training_has_thrown():
    def throw(is_on):
        torch.set_float32_matmul_precision("medium" if is_on else "highest")
        torch.use_deterministic_algorithms(is_on, warn_only=is_on)
        torch.set_default_dtype(torch.float64 if is_on else torch.float32)
        torch.backends.cudnn.benchmark = is_on
        torch.set_flush_denormal(is_on)
        torch.backends.cuda.enable_flash_sdp(not is_on)

    def seen():
        return (
            torch.get_float32_matmul_precision(),
            torch.get_deterministic_debug_mode(),
            torch.ones(1).dtype,
            torch.backends.cudnn.benchmark,
            bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10),
            torch.backends.cuda.flash_sdp_enabled(),
            torch.backends.mkldnn.enabled,
        )

    def training(run, tick):
        throw(False)
        history = []
        for _ in run.epochs(3):
            with torch.backends.mkldnn.flags(enabled=False):
                for _ in run.steps([0, 1]):
                    throw(True) if run.step == 2 else None
                    history.append(seen())
                    tick()
            history.append(seen())
        return history

    in_child(resumes_exactly, training)
