"""Two well-known styles of script, with their timers and meters, resume without a false warning."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.stops import attempts
from tests.support import in_child, outcome, write

# All at the top level of a file, with the next batch fetched early, as nanoGPT does.
FLAT = """
import math, os, signal, sys, time
import torch, runmgr

class Net(torch.nn.Sequential):
    def utilisation(self, seconds):
        return 1e-6 / seconds

out_dir, stop_at, how = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
max_iters, eval_interval, accumulation = 12, 4, 2
with runmgr.Run(out_dir, {"runmgr": {"save_every": 3}}) as run:
    tokens = torch.randint(9, (200,))
    model = Net(torch.nn.Embedding(9, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 9))
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    ctx = torch.autocast("cpu", torch.bfloat16)

    def get_batch():
        ix = torch.randint(199, (8,))
        return tokens[ix], tokens[ix + 1]

    @torch.no_grad()
    def estimate_loss():
        X, Y = get_batch()
        return torch.nn.functional.cross_entropy(model(X), Y)

    def get_lr(it):
        return 1e-2 * (1 + math.cos(math.pi * it / max_iters))

    state = {"best": 1e9, "batch": get_batch()}
    run.restore(model=model, optimizer=optimizer, scaler=scaler, state=state)
    t0, local_iter_num, running_mfu, raw_model = time.time(), 0, -1.0, model
    X, Y = state["batch"]
    for iter_num in run.steps(until=max_iters):
        lr = get_lr(iter_num)
        for param_group in optimizer.param_groups:
            param_group["lr"] = lr
        X, Y = FIRST_BATCH
        for micro_step in range(accumulation):
            with ctx:
                loss = torch.nn.functional.cross_entropy(model(X), Y) / accumulation
            X, Y = state["batch"] = get_batch()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        t1 = time.time()
        dt = t1 - t0
        t0 = t1
        if local_iter_num >= 2:
            mfu = raw_model.utilisation(dt)
            running_mfu = mfu if running_mfu == -1.0 else 0.9 * running_mfu + 0.1 * mfu
        print(f"iter {iter_num}: loss {loss.item():.4f}, {dt * 1000:.2f}ms, mfu {running_mfu:.2f}")
        run.log(loss=loss, lr=lr)
        local_iter_num += 1
        if iter_num % eval_interval == 0:
            losses = estimate_loss()
            state["best"] = min(state["best"], losses.item())
            run.save(val=losses)
        if iter_num == stop_at:
            run.metrics()
            os.kill(os.getpid(), how)
"""

# A function for each epoch, with meters and a progress display, as in PyTorch's ImageNet example.
METERED = """
import argparse, os, sys, time
import torch, runmgr

class AverageMeter:
    def __init__(self, name):
        self.name, self.val, self.sum, self.count = name, 0, 0, 0

    def update(self, val, n=1):
        self.val, self.sum, self.count = val, self.sum + val * n, self.count + n

    @property
    def avg(self):
        return self.sum / self.count

class ProgressMeter:
    def __init__(self, batches, meters):
        self.batches, self.meters = batches, meters

    def display(self, batch):
        print(batch, self.batches, *(f"{m.name} {m.avg}" for m in self.meters))

def train(run, loader, model, criterion, optimizer, args):
    batch_time, data_time = AverageMeter("Time"), AverageMeter("Data")
    losses, top1 = AverageMeter("Loss"), AverageMeter("Acc@1")
    progress = ProgressMeter(len(loader), [batch_time, data_time, losses, top1])
    model.train()
    end = time.time()
    for i, (images, target) in enumerate(run.steps(loader)):
        data_time.update(time.time() - end)
        output = model(images)
        loss = criterion(output, target)
        acc1 = (output.argmax(1) == target).float().mean()
        losses.update(loss.item(), images.size(0))
        top1.update(acc1, images.size(0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
        batch_time.update(time.time() - end)
        end = time.time()
        if i % args.print_freq == 0:
            progress.display(i + 1)
        if run.step == args.stop_at:
            run.metrics()
            os.kill(os.getpid(), args.how)

def validate(loader, model):
    top1 = AverageMeter("Acc@1")
    for images, target in loader:
        top1.update((model.eval()(images).argmax(1) == target).float().mean().item())
    return top1.avg

def main(args):
    with runmgr.Run(args.out, {"runmgr": {"save_every": 3}}) as run:
        data = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randint(3, (16,)))
        loader = torch.utils.data.DataLoader(data, 4, shuffle=True)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
        criterion = torch.nn.CrossEntropyLoss()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        best = {"acc1": 0}
        run.restore(model=model, optimizer=optimizer, scheduler=scheduler, best=best)
        start_time, start_epoch = time.time(), run.epoch
        for epoch in run.epochs(3):
            train(run, loader, model, criterion, optimizer, args)
            acc1 = validate(loader, model)
            scheduler.step()
            best["acc1"] = max(acc1, best["acc1"])
            run.save(acc1=acc1)
        print(f"{epoch - start_epoch} epochs in {time.time() - start_time}")

out, stop_at, how = sys.argv[1], *map(int, sys.argv[2:])
main(argparse.Namespace(out=out, stop_at=stop_at, how=how, print_freq=2))
"""


def script(*arguments):
    sys.argv = ["train.py", *map(str, arguments)]
    runpy.run_path(str(Path("train.py").absolute()), run_name="__main__")


@pytest.mark.parametrize(
    "code",
    [
        FLAT.replace("FIRST_BATCH", 'state["batch"]'),
        FLAT.replace("X, Y = FIRST_BATCH", "").replace('Y = state["batch"] =', "Y ="),
        METERED,
    ],
    ids=["flat", "batch-in-a-variable", "metered"],
)
def test_it_is_exact_and_quiet_through_a_signal_and_a_kill(code):
    write("train.py", code)
    said = in_child(script, "unbroken", 0, 0).err
    for stop_at, how, status in ((5, 15, 75), (7, 9, -9), (8, 15, 75), (0, 0, 0)):
        said += in_child(script, "run", stop_at, how, code=status).err
    assert "Warning" not in said
    assert outcome("run") == outcome("unbroken")
    assert [each.verdict for each in attempts()] == [None, "exact", "exact", "exact"]
