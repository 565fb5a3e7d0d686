import json
import shutil

import pytest

from runmgr import Run
from tests import trainings
from tests.support import cli, curve, files_in, flip_bit, outcome, refused


@pytest.fixture(autouse=True)
def parent(in_an_empty_folder):
    trainings.experiment(
        settings="{save_every: 3, keep_last: all, best_metric: val, best_mode: min}"
    )
    cli("launch", "tiny", "--name=parent")


@pytest.mark.parametrize("step", [3, 4, 12])
def test_a_fork_without_changes_ends_like_its_parent_which_may_be_deleted(step):
    expected, losses, before = (
        outcome("runs/parent"),
        curve("runs/parent", "loss"),
        files_in("runs/parent"),
    )
    cli("fork", f"parent@{step}", "--name=child")
    assert files_in("runs/parent") == before
    shutil.rmtree("runs/parent")
    assert curve("runs/child", "loss") == losses[:step]
    cli("resume", "child")
    assert outcome("runs/child") == expected
    assert curve("runs/child", "loss") == losses
    assert f"forked from parent at step {step}" in cli("show", "child").out


def test_a_fork_with_a_change_differs_and_diff_says_how():
    cli("fork", "parent@6", "--name=child", "lr=1e-3")
    same = json.loads(cli("diff", "parent@6", "child@6", "--json").out)
    assert (same["hparams"], same["tensors"]["differing"]) == ([], [])
    cli("resume", "child")
    runs = cli("diff", "parent", "child").out
    assert "lr: 0.01 -> 0.001" in runs
    assert "tensors" not in runs

    found = json.loads(cli("diff", "parent@12", "child@12", "--json").out)["tensors"]["differing"]
    gaps = {each["key"]: each["max_abs"] for each in found}
    a, b = (Run(f"runs/{name}").latest().load()["0.weight"] for name in ("parent", "child"))
    assert gaps["model.0.weight"] == pytest.approx((a - b).abs().max().item())
    assert "model.1.num_batches_tracked" not in gaps
    assert "model.0.weight" in cli("diff", "parent@12", "child@12").out


def test_a_damaged_or_unknown_checkpoint_is_not_forked():
    assert "It has steps 12, 9" in refused("fork", "parent@5", "--name=child")
    assert "Did you mean lr" in refused("fork", "parent@best", "--name=child", "lrr=1")
    assert "already exists" in refused("fork", "parent", "--name=parent")
    flip_bit(Run("runs/parent").latest().path / "model.safetensors")
    assert "damaged" in refused("fork", "parent", "--name=child", code=1)
    assert [each["name"] for each in json.loads(cli("ls", "--json").out)] == ["parent"]


def test_a_fork_of_a_fork_keeps_its_overrides_before_and_after_that_has_trained():
    cli("fork", "parent@6", "--name=child", "lr=1e-3")
    assert "keeps what runs/child changed" in cli("fork", "child", "--name=early").err
    cli("fork", "early@6", "--name=longer", "epochs=4")
    cli("resume", "child")
    cli("fork", "child@6", "--name=late")
    for name in ("early", "late"):
        cli("resume", name)
        assert outcome(f"runs/{name}") == outcome("runs/child") != outcome("runs/parent")
    assert (Run("runs/longer").hparams.lr, Run("runs/longer").hparams.epochs) == (1e-3, 4)
    changes = json.loads(cli("show", "longer", "--json").out)["pending_changes"]
    assert {change["key"] for change in changes} == {"lr", "epochs"}


def test_a_change_that_no_checkpoint_has_yet_goes_with_the_latest_checkpoint_only():
    cli("launch", "tiny", "--name=changed", code=75, env={"STOP_AT": "6"})
    cli("resume", "changed", "lr=1e-3", code=-9, env={"STOP_AT": "7", "HOW": "9"})
    assert Run("runs/changed").latest().hparams.lr == 1e-2
    cli("fork", "changed", "--name=latest")
    told = cli("fork", "changed@3", "--name=older").err
    assert "leaves out what runs/changed changed after step 3: lr: 0.01 -> 0.001" in told
    assert not cli("fork", "changed@3", "--name=own", "lr=0.5").err
    for name in ("changed", "latest", "older"):
        cli("resume", name)
    assert outcome("runs/latest") == outcome("runs/changed")
    assert outcome("runs/older") == outcome("runs/parent")
