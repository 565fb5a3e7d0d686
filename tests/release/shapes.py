"""Trainings of several shapes, for the first release and for today's code alike.

So this file imports nothing from `tests`, and only public names from runmgr. As a script,
`python shapes.py FOLDER` leaves there an unbroken run of each shape and some stopped ones.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import runmgr

BATCH, STEPS = 3, 4  # For each rank; the steps of one pass.
STOPS = 2, 7  # In the middle of the first pass, and of a later one.


def augmented(index):
    x = torch.arange(4.0).add(index).sin() + 0.1 * torch.randn(4)
    return x + 0.1 * np.random.randn() + 0.1 * random.gauss(0, 1), torch.tensor([float(index)])


class Samples(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return augmented(index)


class Stream(IterableDataset):
    def __init__(self, rank):
        self.indices = range(100 * rank, 100 * rank + BATCH * STEPS)

    def __iter__(self):
        return map(augmented, random.sample(self.indices, len(self.indices)))


class StatefulStream(IterableDataset):
    def __init__(self, rank):
        self.at, self.left = 100 * rank, BATCH * STEPS

    def __iter__(self):
        while self.left:
            self.at, self.left = self.at + 1, self.left - 1
            yield augmented(self.at)
        self.left = BATCH * STEPS

    def state_dict(self):
        return {"at": self.at, "left": self.left}

    def load_state_dict(self, state):
        self.at, self.left = state["at"], state["left"]


class Training:
    """A model with dropout and its optimizer, which stop the run in the step `stop_at`."""

    def __init__(self, run, stop_at):
        self.run, self.stop_at = run, stop_at
        self.model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)
        )
        if run.world_size > 1:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.notes = {}
        objects = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        run.restore(objects, notes=self.notes, per_rank="notes")

    def loader(self, steps=STEPS, is_distributed=False, **options):
        run = self.run
        data = Samples(BATCH * steps * run.world_size)
        if is_distributed or run.world_size > 1:
            sampler = DistributedSampler(data, run.world_size, run.rank)
            return DataLoader(data, BATCH, sampler=sampler, **options)
        return DataLoader(data, BATCH, shuffle=True, **options)

    def step(self, *batches, shift=0.0, noise=0.01):
        for x, y in batches:
            jitter = noise * (random.random() + np.random.randn())
            (loss := (self.model(x + shift + jitter) - y % 3).square().mean()).backward()
        if (self.run.step, self.run.rank) == (self.stop_at, 0):
            signal.raise_signal(signal.SIGTERM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.run.log(
            loss=loss, samples=hash(tuple(y.item() for _, ys in batches for y in ys)) % 2**40
        )

    def epochs(self, count, loader, above=lambda epoch: None, shift=0.0):
        for epoch in self.run.epochs(count):
            above(epoch)
            for batch in self.run.steps(loader):
                self.step(batch, shift=shift)
            self.scheduler.step()
            self.run.save(score=torch.rand(()))


def shuffled_in_workers(training):
    training.epochs(3, training.loader(num_workers=2))


def distributed_sampler(training):
    training.epochs(3, training.loader(is_distributed=True))


def distributed_sampler_with_set_epoch(training):
    loader = training.loader(is_distributed=True)
    training.epochs(3, loader, above=loader.sampler.set_epoch)


def two_loops_with_draws_between(training):
    loader = training.loader()
    training.epochs(1, loader)
    shift = torch.rand(()) + random.random() + np.random.rand()
    training.run.log(shift=shift)
    training.epochs(3, loader, shift=shift)


def two_passes_in_an_epoch(training):
    run, first, second = training.run, training.loader(), training.loader()
    for _ in run.epochs(2):
        shift = torch.rand(())
        for batch in run.steps(first):
            training.step(batch, shift=shift)
        shift += random.random()
        for batch in run.steps(second):
            training.step(batch, shift=shift)
        run.save(shift=shift)


def stream(training):
    training.epochs(3, DataLoader(Stream(training.run.rank), BATCH))


def stateful_stream(training):
    training.epochs(3, StatefulDataLoader(StatefulStream(training.run.rank), BATCH))


def accumulation(training):
    for batches in training.run.steps(training.loader(steps=7), until=10, accumulate=2):
        training.step(*batches)
        training.scheduler.step()


def tracked_dict_and_generators(training):
    run, loader = training.run, training.loader()
    generator, rng = torch.Generator().manual_seed(run.rank), np.random.default_rng(run.rank)
    run.restore(generator=generator, rng=rng)
    for epoch in run.epochs(3):
        training.notes[f"epoch {epoch}"] = [rng.random()]
        for batch in run.steps(loader):
            shift = torch.rand((), generator=generator).item() + rng.random()
            training.notes[f"epoch {epoch}"].append(shift)
            training.step(batch, shift=shift)
        run.save(total=sum(training.notes[f"epoch {epoch}"]))


def without_random_numbers(training):
    training.model.eval()
    sampler = DistributedSampler(range(24), training.run.world_size, training.run.rank)
    for _ in training.run.epochs(3):
        for indices in training.run.steps(DataLoader(range(24), BATCH, sampler=sampler)):
            y = indices[:, None].float()
            training.step((y.expand(-1, 4).sin(), y), noise=0)
        training.scheduler.step()


SHAPES = [
    without_random_numbers,
    shuffled_in_workers,
    distributed_sampler,
    distributed_sampler_with_set_epoch,
    two_loops_with_draws_between,
    two_passes_in_an_epoch,
    stream,
    stateful_stream,
    accumulation,
    tracked_dict_and_generators,
]


def train(path, shape, stop_at=None):
    """Beside a run that finishes, each rank leaves what it ended with and was warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", runmgr.RunWarning)
        with runmgr.Run(path, {"seed": 3}) as run:
            shape(training := Training(run, stop_at))
    ending = {
        "model": training.model.state_dict(),
        "optimizer": training.optimizer.state_dict(),
        "notes": training.notes,
        "warnings": [str(each.message) for each in caught if each.category is runmgr.RunWarning],
    }
    text = json.dumps(ending, default=torch.Tensor.tolist)
    Path(f"{path}.rank{run.rank}.json").write_text(text)


def _start_all(folder, rank, size):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), RUNMGR_STORE=f"{folder}.store")
    for shape in SHAPES:
        train(folder / shape.__name__ / "release", shape)
        for step in STOPS:
            with suppress(runmgr.Stopped):
                train(folder / shape.__name__ / f"stopped{step}", shape, step)


if __name__ == "__main__":
    import torch._dynamo  # Optimizers import it; once here spares every rank.

    print(runmgr.__file__, flush=True)
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_start_all, args=(Path(sys.argv[1], str(size)), rank, size))
        for size in (1, 2)
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
