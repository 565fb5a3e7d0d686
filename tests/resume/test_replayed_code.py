"""Code around the loop that changes an optimizer, and that a resume runs again or skips."""

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.utils.data import DataLoader

from runmgr import Run
from tests.exactness import stop_at_every_step
from tests.support import in_child, outcome
from tests.trainings import Noisy, fit, network, train, validate


def steps(run, model, optimizer, tick):
    for x, y in run.steps(DataLoader(Noisy(4), 2, shuffle=True)):
        fit(run, model, optimizer, (x.to(model[0].weight.dtype), y), tick)


def clears_the_moments(run, tick, workers):
    optimizer = torch.optim.Adam((model := network()).parameters())
    run.restore(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        optimizer.state.clear()
        steps(run, model, optimizer, tick)


def halves_the_moments_in_place(run, tick, workers):
    optimizer = torch.optim.Adam((model := network()).parameters())
    run.restore(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for state in optimizer.state.values():
            state["exp_avg"].div_(2)
        steps(run, model, optimizer, tick)


def takes_a_fused_step_first(run, tick, workers):
    optimizer = torch.optim.Adam((model := network()).parameters(), fused=True)
    run.restore(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        fit(run, model, optimizer, (torch.randn(2, 4), torch.ones(2, 1)), lambda: None)
        steps(run, model, optimizer, tick)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.state, self.param_groups = inner, {}, inner.param_groups
        self.step, self.zero_grad = inner.step, inner.zero_grad

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def takes_a_step_first_through_a_wrapper(run, tick, workers):
    optimizer = Wrapper(torch.optim.Adam((model := network()).parameters()))
    run.restore(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        fit(run, model, optimizer, (torch.randn(2, 4), torch.ones(2, 1)), lambda: None)
        steps(run, model, optimizer, tick)


def converts_the_model_after_restore(run, tick, workers):
    optimizer = torch.optim.Adam((model := network()).parameters())
    run.restore(model=model, optimizer=optimizer)
    model.double()
    for _ in run.epochs(3):
        steps(run, model, optimizer, tick)


def restores_and_saves_in_inference_mode(run, tick, workers):
    optimizer = torch.optim.Adam((model := network()).parameters())
    with torch.inference_mode():
        run.restore(model=model, optimizer=optimizer)
        run.save(baseline=validate(model))
    for _ in run.epochs(3):
        steps(run, model, optimizer, tick)


def unfreezes_a_layer_in_each_epoch(run, tick, workers):
    model = network()
    optimizer = torch.optim.Adam(model[3].named_parameters(), lr=run.hparams.get("lr", 0.01))
    run.restore(model=model, optimizer=optimizer)
    for epoch in run.epochs(4):
        if epoch in (1, 2):
            optimizer.add_param_group({"params": model[2 - epoch].named_parameters()})
        steps(run, model, optimizer, tick)
        for group in optimizer.param_groups:
            group["lr"] /= 2


def makes_an_optimizer_for_each_epoch(run, tick, workers):
    model = network()
    run.restore(model=model, optimizer=torch.optim.Adam(model.parameters()))
    for epoch in run.epochs(3):
        run.restore(optimizer=(optimizer := torch.optim.Adam(model.parameters(), 0.1**epoch)))
        steps(run, model, optimizer, tick)


@pytest.mark.parametrize(
    "training",
    [
        clears_the_moments,
        halves_the_moments_in_place,
        takes_a_fused_step_first,
        takes_a_step_first_through_a_wrapper,
        converts_the_model_after_restore,
        restores_and_saves_in_inference_mode,
        unfreezes_a_layer_in_each_epoch,
        makes_an_optimizer_for_each_epoch,
    ],
    ids=lambda training: training.__name__,
)
@pytest.mark.slow
def test_a_stop_at_any_step_changes_nothing(training):
    assert "Warning" not in stop_at_every_step(training)


def test_added_groups_survive_one_resume_after_another():
    in_child(train, "unbroken", unfreezes_a_layer_in_each_epoch)
    for step in range(1, 9):
        stopped = in_child(train, "run", unfreezes_a_layer_in_each_epoch, stop_at=step, code=75)
        assert "Warning" not in stopped.err
    in_child(train, "run", unfreezes_a_layer_in_each_epoch)
    assert outcome("run") == outcome("unbroken")


def test_a_new_rate_reaches_this_epochs_group_and_an_earlier_epochs_is_named():
    in_child(train, "run", unfreezes_a_layer_in_each_epoch, stop_at=5, code=75)
    resumed = in_child(train, "run", unfreezes_a_layer_in_each_epoch, lr=0.02, changes=True)
    assert "Group 1 of optimizer was added by code that does not run again" in resumed.err
    groups = Run("run").latest().load("optimizer")["param_groups"]
    assert [group["lr"] for group in groups] == [0.02 / 16, 0.01 / 8, 0.02 / 4]


@pytest.mark.parametrize("is_built_by_epoch", [False, True])
def test_a_scheduler_replaced_in_an_earlier_epoch_comes_back(is_built_by_epoch):
    def training(run, tick, workers):
        optimizer = torch.optim.Adam((model := network()).parameters())
        run.restore(model=model)
        if run.epoch > 1 and is_built_by_epoch:
            scheduler = CosineAnnealingLR(optimizer, 3)
        else:
            scheduler = StepLR(optimizer, 1)
        run.restore(optimizer=optimizer, scheduler=scheduler)
        for epoch in run.epochs(4):
            if epoch == 1:
                run.restore(scheduler=(scheduler := CosineAnnealingLR(optimizer, 3)))
            steps(run, model, optimizer, tick)
            scheduler.step()

    in_child(train, "unbroken", training)
    in_child(train, "run", training, stop_at=5, code=75)
    in_child(train, "run", training)
    assert outcome("run") == outcome("unbroken")
