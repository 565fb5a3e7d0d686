"""What the baseline costs: it stores nothing that is unchanged, and keeps nothing alive."""

import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from runmgr import Run
from tests.stops import attempt


def size_beside(data, path):
    with Run(path) as run:
        count = 0
        for _ in run.steps(until=2):
            count += len(data)
    return run.latest()._manifest.size


def test_data_that_training_only_reads_adds_no_bytes():
    rows = [{"text": str(index), "pair": (index, [index])} for index in range(20_000)]
    large = size_beside([rows, np.ones(10**6), torch.ones(10**6)], "large")
    assert abs(large - size_beside([rows[:2], np.ones(1), torch.ones(1)], "small")) < 50


def test_a_tensor_that_the_program_drops_is_freed():
    with Run("run", {"runmgr": {"save_every": 1}}) as run:
        alone, inside, teacher = torch.ones(2), {"pair": (torch.ones(2), 1)}, nn.Linear(1, 1)
        alive = [weakref.ref(each) for each in (alone, inside["pair"][0], teacher.weight)]
        for step in run.steps(until=3):
            if step == 2:
                alone = teacher = inside["pair"] = None
                assert [each() for each in alive] == [None, None, None]
    assert run.step == 3


ROW_EDITS = {
    "a value": lambda rows: rows[1500].update(label=7),
    "only a type": lambda rows: rows[1].update(label=1.0),
    "a key": lambda rows: rows[2].update(name=rows[2].pop("label")),
    "an array in it": lambda rows: rows[3].update(label=np.zeros(2)),
    "a row is replaced": lambda rows: rows.__setitem__(8, rows.pop(8) and {"other": 1}),
    "a row is emptied": lambda rows: rows[9].clear(),
    "the order of keys": lambda rows: rows[10].update(text=rows[10].pop("text")),
    "a list in a row": lambda rows: rows[-1]["tags"].append(1),
    "an object's own dict": lambda rows: [setattr(rows[-1]["owner"], "n", n) for n in range(99)],
    "a path": lambda rows: rows[4].update(label=Path("a")),
    "an item moves to the next row": lambda rows: rows[6].update(moved=rows[5].pop("text")),
}


@pytest.mark.parametrize("edit", ROW_EDITS)
def test_a_change_in_one_of_many_plain_rows_comes_back(edit):
    def training(run, tick):
        rows = [{"text": str(index), "label": index} for index in range(2000)]
        owner = types.SimpleNamespace(n=0)
        rows += [vars(owner), {"tags": [], "owner": owner}]
        for step in run.steps(until=6):
            if step == 3:
                ROW_EDITS[edit](rows)
            tick()
        return repr(rows)

    unbroken = attempt(training, "unbroken").result
    for stop in (2, 2, 1):
        assert attempt(training, stop_at=stop).result is None
    assert attempt(training)[:2] == (unbroken, "")


def test_a_list_that_takes_the_address_of_one_that_a_named_object_has_dropped():
    def training(run, tick):
        state = {"first": [], "more": [{} for _ in range(50)]}
        run.restore(state=state)
        state["first"] = state["more"] = None
        lists, dicts = [[] for _ in range(200)], [{} for _ in range(200)]
        for step in run.steps(until=4):
            for index in range(200):
                lists[index].append(step)
                dicts[index][step] = index
            tick()
        return lists, dicts

    unbroken = attempt(training, "unbroken").result
    assert attempt(training, stop_at=2).result is None
    assert attempt(training)[:2] == (unbroken, "")
