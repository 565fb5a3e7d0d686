"""Small whole numbers and powers of two, so that no kernel rounds."""

import os
import random
import signal

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler


def collate(indices):
    noise = random.randrange(3) + np.random.randint(3)
    return torch.tensor(indices)[:, None] + torch.randint(3, (len(indices), 3)).float() + noise


def main(run):
    model = torch.nn.Linear(3, 2, bias=False)
    torch.nn.init.ones_(model.weight)
    if run.world_size > 1:
        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=run.hparams.lr, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    notes = {"odd": {(1, "a"): {2}, 3: float("inf"), None: b"\xff"}, "draws": []}
    rng = np.random.default_rng(run.rank)
    sampler = DistributedSampler(range(8), run.world_size, run.rank)
    loader = DataLoader(range(8), 2 // run.world_size, sampler=sampler, collate_fn=collate)
    run.restore(model=model, optimizer=optimizer, scheduler=scheduler, notes=notes, rng=rng)
    for epoch in run.epochs(3):
        for x in run.steps(loader):
            loss = (model(x).double() * torch.randint(1, 3, (2,))).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            notes["draws"].append(int(rng.integers(9)) + random.randrange(9) + np.random.randint(9))
            run.log(loss=loss, draws=sum(notes["draws"]))
            if run.step == int(os.environ.get("STOP_AT", 0)):
                signal.raise_signal(signal.SIGTERM)
        scheduler.step()
        run.save(score=epoch)
