"""On a real Slurm: crashes, hangs, a silent controller, and surroundings that mislead."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from runmgr.cluster import slurm as commands
from tests import ranked, trainings
from tests.cluster.jobs import (
    RUN,
    TIMED_OUT,
    ask,
    attempts,
    drained,
    preempt,
    standing_in,
    submit,
)
from tests.support import (
    cli,
    in_child,
    on_ranks,
    outcome,
    refused,
    wait_until,
    write,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm"), pytest.mark.xdist_group(__name__)]

# `faults` has a step and a line of code for each start of the job. The last rank runs it.
CODE = """
import ctypes, os, pathlib, signal, time
from tests import ranked, trainings

def wait_for(name):
    pathlib.Path(f"{name}.awaited").touch()
    while not os.path.exists(name):
        time.sleep(0.1)

def main(run):
    faults = dict(enumerate(run.hparams.faults))
    step, _, code = faults.get(int(os.environ.get("SLURM_RESTART_COUNT", 0)), "-1").partition(" ")

    def tick():
        if (run.step, run.rank) == (int(step), run.world_size - 1):
            time.sleep(1)  # For a save in flight.
            exec(code)

    ranked.loop(run, tick) if run.world_size > 1 else trainings.classic(run, tick, 0)
"""
# In place of the ranks' Python, for tests of what they are given.
PROBE = """#!/bin/bash
echo "$SLURM_STEP_NUM_TASKS $SLURM_CPUS_ON_NODE $SLURM_JOB_NAME $FROM_SETUP $RANK" >>{run}.given
"""


def experiment(*faults, **settings):
    write(
        "experiments/job.yaml", str({"faults": [*faults], "runmgr": {"save_every": 2} | settings})
    )
    write("experiments/job.py", CODE)


def log(run=RUN):
    return Path(run, "logs/slurm.log").read_text()


def is_like_an_unbroken_run(run=RUN):
    assert attempts(run)[-1].ending == "finished", log(run)
    if not Path("unbroken").exists():
        in_child(trainings.train, "unbroken")
    return outcome(run) == outcome("unbroken")


def test_a_crash_and_a_kill_end_bit_identical_and_endless_crashes_end_after_retries():
    experiment("3 1 / 0", "7 os.kill(os.getpid(), signal.SIGKILL)", retries=1)
    submit()
    experiment(*["3 1 / 0"] * 9, retries=2)
    submit("--name=hopeless")
    drained(600)
    assert [each.ending for each in attempts()] == ["failed", None, "finished"], log()
    assert is_like_an_unbroken_run()
    assert [each.ending for each in attempts("runs/hopeless")] == ["failed"] * 3
    assert "runmgr.retries is 2" in log("runs/hopeless")


def test_a_hung_rank_ends_bit_identical():
    # The second hang holds the GIL.
    faults = "3 time.sleep(1e6)", "6 ctypes.PyDLL(None).sleep(10**6)"
    experiment(*faults, retries=1, hang_timeout=20)
    submit("--nodes=2")
    drained(600)
    on_ranks(2, ranked.train, "unbroken")
    assert [each.ending == "finished" for each in attempts()] == [False, False, True], log()
    assert outcome(RUN) == outcome("unbroken")


def test_a_controller_that_times_out_does_not_end_the_chain():
    # The job's first srun gets no answer either.
    failing = f'[ "$SLURM_RESTART_COUNT" ] || srun() {{ echo {TIMED_OUT}; return 1; }}'
    experiment("-1", "3 wait_for('frozen'); signal.raise_signal(signal.SIGUSR1)")
    submit("--setup", failing)
    wait_until(Path("frozen.awaited").exists, 300)
    controller = int((Path(os.environ["SLURM_CONF"]).parents[1] / "run/slurmctld.pid").read_text())
    os.kill(controller, signal.SIGSTOP)
    try:
        Path("frozen").touch()
        wait_until(lambda: "Trying again" in log(), 300, pause=0.3)
    finally:
        os.kill(controller, signal.SIGCONT)
    drained()
    assert [(each.restart, each.ending) for each in attempts()] == [(1, "stopped"), (2, "finished")]
    assert is_like_an_unbroken_run()


@pytest.mark.parametrize("has_arrived", [True, False])
def test_a_submission_whose_answer_is_lost_is_queued_once(has_arrived, monkeypatch):
    monkeypatch.setattr(commands, "_FIRST_PAUSE", 0.1)
    experiment()
    first = f'touch tried; {"$real" if has_arrived else "true"} "$@" >&2; echo {TIMED_OUT} >&2'
    path = standing_in(sbatch=f'[ -e tried ] && exec $real "$@"; {first}; exit 1')
    job = submit("--sbatch=hold", "--sweep=seed=0,1", PATH=path)
    assert ask("squeue", "-h", "--array", "--format=%i").split() == [f"{job[:-1]}0", job]


def test_a_submission_that_was_given_up_is_found_by_the_next(monkeypatch):
    monkeypatch.setattr(commands, "PATIENCE", 0)
    experiment()
    path = standing_in(sbatch=f'$real "$@" >&2; echo {TIMED_OUT} >&2; exit 1')
    message = refused("submit", "job", "--sbatch=hold", code=1, env={"PATH": path})
    assert "may have been queued" in message
    assert submit("--sbatch=hold") == ask("squeue", "-h", "--format=%i")


def probed(name, *options, **environment):
    """For each rank: how many there are, its node's CPUs, the job's name, and two variables."""
    probe = write(f"{name}.sh", PROBE.format(run=name)).absolute()
    probe.chmod(0o755)
    flags = [f"--sbatch={each}" for each in options]
    setup = f"--setup=runmgr=({probe}); export FROM_SETUP=set; requeue() {{ :; }}"
    submit(f"--name={name}", setup, *flags, **environment)
    drained()
    assert Path(f"{name}.given").exists(), log(f"runs/{name}")
    return Path(f"{name}.given").read_text().split("\n")[:-1]


def test_ranks_get_the_gpus_and_all_the_cpus_of_their_job():
    experiment()
    assert probed("a", "gres=gpu:4") == ["4 4 a set "] * 4
    assert probed("b", "gpus-per-node=a:2,b:1", "cpus-per-task=5") == ["3 15 b set "] * 3
    assert probed("c", "exclusive", "ntasks-per-node=2") == ["2 16 c set "] * 2


def test_gpus_in_all_go_equally_to_as_few_nodes_as_can_hold_them():
    experiment()
    # A node has four, and by itself Slurm would give out four and two.
    assert probed("a", "gpus=6") == ["6 3 a set "] * 6


def test_neither_sbatch_variables_nor_an_enclosing_job_change_the_job():
    experiment()
    enclosing = ask("srun", "--ntasks=3", "--cpus-per-task=2", "--nodes=1", "--label", "env")
    lines = [line[3:].split("=", 1) for line in enclosing.splitlines() if line[:8] == "1: SLURM"]
    profile = {"JOB_NAME": "other", "ARRAY_INX": "0-3", "NO_REQUEUE": "", "WAIT": "1"}
    profile |= {"ERROR": "errors", "OUTPUT": "output", "EXPORT": "NONE", "SIGNAL": "KILL@1"}
    variables = {f"SBATCH_{name}": value for name, value in profile.items()}
    assert probed("a", "exclusive", **variables) == ["1 16 a set "]
    assert probed("b", "exclusive", **dict(lines), RANK="1") == ["1 16 b set "]
    job = submit("--sbatch=hold", SBATCH_PARTITION="spare", **variables)
    assert {"Requeue=1", "Partition=spare"} <= set(ask("scontrol", "show", "job", job).split())
    assert not {"errors", "output"} & set(os.listdir())


def test_what_is_typed_into_an_interactive_step_is_one_rank_unless_srun_starts_it():
    write(
        "size.py",
        """
        import sys
        from runmgr.store.provenance import launched_ranks
        with open(sys.argv[1], "a") as file:
            print(launched_ranks()[1], file=file)
        """,
    )
    size = f"{sys.executable} size.py"
    typed = f"{size} typed; srun --overlap -n2 bash -c 'timeout 99 {size} nested; :'; exit\n"
    for command, keys in ((["bash", "--norc"], typed), (["bash", "-c", f"{size} direct; :"], "")):
        screen, terminal = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        with subprocess.Popen(["srun", "-n4", "--pty", *command], **streams) as step:
            time.sleep(1)
            os.write(screen, keys.encode())
            wait_until(lambda: step.poll() is not None, 120)
        os.close(screen), os.close(terminal)
    found = {name: Path(name).read_text().split() for name in ("typed", "nested", "direct")}
    assert found == {"typed": ["1"], "nested": ["2"] * 2, "direct": ["4"] * 4}


@pytest.mark.parametrize("grace", [20, 0])
def test_a_job_that_preemption_cancels_comes_back(grace):
    ask("scontrol", "update", "partition=spare", f"gracetime={grace}")
    experiment("3 wait_for('preempted')")
    submit("--partition=spare")
    wait_until(Path("preempted.awaited").exists, 300)
    preempt()
    wait_until(lambda: "got SIGTERM" in log())
    Path("preempted").touch()
    drained()
    assert len(attempts()) == 2, log()
    assert is_like_an_unbroken_run()


def test_a_job_that_is_cancelled_during_its_grace_time_stays_away():
    ask("scontrol", "update", "partition=spare", "gracetime=300")
    experiment("3 wait_for('cancelled')", retries=1)
    job = submit("--partition=spare")
    wait_until(Path("cancelled.awaited").exists, 300)
    preempt()
    wait_until(lambda: "got SIGTERM" in log())
    ask("scancel", job)
    Path("cancelled").touch()
    drained()
    assert len(attempts()) == 1
    assert "not running" in cli("stop", "job_seed0").out
