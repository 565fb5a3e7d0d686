"""Values that are used again after the resume: each alone, and all of them in one program.

Equal values are not enough here. Each use goes through what they share, or how they were built.
"""

import copy
import enum
import functools
import io
import random
import re
import tempfile
import threading

import numpy as np
import pytest
import torch
from torch import nn

from tests.state.resuming import beside_plain, each, resumes_exactly
from tests.stops import attempt, attempts, learn, parts


class Activation(enum.Enum):
    RELU, TANH = nn.ReLU, nn.Tanh


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x


class Secretive:
    """As the `f` of what `np.load` returns for an archive."""

    def __getattribute__(self, name):
        raise AttributeError(name)


class Counted:
    calls: int = 0

    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, step: int) -> int:
        self.calls += self.__wrapped__(step)
        return self.calls * len(Counted.__annotations__)


def doubled(step: int) -> int:
    return 2 * step


def mapped():
    return np.memmap(tempfile.TemporaryFile(), "f4", "w+", shape=(9, 2))


def with_view(make, view):
    return lambda: (whole := make(), view(whole))


def view_first(make, view):
    return lambda: (view(whole := make()), whole)


def written(writer, reader):
    def use(pair, step):
        pair[writer][...] += step
        return pair[reader].tolist()

    return use


def flattened():
    vector = nn.utils.parameters_to_vector((layer := nn.Linear(2, 2)).parameters()).detach()
    nn.utils.vector_to_parameters(vector, layer.parameters())
    return layer, vector


def masks(array, step):
    array[step], array[step - 1], array.fill_value = np.ma.masked, step, step
    return array.filled().tolist()


def records(array, step):
    array.b[step] += step
    return array.tolist()


def in_double(layer, step):
    layer.double() if step == 3 else None
    return layer.weight.detach().div_(3).tolist()


def counts(local, step):
    local.count = getattr(local, "count", 0) + step
    return local.count


def ensemble():
    weights, _ = torch.func.stack_module_state(layers := [nn.Linear(2, 2), nn.Linear(2, 2)])
    return copy.deepcopy(layers[0]).to("meta"), weights


def first_member(pair, step):
    weights = {name: stacked[0] for name, stacked in pair[1].items()}
    return torch.func.functional_call(pair[0], weights, torch.rand(2)).tolist()


def lazily(layer, step):
    return step > 2 and layer(torch.rand(3, 2)).tolist()


def fields(pair, step):
    pair[0][step] = step, step
    return pair[1].tolist()


# How each is made, and what a step does with it.
KINDS = {
    "a memory map": (mapped, lambda array, step: array[step].tolist()),
    "a masked array": (lambda: np.ma.zeros(9), masks),
    "a record array": (lambda: np.rec.fromarrays([range(9), range(9)], names="a,b"), records),
    "a reversed view": (with_view(lambda: np.arange(4.0), lambda a: a[::-1]), written(0, 1)),
    "an array's bits": (with_view(lambda: np.ones(4, "f4"), lambda a: a.view("i4")), written(0, 1)),
    "a real part": (with_view(lambda: np.ones(4, complex), lambda a: a[1:].real), written(1, 0)),
    "a field": (with_view(lambda: np.zeros(9, "i1,f4"), lambda a: a["f1"]), fields),
    "other bits": (
        with_view(lambda: torch.ones(4), lambda a: a.view(torch.int)),
        written(0, 1),
    ),
    "pairs": (with_view(lambda: torch.ones(4) * 1j, torch.view_as_real), written(1, 0)),
    "a complex twin": (with_view(lambda: np.ones(4, complex), torch.from_numpy), written(1, 0)),
    "a twin first": (view_first(lambda: np.ones(4), torch.from_numpy), written(1, 0)),
    "a row first": (view_first(lambda: torch.ones(3, 2), lambda a: a[1].detach()), written(1, 0)),
    "one address": (lambda: [(a := torch.ones(3, 2))[0].detach(), a, a], written(1, 2)),
    "a flat vector": (flattened, lambda pair, _: (pair[1].add_(1), pair[0].bias)[1].tolist()),
    "another dtype": (lambda: nn.Linear(2, 2), in_double),
    "a lazy layer": (lambda: nn.LazyLinear(2), lazily),
    "lazy buffers": (nn.LazyBatchNorm1d, lazily),
    "a model on meta": (ensemble, first_member),
    "an enum of classes": (list, lambda seen, step: str(seen.append(Activation.TANH) or seen)),
    "a class's method": (lambda: Spike.apply, lambda spike, _: spike(torch.rand(1)).item()),
    "a generator's method": (lambda: np.random.default_rng(1).normal, lambda normal, _: normal()),
    "NumPy's generator": (
        lambda: np.random.mtrand._rand,
        lambda own, _: own.rand() - np.random.rand(),
    ),
    "torch's own": (lambda: torch.default_generator, lambda own, _: own is torch.default_generator),
    "a method of Python's": (lambda: random.choice, lambda choose, _: choose(range(10**6))),
    "a buffer": (lambda: nn.Buffer(torch.ones(2)), lambda buffer, _: buffer.add_(1).tolist()),
    "an annotated wrapper": (lambda: Counted(doubled), lambda counted, step: counted(step)),
    "a secretive object": (Secretive, lambda value, _: type(value).__name__),
    "a text stream": (io.StringIO, lambda stream, step: (stream.write("a"), stream.getvalue())),
    "lines": (
        lambda: io.StringIO("a\r\nb\nc\rd\ne", None),
        lambda text, _: text.readline(),
    ),
    "a thread's locals": (threading.local, counts),
}
WHEN = "in the set-up", "in a step", "in each epoch"


def using(names, when):
    def make():
        return {name: KINDS[name][0]() for name in names}

    def training(run, tick):
        held, seen, last = make() if when == "in the set-up" else None, [], torch.zeros(1)
        batches, model, optimizer = parts()
        for _ in run.epochs(2):
            held = make() if when == "in each epoch" else held
            for step in run.steps([1, 2, 3, 4]):
                held, last = held or make(), last + learn(model, optimizer, batches.dataset[:3])
                seen += [KINDS[name][1](held[name], step) for name in names]
                tick()
        return seen

    return training


@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("names", [*([name] for name in KINDS), [*KINDS]], ids=[*KINDS, "all"])
def test_it_goes_on_as_under_plain_python(names, when):
    found, expected = beside_plain(using(names, when), places=(1, 2, 2))
    assert found == expected


def a_row_of_a_memory_map(run, tick):
    whole, row, twin = mapped(), np.zeros(2), torch.zeros(2)
    for step in run.steps(until=5):
        row += step
        twin += 1
        row, twin = whole[step], torch.from_numpy(whole[step + 1])
        tick()
    return np.array(whole)


def a_record_of_the_set_up(run, tick):
    record = np.zeros(3, "i4,f4")[1]
    for step in run.steps(until=4):
        record["f0"] += step
        tick()
    return record.item()


def a_lazy_model_for_each_fold(run, tick):
    outputs = []
    for _ in run.epochs(2):
        model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
        optimizer = torch.optim.Adam(model.parameters())
        for _ in run.steps(range(3)):
            outputs.append((output := model(torch.rand(4, 3))).tolist())
            output[0].sum().backward()
            optimizer.step()
            tick()
    return outputs


def a_teacher_that_becomes_double(run, tick):
    teacher, seen = nn.Linear(2, 2), []
    for step in run.steps(until=6):
        seen.append(in_double(teacher, step) if step > 2 else None)
        tick()
    return seen


def torchscript_that_no_optimizer_trains(run, tick):
    norm = torch.jit.script(nn.BatchNorm1d(2))
    average = torch.jit.trace(nn.Linear(2, 2), torch.rand(1, 2))
    for _ in run.steps(until=4):
        norm(torch.rand(3, 2))
        average.weight.data.lerp_(torch.rand(2, 2), 0.5)
        tick()
    return norm.running_mean, average.weight.detach()


def torchscript_that_an_epoch_puts_into_a_dict(run, tick):
    means = []
    for _ in run.epochs(2):
        held = {"norm": torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))}
        for _ in run.steps(range(3)):
            held["norm"](torch.rand(3, 2))
            tick()
        means.append(next(held["norm"].buffers()))
    return means


def named_views(run, tick):
    (layer, vector), values = flattened(), torch.ones(3)
    run.restore(layer=layer, state=(state := [vector, values, values.view(torch.int)]))
    for _ in run.steps(until=4):
        state[0] += 1
        state[1] += 1
        tick()
    return layer.weight.detach(), state[2]


def an_archive_under_a_name(run, tick):
    np.savez("data.npz", values=np.arange(9))
    run.restore(state=(state := {"data": np.load("data.npz"), "total": 0}))
    for step in run.steps(until=4):
        state["total"] += int(state["data"]["values"][step])
        tick()
    return state["total"]


@each(
    a_row_of_a_memory_map,
    a_record_of_the_set_up,
    a_lazy_model_for_each_fold,
    a_teacher_that_becomes_double,
    torchscript_that_no_optimizer_trains,
    torchscript_that_an_epoch_puts_into_a_dict,
    named_views,
    an_archive_under_a_name,
)
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_it_resumes_exactly(training):
    resumes_exactly(training)


def test_the_method_of_an_object_that_cannot_be_looked_into_is_not_exact():
    def training(run, tick):
        for _ in run.epochs(1):
            words = re.finditer("[a-z]", "a b c")
            for _ in run.steps(range(3)):
                next(words)
                tick()

    assert "cannot look into words" in attempt(training, stop_at=1).said
    attempt(training)
    assert attempts()[-1].verdict == "unchecked"
