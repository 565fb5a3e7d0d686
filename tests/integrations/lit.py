"""Small trainings for Lightning, and ways to stop them."""

import contextlib
import functools
import logging
import random
import signal
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset

from runmgr.integrations._lightning import place
from runmgr.integrations.lightning import Trainer
from runmgr.objects.compare import fingerprint
from tests.stops import Crash, attempts

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
# Lightning's advice on speed and style, which it gives without runmgr too.
ADVICE = (
    "does not have many workers",
    "persistent_workers=True",
    "`srun` command",
    "is deprecated",
    "smaller than the logging interval",
    "has no `__len__`",
    "defined a `validation_step` but",
    "no `validation_step`",
    "in eval mode at the start",
)


class Points(Dataset):
    def __init__(self, size=20, noise=0.1, seed=0):
        self.x = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if self.noise:
            x = x + self.noise * (torch.randn(3) + random.random() + np.random.rand())
        return x, (self.x[index].sum() > 0).long()


class Data(L.LightningDataModule):
    def __init__(self, size=20, workers=0, is_random=True):
        super().__init__()
        self.size, self.workers, self.is_random = size, workers, is_random

    def setup(self, stage):
        self.points = Points(self.size, noise=0.1 * self.is_random)

    def train_dataloader(self):
        return DataLoader(self.points, 4, shuffle=self.is_random, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(Points(8, noise=0, seed=1), 4)

    test_dataloader = val_dataloader


class Net(L.LightningModule):
    def __init__(self, lr=0.05, dropout=0.25):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(dropout))
        self.head = nn.Linear(6, 2)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.losses = []

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(scores := self(batch[0]), batch[1])
        self.accuracy(scores, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        if index == 0:
            self.log("first_loss", loss, reduce_fx="max")
        self.losses.append(loss)
        return loss

    def on_train_epoch_end(self):
        self.log("worst", torch.stack(self.losses).max(), sync_dist=True)
        self.losses.clear()

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        trained = [p for p in self.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=self.hparams.lr)
        # It lowers the rate after nearly every epoch, so a skipped call shows.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.8, 0, 0.9)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss_epoch"}]


class Ticks(L.Callback):
    """Calls `tick` in every training batch and at the end of every epoch."""

    def __init__(self, tick):
        self.on_train_batch_end = self.on_train_epoch_end = lambda *_: tick()


def fit(folder, tick=lambda: None, model=Net, data=Data, is_random=True, kind=Trainer, **options):
    L.seed_everything(3, verbose=False)
    callbacks = [*options.pop("callbacks", ()), Ticks(tick)]
    defaults = {"max_epochs": 2, "log_every_n_steps": 1, "logger": False, **QUIET}
    trainer = kind(default_root_dir=folder, callbacks=callbacks, **defaults | options)
    trainer.fit(model(dropout=0.25 * is_random), data(is_random=is_random))
    return trainer


def everything(folder, tick=lambda: None, workers=0, **options):
    """Shuffling, augmentation, dropout, accumulation, validation, and callbacks with state."""
    callbacks = [ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)]
    callbacks += [EarlyStopping("val_loss", patience=50)]
    options = {"accumulate_grad_batches": 2, "val_check_interval": 2, "logger": True} | options
    data = functools.partial(Data, 20 * options.get("devices", 1), workers)
    return fit(folder, tick, data=data, callbacks=callbacks, **options)


def weights(module):
    return fingerprint(dict(module.state_dict()))


def summary(trainer):
    """All that must be the same at the end, however the run was interrupted."""
    files = Path(getattr(trainer.checkpoint_callback, "dirpath", trainer.run.path))
    return {
        "weights": weights(trainer.lightning_module),
        "counts": [trainer.global_step, trainer.current_epoch],
        "rates": [group["lr"] for each in trainer.optimizers for group in each.param_groups],
        "metrics": trainer.run.metrics(),
        "latest": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "files": sorted(each.name for each in files.glob("*.ckpt")),
        "best": Path(getattr(trainer.checkpoint_callback, "best_model_path", "")).name,
    }


class Outcome(NamedTuple):
    result: Any  # None if it was stopped.
    said: list[str]
    ticks: int


def attempt(training, folder, stop_at=None, how=signal.SIGTERM, **options):
    """`training(folder, tick)` is stopped at that call of `tick`, by a signal or by `Crash`."""
    ticks, result = 0, None
    place._fitted.clear()  # As in a new process.

    def tick():
        nonlocal ticks
        ticks += 1
        if ticks == stop_at:
            if how is Crash:
                raise Crash
            signal.raise_signal(how)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with contextlib.suppress(Crash, SystemExit):
            result = summary(training(folder, Hidden(tick), **options))
    texts = [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
    return Outcome(result, [t for t in texts if not any(each in t for each in ADVICE)], ticks)


class Hidden(contextlib.ExitStack):
    """A function that the checks do not look into, since the test's counts are not state."""

    __module__ = "contextlib"

    def __init__(self, function):
        self._function = function

    def __call__(self):
        self._function()


def assert_exact(training, stops=None, hows=(signal.SIGTERM,), **options):
    """`stops` picks, from their number, the calls of `tick` to stop at. By default it is all."""
    unbroken = attempt(training, "unbroken", **options)
    assert unbroken.result and not unbroken.said, unbroken
    for stop in stops(unbroken.ticks) if stops else range(1, unbroken.ticks + 1):
        for index, how in enumerate(hows):
            first = attempt(training, folder := f"at{stop}-{index}", stop, how, **options)
            second = attempt(training, folder, **options)
            assert first.result is None, stop
            assert not first.said + second.said, (stop, first.said, second.said)
            for key, value in unbroken.result.items():
                assert second.result[key] == value, (stop, key, second.result[key], value)
            assert {each.verdict for each in attempts(folder)} <= {None, "exact"}
    return unbroken.result
