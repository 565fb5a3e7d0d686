"""Removing, renaming, thinning out, comparing and exporting the runs of a sweep."""

import json
import os
import pty
import sys
from pathlib import Path

import pandas
import pytest
import safetensors
import torch

import runmgr
from runmgr import ConfigError, Run
from runmgr.commands.plot import plot
from tests.mirror.mirrors import count, steps
from tests.support import (
    Child,
    cli,
    curve,
    files_in,
    in_child,
    refused,
    run_main,
    wait_until,
    write,
)

SCRIPT = """
import argparse, os, signal, torch, runmgr
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
with runmgr.Run(hparams=parser.parse_args()) as run:
    model = torch.nn.Linear(1, 1)
    for epoch in run.epochs(4):
        for _ in run.steps(range(2)):
            model.bias.data += 1
            run.log(tokens=10 * run.step, lr=0.5)
            if run.step == int(os.environ.get("KILL", 0)):
                os.kill(os.getpid(), signal.SIGKILL)
        run.save(val_loss=abs(epoch - 1) + abs(run.hparams.lr - 2), wait=True)
"""
MIRROR = {"RUNMGR_MIRROR": "mirror"}


def launch(lr, *options, code=0, **environment):
    return cli("launch", "train.py", *options, "--", f"--lr={lr}", code=code, env=environment)


@pytest.fixture
def sweep():
    write("train.py", SCRIPT)
    for lr in (1, 2, 4):
        launch(lr, **MIRROR)


def names(*arguments):
    return [run["name"] for run in json.loads(cli("ls", "--json", *arguments).out)]


def answering(answer, *arguments):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    sys.stdin = open(terminal)  # noqa: SIM115
    run_main(*arguments)


def test_rm_asks_and_deletes_the_mirror_too_so_that_the_command_starts_anew(sweep):
    assert "--yes" in refused("rm", "train_lr=1", env=MIRROR)
    in_child(answering, b"n\n", "rm", "train*", code=1, env=MIRROR)
    assert "No run nothing" in refused("rm", "train_lr=1", "nothing", "--yes", env=MIRROR)
    assert len(names()) == len(names("mirror")) == 3
    said = in_child(answering, b"y\n", "rm", "train_lr=[12]", env=MIRROR).out
    assert "mirror/train_lr=2" in said
    assert os.listdir("runs") == os.listdir("mirror") == ["train_lr=4"]
    assert "new run" in "".join(launch(1, **MIRROR)[1:])


def test_neither_touches_a_live_run_another_run_inside_or_the_project():
    Child(count, "runs/live", 9, lambda run: write("began", "") and wait_until(lambda: False))
    wait_until(Path("began").exists)
    for path in ("runs/outer", "runs/outer/inner", "."):
        in_child(count, path, 1)
    for run, cause, code in (
        ("live", "running", 1),
        ("outer", "inside it", 2),
        (".", "your code", 2),
    ):
        assert cause in refused("rm", run, "--yes", code=code)
        assert cause in refused("mv", run, "other", code=code)
    cli("rm", "outer", "outer/inner", "--yes")
    assert names() == ["live"]


def test_rm_leaves_a_mirrored_run_of_the_same_name_that_is_another(sweep):
    launch(1, "--root", "elsewhere")
    before = files_in("mirror")
    cli("rm", "train_lr=1", "--root", "elsewhere", "--yes", env=MIRROR)
    assert files_in("mirror") == before and not os.listdir("elsewhere")


def test_a_renamed_run_resumes_from_its_new_mirror():
    write("train.py", SCRIPT)
    launch(1, code=-9, KILL="6", **MIRROR)
    launch(2, **MIRROR)
    assert "is taken" in refused("mv", "train_lr=1", "train_lr=2", env=MIRROR)
    cli("mv", "train_lr=1", "paper/base", env=MIRROR)
    assert names() == names("mirror") == ["paper/base", "train_lr=2"]
    assert "resuming at step 4" in cli("resume", "paper/base", "--root", "new", env=MIRROR).err
    assert Run("new/paper/base").step == 8


def test_a_superseded_run_is_hidden_unless_asked_for_and_the_code_tells_them_apart(sweep):
    assert "code" not in cli("ls").out
    write("train.py", SCRIPT.replace("+= 1", "+= 2"))
    launch(1, **MIRROR)
    assert names() == ["train_lr=1.2", "train_lr=2", "train_lr=4"]
    assert (
        len(names("--all"))
        == len(names("train*", "train_lr=1"))
        == len(plot(all=True)[0].curves)
        == 4
    )
    assert "--all" in cli("ls").err and len(plot()[0].curves) == 3
    new, old, other = (row["code"] for row in runmgr.ls())
    assert new != old == other and new in cli("ls").out


def test_prune_keeps_only_the_best_or_the_metrics_of_the_runs_that_fit(sweep):
    table, curves = runmgr.ls(columns="step,val_loss"), runmgr.metrics()
    cli("prune", "train*", "--only", "metrics", "--dry-run", env=MIRROR)
    cli("prune", "train*", "--where", "lr=2", "--only", "best", env=MIRROR)
    cli("prune", "train*", "--where", "val_loss>1", "--only", "metrics", env=MIRROR)
    assert [steps(f"runs/train_lr={lr}") for lr in (1, 2, 4)] == [[4, 6, 8], [4], []]
    assert (runmgr.ls(columns="step,val_loss"), runmgr.metrics()) == (table, curves)
    assert [run["checkpoints"] for run in runmgr.ls("mirror", columns="checkpoints")] == [3, 1, 0]
    # Neither may train again from what is left, and cut the curves back.
    for lr in (2, 4):
        assert "already finished" in "".join(launch(lr, **MIRROR)[1:])
        with pytest.raises(ConfigError, match="prune --only"), Run(f"runs/train_lr={lr}"):
            pass
    assert runmgr.metrics() == curves


def test_prune_only_leaves_an_unfinished_run_alone():
    write("train.py", SCRIPT)
    launch(1, code=-9, KILL="6")
    assert "last checkpoint" in refused("prune", "train_lr=1", "--only", "best", code=1)
    assert steps("runs/train_lr=1") == [2, 4]


def test_export_takes_the_best_of_a_sweep_and_says_where_it_is_from(sweep):
    for suffix in ("safetensors", "pt", "ckpt"):
        cli("export", "train*@best", "-o", f"best.{suffix}")
    with safetensors.safe_open("best.safetensors", "pt") as file:
        text, bias = file.metadata()["runmgr"], file.get_tensor("bias")
    assert bias == Run("runs/train_lr=2").best().load("model")["bias"]
    origin = json.loads(text)
    assert (origin["run"], origin["step"], origin["hparams"]) == ("train_lr=2", 4, {"lr": 2})
    assert origin["code"] == runmgr.ls(columns="code")[0]["code"]
    torch.nn.Linear(1, 1).load_state_dict(state := torch.load("best.pt"))
    assert state._metadata["runmgr"]["origin"] == torch.load("best.ckpt")["runmgr"] == text
    in_child(count, "runs/train_other", 2, best_metric="score", best_mode="min")
    assert "one best_metric" in refused("export", "train*@best", "-o", "best.pt")


def test_the_curves_and_the_table_are_ready_for_pandas(sweep):
    frame = pandas.DataFrame(runmgr.metrics("train*", where="lr<3"))
    assert list(frame.columns) == ["run", "step", "tokens", "lr", "hparams.lr", "val_loss"]
    assert len(frame) == 16 and not frame.duplicated(["run", "step"]).any()
    assert frame.groupby("hparams.lr")["val_loss"].min().to_dict() == {1: 1, 2: 0}
    table = pandas.DataFrame(runmgr.ls("train*", sort="val_loss"))
    assert list(table["run"]) == ["train_lr=2", "train_lr=1", "train_lr=4"]
    assert list(table["best val_loss"]) == [0, 1, 2]


def test_plot_draws_against_the_epoch_the_time_or_a_metric_also_after_a_kill():
    write("train.py", SCRIPT)
    launch(1, code=-9, KILL="6")
    launch(1)

    def places(metric, x):
        return plot(metric=metric, x=x)[0].curves[0].steps.tolist()

    assert places("val_loss", "epoch") == [1, 2, 3, 4]
    assert places("tokens", "epoch") == [step / 2 for step in range(1, 9)]
    assert places("val_loss", "tokens") == [20, 40, 60, 80]
    times = places("val_loss", "time")
    assert len(times) == 4 and 0 < times[0] < times[-1]
    assert "epoch 1" in cli("plot", "--x", "epoch").out
    assert "no record of epcoh" in refused("plot", "--x", "epcoh")


def test_later_scores_reach_tensorboard():
    count("run", 2)
    for checkpoint in Run("run").checkpoints():
        checkpoint.add_metrics(bleu=checkpoint.step * 2)
    os.renames("run/tensorboard/later", "later/tensorboard")
    assert curve("later", "bleu") == [(1, 2), (2, 4)]
