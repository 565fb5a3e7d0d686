"""Loops that take gradients for one update. A checkpoint inside one would be of no use."""

from pathlib import Path

import pytest

from runmgr import Run
from tests.adopting.beside_python import TORCH, assert_same_bits, lay_out, plain, record, runmgr
from tests.release.releases import unpack

pytestmark = pytest.mark.slow

SCRIPT = """
    seed()
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def laplacian(x):
        [slope], total = torch.autograd.grad(model(x).sum(), x, create_graph=True), 0
        for side in range(2):
            total += torch.autograd.grad(slope[:, side].sum(), x, create_graph=True)[0][:, side]
            {}
        return total

    def hard_points():
        x = torch.rand(4, 2, requires_grad=True)
        for _ in range(2):
            model(x).square().sum().backward()
            x = (x + x.grad).detach().requires_grad_()
        return x

    first = laplacian(torch.ones(1, 2, requires_grad=True)).item()
    for step in range(10):
        x = hard_points()
        optimizer.zero_grad()
        laplacian(x).square().mean().backward()
        optimizer.step()
        {}
    finish(model, first)
"""


def test_they_give_no_steps():
    lay_out(SCRIPT.format("tick()", ""))
    assert_same_bits(stops=("SIGTERM 7", "SIGKILL 11"), imported=TORCH)
    assert Run("ours/runs/job").step == 10


def test_a_stored_run_that_has_counted_them_goes_on_counting_them(monkeypatch):
    lay_out(SCRIPT.format("", "tick()"))
    (release := Path("release").absolute()).mkdir()
    unpack("a5ad4bb", release)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(release))
        runmgr("launch", "train.py", "--name=job", stop="SIGTERM 3", codes=(75,))
    runmgr("resume", "job", stop="SIGTERM 3", codes=(75,), imported=TORCH)
    runmgr("resume", "job", imported=TORCH)
    assert Path("ours/result").read_text() == plain(imported=TORCH)
    assert (Run("ours/runs/job").step, record().attempts[-1].verdict) == (42, "exact")
