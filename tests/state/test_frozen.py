import errno
import os
import shutil
import signal
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from runmgr import Checkpoint, Run
from runmgr.commands.fork import fork
from runmgr.commands.weights import export
from runmgr.errors import CheckpointError, ConfigError, RunWarning
from runmgr.tensors import frozen
from tests.support import cli, flip_bit, in_child, on_ranks, outcome, same_weights

WIDTH = 320  # Four such layers are 1.6 MB.


def build():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)), nn.Linear(WIDTH, 1))
    model[:4].requires_grad_(False)
    return model, torch.optim.Adam(model.parameters(), 0.01)


def step(model, optimizer, number, change):
    optimizer.zero_grad()
    model(torch.full((2, WIDTH), number / 10)).square().mean().backward()
    optimizer.step()
    change(model, number)


def leave(model, number):
    pass


def train(path="run", until=6, stop=None, change=leave, is_sharded=False, **settings):
    settings = {"share_frozen": True, "save_every": 1, "keep_last": "all"} | settings
    with Run(path, {"runmgr": settings}) as run:
        model, optimizer = build()
        if is_sharded:
            torch.distributed.fsdp.fully_shard(model)
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
        run.restore(model=model, optimizer=optimizer)
        for _ in run.steps(until=until):
            step(model, optimizer, run.step, change)
            if run.step == stop:
                os.kill(os.getpid(), signal.SIGTERM)
    return model


def plain(until, change=leave):
    model, optimizer = build()
    for number in range(1, until + 1):
        step(model, optimizer, number, change)
    return model.state_dict()


def on_disk(folder):
    found = {(s := path.stat()).st_ino: s.st_size for path in Path(folder).rglob("*.*")}
    return sum(found.values())


def shared(checkpoint):
    return {path.name: path.stat().st_ino for path in checkpoint.path.glob("frozen/*")}


@pytest.mark.parametrize("background_save", [True, False])
def test_frozen_tensors_are_stored_once_also_across_a_resume(background_save):
    in_child(train, stop=3, background_save=background_save, code=75)
    assert "warning" not in in_child(train, background_save=background_save).err.lower()
    checkpoints = Run("run").checkpoints()
    assert len(checkpoints) >= 6 and all(shared(c) == shared(checkpoints[0]) for c in checkpoints)
    assert on_disk("run/checkpoints") < 1.7 * 4 * WIDTH * WIDTH * 4
    assert all(same_weights(c.load(), plain(c.step)) for c in checkpoints)


def test_the_files_are_ordinary_safetensors_and_a_folder_copied_alone_opens():
    train(keep_last=1)
    shutil.copytree(Run("run").latest(), "copy")
    shutil.rmtree("run")
    Checkpoint("copy").verify()
    assert same_weights(Checkpoint("copy").load(), plain(6))
    files = ["copy/model.safetensors", *Path("copy/frozen").glob("*.safetensors")]
    loaded = {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}
    assert same_weights(loaded, plain(6))


def swap_rows(model, number):
    if number == 3:
        model[1].weight.data[[0, 1]] = model[1].weight.data[[1, 0]]


def drift(model, number):
    model[0].weight.data.mul_(0.99)


def drift_all(model, number):
    for parameter in model.parameters():
        parameter.data.mul_(0.99)


def thaw_and_freeze(model, number):
    model[2:4].requires_grad_(number in (2, 3))


@pytest.mark.parametrize("change", [swap_rows, drift, drift_all, thaw_and_freeze])
@pytest.mark.parametrize("stop", [2, 3])
def test_a_change_that_torch_does_not_see_is_in_the_next_checkpoint(change, stop):
    in_child(train, change=change, stop=stop, code=75)
    in_child(train, change=change)
    assert all(same_weights(c.load(), plain(c.step, change)) for c in Run("run").checkpoints())


def test_a_tensor_that_keeps_changing_does_not_have_the_others_written_again():
    in_child(train, change=drift, stop=3, code=75)
    train(change=drift)
    first, *rest = map(shared, Run("run").checkpoints())
    assert first and all(each == first for each in rest)


def test_an_average_of_the_weights_is_not_taken_for_frozen_twice():
    train(change=drift_all)
    assert [bool(shared(c)) for c in Run("run").checkpoints()][:6] == [True] + [False] * 5


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip_bit, cut, os.unlink, lambda path: flip_bit(path, 20)])
@pytest.mark.parametrize("name", ["model.1.safetensors", "model.4.safetensors", "model.parity"])
def test_one_damaged_file_costs_no_checkpoint(damage, name):
    in_child(train, stop=3, code=75)
    before = Run("run").checkpoints()
    damage(before[-1].path / "frozen" / name)
    with pytest.raises(CheckpointError, match=name):
        before[-1].verify()
    with warnings.catch_warnings(action="ignore", category=RunWarning):
        assert all(same_weights(c.load(), plain(c.step)) for c in before)
    told = in_child(train).err
    assert "resuming at step 3" in told and name in told and "nothing is lost" in told
    Run("run").latest().verify()
    assert same_weights(Run("run").latest().load(), plain(6))


def test_two_damaged_files_are_an_error_and_never_wrong_weights():
    train(until=2)
    for name in ("model.1.safetensors", "model.2.safetensors"):
        flip_bit(Run("run").latest().path / "frozen" / name)
    with pytest.raises(CheckpointError, match="does not match its hash"):
        Run("run").latest().load()


@pytest.mark.parametrize("harm", [flip_bit, lambda path: shutil.rmtree(path.parents[1])])
def test_files_that_are_harmed_during_training_are_not_linked_again(harm):
    def change(model, number):
        if number == 3:
            harm(Run("run").latest().path / "frozen/model.1.safetensors")

    train(change=change, background_save=False)
    Run("run").latest().verify()


def test_without_hard_links_they_are_copied(monkeypatch):
    def refuse(source, target, *rest, real=os.link, **options):
        if "frozen/" in str(source):
            raise OSError(errno.EPERM, "Operation not permitted")
        real(source, target, *rest, **options)

    monkeypatch.setattr(os, "link", refuse)
    train(until=3)
    first, *_, last = Run("run").checkpoints()
    assert not set(shared(first).values()) & set(shared(last).values())
    last.verify()
    assert same_weights(last.load(), plain(3))


def test_each_rank_links_its_own_shards(monkeypatch):
    monkeypatch.setattr(frozen, "_LEAST_BYTES", 1000)
    on_ranks(2, train, is_sharded=True, path="whole")
    on_ranks(2, train, is_sharded=True, stop=2, code=75)
    part = Run("run").latest().path / "rank1/frozen/model.2.safetensors"
    shutil.copytree("run", "moved")
    on_ranks(2, train, is_sharded=True)
    assert outcome("run") == outcome("whole")
    assert part.stat().st_nlink == len(Run("run").checkpoints()) >= 6
    flip_bit(Path("moved", *part.parts[-5:]))
    assert "nothing is lost" in in_child(train, "moved").err
    weights, built = Run("moved").latest().load(), plain(0)
    assert all(torch.equal(weights[f"{n}.weight"], built[f"{n}.weight"]) for n in range(4))


def test_it_is_off_by_default_and_a_run_that_would_gain_is_told_once(monkeypatch):
    monkeypatch.setattr("runmgr.attempt.saver._WORTH_A_HINT", 1_000_000)
    told = in_child(train, share_frozen=None, stop=3, code=75).err
    told += in_child(train, share_frozen=None).err
    assert told.count("runmgr.share_frozen") == 1
    assert not shared(Run("run").latest())
    assert "share_frozen" not in in_child(train, "declined", share_frozen=False).err


def test_a_fork_and_a_warm_start_get_all_weights():
    train(until=3)
    fork("run", name="forked", root=".")
    assert same_weights(train("forked").state_dict(), plain(6))
    warm = train("warm", until=0, warm_start=str(Path("run").absolute()))
    assert same_weights(warm.state_dict(), plain(3))
    with pytest.raises(CheckpointError, match="lacks the frozen"):
        train("half", warm_start=str(Run("run").latest().path / "model.safetensors"))


@pytest.mark.parametrize("share_frozen", [True, False])
def test_export_of_the_trainable_completes_the_model_as_built(share_frozen):
    def tied():
        model = build()[0].append(nn.BatchNorm1d(1).requires_grad_(False))
        model[1].weight = model[0].weight
        return model

    with Run("run", {"runmgr": {"share_frozen": share_frozen}}) as run:
        run.restore(model=(model := tied()))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in run.steps(until=3):
            model(torch.randn(4, WIDTH)).pow(3).mean().backward()
            optimizer.step()
    cli("export", "./run", "-o", "head.safetensors", "--trainable")
    head, fresh = safetensors.torch.load_file("head.safetensors"), tied()
    assert {key[0] for key in head} == {"4", "5"} and "5.weight" not in head
    fresh.load_state_dict(head, strict=False)
    assert same_weights(fresh.state_dict(), model.state_dict())
    with pytest.raises(ConfigError, match="leave out --trainable"):
        export("run", "folder", trainable=True)
