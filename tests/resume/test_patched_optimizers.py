"""What training does to an optimizer or a scheduler that their `state_dict` does not show."""

import functools

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, SequentialLR

from tests.state.resuming import resumes_exactly
from tests.stops import learn, parts


def shrink(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data *= 0.9


class Shrinker:
    calls = 0

    def __call__(self, optimizer, *_):
        self.calls += 1
        optimizer.param_groups[0]["params"][0].data *= 1 - 0.01 * self.calls


def every_other(step):
    calls = 0

    @functools.wraps(step)
    def sometimes():
        nonlocal calls
        if (calls := calls + 1) % 3:
            step()

    return sometimes


class Phases(LRScheduler):
    """Its `state_dict` leaves out the boost."""

    boost = 1.0

    def __init__(self, optimizer):
        self.curve = self.rising
        super().__init__(optimizer)

    def rising(self):
        return 1 + self.last_epoch / 10

    def falling(self):
        return 1 / (1 + self.last_epoch)

    def get_lr(self):
        return [rate * self.boost * self.curve() for rate in self.base_lrs]

    def state_dict(self):
        return {"last_epoch": self.last_epoch}


def add_a_hook(optimizer, scheduler, handles):
    optimizer.register_step_post_hook(Shrinker())


def swap_a_hook(optimizer, scheduler, handles):
    handles.pop().remove()
    handles.append(optimizer.register_step_pre_hook(shrink))


def wrap_the_step(optimizer, scheduler, handles):
    optimizer.step = every_other(optimizer.step)


def wrap_the_schedule(optimizer, scheduler, handles):
    scheduler.step = every_other(scheduler.step)


def swap_the_function(optimizer, scheduler, handles):
    inner = getattr(scheduler, "_schedulers", [scheduler])[-1]
    if isinstance(inner, Phases):
        inner.curve, inner.boost = inner.falling, 2.0
    else:
        inner.lr_lambdas[0] = lambda step: 0.5


def chained(optimizer):
    first, second = (LambdaLR(optimizer, lambda step: 0.9**step) for _ in range(2))
    return SequentialLR(optimizer, [first, second], [3])


SCHEDULES = {
    "lambda": lambda optimizer: LambdaLR(optimizer, lambda step: 0.9**step),
    "own": Phases,
    "chained": chained,
}


@pytest.mark.parametrize("is_named", [False, True], ids=["unnamed", "named"])
@pytest.mark.parametrize("is_remade", [False, True], ids=["once", "in each epoch"])
@pytest.mark.parametrize(
    ("change", "schedule"),
    [
        *((each, "lambda") for each in (add_a_hook, swap_a_hook, wrap_the_step, wrap_the_schedule)),
        *((swap_the_function, each) for each in SCHEDULES),
    ],
)
def test_it_comes_back(change, schedule, is_remade, is_named):
    def training(run, tick):
        def restore(**named):
            return is_named and run.restore(**named)

        def build():
            optimizer = torch.optim.Adam(model.parameters(), 0.02)
            restore(model=model, optimizer=optimizer)
            restore(scheduler=(scheduler := SCHEDULES[schedule](optimizer)))
            return optimizer, scheduler, [optimizer.register_step_pre_hook(Shrinker())]

        loader, model, _ = parts()
        optimizer, scheduler, handles = build()
        for _ in run.epochs(3):
            if is_remade:
                optimizer, scheduler, handles = build()
            for batch in run.steps(loader):
                learn(model, optimizer, batch)
                scheduler.step()
                if run.step in (2, 5):
                    change(optimizer, scheduler, handles)
                tick()
        return dict(model.state_dict())

    resumes_exactly(training)


def test_a_key_that_training_has_taken_out_of_a_group():
    def training(run, tick):
        loader, model, optimizer = parts()
        (group := optimizer.param_groups[0])["warm_up"] = 0.1
        for batch in run.steps(loader):
            learn(model, optimizer, batch, group.pop("warm_up", 1.0))
            tick()
        return dict(model.state_dict())

    resumes_exactly(training)
