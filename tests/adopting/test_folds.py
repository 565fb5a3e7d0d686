"""Loops that repeat whole trainings, over something that is no list."""

import runpy
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from tests.adopting.beside_python import STOPS, TORCH, assert_same_bits, lay_out, record
from tests.support import cli, in_child

FIT = """
import itertools

X = torch.arange(96.0).sin().reshape(24, 4)

def fit(rows, rate=0.05):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for epoch in range(3):
        for x in DataLoader(X[rows], 4, shuffle=True):
            loss = model(x).square().mean() * np.random.rand()
            loss.backward()
            optimizer.step()
            tick()
    return loss.item()

seed()
scores = []
"""
FOLDS = """
from sklearn.model_selection import ShuffleSplit

for fold, (rows, rest) in enumerate(ShuffleSplit(3, test_size=8).split(X)):
    scores.append((fold, fit(rows), rest.tolist()))
finish(str(scores))
"""
SEARCHES = {
    "a grid": "itertools.product([range(16)], [0.1, 0.01, 0.02])",
    "an array": "zip(itertools.repeat(range(16)), np.logspace(-3, -1, 3).tolist())",
    "a generator that reads the scores": """(
        (range(16), random.random() / (10 + sum(scores))) for _ in range(3)
    )""",
}


def test_a_fold_is_saved_after_each_of_its_epochs():
    lay_out(FIT + FOLDS)
    said = assert_same_bits(stops=("SIGTERM 15", "SIGKILL 14"), imported=TORCH)
    assert "epochs at train.py:23, steps at train.py:10" in said
    assert record().attempts[1].first_step == 4


@pytest.mark.parametrize("search", SEARCHES)
def test_so_is_each_training_of_a_search(search):
    def plainly():
        sys.path.insert(0, ".")
        runpy.run_path("train.py")

    loop = f"for rows, rate in {SEARCHES[search]}: scores.append(fit(rows, rate))"
    lay_out(f"{FIT}{loop}\nfinish(str(scores), fit(range(8)))")
    with chdir("plain"):
        in_child(plainly)
    with chdir("ours"):
        for stop in "SIGTERM 15", "SIGTERM 8", "SIGKILL 6", "SIGTERM 14", "":
            code = STOPS[stop.split()[0]][0] if stop else 0
            cli("launch", "train.py", "--name=job", code=code, env={"STOP": stop})
    assert Path("ours/result").read_text() == Path("plain/result").read_text()
    assert [each.first_step for each in record().attempts] == [0, 4, 6, 6, 11]
    assert [each.verdict for each in record().attempts[1:]] == ["exact"] * 4


def test_all_is_saved_before_the_code_after_the_last_fold():
    loop = f"for rows, rate in {SEARCHES['a grid']}: scores.append(fit(rows, rate))"
    lay_out(f"{FIT}{loop}\nprint(len(scores), rate, 1 / int(os.environ['STOP'] == ''))")
    with chdir("ours"):
        cli("launch", "train.py", "--name=job", code=1, env={"STOP": "SIGTERM 100"})
        assert "3 0.02 1.0" in cli("launch", "train.py", "--name=job", env={"STOP": ""}).out
    assert record().attempts[1].first_step == 9
