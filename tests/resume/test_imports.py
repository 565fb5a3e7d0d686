"""What only an `import` inside a function leads to. Each attempt is a new interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest

from runmgr import Run
from runmgr.store.record import read_record
from tests.support import has_warned, write

NOISE = """
import random

random.seed(5)
level, seen, table = 0, [], [[0] * 3 for _ in range(3)]

class Counter:
    calls = 0

def draw():
    global level
    level += 1
    Counter.calls += 2
    seen.append(random.random())
    table[1][1] += 3
    return level, Counter.calls, sum(seen), table[1][1]
"""
MAIN = """
import contextlib, random, signal, sys
import runmgr
{top}

def work(step):
{work}

def train(steps):
    total, dropped = [], [[] for _ in range(300)]
    for step in steps:
        dropped = dropped and None  # What is imported later may take their addresses.
        total.append((work(step), random.random()))
        if str(step) == sys.argv[1]:
            signal.raise_signal(signal.SIGTERM)
    print(total)

random.seed(1)
if sys.argv[1] == "plain":
    train(range(1, 7))
else:
    with runmgr.Run("run") as run:
        train(run.steps(until=6))
"""
LATE = "    if step > 1:\n        {}\n        return draw()"
PROGRAMS = {
    "in the set-up too": ("__import__('noise')", "    import noise\n    return noise.draw()"),
    "first in training": ("", LATE.format("from noise import draw")),
    "a package that is there": ("import package", LATE.format("from package.noise import draw")),
    "a folder with no __init__": ("import folder.noise", "    return folder.noise.draw()"),
    "such a folder, in training": ("", LATE.format("from folder.noise import draw")),
    "by its name": (
        "import importlib",
        LATE.format("draw = importlib.import_module('noise').draw"),
    ),
    "by a relative import": ("", LATE.format("from package.front import draw")),
    "it takes what training has made": (
        "import package",
        "    if step == 1:\n        package.made = [0]\n    package.made[0] += 1\n"
        + LATE.format("from package.taking import draw"),
    ),
}


def python(argument):
    command = [sys.executable, "main.py", argument]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_its_state_comes_back_and_its_top_level_does_not_run_twice(name):
    for path in ("noise.py", "package/noise.py", "folder/noise.py"):
        write(path, NOISE)
    write("package/__init__.py", "made = None")
    write("package/front.py", "def draw():\n    from . import noise\n    return noise.draw()")
    write("package/taking.py", "from package import made\ndef draw():\n    return made[0]")
    top, work = PROGRAMS[name]
    write("main.py", MAIN.format(top=top, work=work))

    for stop in "34":
        assert (done := python(stop)).returncode == 75, done.stderr
    last, plain = python("never"), python("plain")
    assert last.stdout == plain.stdout != "", last.stderr
    assert [each.verdict for each in read_record(Run("run")._folder).attempts[1:]] == ["exact"] * 2


def test_a_checkpoint_has_nothing_imported_that_the_code_does_not_import():
    write("noise.py", NOISE + "open('imported', 'w').close()")
    write("main.py", MAIN.format(top="", work=LATE.format("from noise import draw")))
    assert python("3").returncode == 75
    Path("imported").unlink()
    write("main.py", MAIN.format(top="", work="    return 0"))
    assert "noise: the code has not imported it" in python("never").stderr
    assert not Path("imported").exists()


LIBRARY = """
import collections, enum, random

random.random()
Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "FAST")

class Scale:
    factor = 3

def halve(number):
    return number / 2
"""
USING_IT = """
    global math, exp, halve, made
    if step == 2:
        import math
        from numpy import exp
        from late.inner import Mode, Pair, Scale, halve
        made = Pair(Mode.FAST, Scale())
    if step == 6:
        import late.inner
    return step > 1 and (halve(exp(math.pi)), made.first.name, made.second.factor)
"""


def write_a_user_of_a_library(work, top=""):
    write("site-packages/late/__init__.py", "open('imported', 'w').close()")
    write("site-packages/late/inner.py", LIBRARY)
    write("main.py", MAIN.format(top=f"sys.path.append('site-packages')\n{top}", work=work))


def test_what_training_has_imported_from_a_library_comes_back():
    write_a_user_of_a_library(USING_IT)
    assert [python(stop).returncode for stop in "34"] == [75, 75]
    last, plain = python("never"), python("plain")
    assert (last.stdout, has_warned(last.stderr)) == (plain.stdout, False), last.stderr
    assert "FAST" in plain.stdout
    assert [each.verdict for each in read_record(Run("run")._folder).attempts[1:]] == ["exact"] * 2


def test_so_does_one_that_only_the_first_attempt_had_loaded_in_its_set_up():
    work = "    global halve\n    if step == 1:\n        from late.inner import halve\n"
    top = "sys.argv[1] == '3' and __import__('late.inner')"
    write_a_user_of_a_library(f"{work}    return halve(step)", top)
    assert python("3").returncode == 75
    assert "(3.0, " in (last := python("never")).stdout, last.stderr


def test_no_library_is_imported_that_the_code_does_not_import():
    write_a_user_of_a_library(USING_IT)
    assert python("3").returncode == 75
    Path("imported").unlink()
    write_a_user_of_a_library("    return halve, made, math, exp")
    said = python("never").stderr
    assert "`from late.inner import halve`" in said and "`import math`" in said
    assert not Path("imported").exists()
