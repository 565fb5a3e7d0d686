"""A set-up that builds something else on a resume, with the same code and hyperparameters."""

import argparse
import collections
import enum
import os
import random
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.preprocessing import LabelEncoder
from torch import nn

from runmgr import CheckpointError, Run, Stopped
from runmgr.objects import tally
from runmgr.objects.baseline import Baseline
from tests.stops import attempt, attempts
from tests.support import write

WORDS = "ant", "bee", "cow", "doe", "eel"
Pair, Animal = collections.namedtuple("Pair", "word count"), enum.Enum("Animal", WORDS)


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def is_resume():
    return os.path.exists("stopped")


def words():
    """As from a set, under another hash seed."""
    return list(WORDS[::-1] if is_resume() else WORDS)


def resume(build, change=lambda value: None, hparams=None, **settings):
    def training(run, tick):
        value = build()
        for _ in run.steps(until=4):
            change(value)
            tick()
        return 0

    assert attempt(training, stop_at=2, **settings).said == ""
    Path("stopped").touch()
    return attempt(training, hparams=hparams, **settings).said, attempts()[-1].verdict


def cell():
    found = words()
    return lambda: found


REORDERED = {
    "a list": (words, "value"),
    "a tuple": (lambda: tuple(words()), "value"),
    "by word": (lambda: {word: at for at, word in enumerate(words())}, "value"),
    "by number": (lambda: dict(enumerate(words())), "value"),
    "the ends of a long list": (lambda: [words()[0], *range(10**5), words()[-1]], "value"),
    "by pair": (lambda: {(word, 0): at for at, word in enumerate(words())}, "value"),
    "fractions": (lambda: [ord(each[0]) / 7 for each in words()], "value"),
    "two labels": (lambda: [each for each in words() if each < "c"], "value"),
    "paths": (lambda: list(map(Path, words())), "value"),
    "numbers": (lambda: [WORDS.index(each) for each in words()], "value"),
    "pairs": (lambda: [(each, len(each)) for each in words()], "value"),
    "named pairs": (lambda: [Pair(each, 1) for each in words()], "value"),
    "members of an enum": (lambda: [Animal[each] for each in words()], "value"),
    "rows": (lambda: [{"text": each} for each in words()], "value[0]"),
    "objects": (lambda: [Holder(text=each) for each in words()], "value[0].text"),
    "tensors": (lambda: [torch.tensor(ord(each[0])) for each in words()], "value[0]"),
    "beside a clock": (lambda: Holder(names=tuple(words()), at=time.time()), "value.names"),
    "in a Namespace": (lambda: argparse.Namespace(names=words()), "value.names"),
    "in a closure": (cell, "value.found"),
}


@pytest.mark.parametrize("name", REORDERED)
def test_the_same_values_in_another_order_stop_the_resume(name):
    build, where = REORDERED[name]
    said, verdict = resume(build)
    assert f"\n  {where}: the set-up has put its values in another order" in said
    assert (verdict, Run("run").step) == ("inexact", 2)


def test_so_they_do_in_a_dict_that_training_has_added_to():
    build = REORDERED["by word"][0]
    assert resume(build, lambda index: index.setdefault("fox", len(index)))[1] == "inexact"


def test_a_list_that_is_not_read_any_more_counts_only_if_something_else_differs():
    def training(run, tick, encode):
        letters = words()
        text = torch.tensor(encode(letters))
        for _ in run.steps(until=4):
            text.sum()
            tick()

    encodings = {"sizes": lambda names: [*map(len, names)], "ids": lambda names: names.index("ant")}
    for stop_at in (2, None):
        for name, encode in encodings.items():
            said = attempt(lambda *both, e=encode: training(*both, e), name, stop_at).said
        Path("stopped").touch()
    assert "letters: the set-up has put its values in another order" in said
    assert [attempts(name)[-1].verdict for name in encodings] == ["exact", "inexact"]


def test_untracked_lets_it_go_on():
    assert resume(words, untracked=["value"]) == ("", "exact")


def test_a_changed_hyperparameter_may_be_the_cause():
    assert resume(words, hparams={"order": "down"}) == ("", "changed")


def count_in_an_array(holder):
    holder.counts += 1


OTHER = {
    "a split": (lambda: sorted(words()[:3]), None, "value"),
    "a module that is not trained": (lambda: nn.PReLU(init=float(is_resume())), None, "value"),
    "a longer list": (lambda: [0.5] * (2 + is_resume()), None, "value"),
    "an array beside one that training changes": (
        lambda: Holder(counts=np.zeros(2), basis=np.full(2, is_resume())),
        count_in_an_array,
        "value.basis",
    ),
}


@pytest.mark.parametrize("name", OTHER)
def test_other_values_are_named_and_the_verdict_is_changed(name, capsys):
    build, change, where = OTHER[name]
    assert resume(build, change or id) == ("", "changed")
    assert f"{where}: not as before" in capsys.readouterr().err


def test_an_array_counts_although_its_first_variable_is_not_read_any_more():
    def training(run, tick):
        basis = np.full(2, is_resume())
        holder = Holder(basis=basis)
        for _ in run.steps(until=4):
            holder.basis.sum()
            tick()

    attempt(training, stop_at=2)
    Path("stopped").touch()
    assert (attempt(training).said, attempts()[-1].verdict) == ("", "changed")


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_cache_that_has_spared_it_random_numbers_stops_the_resume_until_it_is_deleted(is_inside):
    def set_up():
        if not os.path.exists("cache.pt"):
            torch.save(torch.randn(3), "cache.pt")
        return torch.load("cache.pt"), torch.randn(3)

    def train(stop_at=None):
        torch.manual_seed(1)
        built, total = None if is_inside else set_up(), 0
        with Run("run") as run:
            data, target = built or set_up()
            for step in run.steps(until=4):
                total += (data @ target).item()
                if step == stop_at:
                    run.stop()
        return total

    with pytest.raises(Stopped):
        train(stop_at=2)
    with pytest.raises(CheckpointError, match=r"drawn other random numbers.*delete that cache"):
        train()
    os.remove("cache.pt")
    total = train()
    torch.manual_seed(1)
    assert total == 4 * (torch.randn(3) @ torch.randn(3)).item()
    assert attempts()[-1].verdict == "exact"


def with_ids():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(3)))
    ids = [*map(id, model.parameters())]
    return Holder(model=model, ids=ids, numbers={each: at for at, each in enumerate(ids)})


def of_a_library():
    (encoder := LabelEncoder()).names = words()
    return encoder


HARMLESS = {
    "a dict in another order": (lambda: {each: [len(each), each] for each in words()}, id),
    "a set": (lambda: set(words()), id),
    "a list that training shuffles": (words, random.shuffle),
    "a list that training replaces": (
        lambda: Holder(names=words()),
        lambda holder: setattr(holder, "names", holder.names[::-1]),
    ),
    "clock readings that training adds to": (lambda: [time.time()], lambda times: times.append(0)),
    "the same beside a list that stays": (
        lambda: {"times": [time.time()], "betas": [0.9, 0.99]},
        lambda notes: notes["times"].append(0),
    ),
    "facts of the machine": (lambda: {"host": f"node{is_resume()}", "at": time.time()}, id),
    "labels by another folder": (
        lambda: {f"/job{is_resume()}/{each}": at for at, each in enumerate(WORDS)},
        id,
    ),
    "the ids of objects": (with_ids, id),
    "a library's own list": (of_a_library, id),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_comes_back_or_is_only_looked_up_is_no_difference(name, capsys):
    assert resume(*HARMLESS[name]) == ("", "exact")
    assert "not as before" not in capsys.readouterr().err


def test_a_long_list_is_summed_in_less_memory_than_it_takes():
    (baseline := Baseline()).add({"tokens": (tokens := [1, 2] * 10**6)})
    tracemalloc.start()
    try:
        tally.of(baseline)
        assert tracemalloc.get_traced_memory()[1] < sys.getsizeof(tokens)
    finally:
        tracemalloc.stop()


def test_a_named_vocabulary_comes_back():
    def training(run, tick):
        index = {word: at for at, word in enumerate(words())}
        run.restore(state={"index": index})
        for _ in run.steps(until=4):
            assert index["ant"] == 0
            tick()
        return 0

    attempt(training, stop_at=2)
    Path("stopped").touch()
    outcome = attempt(training)
    assert (type(outcome.result), outcome.said, attempts()[-1].verdict) == (tuple, "", "exact")


SCRIPT = """
import sys, runmgr
index = {word: at for at, word in enumerate(ORDER(set("a quick brown fox is not lazy".split())))}
with runmgr.Run("run") as run:
    for step in run.steps(until=4):
        index["fox"]
        if step == 2:
            run.stop()
"""


@pytest.mark.parametrize(("order", "status"), [("list", 1), ("sorted", 0)])
def test_under_plain_python_with_another_hash_seed(order, status):
    command = sys.executable, write("train.py", SCRIPT.replace("ORDER", order))
    ends = [
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True)
        for seed in "12"
    ]
    assert [each.returncode for each in ends] == [75, status]
    assert attempts()[-1].verdict == ("inexact" if status else "exact")
