"""With no settings, or with a slip in them, no checkpoint that matters is lost."""

import math
from pathlib import Path

import pytest
import torch

from runmgr import CheckpointError, ConfigError, Run
from runmgr.commands.upkeep import prune
from runmgr.commands.weights import average, export
from runmgr.config.direction import direction
from tests.support import cli, write

SCORES = 0.5, 0.6, 0.1, 0.9, 0.4, 0.5, 0.6, 0.7, 0.6, 0.5


def train(until=10, metric=None, path="runs/run", **settings):
    with Run(path, {"runmgr": settings}) as run:
        run.restore(model=torch.nn.Linear(1, 1))
        for step in run.steps(until=until):
            run.save({"rate": 1} | ({metric: SCORES[step - 1]} if metric else {}))
    return run


def steps(run):
    return [each.step for each in run.checkpoints()]


@pytest.mark.parametrize(
    ("names", "mode"),
    [
        ("val_loss val/loss_epoch valLoss top1_error eval_wer FID", "min"),
        ("val_acc acc1 val/mAP mIoU eval_f1 episode_return valAccuracy rougeL", "max"),
        ("score val neg_loss loss_acc_gap access mapping", None),
    ],
)
def test_a_name_says_which_way_is_better_or_nothing(names, mode):
    assert {name: direction(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(("metric", "best"), [("val_loss", 3), ("val_acc", 4)])
@pytest.mark.parametrize("is_set", [False, True])
def test_the_best_is_kept(metric, best, is_set):
    run = train(metric=metric, **{"best_metric": metric} if is_set else {})
    assert steps(run) == [best, 8, 9, 10]
    assert run.best().step == run.best(metric).step == best


def test_a_metric_without_a_known_direction_needs_a_mode_unless_the_run_has_it_already():
    with pytest.raises(ConfigError, match="best_mode to min or max"):
        train(metric="score", best_metric="score")
    assert train(metric="score", best_metric="score", best_mode="max").best().step == 4
    write("runs/run/hparams.yaml", "runmgr: {best_metric: score}")
    assert train(metric="score", best_metric="score").best().step == 10


def test_another_best_metric_does_not_inherit_the_mode():
    train(1, "val_acc", best_metric="val_acc", best_mode="max")
    assert train(10, "val_loss", best_metric="val_loss").best().step == 3


def test_extending_a_run_keeps_the_checkpoint_at_which_it_had_finished():
    train(2)
    train(4)
    run = train(10)
    assert steps(run) == [2, 4, 8, 9, 10]
    prune([run.path], keep_last=1)
    assert steps(run) == [2, 4, 10]


def test_an_option_of_prune_narrows_only_what_it_names():
    run = train(metric="val_loss", keep_every=4, keep_best=3, keep_last=4)
    prune([run.path], keep_best=1)
    assert steps(run) == [3, 4, 7, 8, 9, 10]
    prune([run.path], keep_last=1)
    assert steps(run) == [3, 4, 7, 8, 10]


def test_a_run_remembers_its_mirror_until_it_is_turned_off():
    def mirrored_step():
        return cli("ls", "mirror", "--json").out.partition('"step": ')[2].partition(",")[0]

    train(2, mirror="mirror")
    train(4)
    assert mirrored_step() == "4"
    train(6, mirror="off")
    train(8)
    assert mirrored_step() == "4"


def test_a_setting_with_dots_is_a_setting():
    values = Run("run", write("a.yaml", "runmgr.slurm.time: '1:00'\nrunmgr.keep_last: 2")).hparams
    assert values == {"runmgr": {"slurm": {"time": "1:00"}, "keep_last": 2}}
    with pytest.raises(ConfigError, match="Did you mean keep_last"):
        Run("run", write("b.yaml", "runmgr.keep-last: all"))


@pytest.mark.filterwarnings("ignore::runmgr.RunWarning")
def test_weights_that_are_not_finite_are_written_only_on_request():
    with Run("runs/run") as run:
        model = torch.nn.Linear(1, 1)
        run.restore(model=model)
        for step in run.steps(until=2):
            model.weight.data *= math.nan if step == 2 else 1
            run.save()
    for refused in (lambda: export("run", "a.pt"), lambda: average("run", "a.pt", last=2)):
        with pytest.raises(CheckpointError, match="before step 2, or pass --allow-nan"):
            refused()
    assert not Path("a.pt").exists()
    export("run@1", "a.pt")
    cli("export", "run", "-o", "b.pt", "--allow-nan")
    assert [torch.load(f"{name}.pt")["weight"].isnan().item() for name in "ab"] == [False, True]


def test_values_that_differ_only_at_the_end_are_shown_whole():
    for version in "13":
        with Run(f"runs/{version}", {"model": f"someone/a-model-with-a-long-name-v0.{version}"}):
            pass
    assert "name-v0.1" in cli("ls").out and "name-v0.3" in cli("ls").out
    assert "name-v0.3" in cli("show", "3").out
