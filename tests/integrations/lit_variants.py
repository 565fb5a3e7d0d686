"""The ways in which people use Lightning. Each gives the arguments for `lit.fit`."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.integrations.lit import Data, Net, Points

VARIANTS = {}


def variant(function):
    VARIANTS[function.__name__] = function
    return function


@variant
def max_steps_in_mid_epoch():
    return {"max_steps": 7, "max_epochs": -1}


@variant
def max_steps_at_the_end_of_an_epoch():
    return {"max_steps": 6, "max_epochs": None, "accumulate_grad_batches": 2}


@variant
def early_stop_after_an_epoch():
    stopper = callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)
    return {"max_epochs": 9, "callbacks": [stopper]}


@variant
def early_stop_in_mid_epoch():
    stopper = callbacks.EarlyStopping("val_loss", min_delta=9, patience=2)
    return {"max_epochs": 9, "callbacks": [stopper], "val_check_interval": 2}


@variant
def validation_across_epochs_and_inside_an_accumulation():
    return {
        "check_val_every_n_epoch": None,
        "val_check_interval": 3,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
    }


@variant
def limited_batches_and_bfloat16():
    return {"limit_train_batches": 3, "accumulate_grad_batches": 2, "precision": "bf16-mixed"}


class Manual(Net):
    def __init__(self, dropout):
        super().__init__(dropout=dropout)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        first, second = self.optimizers()
        self.manual_backward(loss := super().training_step(batch, index))
        first.step()
        first.zero_grad()
        if index % 2:  # So gradients are alive between the steps.
            second.step()
            second.zero_grad()
            self.lr_schedulers().step()
        return loss

    def configure_optimizers(self):
        pair = [torch.optim.Adam(part.parameters(), 0.05) for part in (self.backbone, self.head)]
        return pair, [torch.optim.lr_scheduler.ExponentialLR(pair[1], 0.9)]


@variant
def manual_optimization():
    return {"model": Manual}


class Paired(Net):
    def training_step(self, batch, index):
        joined = [torch.cat(parts) for parts in zip(batch["long"], batch["short"], strict=True)]
        return super().training_step(joined, index)


class TwoLoaders(Data):
    def train_dataloader(self):
        short = DataLoader(Points(8, self.points.noise, 2), 4, shuffle=self.is_random)
        return {"long": super().train_dataloader(), "short": short}


@variant
def two_loaders_of_which_one_cycles():
    return {"model": Paired, "data": TwoLoaders}


class Shortest(TwoLoaders):
    def train_dataloader(self):
        return CombinedLoader(super().train_dataloader(), "min_size")


@variant
def the_shorter_of_two_loaders():
    return {"model": Paired, "data": Shortest, "max_epochs": 3}


class Stream(IterableDataset):
    def __init__(self, points):
        self.points = points

    def __iter__(self):
        return map(self.points.__getitem__, range(len(self.points)))


class Streamed(Data):
    def train_dataloader(self):
        return DataLoader(Stream(self.points), 4)


@variant
def stream_of_unknown_length():
    return {"data": Streamed, "accumulate_grad_batches": 2}


class Placed(Stream):
    place = 0

    def __iter__(self):
        while self.place < len(self.points):
            self.place += 1
            yield self.points[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class StreamedWithState(Data):
    def train_dataloader(self):
        return StatefulDataLoader(Placed(self.points), 4)


@variant
def stream_with_a_state():
    return {"data": StreamedWithState}


class Growing(Data):
    calls = 0

    def train_dataloader(self):
        self.calls += 1
        size = 4 + 4 * self.calls + 2 * self.trainer.current_epoch
        seed = int(torch.randint(99, ())) if self.is_random else 0
        return DataLoader(Points(size, self.points.noise, seed), 4, shuffle=self.is_random)


@variant
def loaders_made_anew_every_second_epoch():
    return {"data": Growing, "reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}


class Persistent(Data):
    def val_dataloader(self):
        return DataLoader(Points(8, 0, 1), 4, num_workers=1, persistent_workers=True)


@variant
def persistent_workers_for_validation():
    return {"data": Persistent, "num_sanity_val_steps": 0, "val_check_interval": 2}


class OneCycle(Net):
    def __init__(self, dropout):
        super().__init__(dropout=dropout)
        options = {"task": "multiclass", "num_classes": 2}
        both = [torchmetrics.Precision(**options), torchmetrics.Recall(**options)]
        self.scores = torchmetrics.MetricCollection(both)

    def training_step(self, batch, index):
        self.scores.update(batch[0][:, :2], batch[1])
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        return super().training_step(batch, index)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


@variant
def one_cycle_and_a_collection_of_metrics():
    return {"model": OneCycle, "logger": True, "callbacks": [callbacks.LearningRateMonitor()]}


@variant
def moving_average():
    if not hasattr(callbacks, "EMAWeightAveraging"):
        pytest.skip("Lightning 2.5 has none")
    return {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)]}


@variant
def stochastic_weight_averaging():
    averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2)
    return {"callbacks": [averaging], "max_epochs": 3, "limit_train_batches": 2}


@variant
def finetuning_and_growing_accumulation():
    both = [
        callbacks.BackboneFinetuning(1, train_bn=False),
        callbacks.GradientAccumulationScheduler({1: 2}),
    ]
    return {"callbacks": both, "max_epochs": 3, "limit_train_batches": 3}


class Meter:
    def __init__(self):
        self.total = 0.0


class WithMeter(Net):
    def __init__(self, dropout):
        super().__init__(dropout=dropout)
        self.meter, self.epochs = Meter(), 0

    def on_train_epoch_start(self):
        self.epochs += 1

    def on_train_batch_start(self, batch, index):
        return -1 if index == 3 else None

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.meter.total += loss.item()
        return loss * self.epochs / (1 + self.meter.total)


class Teacher(L.Callback):
    """It has state, and no `state_dict`."""

    def on_fit_start(self, trainer, module):
        self.steps = 0

    def on_train_start(self, trainer, module):
        self.head = copy.deepcopy(module.head)

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.gradient_clip_val = 0.01

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        self.steps += 1
        self.head.weight.lerp_(module.head.weight, 1 / self.steps)
        module.head.weight.lerp_(self.head.weight, 0.5)


@variant
def state_that_lightning_would_lose():
    return {"model": WithMeter, "callbacks": [Teacher()], "max_epochs": 3}


class Deferred(L.Callback):
    """It counts on being loaded before training starts."""

    loaded = None

    def on_fit_start(self, trainer, module):
        self.shift = torch.zeros(2) if self.loaded is None else self.loaded

    def on_train_batch_end(self, trainer, module, *_):
        self.shift = self.shift + 0.01
        module.head.bias.data += self.shift

    def state_dict(self):
        return {"shift": self.shift}

    def load_state_dict(self, state):
        self.loaded = state["shift"]


class Hooked(Net):
    def __init__(self, dropout):
        super().__init__(dropout=dropout)
        self.hidden = [nn.Linear(1, 1)]

    def training_step(self, batch, index):
        self.hidden[0].bias.data += 0.1
        return super().training_step(batch, index) * self.hidden[0].bias.item()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hidden"] = self.hidden[0].state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.hidden[0].load_state_dict(checkpoint["hidden"])


@variant
def the_hooks_for_checkpoints():
    return {"model": Hooked, "callbacks": [Deferred()], "enable_checkpointing": False}
