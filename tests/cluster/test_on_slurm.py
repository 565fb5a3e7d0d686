"""On a real two-node Slurm. Jobs train slowly until the file `go` exists."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from runmgr import Run
from tests import ranked, trainings
from tests.cluster.jobs import RUN, ask, attempts, drained, preempt, standing_in, submit
from tests.support import (
    Child,
    cli,
    in_child,
    on_ranks,
    outcome,
    refused,
    run_main,
    wait_until,
    write,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm"), pytest.mark.xdist_group(__name__)]
EPOCHS = 40

CODE = """
import os, pathlib, time
import helper
from runmgr.store import commit
from tests import ranked, trainings

def main(run):
    assert pathlib.Path("data.txt").read_text() == "data" and helper.VERSION == 1
    if run.hparams.get("fail"):
        raise ZeroDivisionError
    if run.hparams.get("slow_save"):
        stage = commit.stage
        commit.stage = lambda *a: (open("saving", "w").close(), time.sleep(3), stage(*a))[2]

    def tick():
        open(f"{run.path}.training{os.environ.get('SLURM_RESTART_COUNT', 0)}", "w").close()
        if not os.path.exists("go"):
            time.sleep(run.hparams.get("pause", 0.5))

    if run.world_size > 1:
        ranked.loop(run, tick, workers=1, epochs=run.hparams.epochs)
    else:
        trainings.classic(run, tick, 2)
"""


@pytest.fixture(autouse=True)
def experiment(in_an_empty_folder):
    write("experiments/job.yaml", f"epochs: {EPOCHS}\nrunmgr: {{save_every: 1h}}")
    write("experiments/job.py", CODE)
    write("experiments/helper.py", "VERSION = 1")
    write("data.txt", "data")


def training(restart, run=RUN, timeout=120):
    wait_until(Path(f"{run}.training{restart}").exists, timeout)


def ends_like_an_unbroken_run(run=RUN):
    Path("go").touch()
    drained()
    in_child(trainings.train, "unbroken", workers=2, epochs=EPOCHS)
    assert attempts(run)[-1].ending == "finished", Path(run, "logs/slurm.log").read_text()
    assert outcome(run) == outcome("unbroken")


def test_three_preemptions_an_outside_requeue_and_a_kill_change_nothing():
    job = submit()
    for restart in range(3):
        training(restart)
        preempt()
    training(3)
    ask("scontrol", "requeue", job)
    training(4)
    os.kill(attempts()[-1].pid, signal.SIGKILL)
    drained()  # A crash is not requeued by itself.
    ask("scontrol", "requeue", job)
    ends_like_an_unbroken_run()
    assert [each.ending for each in attempts()] == ["stopped"] * 4 + [None, "finished"]
    assert [each.first_step for each in attempts()[1:5]] == [
        each.last_step for each in attempts()[:4]
    ]


def test_the_warning_signal_the_time_limit_and_a_save_that_outlasts_it():
    # A harmless signal in place of the warning, so that a job meets the limit itself.
    unwarned = standing_in(sbatch='exec $real "${@:1:$#-1}" --signal=CONT@1 "${@: -1}"')
    # Slurm looks at the clock every 30 seconds, so the three wait side by side.
    jobs = {
        "warned": submit("--name=warned", "--time=10", "--lead-time=100"),
        "timed_out": submit("--name=timed_out", "--time=10", PATH=unwarned),
        "killed": submit("--name=killed", "+pause=100", "--time=10", PATH=unwarned),
    }
    for name in jobs:
        training(0, f"runs/{name}")
    ask("scontrol", "update", f"jobid={jobs['warned']}", "timelimit=2")
    for name in ("timed_out", "killed"):
        ask("scontrol", "update", f"jobid={jobs[name]}", "endtime=now+1")
    wait_until(
        lambda: all(attempts(f"runs/{name}")[0].ending for name in ("warned", "timed_out")), 120
    )
    # A requeued job keeps its limit. So near the lead time, each attempt would be warned within 30
    # seconds, which on a busy machine is before its first step.
    ask("scontrol", "update", f"jobid={jobs['warned']}", "timelimit=10")
    Path("go").touch()
    for name in jobs:
        ends_like_an_unbroken_run(f"runs/{name}")
    assert attempts("runs/warned")[0].reason == "signal SIGUSR1"
    assert attempts("runs/timed_out")[0].reason == "signal SIGTERM"
    assert attempts("runs/killed")[0].ending is None


def test_two_ranks_on_two_nodes_survive_preemption():
    submit("epochs=10", "--name=job_seed0", "--nodes=2")
    training(0)
    preempt()
    wait_until(lambda: attempts()[0].ending)
    Path("go").touch()
    drained()
    on_ranks(2, ranked.train, "unbroken", epochs=10, workers=1)
    assert outcome(RUN) == outcome("unbroken")
    assert [(each.ranks, each.ending) for each in attempts()] == [(2, "stopped"), (2, "finished")]


def test_scancel_also_during_the_save_and_stop_leave_a_sound_checkpoint_and_no_job():
    jobs = {
        name: submit(f"--name={name}", *extra)
        for name, extra in {
            "cancelled": [],
            "stopped": [],
            "saving": ["+slow_save=true", "+pause=3"],
        }.items()
    }
    submit("--name=failing", "+fail=true")
    training(0, "runs/saving")
    ask("scancel", "--signal=USR1", jobs["saving"])
    wait_until(Path("saving").exists)
    ask("scancel", jobs["saving"])
    training(0, "runs/cancelled")
    ask("scancel", jobs["cancelled"])
    training(0, "runs/stopped")
    cli("stop", "stopped")
    drained()
    for name in jobs:
        (attempt,) = attempts(f"runs/{name}")
        Run(f"runs/{name}").latest().verify()
        assert (attempt.ending, attempt.last_step) == ("stopped", Run(f"runs/{name}").step)
    assert [each.ending for each in attempts("runs/failing")] == ["failed"]
    assert "ZeroDivisionError" in cli("logs", "failing").out


def test_one_task_of_a_sweep_requeues_alone_and_only_the_unfinished_are_submitted_again():
    last = submit("--sweep", "seed=1,0")
    training(0, "runs/job_seed1"), training(0)
    ask("scancel", "--signal=USR1", last)
    wait_until(lambda: attempts()[0].ending)
    cli("stop", "job_seed1")
    ends_like_an_unbroken_run()
    assert (len(attempts()), len(attempts("runs/job_seed1"))) == (2, 1)
    again = cli("submit", "job", "--sweep", "seed=1,0").out
    assert "job_seed1: submitted" in again
    assert "job_seed0 is already finished" in again


def test_a_queued_job_is_submitted_once_ignores_edits_and_keeps_odd_text_as_text():
    name = "a b 'c' \"d\" $(touch hacked) 100%j\né"
    arguments = [
        "submit",
        "job",
        f"--name={name}",
        f"+note={name}",
        "--sbatch=hold",
        f"--sbatch=comment={name}",
    ]
    racers = [Child(run_main, *arguments, "--setup", "echo set up") for _ in range(2)]
    assert sorted("already queued" in each.wait().out for each in racers) == [False, True]
    (listed,) = json.loads(cli("ls", "--json").out)
    assert (listed["status"], listed["slurm"]["state"]) == ("queued", "PENDING")
    write("experiments/helper.py", "VERSION = 2")
    write("experiments/job.py", "raise SystemExit(9)")
    write("experiments/job.yaml", "epochs: [")
    ask("scontrol", "release", listed["slurm"]["job"])
    ends_like_an_unbroken_run(f"runs/{name}")
    assert Run(f"runs/{name}").hparams.note == name
    assert "set up" in cli("logs", name, "--slurm").out
    assert not list(Path().rglob("hacked"))


def test_a_job_that_makes_no_progress_is_not_requeued_for_ever():
    submit("runmgr.slurm.max_stalls=2", "--setup", "srun() { return 143; }")
    drained()
    log = Path(RUN, "logs/slurm.log").read_text()
    assert (log.count("requeueing job"), log.count("is not requeued")) == (1, 1)


def test_what_slurm_refuses_is_said_at_submission_and_a_queued_job_can_be_stopped():
    assert "nowhere" in refused("submit", "job", "--partition=nowhere")
    submit("--sbatch=hold")
    assert "is stopped" in cli("stop", "job_seed0").out
    drained()


def test_a_batch_script_of_ones_own_from_the_docs_resumes_whatever_happens_to_the_yaml():
    page = (Path(os.environ["PYTHONPATH"]) / "docs/guides/clusters.md").read_text()
    script = "#!/bin/bash" + page.split("```bash\n#!/bin/bash")[1].split("```")[0]
    write("own.sbatch", script.replace("charlm", "job"))
    subprocess.run(
        ["sbatch", "own.sbatch"],
        check=True,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
    )
    training(0)
    write("experiments/job.yaml", "epochs: 1\nseed: 5")
    preempt()
    wait_until(lambda: attempts()[0].ending)
    ends_like_an_unbroken_run()
    assert "keeps the old ones" in "".join(path.read_text() for path in Path().glob("slurm-*.out"))
