"""Random chains of Python's iterators, made from state that training changes, around the steps."""

import collections
import itertools
import random

import pytest
from tqdm import tqdm

from tests.stops import every_resume

# `n` counts the steps so far, and `{}` is another of these.
SOURCES = [
    "[n, 1, 2.5, None]",
    "range(n, n + 5)",
    "range(3 + n % 3)",
    "(n, (n, 1), 'a')",
    "f'{{n:04}}'",
    "dict(a=n, b=1, c=2).items()",
    "reversed([n, 1, 2])",
    "collections.deque([n, 1, 2])",
    "itertools.count(n or 0.5)",
    "itertools.count(n, 2)",
    "itertools.repeat(n or None)",
    "itertools.product([n, 1], 'ab')",
    "itertools.permutations([n, 1, 2])",
    "halves(n)",
]
WRAPPERS = [
    "enumerate({}, n)",
    "zip({}, {})",
    "zip(*[iter({})] * 2)",
    "itertools.zip_longest({}, [1], fillvalue=n or None)",
    "map(lambda x, n=n: (x, n), {})",
    "filter(lambda x: x != 1, {})",
    "itertools.islice({}, 1, None)",
    "itertools.chain([n], {})",
    "itertools.cycle({})",
    "itertools.pairwise({})",
    "itertools.accumulate({}, lambda a, b: f'{{a}} {{b}}', initial=n)",
    "itertools.takewhile(lambda x: True, {})",
    "itertools.compress({}, itertools.cycle([1, 1, 0]))",
    "((x, 1) for x in {})",
    "tqdm({}, disable=True)",
]
PROGRAMS = [
    """
def training(run, tick):
    n, seen = 0, []
    for _ in run.epochs(2):
        for item in itertools.islice({}, 3):
            for _ in run.steps(range(2)):
                n += 1
                tick()
            seen.append(repr(item))
    return n, seen
""",
    """
def training(run, tick):
    n, seen = 0, []
    for _ in run.epochs(2):
        for item in itertools.islice(itertools.zip_longest(run.steps(range(5)), {}), 5):
            n += 1
            seen.append(repr(item))
            tick()
    return n, seen
""",
]


def halves(n):
    while True:
        yield (n := n / 2 + 1)


def header(draw, depth):
    text = draw.choice(WRAPPERS if depth else SOURCES)
    return text.format(*(header(draw, draw.randrange(depth)) for _ in range(text.count("{}"))))


def outcomes(seed):
    draw = random.Random(seed)
    source = PROGRAMS[seed % 2].format(header(draw, 2))
    space = {"itertools": itertools, "collections": collections, "tqdm": tqdm, "halves": halves}
    exec(compile(source, "training.py", "exec"), space)
    return source, list(every_resume(space["training"], places=4))


@pytest.mark.parametrize("seed", range(24))
def test_the_result_is_the_same_or_the_resume_says_why_not(seed):
    source, found = outcomes(seed)
    assert all(is_same or said for is_same, said in found), source
