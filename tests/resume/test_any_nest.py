"""Random nests of loops, blocks and calls around `run.steps`, against plain Python."""

import contextlib
import itertools
import random
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
from tqdm import tqdm

from runmgr import RunWarning
from runmgr.objects.compare import fingerprint
from runmgr.objects.headers import Headers
from tests.state.resuming import attempt, plainly
from tests.stops import learn, parts

ITEMS = [
    "[size(), size() / 2]",
    "(x, size())",
    "np.array([1, size()])",
    "sorted([0.5, 1.5], key=lambda k: k * size() * 1e4 % 1)",
    "own.sample([0.5, 1, 1.5, 2], 2)",
    "numpy.permutation(2) + 1",
    "{'a': x, 'b': size()}.values()",
    "tqdm([random.random(), size()], disable=True)",
    "map(lambda k, by=size(): k * by, [1, 2])",
    "(k * size() for k in [x, 1])",
    "twice()",
    "itertools.chain([1], [size()])",
    "range(1, 3)",
]
TRAINING = [
    "train(x)",
    "total += train(x)",
    "results.append(train(x))",
    "x = train(x) / 2 + x / 4",
    "results += [train(k) for k in {items}]",
    "for batch in run.steps(loader):\n    total += learn(model, optimizer, batch, x)\n    tick()",
]
OTHER = [
    "x = size()",
    "total += own.random() + numpy.random() + random.random()",
    "results.append(total)",
    "optimizer.param_groups[0]['lr'] *= 0.9",
]
BLOCKS = [
    "for x in {items}:\n{body}",
    "for i{n}, x in enumerate({items}):\n{body}\n    total += i{n}",
    "for i{n}, x in zip(range(9), {items}):\n    if i{n} == 0:\n        continue\n{body}",
    "for x in {items}:\n{body}\n    break\nelse:\n    total = 0",
    "i{n} = 0\nwhile i{n} < 2:\n{body}\n    i{n} += 1",
    "with halved():\n{body}",
    "with contextlib.suppress(KeyError), halved():\n{body}",
    "try:\n{body}\nfinally:\n    total *= 0.5",
    "def part{n}(x, total=0):\n    nonlocal results\n{body}\n    return total\ntotal += part{n}(x)",
]
PROGRAM = """
def training(run, tick):
    loader, model, optimizer = parts(size=6)
    own, numpy = random.Random(0), np.random.default_rng(0)
    x, total, results = 1.0, 0, []

    def size():
        return sum(each.norm().item() for each in model.parameters()) / 5

    def train(scale):
        for batch in run.steps(loader):
            learn(model, optimizer, batch, scale)
            tick()
        return size()

    def twice():
        first = size()
        yield 1.0
        yield first

    @contextlib.contextmanager
    def halved():
        before, model[1].p = model[1].p, model[1].p / 2
        yield
        model[1].p = before

    {restore}
{body}
    return dict(model.state_dict()), x, total, results
"""


def indented(text):
    return "\n".join(f"    {line}" for line in text.split("\n"))


def statements(chance, depth, numbers):
    found = chance.sample(OTHER, chance.randrange(2))
    for _ in range(1 + (chance.random() < 0.3)):
        is_block = depth and chance.random() < 0.85
        body = indented(statements(chance, depth - 1, numbers)) if is_block else ""
        template = chance.choice(BLOCKS if is_block else TRAINING)
        items = chance.choice(ITEMS)
        found.append(template.replace("{items}", items).replace("{n}", str(next(numbers))))
        found[-1] = found[-1].replace("{body}", body)
    return "\n".join(found + chance.sample(OTHER, chance.randrange(2)))


def program(seed):
    chance = random.Random(seed)
    body = statements(chance, 2 + seed % 2, itertools.count())
    body = f"for epoch in run.epochs(2):\n{indented(body)}" if chance.random() < 0.5 else body
    restore = chance.choice(["", "run.restore(model=model, optimizer=optimizer)"])
    Path("nest.py").write_text(text := PROGRAM.format(restore=restore, body=indented(body)))
    known = {"np": np, "parts": parts, "learn": learn, "tqdm": tqdm}
    known |= {each.__name__: each for each in (contextlib, itertools, random)}
    return runpy.run_path("nest.py", known)["training"], text


def differs(seed):
    """The program's text, if it ends otherwise when it is stopped three times."""
    training, text = program(seed)
    expected, steps = plainly(training)
    with warnings.catch_warnings(action="error", category=RunWarning):
        for stop in sorted(set(random.Random(seed).choices(range(1, steps), k=3))):
            assert attempt(training, stop, f"run{seed}") is None, text
        result = attempt(training, path=f"run{seed}")
    return None if fingerprint(result) == fingerprint(expected) else text


@pytest.mark.parametrize("seed", range(24))
def test_it_ends_as_under_plain_python(seed):
    assert not differs(seed)


def test_it_notices_if_the_headers_are_not_stored(monkeypatch):
    monkeypatch.setattr(Headers, "slots", lambda self, apart: {})
    assert any(map(differs, range(24)))
