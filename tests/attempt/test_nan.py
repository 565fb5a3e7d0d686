import math
import shlex

import pytest
import torch
from torch import nn

from runmgr import Run
from runmgr.commands.reports import history, ls
from tests.stops import attempt, attempts
from tests.support import cli, on_ranks


def diverging(value=math.nan, dtype=torch.float32, until=9, build=nn.Linear, metrics=True):
    def train(run, tick):
        model = build(2, 2).to(dtype)
        run.restore(model=model)
        for step in run.steps(until=until):
            model.weight.data.view(-1)[1] = value if step >= 4 else 1.0
            run.save({"val_loss": 1 / step} if metrics else {})
            tick()

    return train


def steps(path="run"):
    return [each.step for each in Run(path).checkpoints()]


@pytest.mark.parametrize("background_save", [True, False])
@pytest.mark.parametrize(
    ("value", "dtype"), [(math.nan, torch.float32), (math.inf, torch.bfloat16)], ids=str
)
def test_the_newest_finite_checkpoint_is_never_pruned(value, dtype, background_save):
    said = attempt(diverging(value, dtype), background_save=background_save).said
    assert steps() == [3, 7, 8, 9]
    assert said.count("not finite from step 4 on (model.weight)") == 1
    assert "runmgr fork run@3 --name NAME" in said


def test_a_resume_remembers_where_it_went_wrong():
    attempt(diverging(), stop_at=8)
    assert "from step 4 on" in attempt(diverging(until=12)).said
    assert steps() == [3, 10, 11, 12]


def test_history_ls_and_show_give_a_command_that_goes_back():
    attempt(diverging(), "runs/a b")
    assert [bool(each["not_finite"]) for each in history("a b")] == [False, True, True, True]
    assert ls()[0]["not_finite"]["last_finite"] == 3
    for command in (["ls"], ["history", "a b"], ["show", "a b"]):
        shown = cli(*command).out
        assert "not finite from step 4 on" in shown
    cli(*shlex.split(shown[shown.index("runmgr fork") :].splitlines()[0])[1:])
    assert Run("runs/NAME").latest().load()["weight"].isfinite().all()
    cli("prune", "a b")
    assert steps("runs/a b")[0] == 3


def test_on_nan_stop_fails_the_attempt_and_the_next():
    for _ in range(2):
        assert "runmgr fork run@3" in attempt(diverging(until=100), on_nan="stop").said
        assert (attempts()[-1].ending, attempts()[-1].cause) == ("failed", "nan")
        assert steps() == [2, 3, 4]


def test_what_is_infinite_by_design_is_no_fault():
    def build(*sizes):
        model = nn.Linear(*sizes)
        model.register_buffer("best", torch.tensor(math.inf))
        model.register_buffer("unset", torch.tensor(math.nan))
        model.empty = nn.Parameter(torch.empty(0))
        return model

    assert attempt(diverging(-math.inf, build=build), on_nan="stop").said == ""


def test_a_norms_statistics_and_a_bare_parameter_count():
    def train(run, tick):
        norm, scale = nn.BatchNorm1d(2), torch.ones(2, requires_grad=True)
        run.restore(norm=norm, scale=scale)
        for _ in run.steps(until=1):
            (scale.data if run.hparams.bare else norm.running_var)[0] = math.nan

    assert "(scale). It has no checkpoint from" in attempt(train, "a", hparams={"bare": 1}).said
    assert "(norm.running_var)" in attempt(train, "b", hparams={"bare": 0}).said


def test_nan_on_one_rank_stops_all():
    def train():
        with Run("run", {"runmgr": {"on_nan": "stop", "save_every": 1}}) as run:
            run.restore(model=(model := nn.Linear(1, 1)), per_rank="model")
            for step in run.steps(until=100):
                model.bias.data.fill_(math.nan if step > 1 and run.rank else 0)

    assert all("from step 2 on" in each.err for each in on_ranks(2, train, code=1))
    assert attempts()[-1].cause == "nan"


def test_a_best_metric_that_is_never_logged_is_named_before_anything_is_pruned():
    said = attempt(diverging(1.0), stop_at=4, best_metric="val_los", best_mode="min").said
    assert "Did you mean val_loss?" in said
    assert "the checkpoint of step 1 is now pruned" in said


def test_a_best_metric_that_comes_late_is_no_fault():
    def train(run, tick):
        run.restore(model=nn.Linear(1, 1))
        for _ in run.epochs(1):
            for _ in run.steps(range(9)):
                run.log(loss=1.0)
            run.save(val_loss=1.0)

    assert attempt(train, "a", save_every=1, best_metric="val_loss").said == ""
    assert (
        "has not been logged"
        in attempt(train, "b", save_every=1, best_metric="top1", best_mode="min").said
    )
    assert "Pass it to run.save" not in attempt(train, "c", best_metric="loss").said
