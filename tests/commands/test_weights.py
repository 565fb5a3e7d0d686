import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from runmgr import CheckpointError, Run
from runmgr.commands.weights import average
from tests.support import REPOSITORY, cli, in_child, refused, same_weights


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.narrow = nn.Linear(8, 8).bfloat16()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("flag", torch.tensor(False))


def make_run(model, scores, path="runs/run"):
    with Run(
        path, {"runmgr": {"keep_last": "all", "best_metric": "score", "best_mode": "min"}}
    ) as run:
        run.restore(model=model)
        for step in run.steps(until=len(scores)):
            for parameter in model.parameters():
                nn.init.normal_(parameter)
            for buffer in model.buffers():
                buffer.fill_(step)
            run.save(score=scores[step - 1])
    return run.checkpoints()


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [(["run", "--last=3"], [3, 4, 5]), (["run", "--best=2"], [1, 4]), (["run@5", "run@2"], [2, 5])],
)
def test_an_average_equals_a_float64_reference(arguments, steps):
    states = [each.load() for each in make_run(Tied(), [1, 5, 4, 2, 3]) if each.step in steps]
    cli("average", *arguments, "-o", "mean.safetensors")
    expected = {
        key: torch.stack([state[key].double() for state in states]).mean(0).to(last.dtype)
        if last.is_floating_point()
        else last
        for key, last in states[-1].items()
    }
    found = safetensors.torch.load_file("mean.safetensors")
    assert same_weights(found, expected)
    assert all(found[key].dtype == expected[key].dtype for key in found)
    Tied().load_state_dict(found)


def test_twenty_inputs_need_no_more_memory_than_two():
    in_child(make_run, nn.Linear(2048, 1024), range(20))
    # In a new interpreter: what earlier tests left of the heap moves the peak by several inputs.
    program = (
        "from runmgr.commands.weights import average; from tests.support import memory_growth\n"
        "print(*(memory_growth(average, 'run', last=count) for count in (2, 20)))"
    )
    env = os.environ | {"PYTHONPATH": str(REPOSITORY), "MALLOC_MMAP_THRESHOLD_": "131072"}
    few, many = map(int, subprocess.check_output([sys.executable, "-c", program], env=env).split())
    assert many < few + 8e6  # The size of one input.


def test_what_cannot_be_averaged_is_named():
    ours, theirs = make_run(Tied(), [1, 2]), make_run(nn.Linear(1, 1), [1], "runs/other")
    assert "has 2 such checkpoints, not 3" in refused("average", "run", "--last=3", "-o", "a.pt")
    assert "--last N" in refused("average", "run", "-o", "a.pt")
    with pytest.raises(CheckpointError, match="keys or shapes"):
        average([ours[0], theirs[0]])


def test_an_export_loads_without_runmgr():
    best = make_run(Tied(), [2, 1, 3])[1].load()
    cli("export", "run@best", "-o", "out/model.pt")
    cli("export", "run@best", "-o", "out/model.safetensors")
    assert same_weights(torch.load("out/model.pt", weights_only=True), best)
    assert same_weights(safetensors.torch.load_file("out/model.safetensors"), best)
    assert ".safetensors" in refused("export", "run", "-o", "model.onnx")
    assert "only: model" in refused("export", "run", "--module=ema", "-o", "a.pt", code=1)
