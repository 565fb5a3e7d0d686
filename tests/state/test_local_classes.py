"""Classes and functions that share a name come back as themselves, each with its own values."""

import abc
import collections
import copy
import dataclasses
import functools
import io
import itertools
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests import stops
from tests.adopting.beside_python import assert_same_bits, lay_out
from tests.state.resuming import each
from tests.state.test_libraries_globals import assert_as_plainly
from tests.support import cli, in_child, write


def a_class(weight):
    class Loss:
        def __call__(self):
            return weight

    return Loss


def an_instance(weight):
    return a_class(weight)()


def many_instances(weight):
    kinds = a_class(weight), a_class(2 * weight)
    found = [kinds[index % 2]() for index in range(1200)]
    return lambda: (found[4](), found[5](), type(found[4]) is kinds[0])


def a_class_as_a_value(weight):
    return functools.partial(lambda kind: kind()(), a_class(weight))


def all_kinds_of_members(weight):
    class Base(abc.ABC):
        @abc.abstractmethod
        def __call__(self):
            return weight

    class Loss(Base):
        __slots__ = ("twice",)
        calls = [weight]  # noqa: RUF012

        def __new__(cls):
            (made := super().__new__(cls)).twice = 2 * weight
            return made

        @property
        def thrice(self):
            return weight + self.twice

        @staticmethod
        def half():
            return weight / 2

        @classmethod
        def count(cls):
            cls.calls.append(0)
            return list(cls.calls)

        def __call__(self):
            return super().__call__(), Loss().thrice, self.half(), self.count(), Loss.only is self

    Loss.only = Loss()
    return Loss.only


def a_class_from_type(weight):
    return type("Loss", (), {f"at{weight}": 1, "__call__": lambda self: sorted(dir(self))[-2:]})()


def a_tensors_subclass(weight):
    class Scaled(torch.Tensor):
        def __call__(self):
            return weight

    return torch.ones(1).as_subclass(Scaled)


def an_autograd_function(weight):
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, grad):
            return -weight * grad

    def gradient(apply=Reversal.apply):
        apply(x := torch.ones((), requires_grad=True)).backward()
        return x.grad.item()

    return gradient


def called(layer):
    return lambda: layer(torch.ones(2)).tolist()


def a_parametrized_layer(weight):
    name = "weight" if weight < 1 else "bias"
    return called(parametrize.register_parametrization(nn.Linear(2, 2), name, nn.Tanh()))


def a_spectral_norm(weight):
    return called(parametrizations.spectral_norm(nn.Linear(2, 2)))


def a_default(weight):
    return lambda weight=weight: weight


def an_attribute_and_a_name(weight):
    def function():
        return None

    function.weight, function.__name__ = weight, f"top{weight}"
    return lambda: (function.weight, function.__name__)


def a_method_of_a_text(weight):
    return functools.partial(f"{weight} {{}}".format, 1)


def a_method_of_a_number(weight):
    return functools.partial(weight.__mul__, 3)


def a_text_stream(weight):
    return io.StringIO(str(weight)).getvalue


def a_factory(weight):
    found = collections.defaultdict(itertools.count(weight).__next__)
    return lambda: found[len(found)]


def a_factory_in_a_subclass(weight):
    class Vocabulary(collections.defaultdict):
        def __call__(self):
            return self[len(self)]

    return Vocabulary(itertools.count(weight).__next__)


def a_singleton(weight):
    class Once(type):
        made = {}  # noqa: RUF012

        def __call__(cls):
            return cls.made.setdefault(cls, super().__call__())

    class Counter(metaclass=Once):
        total = weight

        def add(self):
            self.total += 1
            return self.total

    return lambda: Counter().add()


class Item:
    pass


def a_weak_set(weight):
    seen, kept = weakref.WeakSet(), collections.deque(maxlen=2)

    def count():
        kept.append(Item())
        seen.add(kept[-1])
        return len(seen)

    return count


def a_dataclass(weight):
    @dataclasses.dataclass(frozen=True)
    class Stage:
        rate: float = weight
        seen: list = dataclasses.field(default_factory=list)

        def __call__(self):
            return repr(Stage()), self == Stage(), len(dataclasses.fields(self))

    return Stage()


def from_exec(weight):
    exec("def function(): return weight", space := {"weight": weight})
    return space["function"]


ANY = [
    *(an_instance, many_instances, a_class_as_a_value, all_kinds_of_members, a_class_from_type),
    *(a_tensors_subclass, an_autograd_function, a_parametrized_layer, a_spectral_norm, a_default),
    *(an_attribute_and_a_name, a_method_of_a_text, a_method_of_a_number, a_text_stream),
    *(a_factory, a_factory_in_a_subclass, a_singleton),
]


def replacing(make):
    """The set-up's is still in use, beside the one that takes its place."""

    def training(run, tick):
        first = latest = make(0.5)
        seen = []
        for step in run.steps(until=6):
            latest = make(2.0) if step == 1 else latest
            seen.append((first(), latest()))
            tick()
        return seen

    return training


@each(*ANY, a_dataclass, from_exec)
def test_one_that_replaces_the_set_ups(training):
    assert_as_plainly(replacing(training))


@each(*ANY)
def test_one_that_only_a_step_has_made(training):
    assert_as_plainly(replacing(lambda weight: training(weight) if weight > 1 else int))


@each(*ANY)
def test_one_for_each_epoch(training):
    def train(run, tick):
        made, seen = [], []
        for _ in run.epochs(3):
            latest = training(0.5 + len(made))
            made.append(latest)
            for _ in run.steps(range(2)):
                seen.append([each() for each in made])
                tick()
        return seen

    assert_as_plainly(train)


def test_a_weak_container_still_drops_what_dies():
    assert_as_plainly(replacing(lambda weight: a_weak_set(weight) if weight < 1 else int))


@pytest.mark.parametrize("is_named", [False, True])
def test_new_instances_of_the_set_ups_classes(is_named):
    def training(run, tick):
        kinds, state = [a_class(1), a_class(2)], {"made": []}
        run.restore(**{"state": state} if is_named else {})
        for step in run.steps(until=6):
            state["made"].append([*kinds, a_class(-step)][step % 3]())
            tick()
        return [(e(), type(e) in kinds) for e in state["made"]], [kind()() for kind in kinds]

    assert_as_plainly(training)


def test_restore_loads_many_instances_of_a_class_that_the_baseline_has_yet_to_meet():
    def training(run, tick):
        kind, state = a_class(1), {"made": []}
        run.restore(state=state)
        assert len(state["made"]) == 500 * run.step
        for _ in run.steps(until=6):
            state["made"] += [kind() for _ in range(500)]
            tick()
        return {type(each) is kind for each in state["made"]}

    assert_as_plainly(training)


def test_copies_and_changes_of_parametrized_layers():
    def training(run, tick):
        layers, seen = nn.ModuleList(nn.Linear(2, 2) for _ in range(2)), []
        for layer, name in zip(layers, ["weight", "bias"], strict=True):
            parametrize.register_parametrization(layer, name, nn.Tanh())
        for step in run.steps(until=6):
            if step == 1:
                best = copy.deepcopy(layers[0])
                parametrize.register_parametrization(layers[1], "weight", nn.Sigmoid())
            if step == 4:
                parametrize.remove_parametrizations(layers[1], "bias")
            seen.append([called(each)() for each in (best, *layers)])
            tick()
        return seen

    assert_as_plainly(training)


def test_each_epoch_derives_a_class_from_the_last():
    def training(run, tick):
        class Base:
            count = 0

            def __init_subclass__(cls):
                Base.count += 1

            def __call__(self):
                return [Base.count]

        held, seen = Base(), []
        for epoch in run.epochs(3):

            class Wider(type(held)):
                def __call__(self, epoch=epoch):
                    return [*super().__call__(), epoch]

            held.__class__ = Wider
            for _ in run.steps(range(2)):
                seen.append(held())
                tick()
        return seen

    assert_as_plainly(training)


def test_a_class_of_each_fold_keeps_its_count():
    def training(run, tick):
        seen = []
        for _ in range(2):

            class Calls:
                count = 0

            for _ in run.steps(range(4)):
                Calls.count += 1
                seen.append(Calls.count)
                tick()
        return seen

    assert_as_plainly(training, places=(5, 1))


def test_closures_at_any_depth_share_the_running_functions_variable():
    def training(run, tick):
        readers, __total = [], 0

        def reader():
            return lambda: __total

        def fold(number):
            nonlocal __total
            for _ in run.steps(range(3)):
                __total += 1
                readers.extend([reader(), *[lambda: number for _ in range(1)]])
                tick()
            number = -number

        for number in range(1, 3):
            fold(number)
        return [each() for each in readers]

    assert_as_plainly(training)


class Finalized:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self):
        return self.weight

    def __del__(self):
        pass


def from_other_source(weight):
    return eval(f"lambda: {weight}", {})


@each(Finalized, from_other_source)
def test_one_that_cannot_be_made_does_not_overwrite_the_set_ups(training):
    in_child(stops.attempt, replacing(training), stop_at=2)
    said = in_child(lambda: print(stops.attempt(replacing(training)).said)).out
    assert "cannot be put back as it was:\n  latest" in said


SECOND_STAGE = """
    import os, torch
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(2):
        model(torch.ones(1)).backward()
        optimizer.step()

    class Stage:
        steps = 0
        def label(self):
            return "before"

    stage = Stage()
    for step in range(4):
        model(torch.ones(1)).backward()
        optimizer.step()
        Stage.steps += 1
        print(stage.label(), Stage.steps)
        if step == 1:
            os.kill(os.getpid(), 15)
"""


def test_an_edit_reaches_the_methods_of_a_class_that_is_defined_between_two_loops():
    write("train.py", SECOND_STAGE)
    cli("launch", "train.py", code=75)
    edited = 'return self.word()\n    def word(self):\n        return "after"'
    Path("train.py").write_text(Path("train.py").read_text().replace('return "before"', edited))
    assert "\nafter 3\nafter 4\n" in cli("launch", "train.py").out


def test_a_script_that_grows_a_model_of_such_layers():
    lay_out("""
        def quantizer(bits):
            class Round(torch.autograd.Function):
                @staticmethod
                def forward(context, x):
                    return (x * 2**bits).round() / 2**bits

                @staticmethod
                def backward(context, grad):
                    return grad

            return Round.apply

        seed()
        model, rounded = nn.Sequential(network()), quantizer(8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(3):
            for x, y in DataLoader(Noisy(), 2):
                (rounded(model(x)) - y).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                tick()
            model.append(nn.utils.parametrizations.spectral_norm(nn.Linear(1, 1)))
            optimizer.add_param_group({"params": model[-1].parameters()})
            rounded = quantizer(3 - epoch)
        finish(model)
    """)
    assert_same_bits(stops=("SIGTERM 8", "SIGKILL 4"))
