"""A training for several ranks, under DDP or FSDP2."""

import json
import os
import signal

import torch
import torch.distributed.fsdp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from runmgr import Run
from tests.trainings import noisy

SAMPLES, GLOBAL_BATCH = 24, 6


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        # Not in the order of use, and of sizes that three ranks do not divide.
        self.head, self.norm, self.body = nn.Linear(37, 1), nn.BatchNorm1d(37), nn.Linear(4, 37)
        self.mix, self.tied = nn.Linear(37, 37), nn.Linear(37, 37)
        self.tied.weight = self.mix.weight

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.body(x)), 0.2, self.training)
        return self.head(self.tied(self.mix(x).tanh()))


def build(run, kind):
    model = Network()
    if kind == "fsdp" and run.world_size > 1:
        torch.distributed.fsdp.fully_shard(model.body)
        torch.distributed.fsdp.fully_shard(model)
    elif run.world_size > 1:
        model = DistributedDataParallel(model)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def collate(indices):
    return indices, *torch.utils.data.default_collate([noisy(index) for index in indices])


def loop(run, tick, kind="ddp", workers=0, epochs=2):
    model, optimizer = build(run, kind)
    own = {"draws": []}
    run.restore(model=model, optimizer=optimizer, own=own, per_rank="own")
    sampler = DistributedSampler(range(SAMPLES), run.world_size, run.rank)
    options = {"sampler": sampler, "collate_fn": collate, "num_workers": workers}
    loader = DataLoader(range(SAMPLES), GLOBAL_BATCH // run.world_size, **options)
    for epoch in run.epochs(epochs):
        for indices, x, y in run.steps(loader):
            optimizer.zero_grad()  # Here, so that checkpoints hold gradients.
            (loss := (model(x) - y).square().mean()).backward()
            tick()
            optimizer.step()
            own["draws"].append(torch.rand(()).item() + run.rank)
            run.log(loss=loss)
            with open(f"{run.path}.seen", "a") as file:
                file.write(json.dumps([epoch, indices]) + "\n")
        if run.rank == 0:
            run.save(val=epoch)
    state = [own, [buffer.tolist() for buffer in model.buffers()]]
    with open(f"{run.path}.rank{run.rank}", "w") as file:
        json.dump(state, file)


def train(path, kind="ddp", stop_at=None, who=1, how=signal.SIGTERM, epochs=2, **options):
    def tick():
        if (run.step, run.rank) == (stop_at, who):
            os.kill(os.getpid(), how)

    with Run(path, {"runmgr": {"save_every": 3}}) as run:
        loop(run, tick, kind, epochs=epochs, **options)
