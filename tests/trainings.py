"""Small trainings of every shape. Each calls `tick()` in the middle of each step."""

import random
import signal
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from runmgr import Run
from tests.support import signal_own_group, write


def noisy(index):
    x = torch.arange(4.0).add(index).sin() + 0.1 * torch.randn(4)
    return x + 0.1 * np.random.randn() + 0.1 * random.gauss(0, 1), torch.tensor([index % 3.0])


class Noisy(Dataset):
    def __init__(self, size=11):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return noisy(index)


class NoisyStream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        indices = list(range(12))[info.id :: info.num_workers] if info else list(range(12))
        random.shuffle(indices)
        return map(noisy, indices)


class RoundRobin(IterableDataset):
    """Batches in the same order for any number of workers, as its noise follows the index."""

    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id, 4, info.num_workers) if info else range(4):
            noise = torch.randn(3, 4, generator=torch.Generator().manual_seed(index))
            yield noise, noise.sum(1, keepdim=True)


class Cursor(IterableDataset):
    """Knows its place, and goes on from pass to pass."""

    def __init__(self, size=9):
        self.at, self.left, self.size = 0, size, size

    def __iter__(self):
        while self.left:
            self.at, self.left = self.at + 1, self.left - 1
            yield torch.arange(4.0).mul(self.at).sin(), torch.tensor([self.at % 3.0])
        self.left = self.size

    def state_dict(self):
        return {"at": self.at, "left": self.left}

    def load_state_dict(self, state):
        self.at, self.left = state["at"], state["left"]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))


def fit(run, model, optimizer, batch, tick):
    x, y = batch
    jitter = random.random() + np.random.randn()
    loss = (model(x + 0.01 * jitter) - y).square().mean()
    loss.backward()
    tick()
    optimizer.step()
    optimizer.zero_grad()
    run.log(loss=loss)


def validate(model, workers=0):
    with torch.no_grad():
        batches = DataLoader(range(4), batch_size=2, num_workers=workers)
        return sum(model.eval()(i[:, None] * torch.ones(4)).square().mean() for i in batches)


def _by_epochs(run, tick, loader, workers=0):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=run.hparams.get("lr", 0.01))
    epochs = run.hparams.get("epochs", 3)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    run.restore(scheduler=scheduler, optimizer=optimizer, model=model)
    for _ in run.epochs(epochs):
        model.train()
        for batch in run.steps(loader):
            fit(run, model, optimizer, batch, tick)
        run.log(lr=optimizer.param_groups[0]["lr"])
        scheduler.step()
        run.save(val=validate(model, workers))


def classic(run, tick, workers):
    _by_epochs(run, tick, DataLoader(Noisy(), 3, shuffle=True, num_workers=workers), workers)


def persistent(run, tick, workers):
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    generator = torch.Generator().manual_seed(1)
    _by_epochs(run, tick, DataLoader(Noisy(), 4, shuffle=True, generator=generator, **options))


def stateful_loader(run, tick, workers):
    _by_epochs(run, tick, StatefulDataLoader(Noisy(), 4, shuffle=True, num_workers=workers))


def stream(run, tick, workers):
    _by_epochs(run, tick, DataLoader(RoundRobin(), batch_size=None, num_workers=workers))


def noisy_stream(run, tick, workers):
    _by_epochs(run, tick, DataLoader(NoisyStream(), 4))


def noisy_stream_in_workers(run, tick, workers):
    _by_epochs(run, tick, DataLoader(NoisyStream(), 3, num_workers=2, persistent_workers=True))


def stateful_stream(run, tick, workers):
    _by_epochs(run, tick, StatefulDataLoader(Cursor(), 3))


def stateful_stream_in_workers(run, tick, workers):
    _by_epochs(run, tick, StatefulDataLoader(Cursor(6), 3, num_workers=2))


def stateful_dataset(run, tick, workers):
    _by_epochs(run, tick, DataLoader(Cursor(), 3))


def gan(run, tick, workers):
    generator, critic = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.1)), network()
    ema = torch.optim.swa_utils.AveragedModel(
        generator, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    )
    optimizers = [torch.optim.Adam(m.parameters(), lr=0.01) for m in (generator, critic)]
    run.restore(
        ema=ema, g_opt=optimizers[0], d_opt=optimizers[1], critic=critic, generator=generator
    )
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
    for real, _ in run.steps(loader, until=8):
        fake = generator(torch.randn(len(real), 2))
        # No zero_grad for the critic before this: the generator's last step left gradients in it.
        (critic(fake.detach()).sigmoid() - critic(real).sigmoid()).mean().backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        tick()
        optimizers[0].zero_grad()
        (loss := -critic(fake).sigmoid().mean()).backward()
        optimizers[0].step()
        ema.update_parameters(generator)
        run.log(loss=loss)


def two_phase(run, tick, workers):
    model = network()
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[3].parameters(), lr=0.01, momentum=0.9)
    run.restore(model=model, optimizer=optimizer)
    run.save(baseline=validate(model))
    model.train()
    for _ in run.epochs(1):
        for batch in run.steps(loader):
            fit(run, model, optimizer, batch, tick)
    run.log(between=torch.rand(()))
    nn.init.normal_(model[3].weight)
    offset = torch.rand(())
    model.requires_grad_(True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)
    run.restore(optimizer=optimizer, scheduler=scheduler)
    for _ in run.epochs(3):
        for x, y in run.steps(loader):
            fit(run, model, optimizer, (x + offset, y), tick)
            scheduler.step()


def added_group(run, tick, workers):
    model = network()
    optimizer = torch.optim.Adam(model[3].parameters(), lr=0.01)
    loader = DataLoader(Noisy(), 4, shuffle=True)
    run.restore(model=model, optimizer=optimizer)
    for batch in run.steps(loader, until=2):
        fit(run, model, optimizer, batch, tick)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.001})
    for batch in run.steps(loader, until=6):
        fit(run, model, optimizer, batch, tick)


@dataclass
class Patience:
    best: float = float("inf")
    waited: int = 0
    seen: list = field(default_factory=list)


def early_stopping(run, tick, workers):
    model, state = network(), Patience()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    run.restore(model=model, optimizer=optimizer, scheduler=scheduler, state=state)
    for epoch in run.epochs(50):
        for batch in run.steps(DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)):
            fit(run, model, optimizer, batch, tick)
        score = [3.0, 4.0, 5.0][epoch] + random.random() / 2
        scheduler.step(score)
        state.seen.append(score)
        state.best, state.waited = (
            (score, 0) if score < state.best else (state.best, state.waited + 1)
        )
        run.save(score=score)
        if state.waited == 2:
            run.finish()


def busy_above_the_loop(run, tick, workers):
    """Everything that an epoch does before its steps is done again on a resume."""
    model, state, rng = network(), {"epochs": []}, np.random.default_rng(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    run.restore(model=model, optimizer=optimizer, scheduler=scheduler, state=state, rng=rng)
    split = torch.randperm(12)[:6].tolist()
    for epoch in run.epochs(2):
        fit(run, model, optimizer, (torch.randn(2, 4), torch.ones(2, 1)), lambda: None)
        scheduler.step()
        state["epochs"].append(epoch)
        order = rng.permutation(split).tolist()
        for batch in run.steps(DataLoader(Noisy(), 3, sampler=order)):
            fit(run, model, optimizer, batch, tick)
        shift = torch.rand(()) + rng.random()
        run.log(shift=shift)
        for x, y in run.steps(DataLoader(Noisy(4), 2, shuffle=True)):
            fit(run, model, optimizer, (x + shift, y), tick)


def own_epochs(run, tick, workers):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    run.restore(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in range(3):
        model.train()
        for batch in run.steps(DataLoader(Noisy(6), 3, shuffle=True)):
            fit(run, model, optimizer, batch, tick)
        scheduler.step()
        run.save(val=validate(model))


def accumulating(run, tick, workers):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=7)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=2)
    run.restore(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)
    loader = DataLoader(Noisy(10), 2, shuffle=True, num_workers=workers)
    for batches in run.steps(loader, until=7, accumulate=2):
        for x, y in batches:
            with torch.autocast("cpu", torch.bfloat16):
                loss = (model(x) - y).square().mean()
            scaler.scale(loss).backward()
        tick()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        run.log(loss=loss, batches=len(batches), scale=scaler.get_scale())


def train(
    path,
    training=classic,
    *,
    workers=0,
    stop_at=None,
    how=signal.SIGTERM,
    changes=False,
    settings=None,
    **hparams,
):
    def tick():
        if run.step == stop_at:
            if how == signal.SIGKILL:
                run.metrics()  # So that the kill leaves rows which a resume must take back.
            signal_own_group(how)

    hparams["runmgr"] = {"save_every": 2, **(settings or {})}
    with Run(path, hparams, allow_changes=changes) as run:
        training(run, tick, workers)


def experiment(name="tiny", training="classic", settings="{save_every: 2}", extra=""):
    """The same trainings, for the command line. $STOP_AT and $HOLD_AT interrupt them."""
    write(f"experiments/{name}.yaml", f"lr: 1e-2\nepochs: 3\nrunmgr: {settings}\n{extra}")
    write(
        f"experiments/{name}.py",
        f"""
        import os, signal, time
        from tests import trainings

        def main(run):
            def tick():
                if run.step == int(os.environ.get("STOP_AT", 0)):
                    signal.raise_signal(int(os.environ.get("HOW", signal.SIGTERM)))
                if run.step >= int(os.environ.get("HOLD_AT", 10**9)):
                    print("holding", flush=True)
                    open("holding", "w").close()
                    time.sleep(0.3)
                if run.hparams.get("fail"):
                    raise ZeroDivisionError("in the user's code")

            trainings.{training}(run, tick, 0)
        """,
    )
