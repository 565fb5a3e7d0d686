import json
import signal
from pathlib import Path

import pytest
import yaml

from runmgr import Run
from runmgr.commands.launch import launch, resume
from tests import trainings
from tests.support import (
    Child,
    cli,
    expect,
    in_child,
    outcome,
    refused,
    run_main,
    wait_until,
    write,
)

RUN = "runs/tiny_seed0"


@pytest.fixture(autouse=True)
def experiment(in_an_empty_folder):
    trainings.experiment()


def rates(run=RUN):
    return [row["lr"] for row in Run(run).metrics() if "lr" in row]


def test_the_same_command_starts_carries_on_and_then_says_finished():
    assert "tiny_seed0: new run" in cli("launch", "tiny", code=75, env={"STOP_AT": "5"}).out
    assert "tiny_seed0: carrying on" in cli("launch", "tiny").out
    assert "already finished" in cli("launch", "tiny").out
    in_child(trainings.train, "unbroken")
    assert outcome(RUN) == outcome("unbroken")
    first, second = json.loads(Path(RUN, "run.json").read_text())["attempts"]
    assert (first["ending"], first["reason"]) == ("stopped", "signal SIGTERM")
    assert (second["first_step"], second["ending"]) == (5, "finished")
    assert {"torch", "python", "runmgr"} <= second["versions"].keys()


def test_ctrl_c_saves_and_exits_130():
    cli("launch", "tiny", code=130, env={"STOP_AT": "3", "HOW": str(signal.SIGINT)})
    assert Run(RUN).step == 3


def test_overrides_name_the_run_and_reach_the_snapshot_with_their_types():
    cli("launch", "tiny", "lr=1e-4", "+note=a b", "--name", "paper/été 1", "--root", "elsewhere")
    snapshot = yaml.safe_load(Path("elsewhere/paper/été 1/hparams.yaml").read_bytes())
    assert (snapshot["lr"], snapshot["note"]) == (1e-4, "a b")
    cli("launch", "experiments/tiny.yaml", "epochs=1", env={"RUNMGR_ROOT": "third"})
    assert Run("third/tiny_epochs=1_seed0").step == 4


def test_an_edited_yaml_is_refused_with_both_ways_on_but_a_restarted_job_goes_on():
    cli("launch", "tiny", code=75, env={"STOP_AT": "5"})
    write("experiments/tiny.yaml", "lr: 3e-4\nepochs: 3")
    message = refused("launch", "tiny")
    assert "lr: 0.01 -> 0.0003" in message
    assert "runmgr resume tiny_seed0 lr=0.0003" in message
    assert "runmgr launch tiny --name NAME" in message
    assert "keeps the old ones" in cli("launch", "tiny", env={"SLURM_RESTART_COUNT": "1"}).err
    assert rates()[0] == Run(RUN).hparams.lr == 0.01


def test_resume_really_changes_the_rate_and_launch_then_keeps_it():
    cli("launch", "tiny", code=75, env={"STOP_AT": "5"})
    cli("resume", "tiny_seed0", "lr=1e-3", code=75, env={"STOP_AT": "7"})
    assert "keeps what `resume` changed" in cli("launch", "tiny").err
    assert rates() == pytest.approx([0.01, 0.00075, 0.00025])
    assert "lr: 0.01 -> 0.001 at step 5" in cli("show", "tiny_seed0").out


def test_resume_extends_a_finished_run_and_its_cosine():
    cli("launch", "tiny")
    cli("resume", "tiny_seed0", "epochs=6")
    cli("launch", "tiny", "epochs=6", "--name=long")
    assert Run(RUN).step == 24
    assert rates()[3:] == pytest.approx(rates("runs/long")[3:])
    assert min(rates()) > 0


def test_a_sweep_carries_on_only_the_unfinished_and_outlives_a_failure():
    sweep = "launch", "tiny", "--sweep", "epochs=1,2", "--sweep", "seed=0,1"
    cli(*sweep, code=75, env={"STOP_AT": "6"})
    again = cli(*sweep).out
    assert [again.count(text) for text in ("already finished", "carrying on", "new run")] == [
        2,
        1,
        1,
    ]
    cli("launch", "tiny", "epochs=2", "seed=1", "--name=alone")
    assert outcome("runs/tiny_epochs=2_seed1") == outcome("runs/alone")
    failure = cli("launch", "tiny", "--name=f", "--sweep", "+fail=true,false", code=1).err
    assert "1 of 2 runs failed" in failure
    assert Run("runs/f_fail=false").step == 12


def test_a_signal_after_a_runs_last_loop_lets_it_finish_and_ends_the_sweep():
    write("experiments/tiny.py", "import signal\ndef main(run):\n    signal.raise_signal(15)")
    assert cli("launch", "tiny", "--sweep", "seed=0,1", code=75).out.count("new run") == 1
    # The last run's signal is no more lost than the first's.
    assert "seed0 is already finished" in cli("launch", "tiny", "--sweep", "seed=0,1", code=75).out
    assert cli("launch", "tiny", "--sweep", "seed=0,1").out.count("already finished") == 2


def test_stop_saves_and_ends_a_run_while_logs_follows_it():
    job = Child(run_main, "launch", "tiny", "epochs=99", "--name=long", env={"HOLD_AT": "3"})
    wait_until(Path("holding").exists)
    follower = Child(run_main, "logs", "long", "-f")
    assert "long is stopped" in cli("stop", "long").out
    expect(job.wait(), 75)
    followed = expect(follower.wait()).out
    assert "holding" in followed
    assert f"stopped at step {Run('runs/long').step} (runmgr stop)" in followed
    assert "not running" in cli("stop", "long").out


def test_a_run_moved_with_its_project_resumes_there(monkeypatch):
    cli("launch", "tiny", code=75, env={"STOP_AT": "5"})
    Path("moved").mkdir()
    for name in ("runs", "experiments"):
        Path(name).rename(f"moved/{name}")
    cli("resume", "moved/runs/tiny_seed0")
    assert Run(f"moved/{RUN}").step == 12


def test_an_entry_in_a_package_and_the_commands_from_python():
    write("pack/__init__.py", "")
    write(
        "pack/train.py",
        "def go(run):\n    run.restore(s={})\n    for _ in run.steps(until=run.hparams.n): pass",
    )
    write("experiments/packed.yaml", "n: 2\nrunmgr: {entry: 'pack.train:go'}")

    def from_python():
        (run,) = launch("packed", ["n=3"])
        assert (run.step, resume(run.path, ["n=5"]).step) == (3, 5)

    in_child(from_python)


def test_without_a_name_the_experiments_are_listed_and_init_writes_one_that_trains():
    cli("init")
    assert {"first", "tiny"} <= set(cli("launch").out.split())
    cli("launch", "first", "epochs=4")
    assert Run("runs/first_epochs=4_seed0").best().metrics["val_loss"] < 0.3
    assert "already exists" in refused("init")


def test_an_experiments_extension_may_be_in_capitals():
    write("loud.YAML", "seed: 0")
    write("loud.py", "def main(run):\n    run.log(answer=42)")
    cli("launch", "loud.YAML")
    assert Run("runs/loud_seed0").metrics()[0]["answer"] == 42
