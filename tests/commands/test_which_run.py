"""A run is its command, its code and its data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from runmgr import Run
from runmgr.store.record import read_record
from tests.support import cli, in_child, refused, write

SCRIPT = """
import os, signal, torch, runmgr, recipe

class Files(torch.utils.data.Dataset):
    def __len__(self):
        return len(open("data.txt").read().split())

    def __getitem__(self, index):
        return torch.tensor(float(open("data.txt").read().split()[index]))

with runmgr.Run(*os.environ.get("FOLDER", "").split()) as run:
    model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(Files())
    torch.nn.init.zeros_(model.bias)
    for epoch in run.epochs(2):
        for x in run.steps(loader):
            model.bias.data += x * recipe.RATE
        if os.environ.get("STOP"):
            os.kill(os.getpid(), signal.SIGTERM)
print("RESULT", model.bias.item())
assert not os.environ.get("FAIL")
"""
EXPERIMENT = """
import torch, recipe

def main(run):
    run.restore(model=torch.nn.Linear(1, 1))
    for _ in run.steps(until=2):
        run.save(acc=recipe.RATE)
"""


@pytest.fixture(autouse=True)
def project(in_an_empty_folder, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # An edit may keep the size and time.
    write("train.py", SCRIPT)
    write("experiments/e.yaml", "seed: 0")
    write("experiments/e.py", EXPERIMENT)
    write("recipe.py", "RATE = 1")
    write("data.txt", "1 2")


def python(code=0, cwd=".", **variables):
    command = [sys.executable, "-B", "train.py"]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


def names():
    return sorted(path.name for path in Path("runs").iterdir())


def record(name):
    return read_record(Run(f"runs/{name}")._folder)


def test_each_edit_gives_a_new_run_and_a_comment_or_another_file_gives_none():
    for rate in (1, 2, 3):
        write("recipe.py", f"RATE = {rate}")
        assert f"RESULT {6.0 * rate}" in cli("launch", "train.py").out
    write("recipe.py", '"""The rate."""\n# Tuned.\nRATE = (\n    3\n)')
    write("unrelated.py", "x = 1")
    assert "runs/train.3 is already finished" in cli("launch", "train.py").out
    assert names() == ["train", "train.2", "train.3"]
    assert "-RATE = 1\n    +RATE = 2" in cli("diff", "train", "train.2").out


@pytest.mark.slow
def test_so_it_does_under_plain_python_where_other_data_counts_too():
    python()
    write("recipe.py", "RATE = 2")
    assert "RESULT 12.0" in python()
    write("data.txt", "1 3")
    assert "loader holds other samples" in python(code=1)
    assert "RESULT 16.0" in python()
    assert names() == ["train", "train.2", "train.3"]
    assert [each.ending for each in record("train.2").attempts] == ["finished"]


def test_a_name_that_only_looks_like_a_later_run_is_its_own():
    cli("launch", "train.py", "--", "--wd=1.2")
    cli("launch", "train.py", "--", "--wd=1")
    cli("launch", "train.py", "--again", "--", "--wd=1")
    cli("launch", "train.py", "--", "--wd=1.3")
    assert [record(name).follows for name in names()] == [None, None, "train_wd=1", "train_wd=1.3"]


def test_an_edit_between_a_stop_and_the_resume_goes_on_as_changed_and_keeps_the_way_back():
    cli("launch", "train.py", "runmgr.keep_last=1", env={"STOP": "1"}, code=75)
    write("recipe.py", "RATE = 2")
    resumed = cli("launch", "train.py")
    assert "the code has changed since step 2: recipe.py" in resumed.err
    first, second = record("train").attempts
    assert (second.verdict, [each.step for each in Run("runs/train").checkpoints()]) == (
        "changed",
        [2, 4],
    )
    assert first.code != second.code
    assert first.code in cli("show", "train").out


def test_a_fix_after_the_training_goes_on():
    cli("launch", "train.py", env={"FAIL": "1"}, code=1)
    write("recipe.py", "RATE = 1\nFIXED = True")
    assert "RESULT 6.0" in cli("launch", "train.py").out
    assert names() == ["train"]


@pytest.mark.parametrize(
    ("data", "cause"), [("1 2 3", "has 3 samples, and had 2"), ("1 5", "other")]
)
def test_other_data_stops_a_resume(data, cause):
    cli("launch", "train.py", env={"STOP": "1"}, code=75)
    write("data.txt", data)
    assert cause in refused("launch", "train.py", code=1)
    assert Run("runs/train").step == 2


def test_a_run_that_the_user_has_named_is_refused_but_never_to_a_requeued_job():
    cli("launch", "train.py", "--name=mine")
    write("recipe.py", "RATE = 2")
    assert "recipe.py changed" in refused("launch", "train.py", "--name=mine")
    cli("launch", "train.py", "--name=mine", env={"SLURM_RESTART_COUNT": "1"})
    assert "already finished" in cli("resume", "mine").out
    assert "RESULT 12.0" in cli("launch", "train.py", "--name=mine", "--again").out
    assert names() == ["mine", "mine.2"]


@pytest.mark.slow
def test_so_is_a_folder_that_the_script_names():
    python(FOLDER="here")
    write("recipe.py", "RATE = 2")
    assert "allow_changes=True" in python(FOLDER="here", code=1)
    assert len(read_record(Run("here")._folder).attempts) == 1


def test_a_sweep_asks_and_a_mean_never_mixes_code():
    cli("launch", "e", "--sweep=seed=0,1")
    write("recipe.py", "RATE = 1  # The same.")
    cli("launch", "e", "--sweep=seed=0,1,2")
    write("recipe.py", "RATE = 3")
    assert "--keep" in refused("launch", "e", "--sweep=seed=0,1,2,3")
    cli("launch", "e", "--sweep=seed=0,1,2,3", "--keep")
    means = json.loads(cli("ls", "--mean-over=seed", "--columns=acc", "--json").out)
    assert [(len(each["runs"]), each["columns"]["acc"]["mean"]) for each in means] == [
        (3, 1),
        (1, 3),
    ]


def test_a_configuration_file_that_the_script_reads_counts_as_code():
    write("recipe.py", "import yaml\nRATE = yaml.safe_load(open('recipe.yaml'))['rate']")
    for text, result in (
        ("rate: 1", "RESULT 6"),
        ("rate:  1 # !", "already"),
        ("rate: 2", "RESULT 12"),
    ):
        write("recipe.yaml", text)
        assert result in cli("launch", "train.py").out


@pytest.mark.parametrize("file", ["config.json", "configs/base.json", "hparams.json", "seen.json"])
def test_so_does_json_if_its_name_says_that_it_is_one(file):
    write("recipe.py", f"import json\nRATE = json.load(open('{file}'))['rate']")
    for rate, result in (1, "RESULT 6"), (2, "already" if file == "seen.json" else "RESULT 12"):
        write(file, f'{{"rate": {rate}, "api_key": "k3Jd92hFs7Qp0xLm5Vb8"}}')
        assert result in cli("launch", "train.py").out
    assert not any(b"k3Jd92hFs7Qp0xLm5Vb8" in e.read_bytes() for e in Path("runs").rglob("*.jsonl"))


def test_another_experiment_of_the_same_name_is_refused():
    write("experiments/other/e.yaml", "seed: 0")
    write("experiments/other/e.py", EXPERIMENT)
    cli("launch", "e")
    assert "belongs to another experiment" in refused("launch", "other/e")


def test_a_mirror_tells_another_project_from_the_same_one_elsewhere(monkeypatch):
    mirror = {"RUNMGR_MIRROR": os.path.abspath("mirror")}
    cli("launch", "train.py", env=mirror | {"STOP": "1"}, code=75)
    for folder, script in ("other", SCRIPT + "pass"), ("moved", SCRIPT):
        for name, text in ("train.py", script), ("recipe.py", "RATE = 1"), ("data.txt", "1 2"):
            write(f"{folder}/{name}", text)
    monkeypatch.chdir("other")
    assert "that of other code" in refused("launch", "train.py", env=mirror)
    monkeypatch.chdir("../moved")
    cli("launch", "train.py", env=mirror)
    assert record("train").attempts[-1].verdict == "exact"


def test_each_fold_of_a_script_has_a_run():
    write(
        "train.py",
        """
        import runmgr
        for fold in range(3):
            with runmgr.Run(hparams={"fold": fold}) as run:
                for _ in run.steps(until=fold + 1):
                    pass
    """,
    )
    cli("launch", "train.py")
    assert [Run(f"runs/{name}").step for name in names()] == [1, 2, 3]


def test_a_run_is_listed_under_the_values_that_it_trained_with():
    cli("launch", "e", "+lr=1")
    cli("resume", "e_lr=1_seed0", "lr=5")
    assert json.loads(cli("ls", "--json").out)[0]["hparams"]["lr"] == 1


def train(leave):
    with Run("run") as run:
        for step in run.steps(until=6):
            if step == 2 and leave(run):
                break


def test_a_break_ends_the_run_and_stop_does_not():
    for _ in range(2):
        said = in_child(train, lambda run: True).err
    assert (Run("run").step, "run.stop()" in said) == (2, True)
    Path("run").rename("left")
    assert "(run.stop())" in in_child(train, Run.stop, code=75).err
    in_child(train, Run.stop)
    assert Run("run").step == 6


def test_best_says_when_a_better_checkpoint_has_been_pruned():
    with Run("run", {"runmgr": {"keep_last": 1}}) as run:
        for step in run.steps(until=4):
            run.save(val_loss=-step, bleu=[9, 1, 2, 3][step - 1])
    with pytest.warns(Warning, match="A checkpoint with 9 has been pruned"):
        assert run.best("bleu").step == 4
