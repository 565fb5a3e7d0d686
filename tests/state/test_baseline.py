"""What the baseline costs: it stores nothing that is unchanged, and keeps nothing alive."""

import weakref

import numpy as np
import torch
from torch import nn

from runmgr import Run


def size_beside(data, path):
    with Run(path) as run:
        count = 0
        for _ in run.steps(until=2):
            count += len(data)
    return run.latest()._manifest.size


def test_data_that_training_only_reads_adds_no_bytes():
    rows = [{"text": str(index), "pair": (index, [index])} for index in range(20_000)]
    large = size_beside([rows, np.ones(10**6), torch.ones(10**6)], "large")
    assert abs(large - size_beside([[], np.ones(1), torch.ones(1)], "small")) < 50


def test_a_tensor_that_the_program_drops_is_freed():
    with Run("run", {"runmgr": {"save_every": 1}}) as run:
        alone, inside, teacher = torch.ones(2), {"pair": (torch.ones(2), 1)}, nn.Linear(1, 1)
        alive = [weakref.ref(each) for each in (alone, inside["pair"][0], teacher.weight)]
        for step in run.steps(until=3):
            if step == 2:
                alone = teacher = inside["pair"] = None
                assert [each() for each in alive] == [None, None, None]
    assert run.step == 3
