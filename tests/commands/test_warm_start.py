"""Which run a warm start means. `submit` and the attempt must agree on it."""

import subprocess
import sys

import pytest
import torch

from runmgr import Run
from tests.support import cli, refused, write


@pytest.fixture(autouse=True)
def experiment(in_an_empty_folder):
    write("experiments/copy.yaml", "seed: 0")
    write(
        "experiments/copy.py",
        """
        import torch

        def main(run):
            run.restore(model=torch.nn.Linear(1, 1, bias=False))
            run.save()
        """,
    )


def sources(*paths):
    """Runs whose one weight is their place in this list."""
    for number, path in enumerate(paths):
        with Run(path) as run:
            run.restore(model=(model := torch.nn.Linear(1, 1, bias=False)))
            torch.nn.init.constant_(model.weight, number)
            run.save()


@pytest.mark.parametrize(
    ("name", "reference", "meant", "others"),
    [
        ("a/b", "base", "X/base", ["runs/base"]),
        ("a/b/c", "base@0", "X/base", ["X/other/base"]),
        ("a/b", "base", "X/a/base", ["X/base", "runs/base"]),
        ("a/b", "other/base@latest", "X/other/base", ["X/base"]),
        ("a/base", "base", "X/base", []),
        ("a/b", "elsewhere/base", "elsewhere/base", ["X/base"]),
        ("a/b", "base", "runs/base", []),
        ("a/b", "lr@0", "X/lr@0", ["X/lr"]),
    ],
)
def test_submit_and_launch_find_the_nearest_run_of_that_name(name, reference, meant, others):
    sources(*others, meant)
    arguments = "copy", "--root=X", f"--name={name}", f"runmgr.warm_start={reference}"
    cli("submit", "--dry-run", *arguments)
    cli("launch", *arguments)
    assert Run(f"X/{name}").latest().load()["weight"].item() == len(others)


@pytest.mark.parametrize(
    ("reference", "cause"),
    [("base", "No run base"), ("b", "No run b"), ("gone.pt", "no file"), ("c/base@7", "@7")],
)
def test_submit_and_launch_refuse_the_same_sources(reference, cause):
    sources("X/c/base")
    arguments = "copy", "--root=X", "--name=a/b", f"runmgr.warm_start={reference}"
    assert cause in refused("submit", "--dry-run", *arguments)
    assert cause in refused("launch", *arguments)


def test_submit_needs_no_torch_to_look_for_it():
    code = "import sys, runmgr.commands.submit; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
