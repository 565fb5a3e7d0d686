"""A model that we did not write. It downloads distilgpt2."""

import os
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from torch.utils.data import DataLoader

from runmgr import Run
from tests.support import cli, in_child, outcome, same_weights

NAME = "distilbert/distilgpt2"
DOWNLOAD = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained({NAME!r}), AutoModelForCausalLM.from_pretrained({NAME!r})
"""


@pytest.mark.slow
def test_distilgpt2_resumes_exactly_and_its_export_loads_in_transformers():
    import transformers

    online = os.environ | {"HF_HUB_OFFLINE": "0"}  # All else in the tests is offline.
    subprocess.run([sys.executable, "-c", DOWNLOAD], env=online, check=True)

    def fine_tune(path, stop_at=None):
        with Run(path, {"runmgr": {"keep_last": 1}}) as run:
            text = transformers.AutoTokenizer.from_pretrained(NAME)(topics["assert"]).input_ids
            loader = DataLoader(torch.tensor(text).unfold(0, 16, 16), 2, shuffle=True)
            model = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
            scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 6)
            run.restore(model=model, optimizer=optimizer, scheduler=scheduler)
            for tokens in run.steps(loader, until=6):
                (loss := model(tokens, labels=tokens).loss).backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                run.log(loss=loss)
                if run.step == stop_at:
                    signal.raise_signal(signal.SIGTERM)

    def load_export():
        transformers.AutoConfig.from_pretrained(NAME).save_pretrained("export")
        tuned = transformers.AutoModelForCausalLM.from_pretrained("export").state_dict()
        original = transformers.AutoModelForCausalLM.from_pretrained(NAME).state_dict()
        assert same_weights(tuned, Run("run").latest().load())
        assert not same_weights(tuned, original)

    in_child(fine_tune, "unbroken")
    in_child(fine_tune, "run", stop_at=3, code=75)
    in_child(fine_tune, "run")
    assert outcome("run") == outcome("unbroken")
    cli("export", "run", "-o", "export/model.safetensors")
    in_child(load_export)
