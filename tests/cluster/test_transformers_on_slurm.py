"""The Trainer of Transformers, preempted on a real Slurm."""

import subprocess
from pathlib import Path

import pytest

from tests.support import cli, wait_until, write

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]

CODE = """
import os, time
from transformers import TrainerCallback
from tests import tuning

class Waiting(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 4 and not os.path.exists("go"):
            open("training", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.1)

def main(run):
    parts = {"callbacks": [Waiting()]}
    tuning.train(run.path, parts=lambda: parts, dataloader_num_workers=1, max_steps=7)
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_preempted_trainer_ends_like_an_unbroken_one(nodes):
    from tests import tuning

    write("experiments/tune.yaml", "seed: 0")
    write("experiments/tune.py", CODE)
    cli("submit", "tune", "--name=job", f"--nodes={nodes}")
    log = Path("runs/job/logs/slurm.log")
    wait_until(lambda: Path("training").exists() or not ask("squeue", "-h"), 400, pause=0.3)
    assert Path("training").exists(), log.read_text()
    ask("sbatch", "--partition=high", "--nodes=2", "--exclusive", "-o/dev/null", "--wrap=true")
    wait_until(lambda: "got SIG" in log.read_text(), pause=0.2)
    Path("go").touch()
    wait_until(lambda: not ask("squeue", "-h"), 400, pause=0.3)

    ends = [(each.ending, each.last_step) for each in tuning.attempts("runs/job")]
    assert ends == [("stopped", 4), ("finished", 7)], log.read_text()
    cli("launch", "tune", "--name=unbroken", f"--nproc={nodes}")
    assert tuning.result("runs/job") == tuning.result("runs/unbroken")
