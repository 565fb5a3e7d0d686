"""`format1/` was stored by the first release, and is never regenerated.

It is a project whose runs were stopped at step 5: one on one rank, one sharded over two. Their
arithmetic is exact, so that `unbroken.json`, which that release also wrote, holds on any machine.
"""

import json
import shutil
from pathlib import Path

import pytest

from runmgr import Run
from runmgr.store.record import read_record
from tests.support import cli, curve, files_in, in_child, on_ranks, run_main


@pytest.fixture(autouse=True)
def project(in_an_empty_folder):
    shutil.copytree(Path(__file__).with_name("format1"), ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["single", "sharded"])
def test_it_opens_unchanged(name):
    before, run = files_in("runs"), Run(f"runs/{name}")
    assert [each.step for each in run.checkpoints()] == [4, 5]
    assert (run.best().step, run.hparams.lr, len(run.metrics())) == (4, 0.25, 6)
    assert run.latest().load()["weight"].shape == (2, 3)
    assert run.latest().load("notes")["odd"] == {(1, "a"): {2}, 3: float("inf"), None: b"\xff"}
    for command in ("verify", "history", "show"):
        cli(command, name)
    assert files_in("runs") == before


@pytest.mark.parametrize("name", ["single", "sharded"])
def test_it_resumes_to_its_end_with_todays_random_numbers(name):
    if name == "single":
        in_child(run_main, "resume", name)
    else:
        on_ranks(2, run_main, "resume", name)
    run, expected = Run(f"runs/{name}"), json.loads(Path("unbroken.json").read_text())[name]
    assert run.metrics()[:6] == expected["metrics"][:6]
    assert [row.keys() for row in run.metrics()] == [row.keys() for row in expected["metrics"]]
    assert len(run.latest().load("notes")["draws"]) == 12
    assert read_record(run._folder).attempts[-1].verdict == "changed"
    assert [step for step, _ in curve(run.path, "loss")] == list(range(1, 13))
