"""DCP and Stable-Baselines3 write their own files here. The other layouts follow their source."""

import argparse
import base64
import json
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel

from runmgr import CheckpointError, Run, RunWarning
from runmgr.commands.importing import import_run
from tests.support import on_ranks, same_weights

pytestmark = pytest.mark.filterwarnings(
    "error::runmgr.RunWarning", "ignore:torch.distributed is disabled"
)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))


def step(model, optimizer, scheduler=None):
    optimizer.zero_grad()
    model(torch.arange(6.0).view(2, 3)).square().sum().backward()
    optimizer.step()
    if scheduler:
        scheduler.step()


def optimizing(parameters):
    optimizer = torch.optim.Adam(parameters, lr=0.02, foreach=False)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])


def trained(steps):
    optimizer, scheduler = optimizing((model := network()).parameters())
    for _ in range(steps):
        step(model, optimizer, scheduler)
    return model, optimizer, scheduler


def save_shards():
    store = torch.distributed.FileStore(os.environ["RUNMGR_STORE"], 2)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=int(os.environ["RANK"]), world_size=2
    )
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    optimizer, scheduler = optimizing((model := fully_shard(network(), mesh=mesh)).parameters())
    for _ in range(3):
        step(model, optimizer, scheduler)
    weights, state = get_state_dict(model, optimizer)
    content = {"model": weights, "optim": state, "scheduler": scheduler.state_dict(), "step": 3}
    dcp.save({"app": content | {"loader": {"seen": [1, 2]}}}, checkpoint_id="saved/step-3")


def test_the_shards_of_two_ranks_train_on_in_one_process(capsys):
    on_ranks(2, save_shards)
    expected = trained(6)[0].state_dict()
    with import_run("saved", name="old") as run:
        # DCP knows the optimizer's state by name, so the order of the parameters is free.
        optimizer, scheduler = optimizing([*(model := network(1)).parameters()][::-1])
        run.restore(model=model, optimizer=optimizer, scheduler=scheduler)
        assert run.step == 3
        for _ in run.steps(until=6):
            step(model, optimizer, scheduler)
    assert same_weights(model.state_dict(), expected)
    assert "Left out: loader" in capsys.readouterr().err

    with Run("warm", {"runmgr": {"warm_start": "saved/step-3"}}) as run:
        run.restore(model=model)
    assert same_weights(model.state_dict(), Run("runs/old").checkpoints()[0].load())
    os.remove("saved/step-3/__1_0.distcp")
    with pytest.raises(CheckpointError, match=r"lacks __1_0\.distcp"):
        import_run("saved", name="partial")


def test_a_dcp_folder_of_plain_state_dicts():
    model, optimizer, _ = trained(3)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id="saved")
    latest = import_run("saved", name="old").latest()
    assert latest.step == 3
    torch.testing.assert_close(
        latest.load("optimizer")["state"], optimizer.state_dict()["state"], rtol=0, atol=0
    )


def test_weights_that_lie_at_the_top_among_other_state():
    weights = network().state_dict()
    dcp.save(weights | {"train_state": {"step": torch.tensor(7)}}, checkpoint_id="saved")
    latest = import_run("saved", name="old").latest()
    assert latest.step == 7
    assert same_weights(latest.load(), weights)


def test_a_dcp_folder_in_safetensors():
    formats = pytest.importorskip("torch.distributed.checkpoint.filesystem")
    if not hasattr(formats, "SerializationFormat"):
        pytest.skip("this torch has only one format")
    writer = dcp.FileSystemWriter(
        "saved", serialization_format=formats.SerializationFormat.SAFETENSORS
    )
    dcp.save(weights := network().state_dict(), storage_writer=writer)
    assert same_weights(import_run("saved", name="old").latest().load(), weights)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: os.remove("saved/.metadata"), "did not finish"),
        (lambda: os.truncate("saved/.metadata", 200), "cut off"),
        (lambda: os.truncate("saved/__0_0.distcp", 2000), "cut off"),
        (lambda: Path("saved/.metadata").write_bytes(pickle.dumps([1])), "damaged"),
    ],
)
def test_a_damaged_dcp_folder_is_refused(damage, cause):
    dcp.save({"model": network()}, checkpoint_id="saved")
    damage()
    with pytest.raises(CheckpointError, match=cause):
        import_run("saved", name="old")


class Telltale:
    """Makes a folder if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_no_pickle_is_run_in_a_dcp_folder_or_an_agent(capsys):
    dcp.save({"model": network(), "extra": Telltale()}, checkpoint_id="saved")
    metadata = pickle.loads(Path("saved/.metadata").read_bytes())
    metadata.storage_meta = Telltale()
    Path("saved/.metadata").write_bytes(pickle.dumps(metadata))
    data = {"lr_schedule": {":serialized:": base64.b64encode(pickle.dumps(Telltale())).decode()}}
    with zipfile.ZipFile("agent.zip", "w") as archive:
        archive.writestr("data", json.dumps(data))
        for name, content in (
            ("policy", network().state_dict()),
            ("pytorch_variables", {"x": Telltale()}),
        ):
            with archive.open(f"{name}.pth", "w") as file:
                torch.save(content, file)
    for source, left_out in ("saved", "extra"), ("agent.zip", "x, lr_schedule"):
        assert same_weights(import_run(source, name=source).latest().load(), network().state_dict())
        assert f"Left out: {left_out}\n" in capsys.readouterr().err
    assert not os.path.exists("unpickled")


def test_agents_of_stable_baselines3(capsys):
    sb3 = pytest.importorskip("stable_baselines3")
    small = {"policy_kwargs": {"net_arch": [4]}, "batch_size": 4, "gamma": 0.9, "seed": 0}
    ppo = sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=8, n_epochs=1, **small)
    for _ in range(2):
        ppo.learn(8, reset_num_timesteps=False).save(f"ppo/at_{ppo.num_timesteps}")
    run = import_run("ppo", name="ppo")
    assert [each.step for each in run.checkpoints()] == [8, 16]
    assert run.hparams.gamma == 0.9
    assert "observation_space" in capsys.readouterr().err
    with run:
        policy = sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=8, **small).policy
        run.restore(model=policy, optimizer=policy.optimizer)
    assert same_weights(policy.state_dict(), ppo.policy.state_dict())
    states = (each.optimizer.state_dict()["state"] for each in (policy, ppo.policy))
    torch.testing.assert_close(*states, rtol=0, atol=0)

    sac = sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=20, learning_starts=4, **small)
    sac.learn(8).save("sac")
    latest = import_run("sac.zip", name="sac").latest()
    assert latest.load("log_ent_coef") == sac.log_ent_coef != 0
    for name in "actor_optimizer", "critic_optimizer", "ent_coef_optimizer":
        assert latest.load(name)["state"][0]["step"] == 4


def timm(epoch, **rest):
    return {"epoch": epoch, "arch": "tiny", "version": 2, "args": argparse.Namespace(lr=1), **rest}


def fairseq(epoch, iterations):
    iterator = {"version": 2, "epoch": epoch, "iterations_in_epoch": iterations}
    history = [{"num_updates": 1}, {"num_updates": 7}]
    return {"optimizer_history": history, "extra_state": {"train_iterator": iterator}}


@pytest.mark.parametrize(
    ("name", "content", "steps", "epochs", "remark"),
    [
        ("last.pth.tar", timm(2), 0, [3, 4], ""),
        ("last.pth.tar", timm(2, version=1), 0, [2, 3, 4], ""),
        ("recovery-2-50.pth.tar", timm(2), 0, [2, 3, 4], "middle of epoch 2"),
        ("epoch_3.pth", {"meta": {"epoch": 3, "iter": 7, "cfg": "a = 1"}}, 7, [3, 4], "meta.cfg"),
        ("iter_7.pth", {"meta": {"epoch": 0, "iter": 7}}, 7, [0, 1, 2, 3, 4], ""),
        ("checkpoint3.pt", fairseq(4, 0), 7, [3, 4], ""),
        ("checkpoint_4_7.pt", fairseq(4, 1), 7, [3, 4], "middle of epoch 3"),
        ("by_hand.pt", {"epoch": 3}, 0, [3, 4], "epoch=3 is taken as the number of finished"),
    ],
)
def test_each_tool_counts_epochs_in_its_own_way(name, content, steps, epochs, remark, capsys):
    key = "model" if "extra_state" in content else "state_dict"
    torch.save(content | {key: network().state_dict()}, name)
    run = import_run(name, name="old")
    said = capsys.readouterr().err
    assert remark in said if remark else not said
    with run:
        run.restore(model=network())
        assert (run.step, list(run.epochs(5))) == (steps, epochs)


def test_mmengines_swapped_average_is_swapped_back():
    model, average = network(0), network(1)
    ema = {"steps": torch.tensor(7)} | nn.ModuleDict({"module": model}).state_dict()
    content = {"meta": {"iter": 7}, "state_dict": average.state_dict(), "ema_state_dict": ema}
    torch.save(content, "iter_7.pth")
    latest = import_run("iter_7.pth", name="old").latest()
    assert same_weights(latest.load(), model.state_dict())
    assert torch.equal(latest.load("ema")["module.0.weight"], average[0].weight)


def test_further_state_is_kept_where_its_shape_is_known_and_else_named(capsys):
    (model, optimizer, scheduler), average = trained(3), AveragedModel(network(1))
    content = {
        "net": model.state_dict(),
        "model_ema": average.state_dict(),
        "opt_state_dict": optimizer.state_dict() | {"loss_scale": 128},
        "sched": scheduler.state_dict(),
        "a/b": model.state_dict(),
        "data_scaler": {"means": [-3.0]},
        "nothing": None,
    }
    torch.save(content, "saved.pt")
    run = import_run("saved.pt", name="old")
    left_out = ["opt.loss_scale", "a/b", "data_scaler"]
    assert f"Left out: {', '.join(left_out)}\n" in capsys.readouterr().err
    assert json.loads((run.path / "run.json").read_text())["lineage"][0]["left_out"] == left_out
    with pytest.raises(CheckpointError, match=r"holds the module .*net"), run:
        run.restore(model=network())
        next(iter(run.steps(until=1)))
    with run:
        opt, sched = optimizing((net := network(2)).parameters())
        run.restore(net=net, ema=(ema := network(2)), opt=opt, sched=sched)
    assert same_weights(ema.state_dict(), average.module.state_dict())
    assert (sched.last_epoch, len(opt.state)) == (3, 4)


def test_an_average_that_the_code_does_not_want_is_no_obstacle():
    torch.save({"model": network().state_dict(), "state_dict_ema": network(1).state_dict()}, "a.pt")
    run = import_run("a.pt", name="old")
    for until in 1, 2:
        with run:
            run.restore(model=network(), teacher=network())
            for _ in run.steps(until=until):
                pass
    assert same_weights(run.latest().load("ema"), network(1).state_dict())


def test_a_folder_of_different_models_is_no_silent_history():
    os.mkdir("saved")
    torch.save(network().state_dict(), "saved/encoder.pt")
    torch.save(nn.Linear(1, 1).state_dict(), "saved/head.pt")
    with pytest.warns(RunWarning, match=r"other keys than saved/head\.pt.*saved/encoder\.pt"):
        import_run("saved", name="old")


def test_the_folds_of_a_cross_validation_are_no_shards():
    torch.save(weights := network().state_dict(), "fold-1-of-5.pt")
    assert same_weights(import_run("fold-1-of-5.pt", name="old").latest().load(), weights)
