import json
import os
import pickle
import sys
import types
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from runmgr import Run, RunWarning
from runmgr.commands.importing import import_run
from tests.support import cli, files_in, refused, same_weights, write


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(6.0).view(2, 3)).square().sum().backward()
    optimizer.step()


def trained(steps=3):
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def save_with_classes(build, path, **options):
    """Saves what `build` makes of classes that are gone by the time of the import."""
    module = sys.modules["long_gone"] = types.ModuleType("long_gone")
    module.Thing = type("Thing", (), {"__module__": "long_gone"})
    module.Settings = type("Settings", (dict,), {"__module__": "long_gone"})
    try:
        torch.save(build(module), path, **options)
    finally:
        del sys.modules["long_gone"]


def thing(module, **fields):
    vars(made := module.Thing()).update(fields)
    return made


def ae_wavenet(model, optimizer, **options):
    save_with_classes(
        lambda module: {
            "hps": module.Settings(n_batch=4),
            "epoch": 1,
            "step": torch.tensor(56),
            "optim_step": 3,
            "model_state_dict": model.state_dict() | {"0._lead": torch.ones(1)},
            "optim": optimizer.state_dict(),
            "rand_state": torch.get_rng_state(),
            "cuda_rand_states": None,
        },
        "source/56.ckpt",
        **options,
    )


def seq2seq(model, optimizer, **options):
    (folder := Path("source/checkpoints/2019_03_01_12_00_00")).mkdir(parents=True)
    torch.save(model, folder / "model.pt", **options)
    save_with_classes(
        lambda module: {
            "epoch": 1,
            "step": 3,
            "optimizer": thing(module, optimizer=optimizer, scheduler=None, max_grad_norm=5),
        },
        folder / "trainer_states.pt",
        **options,
    )
    (folder / "input_vocab.pt").write_bytes(pickle.dumps({"itos": ["a", "b"]}))


def solver(model, optimizer, **options):
    state = optimizer.state_dict()
    state["param_groups"][0]["lr"] = np.float64(0.02)
    content = {"model": model.state_dict(), "optimizer": state, "global_step": 3}
    torch.save(content, "source/step_3.pth", **options)
    torch.save(content | {"loss": 0.5}, "source/best_loss_step_3.pth", **options)


def snowfall(model, optimizer, **options):
    content = {
        "state_dict": nn.DataParallel(model).state_dict(),
        "epoch": 0,
        "objf": 1.5,
        "valid_objf": float("inf"),
        "num_classes": 2,
        "global_batch_idx_train": 3,
        "optimizer": {"_step": 3, "warmup": 10, "optimizer": optimizer.state_dict()},
        "scheduler": None,
        "grad_scaler": torch.amp.GradScaler("cpu").state_dict(),
    }
    torch.save(content, "source/epoch-0.pt", **options)


def lightning(model, optimizer, **options):
    content = {
        "pytorch-lightning_version": "1.1.0",
        "state_dict": model.state_dict(),
        "global_step": 3,
        "epoch": 1,
        "optimizer_states": [optimizer.state_dict()],
    }
    torch.save(content, "source/last.ckpt", **options)


def by_hand(model, optimizer, **options):
    content = {"model": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}
    torch.save(content, "source/named without a suffix", **options)


@pytest.fixture(autouse=True)
def source(in_an_empty_folder):
    os.mkdir("source")


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "pre-zip"])
@pytest.mark.parametrize("save", [ae_wavenet, seq2seq, solver, snowfall, lightning, by_hand])
@pytest.mark.filterwarnings("ignore:The checkpoint holds", "ignore:.*also holds")
def test_an_imported_adam_takes_the_same_next_step(save, is_zip, capsys):
    original, its_optimizer = trained()
    save(original, its_optimizer, _use_new_zipfile_serialization=is_zip)
    before = files_in("source")
    (imported,) = import_run("source", name="old").checkpoints()
    assert imported.step == 3
    assert same_weights(imported.load(), original.state_dict())
    assert files_in("source") == before
    assert "long_gone" not in sys.modules

    with Run("runs/old") as run:
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        run.restore(model=model, optimizer=optimizer, counts={})
        for _ in run.steps(until=4):
            step(model, optimizer)
    step(original, its_optimizer)
    assert same_weights(run.latest().load(), original.state_dict())
    assert "has no state for counts" in capsys.readouterr().err


def test_metrics_hparams_and_other_state_come_along():
    ae_wavenet(*trained()), solver(*trained()), snowfall(*trained()), seq2seq(*trained())
    assert import_run("source/56.ckpt", name="a").hparams.n_batch == 4
    assert import_run("source/best_loss_step_3.pth", name="b").latest().metrics == {"loss": 0.5}
    latest = import_run("source/epoch-0.pt", name="c").latest()
    assert latest.metrics == {"objf": 1.5, "valid_objf": float("inf")}
    assert (latest.hparams.num_classes, latest.load("scaler")["scale"]) == (2, 65536)
    vocab = import_run("source/checkpoints", name="d").latest().load("input_vocab")
    assert vocab == {"itos": ["a", "b"]}
    assert "imported from" in cli("show", "a").out


def test_a_folder_becomes_a_history_in_true_order_whatever_names_and_times_say():
    for name, steps in (("a", 10), ("b", 9), ("c", 100)):
        torch.save(
            {"model": trained(steps)[0].state_dict(), "global_step": steps}, f"source/{name}.pth"
        )
    write("source/notes.txt", "not a checkpoint")
    write("source/empty.pth", "")
    with pytest.warns(RunWarning, match="empty.pth is empty"):
        run = import_run("source", name="old")
    assert [each.step for each in run.checkpoints()] == [9, 10, 100]


@pytest.mark.parametrize("separator", ["/", "-", "|"])
def test_blocks_with_its_log(separator):
    arrays = {"/mlp/linear.W".replace("/", separator): np.eye(2, dtype="float32")}
    np.savez("source/params.npz", pkl=np.array([object()]), **arrays)
    log = {"status": {"iterations_done": 2, "epochs_done": 1}, 1: {"cost": 3.0}, 2: {"cost": 2.0}}
    Path("source/log").write_bytes(pickle.dumps(log, 2))
    run = import_run("source", name="old")
    assert same_weights(run.latest().load(), {"/mlp/linear.W": torch.eye(2)})
    assert run.metrics() == [{"step": 1, "cost": 3.0}, {"step": 2, "cost": 2.0}]


def test_bare_weights_in_any_container():
    model = trained()[0]
    torch.save(model.state_dict(), "source/dict.pt")
    torch.save(nn.DataParallel(model), "source/module.pt")
    safetensors.torch.save_file(model.state_dict(), "source/misnamed.pt")
    for name in os.listdir("source"):
        assert same_weights(
            import_run(f"source/{name}", name=name).latest().load(), model.state_dict()
        )


def cut_off(is_zip):
    torch.save(network().state_dict(), "whole", _use_new_zipfile_serialization=is_zip)
    return Path("whole").read_bytes()[:-30]


def saved(content):
    torch.save(content, "whole")
    return Path("whole").read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda: b"<!DOCTYPE html><html>", "web page"),
        (lambda: b"just some text\n", "neither a torch file nor a pickle"),
        (lambda: cut_off(True), "cut off"),
        (lambda: cut_off(False), "cut off"),
        (lambda: saved({"hps": {}, "optim_step": 1}), "lacks model_state_dict"),
        (lambda: saved(OrderedDict(accuracy=0.9)), "holds no weights"),
        (lambda: saved({"model": {"a": 1}, "ema": network().state_dict()}), "holds no weights"),
    ],
)
def test_what_is_wrong_with_a_file_is_named_and_no_run_is_left(content, cause):
    Path("source/model.pt").write_bytes(content())
    assert cause in refused("import", "source/model.pt", "--name", "old", code=1)
    assert not os.listdir("runs")


def test_an_import_never_replaces_a_run():
    by_hand(*trained())
    cli("import", "source", "--name", "old")
    assert "already exists" in refused("import", "source", "--name", "old")
    assert "runmgr fork" in refused("import", "runs/old", "--name", "new")
    assert "no file or folder" in refused("import", "nowhere", "--name", "new")


@pytest.mark.parametrize(
    ("name", "newest"),
    [("ae-wavenet", 7), ("seq2seq", 5), ("solver", 10), ("snowfall", 12), ("blocks", 6)],
)
def test_the_sample_folders(samples, name, newest):
    latest = import_run(samples / "checkpoints" / name, name=name).latest()
    expected = safetensors.torch.load_file(samples / f"checkpoints/expected/{name}.safetensors")
    assert latest.step == newest
    assert same_weights(latest.load(), expected)


def test_other_peoples_checkpoints(samples):
    paths = sorted((samples / "public").iterdir())
    for path in paths:
        latest = import_run(path, name=path.name).latest()
        latest.verify()
        assert sum(tensor.numel() for tensor in latest.load().values()) > 1000
    assert len(json.loads(cli("ls", "--json").out)) == len(paths) > 0
