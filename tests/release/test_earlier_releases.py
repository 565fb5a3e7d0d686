"""Earlier releases, taken from git, train and stop runs. Today's code must finish them."""

import inspect
import json
import os
import subprocess
import sys

import pytest
import torch

from runmgr import Run
from runmgr.objects.compare import fingerprint
from runmgr.store.record import read_record
from tests.release import shapes
from tests.release.releases import COMMITS, unpack
from tests.support import in_child, on_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("earlier releases"),
    pytest.mark.parametrize("shape", [each.__name__ for each in shapes.SHAPES]),
]


@pytest.fixture(scope="module", params=COMMITS)
def left_by_the_release(request, tmp_path_factory):
    code, runs = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("runs")
    if "check_available" not in inspect.signature(torch.accelerator.current_accelerator).parameters:
        pytest.skip("the first release cannot run on this torch")
    unpack(request.param, code)
    result = subprocess.run(
        [sys.executable, "-P", shapes.__file__, runs],
        env=os.environ | {"PYTHONPATH": str(code)},
        cwd=runs,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(code)), "the installed runmgr stood in for the release"
    return runs


def finish_all(folder):
    for shape in shapes.SHAPES:
        for name in (f"stopped{step}" for step in shapes.STOPS):
            shapes.train(folder / shape.__name__ / name, shape)


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def runs(request, left_by_the_release):
    folder = left_by_the_release / str(request.param)
    for step in shapes.STOPS:
        stopped = [Run(folder / shape.__name__ / f"stopped{step}") for shape in shapes.SHAPES]
        assert {run.step for run in stopped} == {step}
    if request.param == 1:
        in_child(finish_all, folder)
    else:
        on_ranks(request.param, finish_all, folder)
    return folder


def ending(path):
    run, ranks = Run(path), sorted(path.parent.glob(f"{path.name}.rank*.json"))
    return {
        "metrics": run.metrics(),
        "ranks": [json.loads(file.read_text()) for file in ranks],
        "saved": (run.step, run.epoch, fingerprint(run.latest().load())),
    }


@pytest.mark.parametrize("step", shapes.STOPS)
def test_a_pass_that_it_stopped_is_finished_with_the_samples_that_are_left(runs, shape, step):
    path = runs / shape / f"stopped{step}"
    resumed, release = ending(path), ending(runs / shape / "release")
    assert {len(rank["warnings"]) for rank in resumed["ranks"]} == {0}, resumed["ranks"]
    assert read_record(Run(path)._folder).attempts[-1].verdict == "changed"
    assert resumed["saved"][:2] == release["saved"][:2]
    ours, theirs = (
        [r["samples"] for r in e["metrics"] if "samples" in r] for e in (resumed, release)
    )
    end_of_pass = -(-step // shapes.STEPS) * shapes.STEPS
    assert ours[:end_of_pass] == theirs[:end_of_pass]
    assert shape != "without_random_numbers" or resumed == release
