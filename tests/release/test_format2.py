"""`format2/` was stored by the release that brought format 2, and is never regenerated.

Its run was stopped at step 3. Its arithmetic is exact, so `unbroken.json` holds on any machine.
"""

import collections
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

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


@dataclass
class Scores:
    best: float = 0.0


CHANGES = {
    "nothing": (1, lambda model, optimizer, state: None),
    "data": (1, lambda m, o, state: state.update(more=[{1}, collections.deque([Scores()])])),
    "a replaced tensor": (1, lambda m, o, state: state.update(hidden=torch.ones(2))),
    "a replaced buffer": (1, lambda model, o, s: setattr(model, "count", model.count + 1)),
    "a plain object": (2, lambda m, o, state: state.update(more=SimpleNamespace())),
    "a shared list": (2, lambda m, o, state: state.update(more=[[]] * 2)),
    "an attribute": (2, lambda model, o, s: setattr(model[1], "p", 0.1)),
    "a buffer's dtype": (2, lambda model, o, s: setattr(model, "count", model.count + 0.5)),
    "state of another dtype": (
        2,
        lambda m, optimizer, s: optimizer.state[m[0].bias].update(sum=torch.ones(2).double()),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_is_format_2_only_if_the_first_release_would_misread_it(change):
    expected, apply = CHANGES[change]
    with Run("run") as run:
        model = torch.nn.Sequential(
            torch.nn.Linear(2, 2), torch.nn.Dropout(), torch.nn.BatchNorm1d(2)
        )
        model.register_buffer("count", torch.tensor(0))
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
        state = {"hidden": torch.zeros(2), "scores": Scores(), "head": torch.nn.Linear(1, 1)}
        run.restore(model=model, optimizer=optimizer, scheduler=scheduler, state=state)
        for _ in run.steps(until=1):
            model(torch.randn(3, 2)).sum().backward()
            optimizer.step()
            scheduler.step()
            apply(model, optimizer, state)
    assert format_of(run.latest().path / "checkpoint.json") == expected
    assert format_of("run/run.json") == 1
