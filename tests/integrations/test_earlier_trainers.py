"""Format 2 stored a Trainer's objects in another way. With no random data, such a run must end
as it would have.
"""

import json
import os
import subprocess
import sys

import pytest

from runmgr import Run
from tests.release.releases import unpack
from tests.support import has_warned, write

SHARED = """
import os, signal, sys, torch

folder, stop_at = sys.argv[1], int(sys.argv[2])

class Counts:
    def __init__(self):
        self.steps, self.draws, self.layer = 0, [], torch.nn.Linear(1, 1)
        self.generator = torch.Generator().manual_seed(1)

    def count(self):
        self.steps += 1
        self.draws.append(torch.rand((), generator=self.generator).item())
        self.layer.weight.data += self.draws[-1]
        if self.steps == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

def report(model, counts, *more):
    weights = [each.tolist() for each in (*model.parameters(), counts.layer.weight)]
    print("RESULT", weights, counts.steps, counts.draws, *more)
"""
SCRIPTS = {
    "lightning": """
import lightning as L
from runmgr.integrations.lightning import Trainer

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.target = torch.nn.Linear(4, 4), 1.0

    def training_step(self, x):
        self.target *= 0.9
        return (self.net(x) - self.target).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)

class Callback(Counts, L.Callback):
    def on_train_batch_end(self, *_):
        self.count()

L.seed_everything(1)
model, callback = Model(), Callback()
trainer = Trainer(callbacks=[callback], default_root_dir=folder, max_epochs=3, logger=False,
                  accelerator="cpu", enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, 4), 4))
report(model, callback, model.target)
""",
    "transformers": """
import transformers as T
from runmgr.integrations.transformers import Trainer

class Callback(Counts, T.TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.count()

T.set_seed(0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, (32, 4)).tolist()]
sizes = dict(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1)
sizes |= dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
model, callback = T.GPT2LMHeadModel(T.GPT2Config(**sizes)), Callback()
arguments = T.TrainingArguments(folder, max_steps=12, logging_steps=4, report_to=[], use_cpu=True,
                                per_device_train_batch_size=4, disable_tqdm=True)
output = Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
report(model, callback, output.training_loss)
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("framework", SCRIPTS)
def test_a_run_of_format_2_goes_on_through_another_stop_to_the_same_end(framework, tmp_path):
    pytest.importorskip(framework)
    (release := tmp_path / "release").mkdir()
    unpack("format 2", release)
    write("train.py", SHARED + SCRIPTS[framework])

    def train(folder, stop_at=0, **variables):
        command = [sys.executable, "train.py", folder, str(stop_at)]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == (75 if stop_at else 0), done.stderr
        assert not has_warned(done.stderr)
        return done.stdout.partition("RESULT")[2]

    expected = train("unbroken", PYTHONPATH=str(release))
    train("run", 5, PYTHONPATH=str(release))
    assert json.loads((Run("run").latest().path / "checkpoint.json").read_text())["format"] < 3
    train("run", 9)
    assert train("run") == expected != ""
