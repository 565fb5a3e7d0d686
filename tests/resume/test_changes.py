import importlib.util
import signal
import sys

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from runmgr import ConfigError, Run, RunWarning
from runmgr.store.record import read_record
from tests import trainings
from tests.support import in_child, outcome
from tests.trainings import train

SCHEDULES = {
    "none": lambda o, hp: None,
    "cosine": lambda o, hp: lr_scheduler.CosineAnnealingLR(o, hp.steps, eta_min=1e-4),
    "lambda": lambda o, hp: lr_scheduler.LambdaLR(o, lambda n: 1 - n / hp.steps),
    "one-cycle": lambda o, hp: lr_scheduler.OneCycleLR(o, hp.lr, total_steps=hp.steps + 1),
    "warm-up": lambda o, hp: lr_scheduler.SequentialLR(
        o,
        [
            lr_scheduler.LinearLR(o, 0.1, total_iters=2),
            lr_scheduler.CosineAnnealingLR(o, hp.steps - 2),
        ],
        [2],
    ),
}


def rates(path, schedule, apart=False, **hparams):
    """The optimizer's settings at each step."""
    with Run(path, {"lr": 0.1, "steps": 6, "decay": 0.0} | hparams, allow_changes=True) as run:
        hp, model = run.hparams, nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), hp.lr, 0.9, weight_decay=hp.decay)
        if apart:
            run.restore(model=model, optimizer=optimizer)
        scheduler = SCHEDULES[schedule](optimizer, hp)
        run.restore({"scheduler": scheduler} if scheduler else {}, optimizer=optimizer, model=model)
        seen = []
        for _ in run.steps(until=hp.get("until", hp.steps)):
            seen += [optimizer.param_groups[0][key] for key in ("lr", "momentum", "weight_decay")]
            optimizer.step()
            scheduler.step() if scheduler else None
    return seen


@pytest.mark.parametrize(
    "apart", [False, True], ids=["one-restore", "scheduler-built-after-restore"]
)
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("change", [{"lr": 0.02}, {"decay": 0.5}, {"steps": 12}], ids=str)
def test_a_changed_setting_goes_on_as_if_it_had_been_so_from_the_start(schedule, change, apart):
    expected = rates("fresh", schedule, **change)
    done = len(rates("run", schedule, apart, **({} if "steps" in change else {"until": 3})))
    # In two attempts, as the change must be applied once and then stay.
    rates("run", schedule, apart, until=done // 3 + 1, **change)
    assert rates("run", schedule, apart, **change)[done:] == pytest.approx(
        expected[done:], rel=1e-9
    )


def test_a_new_rate_rescales_what_a_plateau_has_made_of_it():
    def last_rate(lr, until, patience):
        with Run("run", {"lr": lr, "patience": patience}, allow_changes=True) as run:
            model = nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr)
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)
            run.restore(model=model, optimizer=optimizer, scheduler=scheduler)
            for _ in run.steps(until=until):
                scheduler.step(1.0)
        return optimizer.param_groups[0]["lr"]

    assert last_rate(1.0, 3, patience=0) == 0.25
    assert last_rate(0.5, 6, patience=9) == 0.125


def test_a_changed_value_in_tracked_state_takes_effect_or_is_reported():
    def state_after(**hparams):
        with Run("run", hparams, allow_changes=True) as run:
            model = nn.Module()
            model.register_buffer("temperature", torch.tensor(hparams["start"]))
            state = {"limit": hparams["limit"], "moving": hparams["start"]}
            run.restore(model=model, state=state)
            for _ in run.steps(until=run.step + 1):
                state["moving"] += 1
        return state

    state_after(limit=5, start=0.0)
    with pytest.warns(RunWarning) as caught:
        assert state_after(limit=7, start=10.0) == {"limit": 7, "moving": 2.0}
    assert "model.temperature" in str(caught[0].message)
    assert "state.moving" in str(caught[1].message)


def test_other_hparams_are_refused_unless_allowed_and_then_recorded():
    in_child(train, "run", lr=0.01, stop_at=5, code=75)
    with pytest.raises(ConfigError, match=r"lr: 0\.01 -> 0\.5"), Run("run", {"lr": 0.5}):
        pass
    in_child(train, "run", lr=0.5, changes=True, settings={"keep_last": 1})
    run = Run("run")
    assert read_record(run._folder).attempts[-1].changes == [
        {"key": "lr", "old": 0.01, "new": 0.5, "step": 5}
    ]
    assert (run.hparams.lr, run.latest().hparams.lr, len(run.checkpoints())) == (0.5, 0.5, 1)


def test_a_change_survives_a_kill_before_its_first_checkpoint():
    for path in ("a", "b"):
        in_child(train, path, lr=0.01, stop_at=4, code=75)
    in_child(train, "a", lr=0.5, changes=True, stop_at=5, how=signal.SIGKILL, code=-9)
    in_child(train, "a", lr=0.5)
    in_child(train, "b", lr=0.5, changes=True)
    assert outcome("a") == outcome("b")


def test_a_change_that_matters_to_nothing_keeps_the_run_exact():
    in_child(train, "unbroken", trainings.two_phase)
    in_child(train, "run", trainings.two_phase, stop_at=5, code=75)
    in_child(train, "run", trainings.two_phase, note="new", changes=True)
    assert outcome("run") == outcome("unbroken")


def test_a_new_rate_reaches_the_second_phase_with_its_own_scheduler():
    def phases(path, lr, until):
        with Run(path, {"lr": lr}, allow_changes=True) as run:
            run.restore(model=(model := nn.Linear(1, 1)))
            for limit in (2, until):
                optimizer = torch.optim.SGD(model.parameters(), lr * limit if limit == 2 else lr)
                scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
                run.restore(optimizer=optimizer, scheduler=scheduler)
                for _ in run.steps(until=limit):
                    optimizer.step(), scheduler.step()
        return scheduler.get_last_lr()

    phases("run", 1.0, 4)
    assert phases("run", 3.0, 5) == [3.0 * 0.5**3]


def test_a_new_seed_takes_effect():
    for path, seed in (("same", 0), ("other", 1)):
        in_child(train, path, seed=0, stop_at=5, code=75)
        in_child(train, path, seed=seed, changes=True)
    assert outcome("same")["model"] != outcome("other")["model"]


def test_a_change_reopens_a_run_that_stopped_early():
    def train_on(patience):
        with Run("run", {"patience": patience}, allow_changes=True) as run:
            run.restore(state={})
            for epoch in run.epochs(9):
                run.finish() if epoch >= patience else None
            return run.epoch

    assert [train_on(1), train_on(1), train_on(3)] == [2, 2, 4]


def test_leaving_out_a_retention_setting_does_not_prune():
    in_child(train, "run", stop_at=8, settings={"keep_last": "all"}, code=75)
    in_child(train, "run")
    assert len(Run("run").checkpoints()) == 6


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_longer_run_keeps_the_decay_that_followed_a_warm_up(by_hand):
    def last_rate(steps):
        with Run("run", {"steps": steps}, allow_changes=True) as run:
            optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 1.0)
            decay = {} if by_hand else {"decay": lr_scheduler.StepLR(optimizer, 1, 0.5)}
            warm_up = lr_scheduler.LambdaLR(optimizer, lambda n: min(1, n / 2))
            run.restore(decay, model=model, optimizer=optimizer, warm_up=warm_up)
            for step in run.steps(until=steps):
                optimizer.step()
                if step <= 2:
                    warm_up.step()
                elif by_hand:
                    optimizer.param_groups[0]["lr"] /= 2
                else:
                    decay["decay"].step()
        return optimizer.param_groups[0]["lr"]

    assert (last_rate(4), last_rate(5)) == (0.25, 0.125)


@pytest.fixture
def timm_schedulers(monkeypatch):
    """Without the rest of timm, which needs torchvision."""
    monkeypatch.syspath_prepend(f"{sys.prefix}/timm")  # Where scripts/setup puts it.
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.skip("timm is not installed")
    monkeypatch.setitem(sys.modules, "timm", importlib.util.module_from_spec(spec))
    return importlib.import_module("timm.scheduler")


@pytest.mark.parametrize("apart", [False, True], ids=["one-restore", "built-after-restore"])
@pytest.mark.parametrize("in_epochs", [True, False], ids=["by-epoch", "by-step"])
@pytest.mark.parametrize("change", [{"epochs": 6}, {"epochs": 6, "lr": 0.5}], ids=str)
def test_a_longer_run_stretches_timms_schedule(timm_schedulers, in_epochs, change, apart):
    def rates(path, **hparams):
        with Run(path, {"epochs": 3, "lr": 1.0} | hparams, allow_changes=True) as run:
            hp, seen = run.hparams, []
            optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), hp.lr)
            if apart:
                run.restore(model=model, optimizer=optimizer)
            length = hp.epochs * (1 if in_epochs else 2)
            scheduler = timm_schedulers.CosineLRScheduler(
                optimizer, length, warmup_t=1, t_in_epochs=in_epochs
            )
            run.restore(model=model, optimizer=optimizer, scheduler=scheduler)
            for epoch in run.epochs(hp.epochs):
                for _ in run.steps(range(2)):
                    seen.append(optimizer.param_groups[0]["lr"])
                    scheduler.step_update(run.step)
                scheduler.step(epoch + 1)
        return seen

    rates("run")
    assert rates("run", **change)[6:] == rates("fresh", **change)[6:]
