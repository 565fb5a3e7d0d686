"""A value comes back with its class, attributes and layout, or the resume says that it cannot."""

import collections
import enum
import functools
import operator
import random
import re
import sys
import time
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import MappingProxyType, ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from runmgr import Run
from runmgr.objects.compare import fingerprint
from tests.state.resuming import plainly
from tests.stops import attempt, digest, learn, parts
from tests.support import files_in, out_of_sight

HOLDERS = "a variable", "a long list", "a named dict", "the set-up", "a dict named in the set-up"


class Boxes(torch.Tensor):
    pass


class Scaled(nn.Parameter):
    pass


class Series(np.ndarray):
    pass


class Dice(random.Random):
    pass


class Stream(np.random.Generator):
    pass


class Blob(bytes):
    pass


class Buffer(bytearray):
    pass


class Cache(collections.UserDict):
    pass


class Pair(collections.namedtuple("Pair", "left right")):
    pass


class Rate(float):
    """As ruamel.yaml and tomlkit load a number."""

    def __new__(cls, value, width=None):
        (made := super().__new__(cls, value)).width = width
        return made


class Word(str):
    pass


class Index(int):
    pass


class Row(tuple):
    pass


def noted(value):
    value.note = [1.5]
    return value


def hooked(tensor):
    tensor.register_hook(double)
    return tensor


def double(grad):
    return 2 * grad


def spawned(generator):
    generator.spawn(2)
    return generator


def array():
    return np.arange(48, dtype="f4").reshape(2, 4, 6)


def tensor():
    return torch.arange(48.0).reshape(2, 4, 2, 3).clone()


def same(value):
    return value


def layout(shape, strides, size):
    """All that a kernel goes by: the order of the sides, their directions, and where gaps are."""
    sides = sorted((abs(by), side) for side, by in enumerate(strides) if by and shape[side] > 1)
    ends = [size, *(by * shape[side] for by, side in sides)]
    gaps = [(side, by != end) for (by, side), end in zip(sides, ends, strict=False)]
    is_dense = all(strides) and not any(gap for _, gap in gaps)
    signs = [np.sign(by).item() for by, length in zip(strides, shape, strict=True) if length > 1]
    return gaps, signs, is_dense and size == 1 and list(strides)


def describe(value):
    """It uses nothing of runmgr's."""
    match value:
        case torch.Tensor():
            hooks = [hook.__name__ for hook in (value._backward_hooks or {}).values()]
            own = value.tolist(), value.requires_grad, layout(value.shape, value.stride(), 1), hooks
        case np.ndarray():
            own = value.tolist(), layout(value.shape, value.strides, value.itemsize)
        case random.Random():
            own = hash(value.getstate()[1])
        case np.random.Generator():
            own = value.bit_generator.state, value.bit_generator.seed_seq.state
        case np.random.BitGenerator():
            own = value.state
        case collections.defaultdict():
            own = describe(dict(value)), value.default_factory and value.default_factory()
        case dict():
            own = [(key, describe(item)) for key, item in value.items()]
        case list() | tuple():
            own = list(map(describe, value))
        case int():
            own = hex(value)
        case type() | np.ufunc():
            return repr(value)
        case _ if type(value).__repr__ is object.__repr__ or isinstance(value, functools.partial):
            own = None
        case _:
            own = repr(value)
    attributes = getattr(value, "__dict__", {})
    return type(value).__name__, own, [(k, describe(attributes[k])) for k in sorted(attributes)]


# How each is made, and what training then does to it.
VALUES = {
    "a Fortran array": (lambda: np.asfortranarray(array()), same),
    "a transposed array": (lambda: array().transpose(1, 2, 0), same),
    "a reversed array": (lambda: array()[:, ::-1], same),
    "every third column": (lambda: array()[..., ::3], same),
    "a broadcast array": (lambda: np.broadcast_to(array()[0], (3, 4, 6)), same),
    "a channels-last tensor": (lambda: tensor().to(memory_format=torch.channels_last), same),
    "one channel, last": (
        lambda: tensor()[:, :1].clone(memory_format=torch.channels_last),
        same,
    ),
    "a column of a tensor": (lambda: tensor().view(8, 6)[:, 1].detach(), same),
    "a crop": (lambda: tensor()[..., 1:].detach(), same),
    "an expanded tensor": (lambda: torch.arange(3.0).expand(4, 3).detach(), same),
    "a transposed parameter": (lambda: nn.Parameter(torch.ones(3, 2).t()), same),
    "a tensor with a note": (tensor, noted),
    "a parameter with a note": (lambda: nn.Parameter(tensor()), noted),
    "a parameter with a hook": (lambda: nn.Parameter(tensor()), hooked),
    "a tensor's subclass": (lambda: tensor().as_subclass(Boxes), noted),
    "a parameter's subclass": (lambda: Scaled(tensor()), noted),
    "an array's subclass": (lambda: array().view(Series), noted),
    "a record array": (lambda: np.rec.array([(1, 2.0)], "i4,f8"), same),
    "a state dict": (lambda: nn.Linear(1, 1).state_dict(), same),
    "a generator's subclass": (lambda: Dice(1), noted),
    "a generator that has spawned": (lambda: np.random.default_rng(5), spawned),
    "a namedtuple with a note": (lambda: noted(Pair(1, 2.0)), same),
    "a namedtuple that gets a note": (lambda: Pair(1, 2.0), noted),
    "a tuple's subclass": (lambda: Row([1, [2]]), noted),
    "a float's subclass": (lambda: Rate(0.5, 3), noted),
    "an integer's subclass": (lambda: Index(7), noted),
    "a text's subclass": (lambda: {Word("key"): Word("a")}, same),
    "a subclass of bytes": (lambda: Blob(b"ab"), noted),
    "torch's version": (lambda: torch.__version__, same),
    "an OrderedDict with a note": (lambda: collections.OrderedDict(a=1), noted),
    "a Counter with a note": (lambda: collections.Counter("aab"), noted),
    "a generator with a note": (lambda: random.Random(1), noted),
    "a defaultdict with a lambda": (lambda: collections.defaultdict(lambda: 0.5, a=1), same),
    "a ChainMap": (lambda: collections.ChainMap({"a": 1}, {"a": 2}), same),
    "a mapping of the user's": (lambda: Cache(a=1), noted),
    "pure paths": (lambda: (PurePosixPath("a/b"), PureWindowsPath("c:/d"), Path("e")), same),
    "pandas' times": (lambda: (pd.Timestamp(1234567891, unit="ns"), pd.Timedelta(7)), same),
    "what topk returns": (lambda: torch.arange(4.0).topk(2), same),
    "a time of the calendar": (lambda: time.gmtime(1e9), same),
    "a number of 5,000 digits": (lambda: 7**6000, same),
}
# Only objects, and not named containers, may hold these.
CODE = {
    "a ufunc": (lambda: np.sin, lambda _: np.cos),
    "a NumPy type": (lambda: np.float32, lambda _: np.int8),
    "a memory format": (lambda: torch.contiguous_format, lambda _: torch.channels_last),
    "a pattern": (lambda: re.compile("a"), lambda _: re.compile("b", re.IGNORECASE)),
    "a key": (lambda: operator.itemgetter(0), lambda _: operator.itemgetter(1, "a")),
    "a partial with a note": (lambda: functools.partial(double), noted),
    "a dict's view": (lambda: None, lambda _: collections.OrderedDict(a=1).items()),
    "another proxy": (lambda: MappingProxyType({"a": 1}), lambda _: MappingProxyType({"a": 2})),
}
LOST = {
    "a bit generator": (lambda: None, lambda _: np.random.PCG64(3)),
    "a subclass of NumPy's generator": (lambda: None, lambda _: Stream(np.random.PCG64(3))),
    "a subclass of bytearray": (lambda: None, lambda _: Buffer(b"ab")),
    "other limits": (lambda: torch.finfo(torch.half), lambda _: torch.finfo(torch.double)),
    "another attribute": (lambda: operator.attrgetter("a"), lambda _: operator.attrgetter("b")),
}


def training_with(holder, make, change):
    def training(run, tick):
        torch.manual_seed(0)
        held = make() if holder == "the set-up" else None
        state = {"held": make() if holder == "a dict named in the set-up" else None}
        run.restore(state=state)
        batches, model, optimizer = parts()  # Whose state is stored beside it.
        for step in run.steps(until=5):
            learn(model, optimizer, batches.dataset[:3])
            if step == 1 and holder == "a long list":
                held = [change(make()) for _ in range(1001)]
            elif step == 1 and "named" in holder:
                state["held"] = change(state["held"] if "set-up" in holder else make())
            elif step == 1:
                held = change(held if "set-up" in holder else make())
            tick()
        return repr(describe([held[::500] if holder == "a long list" else held, state]))

    return training


def twice_resumed(training):
    """Whether it ends as under plain loops, and what was said."""
    expected, _ = plainly(training)
    outcomes = [attempt(training, stop_at=stop, background_save=False) for stop in (2, 1, None)]
    return outcomes[-1].result == (digest(expected), []), "".join(each.said for each in outcomes)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("name", VALUES)
def test_it_comes_back_as_it_was(name, holder):
    assert twice_resumed(training_with(holder, *VALUES[name])) == (True, "")


@pytest.mark.parametrize("holder", ["a variable", "a long list", "the set-up"])
@pytest.mark.parametrize("name", CODE)
def test_a_librarys_constant_comes_back(name, holder):
    assert twice_resumed(training_with(holder, *CODE[name])) == (True, "")


@pytest.mark.parametrize("holder", ["a variable", "a long list", "the set-up"])
@pytest.mark.parametrize("name", LOST)
def test_what_cannot_be_made_again_stops_the_resume(name, holder):
    is_same, said = twice_resumed(training_with(holder, *LOST[name]))
    assert not is_same and "cannot be put back as it was:\n  held" in said


@pytest.mark.parametrize("count", [3, 1200])
@pytest.mark.parametrize("is_named", [False, True])
def test_the_id_of_an_object_is_that_of_the_same_object_again(count, is_named):
    earlier = out_of_sight()  # Kept alive, so that the next attempt has other addresses.
    earlier.rows = []

    def training(run, tick):
        rows, state = [torch.zeros(1) for _ in range(count)], {}
        earlier.rows.append(rows)
        run.restore(**{"state": state} if is_named else {})
        for step in run.steps(until=5):
            if step == 1:
                state |= {"keys": {id(row): 0 for row in rows}, "set": set(map(id, rows))}
                state |= {"pairs": {(id(row), 0): 0 for row in rows}, "list": [*map(id, rows)]}
            tick()
        ids = [*map(id, rows)]
        pairs = [key for key, _ in state["pairs"]]
        return [*state["keys"]] == pairs == state["list"] == ids, state["set"] == set(ids)

    assert twice_resumed(training) == (True, "")


@pytest.mark.parametrize("is_named", [False, True])
def test_weights_keep_the_layout_that_training_gave_them(is_named):
    def training(run, tick):
        model, loose = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Linear(3, 3)), torch.ones(3, 3)
        model.register_buffer("mask", torch.ones(2, 2))
        optimizer = torch.optim.SGD(model.parameters())
        run.restore(**{"model": model, "optimizer": optimizer, "loose": loose} if is_named else {})
        for step in run.steps(until=5):
            if step == 1:
                model[0].to(memory_format=torch.channels_last)
                model[1].weight.data = torch.linalg.qr(model[1].weight.data).Q
                model.mask, loose.data = torch.arange(2.0).expand(2, 2), loose.data.t()
                model.append(nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last))
            tick()
        return repr(describe([*model.parameters(), model.mask, loose]))

    assert twice_resumed(training) == (True, "")


def a_member():
    return enum.Enum("Phase", "warm hot").hot


CARRIERS = {
    "an enum's member": a_member,
    "a decorated function": lambda: torch.no_grad()(lambda: None),
    "a compiled function": lambda: torch.compile(lambda: None, backend="eager"),
    "a cached function": lambda: functools.lru_cache(lambda: None),
    "a module without a file": lambda: ModuleType("config"),
    "a frozenset's subclass": type("Labels", (frozenset,), {}),
}


@pytest.mark.parametrize("make", CARRIERS.values(), ids=CARRIERS)
def test_an_attribute_that_training_gives_to_something_of_the_set_up(make):
    def training(run, tick):
        held = make()
        held.seen = []
        for step in run.steps(until=5):
            held.total = getattr(held, "total", 0) + step
            held.seen.append(held.total)
            tick()
        return held.seen

    assert twice_resumed(training) == (True, "")


@pytest.mark.parametrize("is_named", [False, True])
def test_a_rate_of_a_floats_subclass_is_kept_and_can_be_changed(is_named):
    def training(run, tick):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), Rate(run.hparams["lr"], 4))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, Rate(0.5, 3))
        run.restore(**{"model": model, "sgd": optimizer, "schedule": schedule} if is_named else {})
        for _ in run.steps(until=4):
            optimizer.step()
            schedule.step()
            tick()
        return optimizer.param_groups[0]["lr"], describe(schedule.gamma)

    attempt(training, stop_at=1, hparams={"lr": 1.0})
    assert attempt(training, stop_at=2, hparams={"lr": 1.0}).said == ""
    result = attempt(training, hparams={"lr": 2.0}).result
    assert result == (digest((0.5, describe(Rate(0.5, 3)))), [])


def test_what_is_one_object_in_plain_python_is_one_again():
    def training(run, tick):
        for step in run.steps(until=5):
            if step == 1:
                scaled = alias = functools.partial(dict, scale=0)
                mode = "evaluation"
            scaled.keywords["scale"] += 1
            tick()
        return alias(), mode is sys.intern("evaluation")

    assert twice_resumed(training) == (True, "")


def test_a_credential_of_a_texts_subclass_is_not_written():
    def training(run, tick):
        held = None
        for _ in run.steps(until=2):
            held = {"api_key": Word("0123456789" * 3)}
            tick()
        return held

    attempt(training, stop_at=1)
    stored = b"".join(files_in("run").values())
    assert b"api_key" in stored and b"0123456789" not in stored


def test_a_layout_that_the_set_up_has_gained_stays():
    def training(run, tick):
        model = nn.Conv2d(2, 3, 2)
        run.restore(model=model)
        model.to(memory_format=torch.channels_last if run.step else torch.contiguous_format)
        for _ in run.steps(until=3):
            tick()
        assert model.weight.is_contiguous(memory_format=torch.channels_last)

    attempt(training, stop_at=1)
    assert attempt(training).result == (digest(None), [])


def test_a_view_into_a_new_fortran_array_is_a_view_again():
    def training(run, tick):
        whole = row = None
        for step in run.steps(until=5):
            if step == 1:
                row = (whole := array().transpose(1, 2, 0).copy("K"))[1]
            row += 1
            tick()
        return whole.tolist()

    assert twice_resumed(training) == (True, "")


def test_a_config_of_a_library_that_training_puts_into_a_named_dict():
    def training(run, tick):
        run.restore(state=(state := {}))
        for step in run.steps(until=5):
            if step == 1:
                state["config"] = OmegaConf.create({"rate": 0.5, "inner": {"twice": "${rate}"}})
            tick()
        return state["config"].inner.twice

    assert twice_resumed(training) == (True, "")


@pytest.mark.parametrize("layers", [2, 600])
def test_the_ids_of_a_model_that_is_built_in_each_epoch(layers):
    earlier = out_of_sight()
    earlier.models = []

    def training(run, tick):
        for _ in run.epochs(2):
            model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(layers)))
            rates = {id(each): index for index, each in enumerate(model.parameters())}
            earlier.models.append(model)
            for _ in run.steps([0, 1, 2]):
                total = sum(rates.get(id(each), -1) for each in model.parameters())
                tick()
        return total

    assert twice_resumed(training) == (True, "")


def test_a_masked_array_of_the_set_up():
    def training(run, tick):
        scores = np.ma.array(np.zeros(6), mask=True)
        for step in run.steps(until=5):
            scores[step], scores[step - 2] = step, np.ma.masked
            tick()
        return scores.data.tolist(), scores.mask.tolist()

    assert twice_resumed(training) == (True, "")


def test_a_changed_hyperparameter_reaches_a_value_that_has_attributes():
    def training(run, tick):
        table = collections.OrderedDict(rate=run.hparams["rate"], seen=0)
        table.limit = run.hparams["limit"]
        run.restore(state={"table": table})
        for _ in run.steps(until=3):
            table["seen"] += 1
            tick()
        return dict(table), table.limit

    attempt(training, stop_at=1, hparams={"rate": 0.5, "limit": 7})
    result, said, _ = attempt(training, hparams={"rate": 0.25, "limit": 9})
    assert (result, said) == ((digest(({"rate": 0.25, "seen": 3}, 9)), []), "")
    assert Run("run").latest().load("state") == {"table": {"rate": 0.25, "seen": 3}}


def test_a_fingerprint_tells_the_order_of_the_sides_but_not_the_gaps():
    plain = torch.arange(24.0).reshape(1, 2, 3, 4)
    assert fingerprint(plain) != fingerprint(plain.contiguous(memory_format=torch.channels_last))
    assert fingerprint(plain.numpy()) != fingerprint(np.asfortranarray(plain.numpy()))
    assert fingerprint(plain[..., ::2]) == fingerprint(plain[..., ::2].contiguous())
