import pytest

from tests.rehearsing import rehearsal
from tests.support import REPOSITORY, costly, write

pytestmark = pytest.mark.slow

CODE = """
import random
import numpy as np
import torch

def main(run):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    chooser = {chooser}
    run.restore(model=model, optimizer=optimizer, {tracked})
    for _ in run.epochs(10):
        for x in run.steps(torch.utils.data.DataLoader(torch.randn(40, 2), 4, shuffle=True)):
            model(x * chooser.random()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
"""


@pytest.mark.parametrize("name", ["digits", costly("charlm"), costly("numerals"), "cartpole"])
def test_each_example_resumes_exactly(name, tmp_path):
    result = rehearsal(REPOSITORY / f"experiments/{name}.yaml", "--steps=9")
    assert "resumes exactly" in result.out
    assert ("no epoch ended" if name == "cartpole" else "an epoch's end") in result.out
    assert "resumed at step" not in result.out
    assert "mid-epoch" in result.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("chooser", "tracked", "verdict", "cause"),
    [
        ("random.Random(0)", "chooser=chooser", "does not resume", "`scheduler` (StepLR)"),
        ("random.Random(0)", "scheduler=scheduler", "does not resume", "`chooser` (Random)"),
        (
            "np.random.default_rng()",
            "scheduler=scheduler",
            "is not deterministic, even without interruptions",
            "np.random.default_rng() is unseeded at broken.py:10",
        ),
    ],
)
def test_the_cause_is_named(chooser, tracked, verdict, cause):
    write("experiments/broken.yaml", "")
    write("experiments/broken.py", CODE.format(chooser=chooser, tracked=tracked))
    text = rehearsal("broken", code=1).out
    assert verdict in text
    assert "First difference" in text
    assert cause in text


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
    run.restore(model=model, optimizer=optimizer, {tracked})
    for step in run.steps(until=1000):
        rb.items.append(torch.randn(1))
        if step > args.learning_starts:
            model(torch.stack(rb.items)).mean().backward()
            optimizer.step()
"""


def test_a_buffer_that_no_step_has_used_yet_is_named_and_the_advice_works():
    write("experiments/agent.yaml", "learning_starts: 100")
    write("experiments/agent.py", AGENT.format(tracked=""))
    text = rehearsal("agent", "--steps=6", code=1).out
    assert "`rb` (Buffer)" in text
    assert "run.restore(..., rb=rb)" in text

    write("experiments/agent.py", AGENT.format(tracked="rb=rb"))
    text = rehearsal("agent", "--steps=6").out
    assert "step 3 (mid-epoch) and step 4 (mid-epoch)" in text
    assert "Not seen: no optimizer stepped in these 6 steps." in text
