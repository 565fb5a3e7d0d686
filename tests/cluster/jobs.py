"""What the tests of Slurm share."""

import os
import shutil
import subprocess
from pathlib import Path

from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record
from tests.support import cli, wait_until, write

RUN = "runs/job_seed0"
TIMED_OUT = "error: Socket timed out on send/recv operation"


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def submit(*arguments, **environment):
    return cli("submit", "job", *arguments, env=environment).out.split()[-1]


def drained(timeout=300):
    wait_until(lambda: not ask("squeue", "-h"), timeout, pause=0.5)


def preempt():
    options = "--partition=high", "--nodes=2", "--exclusive", "--output=/dev/null"
    ask("sbatch", *options, "--wrap=true")


def attempts(run=RUN):
    return read_record(RunFolder(run)).attempts


def standing_in(**programs):
    """A PATH on which each program is this shell code. `$real` is what it stands in for."""
    for name, code in programs.items():
        write(f"bin/{name}", f"#!/bin/bash\nreal={shutil.which(name)}\n{code}\n").chmod(0o755)
    return f"{Path('bin').absolute()}:{os.environ['PATH']}"
