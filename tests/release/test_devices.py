"""Devices other than the CPU. The tests for a GPU and for XLA have never run on one.

For XLA, set XLA_PYTHON to the Python of an environment that has runmgr and torch_xla.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from runmgr import Run
from runmgr.state.compare import fingerprint
from tests.support import REPOSITORY, outcome


@pytest.fixture(scope="module")
def with_gpu():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["TEST_VISIBLE_DEVICES"]}
    if environment["CUDA_VISIBLE_DEVICES"] == "all":
        del environment["CUDA_VISIBLE_DEVICES"]
    probe = [sys.executable, "-c", "import torch; torch.ones(1).cuda()"]
    if not torch.version.cuda or subprocess.run(probe, env=environment).returncode:
        pytest.skip("there is no GPU")
    return environment


def train(environment, path, stop_at=0, kind="plain", python=sys.executable):
    command = [python, REPOSITORY / "tests/on_accelerator.py", path, str(stop_at), kind]
    assert subprocess.run(command, env=environment).returncode == (75 if stop_at else 0)


@pytest.mark.parametrize("kind", ["plain", "fused"])
def test_mixed_precision_resumes_exactly_with_state_in_place_and_no_higher_peak(with_gpu, kind):
    train(with_gpu, "unbroken", 0, kind)
    for stop_at in (3, 5, 0):
        train(with_gpu, "run", stop_at, kind)
    assert outcome("run") == outcome("unbroken")
    assert Path("run.places").read_text() == Path("unbroken.places").read_text()
    assert int(Path("run.peak").read_text()) <= int(Path("unbroken.peak").read_text())


def test_a_background_save_holds_the_state_of_its_own_step(with_gpu):
    train(with_gpu, "unbroken")
    train(with_gpu, "stopped", 4)
    (in_background,) = (each for each in Run("unbroken").checkpoints() if each.step == 4)
    for name in ("model", "optimizer"):
        waited_for = Run("stopped").latest().load(name)
        assert fingerprint(in_background.load(name)) == fingerprint(waited_for)


def test_a_run_moves_to_the_cpu_and_back(with_gpu):
    train(with_gpu, "run", 3)
    train(os.environ, "run", 5)
    train(with_gpu, "run")
    assert "('exp_avg', 'cuda')" in Path("run.places").read_text()
    assert all(tensor.is_cpu for tensor in Run("run").latest().load().values())


@pytest.mark.parametrize("kind", ["lazy", "xla"])
def test_a_device_that_computes_lazily_resumes_exactly(kind):
    if not (python := os.environ.get("XLA_PYTHON") if kind == "xla" else sys.executable):
        pytest.skip("XLA_PYTHON is not set")
    for path, stop_at in (("unbroken", 0), ("run", 3), ("run", 0)):
        train(os.environ | {"PJRT_DEVICE": "CPU"}, path, stop_at, kind, python)
    assert outcome("run") == outcome("unbroken")
    assert f"('exp_avg', '{kind}')" in Path("run.places").read_text()
