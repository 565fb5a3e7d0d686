"""Random programs are resumed in a new interpreter, and compared with plain Python."""

import json
import os
import random
import subprocess
import sys

import pytest

from tests.state.graphs import NAMES
from tests.support import REPOSITORY, write

SEEDS = range(150)
PROGRAM = """
def program{seed}(steps, restore):
    draw, known = random.Random({seed}), []
    {a}, {b}, {c} = (value(draw, known) for _ in range(3))
    {d} = [value(draw, known), value(draw, known), leaf(draw), np.zeros(draw.choice([9, 10**5]))]
    del known
    restore({named})
    for step in steps:
        draw = random.Random(f"{seed} {{step}}")
        for _ in range(12):
            change(draw, [{a}, {b}, {c}, {d}])
        if draw.random() < 0.4:
            {a}, {b} = {b}, value(draw, [{c}, *{d}])
        tick(step)
    return describe([{a}, {b}, {c}, {d}])
"""
MAIN = """
import json, random, signal, sys
from tests.state.graphs import change, describe, leaf, value
import numpy as np, runmgr
from runmgr.objects import changes, digests
from runmgr.store.record import read_record

stop_at, fault = int(sys.argv[1]), sys.argv[2]
if fault == "sampler":
    digests.of_array = lambda values: digests.of_pickle(values[:: 1 + len(values) // 64].tolist())
if fault == "name rule":
    changes.Untracked.__bool__ = lambda self: True
    changes.Untracked.__call__ = lambda self, where: "cache" in where

def tick(step):
    if step == stop_at:
        signal.raise_signal(signal.SIGTERM)

def resumed(program, folder):
    with runmgr.Run(folder, {"runmgr": {"background_save": False}}) as run:
        return program(run.steps(until=6), run.restore)

def outcome(program, folder):
    if stop_at < 0:
        return program(range(1, 7), lambda **named: None)
    try:
        result = resumed(program, folder)
        return result, read_record(runmgr.Run(folder)._folder).attempts[-1].verdict
    except (runmgr.Stopped, runmgr.CheckpointError):
        return None, "stopped"
"""


def outcomes(seeds, fault):
    """For each program: the plain result, the resumed one, and the verdict."""
    programs = []
    for seed in seeds:
        names = dict(zip("abcd", random.Random(seed).sample(NAMES, 4), strict=True))
        named = f"kept={names['d']}" if seed % 3 == 0 else ""
        programs.append(PROGRAM.format(seed=seed, named=named, **names))
    calls = ", ".join(f"outcome(program{seed}, 'runs/{seed}')" for seed in seeds)
    write("programs.py", "\n".join([MAIN, *programs, f"print(json.dumps([{calls}]))"]))

    def run(stop_at):
        path = os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])
        done = subprocess.run(
            [sys.executable, "programs.py", str(stop_at), fault],
            env=os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": str(stop_at + 2)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)

    plain, _, _, last = map(run, (-1, 2, 4, 0))
    return {seed: (a, *b) for seed, a, b in zip(seeds, plain, last, strict=True)}


def silent(found):
    return [seed for seed, (a, b, verdict) in found.items() if verdict == "exact" and a != b]


def test_the_result_is_that_of_plain_python_and_the_verdict_is_exact():
    found = outcomes(SEEDS, "none")
    assert not silent(found)
    assert not {seed: each[2] for seed, each in found.items() if each[2] != "exact"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["sampler", "name rule"])
def test_it_notices_a_guess(fault):
    assert silent(outcomes(range(20), fault))
