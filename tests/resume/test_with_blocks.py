"""Loops inside a `with` block, whose manager is in no variable."""

import contextlib
import os
import shutil
import sys
import tempfile

import pytest
import torch

from runmgr.objects import pending
from tests.state.resuming import resumes_exactly
from tests.stops import assert_exact, every_resume, learn, parts
from tests.support import in_child


@contextlib.contextmanager
def frozen(model, optimizer):
    before = [each.requires_grad for each in model[0].parameters()]
    model[0].requires_grad_(False)
    try:
        yield
    finally:
        for parameter, was in zip(model[0].parameters(), before, strict=True):
            parameter.requires_grad_(was)


@contextlib.contextmanager
def slower(model, optimizer):
    rate = optimizer.param_groups[0]["lr"]
    optimizer.param_groups[0]["lr"] = rate / 2
    yield
    optimizer.param_groups[0]["lr"] = rate


@contextlib.contextmanager
def noisy(model, optimizer):
    with model[0].register_forward_hook(lambda _, __, out: out + torch.randn_like(out)):
        yield


class Lookahead:
    def __init__(self, model, optimizer):
        self.model = model

    def __enter__(self):
        self.slow = [each.detach().clone() for each in self.model.parameters()]

    def __exit__(self, *_):
        for parameter, slow in zip(self.model.parameters(), self.slow, strict=True):
            parameter.data.lerp_(slow, 0.5)


def stacked(model, optimizer):
    stack = contextlib.ExitStack()
    for each in (slower, Lookahead, slower):
        stack.enter_context(each(model, optimizer))
    return stack


@pytest.mark.parametrize("is_named", [False, True], ids=["unnamed", "named"])
@pytest.mark.parametrize("is_in_epochs", [False, True], ids=["outermost", "in an epoch"])
@pytest.mark.parametrize("manager", [frozen, slower, noisy, Lookahead, stacked])
def test_it_puts_back_what_it_had_noted(manager, is_in_epochs, is_named):
    def training(run, tick):
        loader, model, optimizer = parts(size=9)
        run.restore(**{"model": model, "optimizer": optimizer} if is_named else {})
        for _ in run.epochs(2) if is_in_epochs else range(2):
            with manager(model, optimizer):
                for batch in run.steps(loader):
                    learn(model, optimizer, batch)
                    tick()
            learn(model, optimizer, (torch.ones(2, 3), torch.ones(2, 1)))
        return dict(model.state_dict())

    resumes_exactly(training)


def test_one_that_training_does_not_touch_stays_as_the_code_makes_it():
    @contextlib.contextmanager
    def scratch():
        folder = tempfile.mkdtemp(dir=".")
        try:
            yield folder
        finally:
            shutil.rmtree(folder)

    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        with scratch() as folder:
            for batch in run.steps(loader):
                learn(model, optimizer, batch)
                tick()
        assert not os.path.exists(folder)
        return model

    assert_exact(training)


def test_no_frame_is_read_while_an_exception_clears_it():
    """Its stack holds the addresses of dead objects then, and reading those would crash."""
    found = []

    def looking(frame):
        try:
            yield
        finally:
            found.append(pending.read(frame))

    def failing():
        _, model, optimizer = parts()
        for _ in looking(sys._getframe()):
            with Lookahead(model, optimizer), slower(model, optimizer):
                found.append([k for k in pending.read(sys._getframe()) if "with" in k])
                raise KeyError

    def check():
        with contextlib.suppress(KeyError):
            failing()
        assert found == [["with Lookahead", "with slower"], {}]

    in_child(check)


def under_autocast(clears=False, **options):
    def training(run, tick):
        loader, model, optimizer = parts()
        with torch.autocast("cpu", **options):
            for batch in run.steps(loader):
                learn(model, optimizer, batch)
                torch.clear_autocast_cache() if clears else None
                tick()
        return model

    return training


def test_weights_that_autocast_has_cached_stop_the_resume():
    differing = [said for is_exact, said in every_resume(under_autocast()) if not is_exact]
    assert differing and all("cache_enabled=False" in said for said in differing)


@pytest.mark.parametrize(
    "options", [{"clears": True}, {"cache_enabled": False}, {"enabled": False}]
)
def test_autocast_without_old_copies_is_exact(options):
    assert_exact(under_autocast(**options))
