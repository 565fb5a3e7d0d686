import json
from pathlib import Path

import pytest

from runmgr import Run
from runmgr.store.annotations import read_annotations
from runmgr.store.paths import RunFolder
from tests.support import Child, expect


@pytest.fixture
def folder():
    Path("run").mkdir()
    return RunFolder("run")


def add(folder, kind, **fields):
    known = read_annotations(folder)
    known.write([known.line(kind, **fields)])


def test_later_scores_count_for_the_best_checkpoint(folder):
    with Run("run", {"runmgr": {"best_metric": "val", "best_mode": "min"}}) as run:
        run.restore(state={})
        for step in run.steps(until=3):
            run.save(val=step)
    add(folder, "scores", checkpoint=run.checkpoints()[1].path.name, step=2, metrics={"val": 0})
    assert (run.best().step, run.best().metrics) == (2, {"val": 0})


def test_the_later_line_counts_although_its_host_has_a_slow_clock(folder):
    ahead = {"time": "2999-01-01T00:00:00+00:00", "kind": "pin", "checkpoint": "a"}
    read_annotations(folder).write([json.dumps(ahead).encode()])
    assert read_annotations(folder).pins == {"a"}
    add(folder, "unpin", checkpoint="a")
    assert read_annotations(folder).pins == set()


def test_processes_that_add_at_once_lose_nothing_and_a_reader_never_misses_a_line(folder):
    def score(name):
        for step in range(40):
            add(folder, "scores", checkpoint=f"c{step}", step=step, metrics={name: step})

    children, seen = [Child(score, name) for name in "abc"], set()
    while any(child.is_alive for child in children):
        found = read_annotations(folder)
        assert found.lines >= seen
        seen = found.lines
    for child in children:
        expect(child.wait())
    rows = read_annotations(folder).rows()
    assert rows == [dict.fromkeys(["step", *"abc"], step) for step in range(40)]
    assert len(list(folder.annotations.iterdir())) < 24
