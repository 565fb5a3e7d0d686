"""Accelerate needs no module of its own: its Accelerator is tracked, and its loaders are read."""

import itertools
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from runmgr import CheckpointError, Run
from runmgr.data import epochs
from tests import stops
from tests.rehearsing import rehearsal
from tests.support import REPOSITORY, in_child, on_ranks, out_of_sight, outcome, write

accelerate = pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def no_shared_state():
    yield
    forget()


def forget():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def new_accelerator(accumulate=3, **config):
    forget()
    config = accelerate.DataLoaderConfiguration(**config)
    return accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=accumulate, dataloader_config=config
    )


class Points(Dataset):
    def __init__(self, size=14, noise=0.1):
        self.size, self.noise = size, noise

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index / 10, 1.0]) + self.noise * torch.randn(2)


class Flow(IterableDataset):
    def __init__(self, size=14, noise=0.1):
        self.points, self.epoch = Points(size, noise), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (self.points[index] + self.epoch for index in range(len(self.points)))


def build(accelerator, loader, dropout=0.25):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(dropout), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    return accelerator.prepare(model, optimizer, scheduler, loader)


def learn(accelerator, model, optimizer, scheduler, batch):
    with accelerator.accumulate(model):
        accelerator.backward(loss := model(batch).square().mean())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return loss.item()


def training(data=Points, workers=0, group=None, named=True, length=2, grows_at=None, **config):
    def train(run, tick):
        accelerator = new_accelerator(**config)
        loader = DataLoader(data(), 2, shuffle=data is Points, num_workers=workers)
        model, optimizer, scheduler, loader = build(accelerator, loader)
        validation = accelerator.prepare(DataLoader(Points(5, 0), 2))
        rest = {"model": model, "optimizer": optimizer, "scheduler": scheduler} if named else {}
        run.restore(accelerator=accelerator, **rest)
        for _ in run.epochs(length):
            model.train()
            for item in run.steps(loader, accumulate=group):
                for batch in item if group else [item]:
                    run.log(loss=learn(accelerator, model, optimizer, scheduler, batch))
                if run.step == grows_at:
                    accelerator.gradient_accumulation_steps = 4
                tick()
            model.eval()
            with torch.no_grad():
                scores = [accelerator.gather_for_metrics(model(batch)) for batch in validation]
            run.save(score=torch.cat(scores).mean())
        return model

    return train


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 2},
        {"group": 3},
        {"named": False},
        {"named": False, "grows_at": 3},
        {"use_stateful_dataloader": True},
        {"use_seedable_sampler": True, "length": 3},
        {"data": Flow},
        {"data": Flow, "group": 3, "dispatch_batches": False},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_stop_at_any_step_resumes_exactly(options):
    stops.assert_exact(training(**options), places=14)


class Rotating(Sampler):
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __iter__(self):
        return ((index + self.epoch) % self.size for index in range(self.size))


def without_randomness(run, is_stream, size, group, first_epoch, tick=lambda: None):
    accelerator = new_accelerator(accumulate=4)
    data = Flow(size, 0) if is_stream else Points(size, 0)
    loader = DataLoader(data, 1, sampler=None if is_stream else Rotating(size))
    model, optimizer, scheduler, loader = build(accelerator, loader, dropout=0)
    if first_epoch:
        loader.set_epoch(first_epoch)
    seen = []
    if run:
        run.restore(accelerator=accelerator, seen=seen)
    for _ in run.epochs(3) if run else range(3):
        for item in run.steps(loader, accumulate=group) if run else loader:
            for batch in item if run and group else [item]:
                learn(accelerator, model, optimizer, scheduler, batch)
                seen.append((batch.tolist(), accelerator.sync_gradients))
            tick()
    assert not accelerator.gradient_state.in_dataloader
    return model, seen


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("first_epoch", [None, 5])
def test_the_optimizer_steps_where_it_does_without_runmgr(is_stream, first_epoch):
    for size, group in itertools.product((8, 10), (None, 4)):
        arguments = is_stream, size, group, first_epoch
        expected = stops.digest(without_randomness(None, *arguments))

        def train(run, tick, arguments=arguments):
            return without_randomness(run, *arguments, tick)

        for stop in (None, 3, 4 if group else size):
            got = stops.resumed(train, stop, path=f"run{size}-{group}-{stop}")
            assert (got.result[0], got.said) == (expected, "")


def test_the_users_epoch_holds_if_accelerate_is_imported_inside_the_run(monkeypatch):
    shard = accelerate.data_loader.DataLoaderShard
    original = shard.set_epoch

    def train(run, tick):
        # As if the class were younger than the attempt.
        epochs._watch.patched.remove((shard, "set_epoch"))
        shard.set_epoch = original
        monkeypatch.setitem(sys.modules, f"late{len(sys.modules)}", sys)
        loader = new_accelerator().prepare(DataLoader(range(6), 1, sampler=Rotating(6)))
        run.restore(seen=(seen := []))
        for epoch in run.epochs(3):
            loader.set_epoch(epoch)
            for batch in run.steps(loader):
                seen.append(batch.item())
                tick()
                break
        return seen

    assert stops.resumed(train, 1).result[0] == stops.digest([0, 1, 2])


def test_a_prepared_loader_does_not_load_the_batches_that_it_skips():
    loaded = []

    def train(run, tick):
        accelerator = new_accelerator()
        loader = DataLoader(range(10), 2, collate_fn=lambda batch: loaded.extend(batch) or batch)
        run.restore(accelerator=accelerator)
        for _ in run.steps(accelerator.prepare(loader)):
            tick()

    stops.resumed(train, 3)
    assert loaded == list(range(10))


def test_an_accelerator_that_has_no_name_resumes_exactly():
    def train(run, tick):
        accelerator = new_accelerator()
        model, optimizer, scheduler, loader = build(accelerator, DataLoader(Points(), 2))
        run.restore(model=model, optimizer=optimizer, scheduler=scheduler)
        for batch in run.steps(loader):
            learn(accelerator, model, optimizer, scheduler, batch)
            tick()
        return model

    stops.assert_exact(train)


def test_what_is_prepared_is_stored_once():
    stops.attempt(training())
    assert set(Run("run").latest()._manifest.objects) == {
        *("accelerator", "model", "optimizer", "scheduler")
    }


def test_deepspeed_is_refused():
    accelerator = new_accelerator()
    # Not by monkeypatch, which would write the old value into the state after `forget` empties it.
    accelerator.state.distributed_type = accelerate.DistributedType.DEEPSPEED
    with Run("run") as run, pytest.raises(CheckpointError, match="under DEEPSPEED"):
        run.restore(accelerator=accelerator)


def in_process(path, stop_at=None, how=signal.SIGTERM, **options):
    own = out_of_sight()
    own.ticks = itertools.count(1)

    def tick():
        if next(own.ticks) == stop_at and not int(os.environ.get("RANK", 0)):
            os.kill(os.getpid(), how)

    with Run(path, {"runmgr": {"save_every": 2}}) as run:
        training(**options)(run, tick)


def test_a_kill_resumes_exactly():
    in_child(in_process, "unbroken", workers=2)
    for step in (5, 4):
        in_child(in_process, "killed", step, signal.SIGKILL, workers=2, code=-signal.SIGKILL)
    assert "Warning" not in in_child(in_process, "killed", workers=2).err
    assert outcome("killed") == outcome("unbroken")


def test_two_ranks_resume_exactly():
    on_ranks(2, in_process, "unbroken")
    for steps in (2, 2, 1):
        on_ranks(2, in_process, "stopped", steps, code=75)
    assert "Warning" not in on_ranks(2, in_process, "stopped")[0].err
    assert outcome("stopped") == outcome("unbroken")
    assert Run("stopped").step == 8  # Each rank has had half of the batches.


def test_a_rehearsal_finds_nothing():
    write(
        "experiments/prepared.py",
        """
        from tests.integrations.test_accelerate import training

        def main(run):
            training()(run, lambda: None)
        """,
    )
    write("experiments/prepared.yaml", "seed: 1")
    assert "exact" in rehearsal("prepared", "--steps", 6, env={"PYTHONPATH": str(REPOSITORY)}).out


def test_the_private_names_that_we_use_are_there():
    accelerator = new_accelerator()
    loader = accelerator.prepare(DataLoader(range(2)))
    lists = {"_models", "_optimizers", "_schedulers", "_custom_objects"}
    assert lists <= vars(accelerator).keys()
    assert {"_non_blocking", "iteration", "skip_batches", "base_dataloader"} <= vars(loader).keys()


def test_importing_runmgr_imports_no_framework():
    program = """
import sys, runmgr, runmgr.attempt.lifetime, runmgr.cli.main
print(*{"accelerate", "lightning", "transformers", "wandb", "mlflow", "obstore"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


@pytest.mark.parametrize("size", [6, 8])
def test_the_steps_may_open_a_prepared_loader_again_and_again(size):
    def training(run, tick):
        accelerator = new_accelerator(accumulate=2)
        *parts, loader = build(accelerator, DataLoader(Points(size), 2, shuffle=True))
        run.restore(accelerator=accelerator)
        batches = iter(loader)
        for _ in run.steps(until=10):
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(loader))
            learn(accelerator, *parts, batch)
            tick()
        return parts[0]

    stops.assert_exact(training, places=5)
