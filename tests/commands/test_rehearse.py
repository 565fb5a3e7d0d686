import pytest

from tests.rehearsing import rehearsal
from tests.support import REPOSITORY, write

pytestmark = pytest.mark.slow

CODE = """
import random
import numpy as np
import torch
from torch.optim import lr_scheduler

def main(run):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    phases = lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [4, 8])
    scheduler = lr_scheduler.SequentialLR(optimizer, list(phases), [3])
    chooser = {chooser}
    unused = np.random.default_rng(None)
    for _ in run.epochs(10):
        for x in run.steps(torch.utils.data.DataLoader(torch.randn(40, 2), 4, shuffle=True)):
            model(x * chooser.random() * {factor}).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
"""


@pytest.mark.parametrize("name", ["digits", "charlm", "numerals", "cartpole"])
def test_each_example_resumes_exactly(name, tmp_path):
    result = rehearsal(REPOSITORY / f"experiments/{name}.yaml", "--steps=9")
    assert "resumes exactly" in result.out
    assert ("no epoch ended" if name == "cartpole" else "an epoch's end") in result.out
    assert "resumed at step" not in result.out
    assert "mid-epoch" in result.out
    assert not list(tmp_path.iterdir())


def rehearse(chooser="random.Random(0)", factor="1", code=0):
    write("experiments/broken.yaml", "")
    write("experiments/broken.py", CODE.format(chooser=chooser, factor=factor))
    return rehearsal("broken", "--steps=9", code=code).out


def test_state_without_a_name_is_no_fault():
    assert "resumes exactly" in rehearse()


def test_state_in_a_librarys_globals_is_noticed():
    text = rehearse(factor='vars(np).setdefault("first", float(x[0, 0]))', code=1)
    assert "does not resume" in text
    assert "First difference: model" in text


def test_an_unseeded_generator_is_named_if_it_is_used():
    text = rehearse("np.random.default_rng()", code=1)
    assert "is not deterministic, even without interruptions" in text
    assert "held in `chooser` (Generator)" in text


AGENT = """
import dataclasses, torch

@dataclasses.dataclass
class Args:
    learning_starts: int

class Buffer:
    def __init__(self):
        self.items = []

def main(run):
    args, model, rb = Args(**run.hparams), torch.nn.Linear(1, 1), Buffer()
    optimizer = torch.optim.Adam(model.parameters())
    for step in run.steps(until=1000):
        rb.items.append(torch.randn(1))
        if step > args.learning_starts:
            model(torch.stack(rb.items)).mean().backward()
            optimizer.step()
"""


def test_a_buffer_that_no_step_has_used_yet_comes_back_and_the_gap_is_told():
    write("experiments/agent.yaml", "learning_starts: 100")
    write("experiments/agent.py", AGENT)
    text = rehearsal("agent", "--steps=6").out
    assert "step 3 (mid-epoch) and step 4 (mid-epoch)" in text
    assert "Not seen: no optimizer stepped in these 6 steps." in text
