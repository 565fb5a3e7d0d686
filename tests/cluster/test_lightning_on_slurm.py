"""A Lightning script on a real Slurm, where Lightning has its own ideas about signals and jobs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.jobs import ask, drained
from tests.integrations import lit
from tests.stops import attempts
from tests.support import REPOSITORY, cli, has_warned, wait_until, write

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]
EPOCHS = 12

SCRIPT = f"""
import json, os, pathlib, time
from tests.integrations import lit

def tick():
    if not os.environ.get("SLURM_RESTART_COUNT"):
        open("training", "w").close()
        time.sleep(1)

trainer = lit.everything(None, tick, workers=2, max_epochs={EPOCHS})
pathlib.Path("summary.json").write_text(json.dumps(lit.summary(trainer)))
"""


def test_a_preempted_job_comes_back_and_ends_as_the_unbroken_run():
    write("train.py", SCRIPT)
    cli("submit", "train.py", "--name", "job")
    wait_until(Path("training").exists, 400)
    urgent = ["--partition=high", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"]
    subprocess.run(["sbatch", *urgent], check=True)
    wait_until(lambda: not subprocess.check_output(["squeue", "-h"]), 500, pause=0.5)

    log = Path("runs/job/logs/slurm.log").read_text()
    endings = [(each.ending, each.verdict) for each in attempts("runs/job")]
    assert endings == [("stopped", None), ("finished", "exact")], log
    assert not has_warned(log)
    expected = lit.attempt(lit.everything, "unbroken", workers=2, max_epochs=EPOCHS).result
    assert json.loads(Path("summary.json").read_text()) == expected


def test_under_a_batch_script_of_the_users_own_the_job_requeues_itself_as_with_lightning():
    write("train.py", SCRIPT)
    write(
        "job.sh", f"#!/bin/bash\nexport PYTHONPATH={REPOSITORY}\nsrun {sys.executable} train.py\n"
    )
    job = ask("sbatch", "--parsable", "--requeue", "--open-mode=append", "-o", "log", "job.sh")
    wait_until(Path("training").exists, 400)
    ask("scancel", "--signal=USR1", job)
    drained(500)
    endings = [(each.ending, each.restart) for each in attempts("runs/train")]
    assert endings == [("stopped", 0), ("finished", 1)], Path("log").read_text()
