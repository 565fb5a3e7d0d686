"""Scripts with their own command line, on a real Slurm."""

import os
import subprocess
from pathlib import Path

import pytest

from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record
from tests.support import cli, outcome, wait_until, write
from tests.userscripts import CONFIG, HELPER, arguments, write_script

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm"), pytest.mark.xdist_group(__name__)]

WAITING = """
import os, time

def tick(run):
    if run.step == 4 and "SLURM_RESTART_COUNT" not in os.environ:
        open(f"{run.path}.training", "w").close()
        while not run._attempt.signals.received:
            time.sleep(0.1)

def after():
    pass
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("kind", ["argparse", "hydra"])
def test_a_sweep_is_requeued_on_its_frozen_code_and_ends_like_unbroken_runs(kind):
    write_script(kind)
    write("helper.py", WAITING)
    note = "$(touch x) `touch x`; %j" if kind == "argparse" else "'$(touch x)'"
    words = arguments(kind, lr="{lr}", note=note)
    command = "submit", "train.py", "--name=s", "--sweep", "lr=1e-2,3e-3", "--time=10"
    command += "runmgr.keep_last=1", "--", *words
    jobs = [line.split()[-1] for line in cli(*command).out.splitlines()]
    runs = [RunFolder(f"runs/s_lr={lr}") for lr in ("1e-2", "3e-3")]
    os.rename("train.py", "elsewhere.py")
    write("helper.py", "raise SystemExit('this is not the frozen copy')")
    write("conf/config.yaml", "neither: this")

    for job, run in zip(jobs, runs, strict=True):
        wait_until(Path(f"{run.path}.training").exists, 300)
        ask("scancel", "--signal=USR1", job)  # As Slurm warns of the time limit.
    wait_until(lambda: not ask("squeue", "-h"), 400, pause=0.5)

    os.rename("elsewhere.py", "train.py")
    write("helper.py", HELPER)
    write("conf/config.yaml", CONFIG)
    for lr, run in zip(("1e-2", "3e-3"), runs, strict=True):
        log, attempts = run.job_log.read_text(), read_record(run).attempts
        seen = [(each.restart, each.last_step, each.ending, each.verdict) for each in attempts]
        assert seen == [(0, 4, "stopped", None), (1, 18, "finished", "exact")], log
        assert "warning" not in log
        cli("launch", "train.py", f"--name=u{lr}", "--", *arguments(kind, lr=lr))
        assert outcome(run.path) == outcome(f"runs/u{lr}")
    assert "helper.py changed" in cli(*command, code=2).err
    write("helper.py", WAITING)
    assert cli(*command).out.count("already finished") == 2
    assert not list(Path().rglob("x"))


def test_a_script_may_start_its_own_process_group_and_rank_0_may_work_on_alone():
    code = """
    import os, pathlib, time, torch, runmgr
    torch.distributed.init_process_group("gloo")
    with runmgr.Run() as run:
        run.restore(model=torch.nn.Linear(1, 1))
        for _ in run.steps(until=2):
            pass
    if run.rank:
        pathlib.Path("pid").write_text(str(os.getpid()))
    else:
        time.sleep(6)
        status = pathlib.Path("/proc", pathlib.Path("pid").read_text(), "stat").read_text()
        pathlib.Path("other").write_text(status.rpartition(")")[2].split()[0])
    """
    write("train.py", code)
    cli("submit", "train.py", "--nodes=2")
    wait_until(lambda: not ask("squeue", "-h"), 300, pause=0.5)
    run = RunFolder("runs/train")
    record = read_record(run)
    assert record.script.has_returned, run.job_log.read_text()
    assert [(each.ranks, each.ending) for each in record.attempts] == [(2, "finished")]
    assert Path("other").read_text() != "Z"
