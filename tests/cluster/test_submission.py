"""What `submit` does before Slurm hears of it."""

import os
import subprocess
from pathlib import Path

import pytest

from runmgr import ConfigError, Run
from runmgr.cluster import frozen
from runmgr.store.paths import RunFolder
from tests import trainings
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
