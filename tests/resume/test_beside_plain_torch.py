"""Each mechanism of `Run`, in new interpreters with other hash seeds, against plain PyTorch.

The plain program never imports runmgr, and torch itself compares the results.
"""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import REPOSITORY, TORCHRUN, has_warned, write

pytestmark = pytest.mark.slow

PROGRAMS = """
import collections, contextlib, itertools, os, random, shutil, signal, sys, time
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

class Plain:
    epochs = range
    def restore(self, **named): pass
    def steps(self, data, accumulate=None):
        batches = iter(data)
        groups = iter(lambda: list(itertools.islice(batches, accumulate)), [])
        return groups if accumulate else batches

class Stream(IterableDataset):
    def __iter__(self):
        return (torch.rand(4) + random.random() + i for i in range(8))

class Counted(IterableDataset):
    at = 0
    def __iter__(self):
        while self.at < 8:
            self.at += 1
            yield torch.full((4,), self.at / 8)
        self.at = 0
    def state_dict(self): return {"at": self.at}
    def load_state_dict(self, state): self.at = state["at"]

def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Linear(width, 1))

def shuffled():
    return DataLoader(torch.randn(8, 4), 2, shuffle=True)

def fit(run, model, data, first=0, accumulate=None, before=lambda x: x, **more):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    named = {f"model{first}": model, f"adam{first}": optimizer, f"cos{first}": schedule}
    run.restore(**named, **more)
    for epoch in run.epochs(first + 3) if not first else [0]:
        for batch in run.steps(data, accumulate=accumulate):
            for x in batch if accumulate else [batch]:
                model(before(x)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad(), schedule.step()
            tick()
    return [model.state_dict(), optimizer.state_dict()["state"]]

def named_objects(run):
    return fit(run, network(), shuffled())

def accumulation(run):
    return fit(run, network(), DataLoader(torch.randn(14, 4), 2, shuffle=True), accumulate=2)

def replayed_stream(run):
    return fit(run, network(), DataLoader(Stream(), 2))

def stream_in_workers(run):
    return fit(run, network(), DataLoader(Stream(), 4, num_workers=2))

def stream_with_a_state(run):
    return fit(run, network(), StatefulDataLoader(Counted(), 2))

def packed_buffer(run):
    buffer = collections.deque(((np.random.rand(4), str(i)) for i in range(2000)), 2000)
    def sample(x):
        buffer.append((x[0].numpy(), "new"))
        return x + torch.tensor(random.choice(buffer)[0] + buffer[-2][0]).float()
    return fit(run, network(), shuffled(), before=sample, buffer=buffer)

def random_code_between_loops(run):
    fit(run, model := network(), [torch.ones(2, 4)])
    data = DataLoader(torch.randn(24, 4), 2, shuffle=True)
    return fit(run, nn.Sequential(model, nn.Linear(1, 1)), data, first=3)

def frozen_weights(run):
    (model := network(100_000))[0].requires_grad_(False)
    return fit(run, model, shuffled())

def lost_disk(run):
    return fit(run, network(), shuffled())

def shards(run):
    from tests.old_torch import let_fsdp_run_on_the_cpu
    from torch.distributed.fsdp import fully_shard
    let_fsdp_run_on_the_cpu()
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    weights, _ = fit(run, fully_shard(network(), mesh=mesh), torch.randn(8, 4).split(2))
    return {key: each.full_tensor() for key, each in weights.items()}

def tick():
    os.environ.update(LEFT=str(left := int(os.environ["LEFT"]) - 1))
    if not left and how == "stop":
        signal.raise_signal(signal.SIGTERM)
    elif not left and how == "crash":
        raise ZeroDivisionError

def attempt(name):
    import runmgr
    settings = {"save_every": 2, "share_frozen": True, "mirror": name == "lost_disk" and "mirror"}
    if name == "lost_disk":
        shutil.rmtree(f"runs/{name}", ignore_errors=True)
    with contextlib.suppress(runmgr.Stopped, ZeroDivisionError):
        with runmgr.Run(f"runs/{name}", {"runmgr": settings}) as run:
            return globals()[name](run)

how, *names = sys.argv[1:]
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
for name in names:
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    os.environ.update(LEFT="5" if how == "stop" else "4")
    result = globals()[name](Plain()) if how == "plain" else attempt(name)
    if result and os.environ.get("RANK", "0") == "0":
        torch.save([result, torch.rand(1)], f"{name}-{how}.pt")
assert how != "plain" or "runmgr" not in sys.modules
if how == "plain" and "RANK" in os.environ:
    time.sleep(0.5)  # Plain torch aborts if it exits before gloo has freed its last collective.
"""
ON_ONE_RANK = (
    "named_objects accumulation replayed_stream stream_in_workers stream_with_a_state "
    "packed_buffer random_code_between_loops frozen_weights lost_disk"
)


@pytest.mark.parametrize(
    ("names", "launcher"),
    [(ON_ONE_RANK, ()), ("shards", ("-c", TORCHRUN, "--nproc-per-node=2"))],
    ids=["one rank", "two ranks"],
)
def test_a_stop_and_a_crash_change_no_bit(names, launcher):
    write("programs.py", PROGRAMS)
    for seed, how in enumerate(("plain", "stop", "crash", "finish")):
        done = subprocess.run(
            [sys.executable, *launcher, "programs.py", how, *names.split()],
            env=os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(REPOSITORY)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and not has_warned(done.stderr), done.stderr
        resumes = len(names.split()) * (how in ("crash", "finish"))
        assert done.stderr.count("resuming at step") == resumes, done.stderr
    for name in names.split():
        ours, plain = (torch.load(f"{name}-{how}.pt") for how in ("finish", "plain"))
        torch.testing.assert_close(ours, plain, rtol=0, atol=0, msg=name)
