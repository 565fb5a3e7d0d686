"""What training makes either comes back, or is named in a warning before the run is stopped."""

import functools
import heapq
import operator
import os
import queue
import re
import statistics
import threading
import typing
import weakref
from contextlib import suppress
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
import torchmetrics
from scipy import interpolate, stats
from scipy.spatial.transform import Rotation
from sklearn import cluster, ensemble, neighbors

from runmgr import Run
from tests.state.resuming import beside_plain
from tests.stops import attempt, attempts
from tests.support import cli, on_ranks, write

POINTS = np.random.default_rng(0).normal(size=(30, 2))
WARNING = "A resume will stop, since it cannot make held"


def flagged():
    return SimpleNamespace(is_done=threading.Event())


class Finalized:
    def __del__(self):
        pass


def in_a_with():
    with suppress(KeyError):
        yield from range(9)


def begun(generator):
    next(generator)
    return generator


def fitted(kind, **options):
    return lambda: kind(**options).fit(POINTS, np.random.rand(len(POINTS)))


def predicts(model):
    return model.predict(np.random.rand(3, 2)).tolist()


HINTS = "Optional[int]", "List[float]", "Tuple[int, ...]", "Literal['a', 1]", "Union[int, str]"
COME_BACK = {
    "a metric": (torchmetrics.MeanMetric, lambda mean: [mean(torch.rand(2)), mean.compute()]),
    "a spline": (lambda: interpolate.CubicSpline([0, 1, 2], [1, 4, 2]), lambda curve: curve(0.5)),
    "a rotation": (lambda: Rotation.from_rotvec([0, 0.1, 0.2]), lambda turn: turn.as_matrix()),
    "a distribution": (lambda: stats.beta(2, b=3), lambda beta: beta.rvs()),
    "a forest": (fitted(ensemble.RandomForestRegressor, n_estimators=2), predicts),
    "boosted trees": (fitted(ensemble.GradientBoostingRegressor, loss="quantile"), predicts),
    "neighbours": (fitted(neighbors.KNeighborsRegressor, algorithm="ball_tree", p=3), predicts),
    "a builtin": (lambda: max, lambda better: better(1, 2)),
    "an operator": (lambda: operator.lt, lambda is_better: is_better(1, 2)),
    "of the standard library": (lambda: statistics.median, lambda middle: middle([1, 5, 6])),
    "of NumPy": (lambda: np.linalg.norm, lambda norm: norm(POINTS)),
    "of torch": (lambda: torch.cat, lambda join: join([torch.ones(1)] * 2)),
    "a class": (lambda: cluster.KMeans, lambda kind: kind().n_clusters),
    "a module": (lambda: SimpleNamespace(backend=torch), lambda held: held.backend.ones(1)),
    "hints": (lambda: [eval(each, vars(typing)) for each in HINTS], str),
    "newer hints": (lambda: dict[str, list[int]], str),
    "a union": (lambda: int | None, lambda hint: hint == int | None),
    "a generator": (lambda: begun(n for n in range(9)), next),
    "a queue": (queue.Queue, lambda line: line.qsize()),
}
STOP = {
    "an object with an event": (flagged, bool),
    "an event among values": (lambda: [(1, threading.Event())], len),
    "a distribution of its own": (
        lambda: stats.rv_discrete(values=([1], [1]))(),
        lambda d: d.mean(),
    ),
    "environments": (lambda: gymnasium.make_vec("CartPole-v1", 2, "sync"), lambda e: e.num_envs),
    "a wrapped model": (lambda: torch.nn.DataParallel(torch.nn.Tanh()), lambda m: m(torch.ones(1))),
    "a finalizer": (Finalized, bool),
    "a cache": (lambda: functools.cache(abs), lambda cached: cached(-1)),
    "a library's generator": (lambda: begun(heapq.merge(range(9), range(9))), next),
    "a generator in a with": (lambda: begun(in_a_with()), next),
    "a library's closure": (lambda: torch.vmap(torch.sin), lambda sine: sine(torch.ones(2))),
    "a function that is only called": (
        lambda: vars(stats)["zscore"],
        lambda _: stats.zscore([1, 2]),
    ),
}


def each_of(table):
    return pytest.mark.parametrize(("make", "use"), table.values(), ids=table)


def in_a_step(make, use, in_the_set_up=lambda: None):
    def training(run, tick):
        held, seen = in_the_set_up(), []
        for step in run.steps(until=6):
            held = make() if step == 1 else held
            seen.append(repr(use(held)))
            tick()
        return seen

    return training


def in_a_step_of_an_epoch(make, use):
    def training(run, tick):
        held, seen = None, []
        for _ in run.epochs(2):
            for _ in run.steps(range(3)):
                held = make() if run.step == 1 else held
                seen.append(repr(use(held)))
                tick()
        return seen

    return training


def in_a_later_loop(make, use):
    def training(run, tick):
        held, seen = None, []
        for _ in run.steps(until=2):
            tick()
        for step in run.steps(until=6):
            held = make() if step == 4 else held
            seen.append(held is not None and repr(use(held)))
            run.save()
            tick()
        return seen

    return training


def at_the_top_of_each_epoch(make, use):
    def training(run, tick):
        seen = []
        for _ in run.epochs(2):
            held = make()
            for _ in run.steps(range(3)):
                seen.append(repr(use(held)))
                tick()
            run.save()
        return seen

    return training


def between_two_loops(make, use):
    def training(run, tick):
        seen = []
        for _ in run.steps(until=2):
            tick()
        held = make()
        for _ in run.steps(until=6):
            seen.append(repr(use(held)))
            run.save()
            tick()
        return seen

    return training


def assert_exact_in_silence(training):
    found, expected = beside_plain(training, places=[4])
    assert (found, attempts()[-1].verdict) == (expected, "exact")


@each_of(COME_BACK)
@pytest.mark.parametrize("place", [in_a_step, in_a_step_of_an_epoch])
def test_it_comes_back(place, make, use):
    assert_exact_in_silence(place(make, use))


@each_of(STOP)
@pytest.mark.parametrize("place", [in_a_step, in_a_step_of_an_epoch, in_a_later_loop])
def test_what_would_stop_a_resume_is_named_before_the_stop(place, make, use):
    training = place(make, use)
    assert attempt(training, "unbroken").said.count(WARNING) == 1
    attempt(training, stop_at=4)
    assert "cannot be put back" in attempt(training).said


@each_of(STOP)
@pytest.mark.parametrize("place", [at_the_top_of_each_epoch, between_two_loops])
def test_what_the_code_makes_again_is_no_cause_for_a_warning(place, make, use):
    assert_exact_in_silence(place(make, use))


@each_of(STOP)
def test_one_that_replaces_the_set_ups_is_named_just_if_it_stops_the_resume(make, use):
    first, second = (attempt(in_a_step(make, use, make), stop_at=at) for at in (4, None))
    assert (WARNING in first.said) == ("cannot be put back" in second.said)


def test_untracked_silences_the_warning():
    assert attempt(in_a_step(*STOP["an object with an event"]), untracked=["held"]).said == ""


def test_the_advice_names_the_attribute_and_not_all_of_its_owner():
    def training(run, tick):
        owner = SimpleNamespace(line=None, gone=weakref.proxy(Finalized()))
        for _ in run.steps(until=3):
            owner.line = owner.line or flagged()

    said = attempt(training).said
    assert said.endswith("untracked: [owner.line]") and said.count("untracked") == 1
    assert attempt(training, "again", untracked=["owner.line"]).said == ""


SCRIPT = """
    import threading, torch, types
    model, held = torch.nn.Linear(1, 1), None
    optimizer = torch.optim.SGD(model.parameters())
    for epoch in range(3):
        for x in torch.ones(3, 1):
            held = held or types.SimpleNamespace(is_done=threading.Event())
            model(x).sum().backward()
            optimizer.step()
        print("epoch", epoch, file=__import__("sys").stderr)
"""


def test_an_unedited_script_hears_of_it_after_its_first_epoch():
    write("train.py", SCRIPT)
    said = cli("launch", "train.py").err
    assert said.index("epoch 0\n") < said.index(WARNING) < said.index("epoch 1\n")


def test_a_function_that_an_unedited_script_passes_as_a_value_comes_back():
    stop = "held = held or torch.cat; epoch == len(held([x])) and os.kill(os.getpid(), 15)"
    write("train.py", re.sub("held = held or .*", stop, SCRIPT.replace("threading,", "os,")))
    assert [cli("launch", "train.py", code=None).code for _ in range(4)] == [75, 75, 75, 0]
    assert attempts("runs/train")[-1].verdict == "exact"


def test_all_ranks_look_if_one_of_them_has_a_doubt():
    def train():
        make = flagged if os.environ["RANK"] == "0" else list
        with Run("run") as run:
            in_a_step_of_an_epoch(make, bool)(run, lambda: None)

    assert WARNING in on_ranks(2, train)[0].err
