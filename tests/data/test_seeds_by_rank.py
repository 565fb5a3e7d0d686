"""Ranks draw alike, or differently, as they do in the plain loop."""

import json
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from tests.data.attempts import attempt, over, plain_loop
from tests.support import on_ranks

pytestmark = pytest.mark.slow

SIZE = 40


class Drawn:
    def __init__(self, shuffle, part=slice(None)):
        self.shuffle, self.part = shuffle, part

    def __iter__(self):
        self.shuffle(indices := list(range(SIZE)))
        return iter(indices[self.part])


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def after(seeding, sampler):
    return sampler


SAMPLERS = {
    "weighted": lambda rank: WeightedRandomSampler([1] * SIZE, SIZE, generator=seeded(rank)),
    "random": lambda rank: RandomSampler(range(SIZE), generator=seeded(7 + rank)),
    "by pairs": lambda rank: RandomSampler(range(SIZE), generator=seeded(rank // 2)),
    "torch": lambda rank: after(torch.manual_seed(rank), WeightedRandomSampler([1] * SIZE, SIZE)),
    "numpy": lambda rank: after(np.random.seed(rank), Drawn(np.random.shuffle)),
    "python": lambda rank: after(random.seed(rank), Drawn(random.shuffle)),
    "alike": lambda rank: WeightedRandomSampler([1] * SIZE, SIZE, generator=seeded(1)),
    "another library": lambda rank: after(np.random.seed(rank), RandomSampler(range(SIZE))),
    "sliced": lambda rank: Drawn(random.shuffle, slice(2 * rank, 36, 6)),
    "sliced and seeded": lambda rank: after(random.seed(rank), SAMPLERS["sliced"](rank)),
}


def draw_all():
    rank, found = int(os.environ["RANK"]), {}
    for name, make in SAMPLERS.items():
        size = 3 if "sliced" in name else SIZE // 2
        loop = over(lambda: DataLoader(range(SIZE), size, sampler=make(rank)), 2)  # noqa: B023
        batches, said = attempt(loop, f"{name}/unbroken")
        stopped = [attempt(loop, f"{name}/stopped", stop_at)[0] for stop_at in (1, 2, 3, None)]
        assert stopped[-1] == batches, name
        found[name] = {"ours": batches, "plain": plain_loop(loop), "said": said}
    print(json.dumps(found))


def test_each_rank_draws_what_it_draws_in_the_plain_loop():
    ranks = [json.loads(result.out) for result in on_ranks(3, draw_all)]
    for name in SAMPLERS:
        assert all(each[name]["ours"] == each[name]["plain"] for each in ranks), name
        is_warned = any("Every rank draws the same" in text for text in ranks[0][name]["said"])
        assert is_warned == (name in ("alike", "another library")), name
