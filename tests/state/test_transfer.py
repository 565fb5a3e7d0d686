import signal

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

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


def saved(module):
    with Run("runs/saved") as run:
        run.restore(model=module)
        run.save()
    return run.latest()


class WriteOnly(nn.Linear):
    """Its scale goes into a state dict, and is never read from one."""

    def __init__(self, scale):
        super().__init__(2, 2)
        self.scale = scale

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}scale"] = self.scale


def keeping_its_bias():
    def drop(module, state, prefix, *rest):
        del state[f"{prefix}bias"]

    (layer := nn.Linear(2, 2)).register_load_state_dict_pre_hook(drop)
    return layer


def pair(is_tied):
    layers = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    if is_tied:
        layers[1].weight = layers[0].weight
    return layers


@pytest.mark.parametrize(
    ("source", "target", "key"),
    [
        (lambda: WriteOnly(torch.tensor(2.0)), lambda: WriteOnly(torch.tensor(1.0)), "scale"),
        (lambda: WriteOnly(2), lambda: WriteOnly(1), "scale"),
        (lambda: nn.Linear(2, 2), keeping_its_bias, "bias"),
        (lambda: pair(False), lambda: pair(True), "0.weight"),
    ],
)
def test_only_what_the_module_took_counts_as_loaded(source, target, key):
    checkpoint, module = saved(source()), target()
    before = [parameter.clone() for parameter in module.parameters()]
    with pytest.raises(CheckpointError, match=f"unexpected: {key}"):
        checkpoint.load_into(module, strict=True)
    assert all(map(torch.equal, module.parameters(), before))
    with pytest.warns(RunWarning, match=f"unexpected: {key}"):
        report = checkpoint.load_into(module)
    assert report.loaded == [each for each in checkpoint.load() if each != key]
    assert all(torch.equal(module.state_dict()[k], checkpoint.load()[k]) for k in report.loaded)


@pytest.mark.filterwarnings("ignore:.*are not finite")
def test_modules_that_load_in_their_own_way_take_everything():
    def build():
        layers = [WriteOnly(1), pair(True), nn.BatchNorm1d(2), nn.LSTM(2, 2)]
        return nn.Sequential(*layers, nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))

    (source := build())[0].weight.data[0, 0] = torch.nan
    report = saved(source).load_into(build().half(), strict=True)
    assert report.loaded == list(source.state_dict())


def test_a_lazy_module_takes_the_stored_shapes():
    source, lazy = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), nn.LazyLinear(3)
    model = nn.Sequential(lazy, nn.LazyBatchNorm1d())
    saved(source).load_into(model, strict=True)
    assert same_weights(model.state_dict(), source.state_dict())


def test_a_module_on_the_meta_device_is_refused(checkpoint):
    with pytest.raises(CheckpointError, match="to_empty"):
        checkpoint.load_into(module := network().to("meta"))
    checkpoint.load_into(module.to_empty(device="cpu"), strict=True)
    assert same_weights(module.state_dict(), checkpoint.load())


def test_an_average_loads_into_the_plain_model_and_back(checkpoint):
    average, model = AveragedModel(network()), network()
    assert saved(average).load_into(model, strict=True).ignored == ["n_averaged"]
    assert same_weights(model.state_dict(), average.module.state_dict())
    with pytest.warns(RunWarning, match="missing: n_averaged"):
        checkpoint.load_into(average)
    assert same_weights(average.module.state_dict(), checkpoint.load())


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_a_warm_start_sees_through_wrappers_inside_the_model(wrap):
    source, model = network(), network()
    torch.save(nn.ModuleDict({"body": wrap(source.body), "head": source.head}).state_dict(), "w.pt")
    with Run("run", {"runmgr": {"warm_start": "w.pt"}}) as run:
        run.restore(model=model)
    assert same_weights(model.state_dict(), source.state_dict())
