"""Objects whose own `state_dict` or loader does not give back what they held."""

import copy
import ctypes
import multiprocessing
import random
from collections import deque

import pytest
import torch
from tokenizers import Tokenizer, models
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from runmgr import Run
from tests.state.resuming import attempt, each, resumes_exactly

either_way = pytest.mark.parametrize("is_named", [True, False], ids=["named", "unnamed"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.register_buffer("constant", torch.randn(3))

    def forward(self, x):
        return self.norm(self.layer(x)).sin() + self.norm.running_mean.clone() * self.constant


def held(model):
    return [each.detach().clone() for each in (*model.parameters(), *model.buffers())]


def trains(is_named, module=Net, optimizer=Adam, schedule=lr_scheduler.ExponentialLR):
    def training(run, tick):
        model = module()
        learner = optimizer(model.parameters(), lr=0.01)
        scheduler = schedule(learner, 0.9)
        if is_named:
            run.restore(model=model, learner=learner, scheduler=scheduler)
        for _ in run.epochs(2):
            for _ in run.steps(range(2)):
                model(torch.randn(4, 3)).square().sum().backward()
                learner.step()
                learner.zero_grad()
                scheduler.step()
                tick()
        return held(model)

    return training


class OnlyTrained(Net):
    """As adapters are saved. It has an average, and a buffer that each step replaces."""

    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.layer).requires_grad_(False)

    def forward(self, x):
        self.average.weight.data.lerp_(self.layer.weight.data, 0.5)
        self.constant = self.constant * 0.9
        return super().forward(self.average(x))

    def state_dict(self):
        return {key: p.detach().clone() for key, p in self.named_parameters() if p.requires_grad}


class Halved(Net):
    def state_dict(self):
        return {key: value.half() for key, value in super().state_dict().items()}


class Shifted(Net):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        state["constant"] = self.constant + 100

    def _load_from_state_dict(self, state, *rest):
        self.constant.copy_(state["constant"] - 100)


class Recalibrated(Net):
    def load_state_dict(self, *arguments, **options):
        super().load_state_dict(*arguments, **options)
        self.norm.reset_running_stats()


class Counting(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls

    def get_extra_state(self):
        return "version 1"

    def set_extra_state(self, state):
        self.calls = 0


def hooked():
    model = Net()
    model._register_state_dict_hook(lambda _, state, *rest: state.__delitem__("layer.bias"))
    return model


def patched():
    model = Net()
    model.state_dict = lambda **_: {"adapter.weight": model.layer.weight}
    return model


@either_way
@pytest.mark.parametrize(
    "module", [OnlyTrained, Halved, Shifted, Recalibrated, Counting, hooked, patched]
)
def test_a_module_comes_back_as_it_was(is_named, module):
    resumes_exactly(trains(is_named, module=module))


def test_what_a_module_leaves_out_takes_no_room_unless_training_changes_it():
    def large():
        model = OnlyTrained()
        model.base = nn.Linear(1000, 1000).requires_grad_(False)
        return model

    attempt(trains(True, module=large))
    checkpoint = Run("run").latest()
    assert sum(each.stat().st_size for each in checkpoint.path.iterdir()) < 100_000
    assert list(checkpoint.load("model")) == [
        "layer.weight",
        "layer.bias",
        "norm.weight",
        "norm.bias",
    ]


class CountsInIntegers(Adam):
    """Adam's `__setstate__` would make a tensor of its count, which rounds in another way."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            count = self.state[p]["step"] = self.state[p].get("step", 0) + 1
            p -= 1e-4 * p.grad / (1 - 0.999**count)


class Compressing(Adam):
    def state_dict(self):
        whole = super().state_dict()
        states = whole["state"].items()
        return whole | {"state": {k: {n: v.half() for n, v in e.items()} for k, e in states}}


class OnlyRate(Adam):
    def state_dict(self):
        return {"lr": self.param_groups[0]["lr"]}

    def load_state_dict(self, state):
        self.param_groups[0]["lr"] = state["lr"]


class Forgetting(Adam):
    skips = False

    def load_state_dict(self, state):
        rate = self.param_groups[0]["lr"]
        super().load_state_dict(state)
        self.param_groups[0]["lr"], self.skips = rate, True
        for own in self.state.values():
            own["exp_avg"].zero_()

    def step(self):
        self.skips or super().step()
        self.skips = False


class Wrapping(torch.optim.Optimizer):
    """It has only some of the attributes that torch's constructor makes."""

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)

    def __init__(self, parameters, lr):
        self.inner = Adam(parameters, lr)
        self.defaults = self.inner.defaults
        self._optimizer_step_pre_hooks = self.inner._optimizer_step_pre_hooks.copy()

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@either_way
@pytest.mark.parametrize(
    "optimizer", [CountsInIntegers, Compressing, OnlyRate, Forgetting, Wrapping]
)
def test_an_optimizer_comes_back_as_it_was(is_named, optimizer):
    resumes_exactly(trains(is_named, optimizer=optimizer))


@pytest.mark.parametrize("optimizer", [Compressing, Forgetting])
def test_such_an_optimizer_takes_a_changed_rate(optimizer):
    def training(run, tick):
        model = Net()
        learner = optimizer(model.parameters(), lr=run.hparams.lr)
        for _ in run.steps(until=3):
            model(torch.randn(4, 3)).sum().backward()
            learner.step()
            learner.param_groups[0]["lr"] /= 2
            tick()
        return learner.param_groups[0]["lr"]

    attempt(training, stop=1, lr=1.0)
    assert attempt(training, lr=4.0) == 0.5


class Decay(lr_scheduler.ExponentialLR):
    def get_lr(self):
        return [0.01 / (1 + self.last_epoch)]


class Restarting(Decay):
    def load_state_dict(self, state):
        pass


class Stepping(Decay):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.step()


class Rounding(Decay):
    def state_dict(self):
        return {"last_epoch": self.last_epoch // 2 * 2}


class Drawing(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, factor):
        self.random, self.recent = random.Random(1), deque(maxlen=2)
        super().__init__(optimizer)

    def get_lr(self):
        self.recent.append(self.random.random())
        return [0.01 * sum(self.recent)]


@either_way
@pytest.mark.parametrize("schedule", [Restarting, Stepping, Rounding, Drawing])
def test_a_scheduler_comes_back_as_it_was(is_named, schedule):
    resumes_exactly(trains(is_named, schedule=schedule))


def test_what_runmgr_has_named_goes_without_a_name_once_its_state_cannot_be_stored():
    class Listed(lr_scheduler.ExponentialLR):
        def get_lr(self):
            if self.last_epoch == 1:
                self.rates = iter([0.1, 0.2, 0.3, 0.4])
            return [next(self.rates) if self.last_epoch else 0.01]

    resumes_exactly(trains(False, optimizer=SGD, schedule=Listed))


class Meter:
    def __init__(self):
        self.saved = self.forgotten = 0

    def __call__(self):
        self.saved, self.forgotten = self.saved + 1, self.forgotten + 2
        return self.saved, self.forgotten

    def state_dict(self):
        return {"saved": self.saved}

    def load_state_dict(self, state):
        self.saved = state["saved"]


class Vocabulary(Meter):
    def __init__(self):
        super().__init__()
        self.tokenizer = Tokenizer(models.BPE())

    def __call__(self):
        self.tokenizer.add_tokens([f"word{self.saved}"])
        return super().__call__(), self.tokenizer.get_vocab_size()

    def state_dict(self):
        return super().state_dict() | {"tokenizer": self.tokenizer.to_str()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.tokenizer = Tokenizer.from_str(state["tokenizer"])


def beside_something_written_in_c(run, tick):
    run.restore(words=(words := Vocabulary()))
    return [(words(), tick()) for _ in run.steps(until=4)]


def named_between_two_loops(run, tick):
    for _ in run.steps(range(1)):
        tick()
    run.restore(meter=(meter := Meter()))
    return [(meter(), tick()) for _ in run.steps(range(3))]


def of_a_library(run, tick):
    run.restore(scaler=(scaler := torch.amp.GradScaler("cpu")))
    for _ in run.steps(until=4):
        scaler.skipped = getattr(scaler, "skipped", 0) + 1
        tick()
    return scaler.skipped


def in_shared_memory(run, tick):
    epoch, levels = multiprocessing.Value("i"), multiprocessing.Array(ctypes.c_double, 2)
    for _ in run.steps(until=4):
        epoch.value += 1
        levels[1] += epoch.value / 2
        tick()
    return epoch.value, levels[:]


@each(beside_something_written_in_c, named_between_two_loops, of_a_library, in_shared_memory)
def test_what_another_objects_state_dict_leaves_out_comes_back(training):
    resumes_exactly(training)


class Stream(IterableDataset):
    def __init__(self):
        self.place = self.seen = self.level = 0
        self.notes = []

    def __iter__(self):
        while self.place < 3:
            self.place, self.seen = self.place + 1, self.seen + 1
            yield self.place + self.level
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("wrap", [lambda stream: stream, DataLoader], ids=["bare", "loader"])
@pytest.mark.parametrize("rise", [0, 10])
def test_what_a_streams_state_dict_leaves_out_comes_back(wrap, rise):
    def training(run, tick):
        data = wrap(stream := Stream())
        for _ in run.epochs(2):
            for batch in run.steps(data):
                stream.notes.append((int(batch), stream.seen))
                stream.level += rise
                tick()
        return stream.notes

    resumes_exactly(training)


class Buffered:
    def __init__(self):
        self.read, self.random, self.buffer = 0, random.Random(0), {}

    def __iter__(self):
        for _ in range(3):
            while len(self.buffer) < 3:
                self.read += 1
                self.buffer[self.read] = self.read
            yield self.buffer.pop(self.random.choice(list(self.buffer)))


class ForgetsItsBuffer(Buffered):
    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


class Shuffling:
    def __init__(self):
        self.random = random.Random(0)

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(self.random.sample(range(6), 6))


def torchdatas():
    return StatefulDataLoader(range(6), 2, sampler=Shuffling())


@pytest.mark.parametrize("make", [Buffered, ForgetsItsBuffer, torchdatas])
def test_data_goes_on_from_pass_to_pass_with_what_no_state_dict_holds(make):
    def training(run, tick):
        data, seen = make(), []
        for _ in run.epochs(3):
            for batch in run.steps(data):
                data.steps = getattr(data, "steps", 0) + 1
                seen.append((batch, data.steps))
                tick()
        return seen

    resumes_exactly(training)


class Levelled:
    level = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + self.level


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_named_loader_whose_dataset_training_has_changed_is_not_other_data(kind):
    def training(run, tick):
        run.restore(loader=(loader := kind(Levelled(), 2)))
        seen = []
        for _ in run.epochs(2):
            for batch in run.steps(loader):
                seen.append(batch)
                tick()
            loader.dataset.level += 10
        return seen

    resumes_exactly(training)
