"""`format2/` was stored by the release that brought format 2, and is never regenerated.

Its runs were stopped midway. Their arithmetic is exact, so the results hold on any machine.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from runmgr import Run
from tests.support import cli, files_in, in_child, run_main


@pytest.fixture
def project():
    shutil.copytree(Path(__file__).with_name("format2"), ".", dirs_exist_ok=True)


def format_of(path):
    return json.loads(Path(path).read_text())["format"]


def test_it_opens_unchanged(project):
    before, checkpoint = files_in("runs"), Run("runs/objects").latest()
    assert format_of(checkpoint.path / "checkpoint.json") == 2
    memory = checkpoint.load("memory")
    assert [[draw.step for draw in each] for each in memory["episodes"]] == [[1, 2], [3]]
    assert torch.equal(memory["row"], memory["table"][1])
    assert checkpoint.load("teachers")[0]["weight"].tolist() == [[1, 1]]
    for command in ("verify", "history", "show"):
        cli(command, "objects")
    assert files_in("runs") == before


def test_it_resumes_to_the_end_of_the_unbroken_run(project):
    assert "Warning" not in in_child(run_main, "resume", "objects").err
    run, expected = Run("runs/objects"), json.loads(Path("unbroken.json").read_text())
    assert run.latest().load()["weight"].tolist() == expected["weight"]
    assert run.metrics() == expected["metrics"]


def test_packed_containers_open_and_resume(project):
    replay = Run("runs/packed").latest().load("replay")
    assert (len(replay), replay[-1][0].tolist()) == (1500, [4, 3])
    assert "Warning" not in in_child(run_main, "resume", "packed").err
    run, expected = Run("runs/packed"), json.loads(Path("packed.json").read_text())
    assert run.latest().load()["weight"].tolist() == expected["weight"]
    assert run.metrics() == expected["metrics"]
