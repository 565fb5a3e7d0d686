import signal

import pytest
import safetensors.torch
import torch
from torch import nn

from runmgr import CheckpointError, ConfigError, Run, RunWarning, Stopped
from tests.support import files_in, flip_bit, same_weights


def network(classes=3):
    return nn.ModuleDict({"body": nn.Linear(2, 4), "head": nn.Linear(4, classes)})


@pytest.fixture
def checkpoint():
    with Run("runs/source", {"classes": 3}) as run:
        model = network()
        run.restore(model=model, optimizer=torch.optim.Adam(model.parameters()), vocab=["a", "b"])
        nn.init.normal_(model.body.weight)
        run.save()
    return run.latest()


def test_inference_needs_only_the_modules_file_and_writes_nothing(checkpoint):
    assert checkpoint.load("vocab") == ["a", "b"]
    (checkpoint.path / "trainer_state.safetensors").unlink()
    before = files_in("runs")
    model = network(checkpoint.hparams.classes).double()
    assert len(checkpoint.load_into(model).loaded) == 4
    assert same_weights(model.float().state_dict(), checkpoint.load())
    assert files_in("runs") == before


def test_a_damaged_file_is_never_loaded(checkpoint):
    flip_bit(checkpoint.path / "model.safetensors")
    with pytest.raises(CheckpointError, match="does not match its hash"):
        checkpoint.load_into(network())


def test_another_shape_is_skipped_only_on_request(checkpoint):
    model = network(5)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(CheckpointError, match=r"head\.weight \(\[3, 4\] stored, \[5, 4\] here\)"):
        checkpoint.load_into(model)
    assert same_weights(model.state_dict(), before)
    assert checkpoint.load_into(model, skip_mismatched=True).mismatched == [
        "head.weight",
        "head.bias",
    ]
    assert checkpoint.load_into(model, ignore_layers=["head"]).ignored == [
        "head.weight",
        "head.bias",
    ]
    assert torch.equal(model.body.weight, checkpoint.load()["body.weight"])
    assert torch.equal(model.head.weight, before["head.weight"])


def test_keys_on_one_side_are_reported_and_no_match_is_an_error(checkpoint):
    model = nn.ModuleDict({"body": nn.Linear(2, 4), "extra": nn.Linear(1, 1, bias=False)})
    with pytest.warns(RunWarning, match=r"missing: extra\.weight"):
        report = checkpoint.load_into(model)
    assert (report.missing, report.unexpected) == (["extra.weight"], ["head.weight", "head.bias"])
    with pytest.raises(CheckpointError, match="does not fit"):
        checkpoint.load_into(model, strict=True)
    with pytest.raises(CheckpointError, match=r"Nothing in .* matches"):
        checkpoint.load_into(nn.Linear(2, 4))
    with pytest.warns(RunWarning, match=r"haed\.\* matches no key"):
        checkpoint.load_into(network(), ignore_layers="haed.*")


def test_with_several_modules_the_names_are_listed():
    with Run("run") as run:
        run.restore(g=network(), d=network())
        run.save()
    with pytest.raises(CheckpointError, match="It holds: g, d"):
        run.latest().load()


@pytest.mark.parametrize("source", ["source", "source@0", "runs/source", "w.pt", "w.safetensors"])
def test_a_warm_start_is_outranked_by_the_runs_own_checkpoint(checkpoint, source, capsys):
    weights = checkpoint.load()
    torch.save({"state_dict": {f"module.{key}": value for key, value in weights.items()}}, "w.pt")
    safetensors.torch.save_file(weights, "w.safetensors")
    run = Run("runs/warm", {"runmgr": {"warm_start": source, "ignore_layers": "head.*"}})

    def train(stop_at):
        with run:
            run.restore(model=(model := network(7)))
            for step in run.steps(until=4):
                model.body.weight.data += 1
                if step == stop_at:
                    signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Stopped):
        train(stop_at=2)
    assert "loaded 2 tensors\n  ignored: head.weight, head.bias" in capsys.readouterr().err
    train(stop_at=None)
    assert "warm start" not in capsys.readouterr().err
    assert torch.equal(run.latest().load()["body.weight"], weights["body.weight"] + 1 + 1 + 1 + 1)


def test_a_missing_warm_start_is_named():
    with (
        pytest.raises(ConfigError, match=r"no file gone\.pt"),
        Run("run", {"runmgr": {"warm_start": "gone.pt"}}) as run,
    ):
        run.restore(model=network())
