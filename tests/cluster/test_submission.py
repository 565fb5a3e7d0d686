"""What `submit` does before Slurm hears of it."""

import os
import subprocess
from pathlib import Path

import pytest

from runmgr import ConfigError, Run
from runmgr.cluster import frozen, slurm
from runmgr.store.paths import RunFolder
from runmgr.store.record import AttemptRecord, read_record, write_record
from tests import trainings
from tests.cluster.jobs import standing_in
from tests.support import cli, refused, write


@pytest.fixture(autouse=True)
def experiment(in_an_empty_folder):
    trainings.experiment(settings="{slurm: {time: '2:00:00', mem: 8G, setup: [module load x]}}")


def test_a_dry_run_prints_a_script_with_flags_over_settings_and_writes_nothing():
    flags = "--time=30 --nodes=2 --gpus=4 --account=lab --sbatch=exclusive --signal=USR2"
    script = cli("submit", "tiny", "--dry-run", "--lead-time=5m", *flags.split()).out
    options = {line.split()[1] for line in script.splitlines() if line.startswith("#SBATCH")}
    expected = "time=30 mem=8G nodes=2 gpus-per-node=4 ntasks-per-node=4 account=lab exclusive"
    assert {f"--{each}" for each in f"{expected} signal=USR2@300 requeue".split()} <= options
    assert "\nmodule load x\n" in script
    subprocess.run(["bash", "-n"], input=script.encode(), check=True)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["lrr=1"], "Did you mean lr"),
        (["runmgr.entry=experiments/tiny.py:mian"], "defines no mian"),
        (["runmgr.warm_start=nowhere"], "No run nowhere"),
        (["--sbatch=output=x"], "sets the sbatch option output itself"),
        (["--signal=KILL"], "USR1 or USR2 or TERM"),
    ],
)
def test_a_mistake_is_found_at_submission(arguments, cause):
    assert cause in refused("submit", "tiny", "--dry-run", *arguments)


def test_without_slurms_programs_a_job_still_saves_and_exits_75():
    job = {"PATH": "", "SLURM_JOB_ID": "7"}
    assert "no `sbatch` on PATH" in refused("submit", "tiny", code=1, env={"PATH": ""})
    cli("launch", "tiny", code=75, env=job | {"STOP_AT": "3"})
    assert Run("runs/tiny_seed0").step == 3
    assert "stopped" in cli("ls", env=job).out
    cli("launch", "tiny", env=job | {"SLURM_JOB_ID": "8"})
    assert Run("runs/tiny_seed0").step == 12


def frozen_files():
    folder = RunFolder("runs/run")
    folder.path.mkdir(parents=True, exist_ok=True)
    frozen.freeze(folder, frozen.gather(os.path.abspath("experiments/tiny.py:main"), Path("runs")))
    return {str(p.relative_to(folder.code)) for p in folder.code.rglob("[!.]*") if p.is_file()}


def test_frozen_code_is_gits_unignored_files_or_else_the_experiments_folder():
    for name in ("lib/model.py", "data/big.bin", "runs/other/note.txt"):
        write(name, "")
    assert frozen_files() == {"tiny.py", "tiny.yaml"}
    subprocess.run(["git", "init", "-q"], check=True)
    write(".gitignore", "data/")
    assert frozen_files() == {"experiments/tiny.py", "experiments/tiny.yaml", "lib/model.py"}


def test_source_past_the_limit_is_refused_with_its_largest_files():
    os.truncate(write("experiments/data.bin", ""), frozen.MAX_BYTES + 1)
    with pytest.raises(ConfigError, match=r"(?s)data\.bin \(100 MB\).*--no-freeze"):
        frozen_files()


def directives(*options, **environment):
    arguments = [f"--sbatch={each}" for each in options]
    script = cli("submit", "tiny", "--dry-run", *arguments, env=environment).out
    return {line.split()[1][2:] for line in script.splitlines() if line.startswith("#SBATCH")}


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ("gres=gpu:4", "ntasks-per-node=4"),
        ("gres=gpu", "ntasks-per-node=1"),
        ("gres=nic:9,gpu:a100,gpu:v100:2,gpumem:20g", "ntasks-per-node=3"),
        ("gres=gres/gpu:a100_1g.5gb:2", "ntasks-per-node=2"),
        ("gres=nic:2", ""),
        ("gres=gpu:0", ""),
        ("gpus-per-node=a100:2,v100:2", "ntasks-per-node=4"),
        ("gpus=volta:3,kepler:1 nodes=1", "ntasks-per-node=4"),
        ("gpus=8 gpus-per-task=2", "ntasks=4"),
        ("gpus=8 gpus-per-node=4", "ntasks-per-node=4"),
        ("gpus=8 nodes=2", "ntasks-per-node=4"),
        ("gpus-per-socket=2 sockets-per-node=2", "ntasks-per-node=4"),
        ("gres=gpu:4 ntasks=1", "ntasks=1"),
        ("gres=gpu:4 ntasks-per-core=1", "ntasks-per-core=1 ntasks-per-node=4"),
    ],
)
def test_each_gpu_gets_a_rank_however_it_is_asked_for(options, tasks):
    found = {each for each in directives(*options.split()) if each.startswith("ntasks")}
    assert found == set(tasks.split())


def test_gpus_that_cannot_be_shared_out_equally_are_refused():
    said = refused("submit", "tiny", "--dry-run", "--sbatch=gpus=5", "--nodes=2")
    assert "nodes and gpus-per-node" in said


def test_gpus_from_the_environment_are_a_default_that_gets_its_ranks_too():
    assert {"gres=gpu:2,nic", "ntasks-per-node=2"} <= directives(SBATCH_GRES="gpu:2,nic")
    found = directives("gpus-per-node=3", SBATCH_GRES="gpu:2,nic", SBATCH_GPUS="8")
    assert {"gres=nic", "ntasks-per-node=3"} <= found
    assert "gpus=8" not in found


def test_a_job_on_another_cluster_is_listed_and_stopped_there():
    # Stand-ins, as a second cluster needs Slurm's database.
    path = standing_in(
        sbatch="touch queued; echo '7;far'",
        squeue="""
            [[ $* == *--clusters=*far* && -e queued ]] || exit 0
            echo 'CLUSTER: far'
            [[ $* == *--jobs=7* ]] && printf '7_%s PENDING Priority\\n' 0 1""",
        scancel='echo "$@" >cancelled',
    )
    command, env = (
        ["submit", "tiny", "--sbatch=clusters=near,far", "--sweep=seed=0,1"],
        {"PATH": path},
    )
    assert "job far:7_1" in cli(*command, env=env).out
    assert cli(*command, env=env).out.count("already queued") == 2
    assert cli("ls", "--json", env=env).out.count('"queued"') == 2
    cli("stop", "tiny_seed1", env=env)
    assert Path("cancelled").read_text() == "--clusters=far 7_1\n"


def requeues_after(status, restart=0, state="RUNNING None", **ending):
    """Whether `requeue` brings the job back, after an attempt with this ending."""
    folder = RunFolder("runs/tiny_seed0")
    record = read_record(folder)
    if ending:
        record.attempts.append(AttemptRecord("", "", 1, job="7", restart=restart, **ending))
    write_record(folder, record, lambda: None)
    env = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restart)}
    env["PATH"] = standing_in(squeue=f"echo 7 {state}", scontrol=f"touch requeued{restart}")
    cli("requeue", "tiny_seed0", f"--status={status}", env=env)
    return Path(f"requeued{restart}").exists()


@pytest.fixture
def with_retries():
    write("runs/tiny_seed0/hparams.yaml", "runmgr: {retries: 6}")


@pytest.mark.usefixtures("with_retries")
@pytest.mark.parametrize(
    ("status", "ending", "is_requeued"),
    [
        (1, {"ending": "failed", "cause": "error"}, True),
        (1, {"ending": "failed", "cause": "hang"}, True),
        (137, {"ending": None}, True),
        (1, {}, True),  # Before the run was entered.
        (2, {"ending": "failed", "cause": "error"}, False),
        (1, {"ending": "failed", "cause": "nan"}, False),
        (1, {"ending": "failed", "cause": "nan", "state": "COMPLETING TimeLimit"}, False),
        (1, {"ending": "failed", "cause": "error", "verdict": "inexact"}, True),
        (1, {"ending": "failed", "verdict": "inexact", "reason": "CheckpointError: no"}, False),
        (1, {"ending": "failed", "cause": "error", "state": "COMPLETING None"}, False),
        (75, {"ending": "stopped", "cause": "request"}, False),
        (1, {"ending": "failed", "cause": "error", "reason": "ConfigError: no"}, False),
        (139, {"ending": "finished"}, False),
    ],
)
def test_only_a_crash_a_kill_or_a_hang_is_retried(status, ending, is_requeued):
    assert requeues_after(status, **ending) == is_requeued


@pytest.mark.usefixtures("with_retries")
@pytest.mark.parametrize("is_disk_full", [False, True])
def test_retries_end_when_used_up_and_not_at_max_stalls(is_disk_full, monkeypatch):
    if is_disk_full:
        monkeypatch.setattr(slurm, "write_job", lambda *_: Path("/dev/full").write_text("x"))
    assert [requeues_after(1, n, ending="failed") for n in range(7)] == [True] * 6 + [False]


@pytest.mark.usefixtures("with_retries")
def test_retries_that_launch_has_used_within_the_job_are_not_given_again():
    for _ in range(6):
        requeues_after(1, state="COMPLETING None", ending="failed")
    assert not requeues_after(1, ending="failed")
