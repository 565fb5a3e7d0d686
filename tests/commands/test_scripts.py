"""Scripts that keep their own argparse or Hydra."""

import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import hydra  # noqa: F401  Once here spares every child.
import pytest
import torch

from runmgr import Run
from runmgr.store.paths import RunFolder, all_runs
from runmgr.store.record import read_record
from tests.rehearsing import rehearsal
from tests.support import (
    cli,
    files_in,
    in_child,
    outcome,
    refused,
    same_weights,
    write,
)
from tests.userscripts import CONFIG, KINDS, arguments, source, write_script

pytestmark = pytest.mark.slow

each_kind = pytest.mark.parametrize("kind", KINDS)


def python(script, *words, code=0, env=None):
    def main():
        sys.argv, sys.path[0] = [script, *words], os.path.dirname(os.path.abspath(script))
        runpy.run_path(os.path.abspath(script), run_name="__main__")

    return in_child(main, code=code, env=env)


def launch(*words, stop=None, code=0, **env):
    env |= {"STOP_AT": str(stop)} if stop else {}
    return cli("launch", "train.py", *words, code=code or (75 if stop else 0), env=env)


def rehearse(*words, code=0, env=None):
    return rehearsal("train.py", "--steps=6", *words, code=code, env=env)


def record(name):
    return read_record(RunFolder(f"runs/{name}"))


def change(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


@each_kind
def test_every_way_of_starting_means_one_run_and_it_ends_like_the_unbroken(kind):
    write_script(kind)
    words = arguments(kind, lr="3e-2", epochs=4)
    launch("--name", "unbroken", "--", *words)

    said = [launch("--", *words, stop=4).err]
    said += [python("train.py", *words, code=75, env={"STOP_AT": "6"}).err]
    said += [launch("--", *arguments(kind, epochs=4, lr="3e-2"), stop=11).err]
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    run = "../runs/train_epochs=4_lr=3e-2"
    said += [cli("resume", run, code=-9, env={"STOP_AT": "15", "SIGNAL": "9"}).err]
    said += [cli("resume", run).err]

    assert outcome(run) == outcome("../runs/unbroken")
    assert "arning" not in "".join(said)
    attempts = read_record(RunFolder(run)).attempts
    assert [each.first_step for each in attempts] == [0, 4, 6, 11, 11]
    assert [each.verdict for each in attempts[1:]] == ["exact"] * 4
    assert not any(each.changes for each in attempts)
    assert not os.listdir()
    assert "already finished" in cli("resume", run).out


@each_kind
def test_it_trains_as_it_did_without_runmgr(kind):
    write_script(kind)
    write("plain.py", source(kind, is_plain=True))
    words = ["--no-shuffle" if kind == "argparse" else "shuffle=false", *arguments(kind, dropout=0)]
    python("plain.py", *words, *arguments(kind, out=Path("plain.pt").absolute()))
    words += arguments(kind, out=Path("ours.pt").absolute())
    launch("--", *words, stop=7)
    launch("--", *words)
    assert same_weights(torch.load("plain.pt"), torch.load("ours.pt"))


def test_a_sweep_fills_in_its_values_and_skips_what_is_finished():
    write_script("hydra")
    words = "--", "lr={lr}"
    launch("--sweep", "lr=1e-3", *words)
    result = launch("--sweep", "lr=1e-3,3e-4", "runmgr.keep_last=1", *words)
    assert "train_lr=1e-3 is already finished" in result.out
    assert list(all_runs(None)) == ["train_lr=1e-3", "train_lr=3e-4"]
    second = Run("runs/train_lr=3e-4")
    assert (second.hparams.lr, second.hparams.runmgr.keep_last, second.step) == (3e-4, 1, 18)
    assert [each.changes for each in record("train_lr=3e-4").attempts] == [[]]


@each_kind
def test_a_rehearsal_passes_and_leaves_nothing_behind(kind):
    write_script(kind)
    if kind == "hydra":
        change("train.py", "    with runmgr", "    args.note = os.getcwd()\n    with runmgr")
    before = files_in(".")
    settings = "runmgr.mirror=mirrored", "runmgr.trackers=mlflow"
    env = {"RUNMGR_MIRROR": os.path.abspath("mirrored")}
    env |= {"MLFLOW_TRACKING_URI": os.path.abspath("mlruns"), "MLFLOW_DISABLE_TELEMETRY": "true"}
    # For argparse, the script gets to its end, where it would overwrite final.pt.
    words = ["--epochs=2"] if kind == "argparse" else []
    text = rehearse(*settings, "--", *words, env=env).out
    assert "resumes exactly" in text
    assert "an epoch's end" in text
    assert "It resumed" not in text
    shutil.rmtree("__pycache__", ignore_errors=True)
    assert files_in(".") == before


def test_a_rehearsal_needs_no_names_and_spares_its_real_run():
    write_script("argparse")
    change("train.py", "Run(hparams=", "Run('mine', hparams=")
    change("train.py", ", optimizer=optimizer", "")
    python("train.py", code=75, env={"STOP_AT": "3"})
    before = files_in("mine")
    assert "resumes exactly" in rehearse().out
    assert files_in("mine") == before


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("Run(hparams=", "Run(f'out/{os.getpid()}', hparams=", "the run's folder"),
        ("torch.manual_seed(args.seed)", "torch.seed()", "build it inside the `with`"),
        ('"--note"', '"--note", default=os.getpid()', "the hyperparameter note"),
    ],
)
def test_a_rehearsal_finds_what_is_new_at_every_start(old, new, said):
    write_script("argparse")
    change("train.py", old, new)
    text = rehearse(code=1).out
    assert said in text
    assert not Path("out").exists()


def test_resume_adds_arguments_and_they_stay():
    write_script("argparse")
    launch("--name", "unbroken", "--", "--epochs", 5)
    launch("--name", "a", "--", "--epochs", 2)
    assert "unrecognized arguments" in cli("resume", "a", "--", "--epocs", 5, code=2).err
    cli("resume", "a", "--", "--epochs", 5, code=75, env={"STOP_AT": "15"})
    cli("resume", "a", "--", "--epochs", 5, code=75, env={"STOP_AT": "17"})
    assert "keeps what `resume` added: --epochs 5" in launch("--name", "a", "--", "--epochs", 2).err
    assert outcome("runs/a") == outcome("runs/unbroken")
    assert record("a").script.added == ["--epochs", "5"]
    assert [change["key"] for each in record("a").attempts for change in each.changes] == ["epochs"]


def test_a_fork_takes_more_arguments():
    write_script("hydra")
    launch("--name", "a", "--", "epochs=1", "--config-name", "config")
    cli("fork", "a", "--name", "b", "--", "epochs=2")
    cli("resume", "b")
    assert (Run("runs/a").step, Run("runs/b").step, Run("runs/b").hparams.epochs) == (6, 12, 2)


@pytest.mark.parametrize("env", [{}, {"SLURM_RESTART_COUNT": "1"}])
def test_an_edited_default_is_refused_and_nothing_is_lost(env):
    write_script("argparse")
    launch(stop=4)
    change("train.py", "default=0.01", "default=0.5")
    before = files_in("runs")
    text = refused("resume", "train", env=env)
    assert "lr: 0.01 -> 0.5" in text
    assert files_in("runs") == before
    change("train.py", "hparams=args", "hparams=args, allow_changes=True")
    cli("resume", "train", env=env)
    assert Run("runs/train").hparams.lr == 0.5


def test_another_command_never_takes_over_a_run():
    write_script("argparse")
    change("train.py", "hparams=args", "")
    launch("--", "--lr=0.1")
    assert "other arguments" in refused("launch", "train.py", "--name", "train_lr=0.1")
    write_script("argparse", "other")
    assert "belongs to another script" in refused("launch", "other/train.py", "--", "--lr=0.1")
    assert "belongs to another script" in python("other/train.py", "--lr=0.1", code=1).err


def test_the_code_after_the_block_is_run_again_until_it_has_ended():
    write_script("argparse")
    launch(stop="after", code=-signal.SIGTERM)
    assert not Path("final.pt").exists()
    assert "already finished" not in launch().out
    assert same_weights(torch.load("final.pt"), Run("runs/train").latest().load("model"))
    assert "already finished" in launch().out


def test_settings_come_from_the_command_line_over_the_scripts_own():
    write_script("hydra")
    write("conf/config.yaml", CONFIG + "runmgr: {save_every: 2, keep_last: 1}")
    launch("runmgr.keep_last=all", "runmgr.on_nan=stop", stop=5)
    cli("resume", "train", "runmgr.save_every=3", code=75, env={"STOP_AT": "10"})
    assert [each.step for each in Run("runs/train").checkpoints()] == [2, 4, 5, 6, 9, 10]
    assert Run("runs/train").hparams.runmgr.on_nan == "stop"
    launch()
    assert dict(Run("runs/train").hparams.runmgr) == {"save_every": 2, "keep_last": 1}


def test_a_script_may_keep_a_path_of_its_own():
    write_script("argparse")
    change("train.py", "Run(hparams=", "Run('mine', hparams=")
    launch("runmgr.keep_last=all", stop=4)
    assert "mine finished at step 18" in cli("resume", "mine").out
    assert Run("mine").hparams.runmgr.keep_last == "all"
    assert not Path("runs").exists()


def test_a_planned_run_points_to_the_scripts_own_path():
    write_script("argparse")
    change("train.py", "Run(hparams=", "Run(f'out/{args.lr}', hparams=")
    command = "--sweep", "lr=0.1,0.2", "--", "--lr={lr}"
    launch(*command)
    assert [Run(f"out/{lr}").step for lr in (0.1, 0.2)] == [18, 18]
    assert launch(*command).out.count("already finished") == 2


def test_ranks_share_the_run():
    write_script("argparse")
    wrapped = "model = torch.nn.parallel.DistributedDataParallel(model)\n        run.restore("
    change("train.py", "run.restore(", wrapped)
    launch("--nproc", 2, "--", "--epochs=1", stop=2)
    cli("resume", "train_epochs=1", "--nproc", 2)
    attempts = record("train_epochs=1").attempts
    assert [(each.ranks, each.last_step) for each in attempts] == [(2, 2), (2, 6)]
    assert attempts[-1].verdict == "exact"
    assert "already finished" in launch("--nproc", 2, "--", "--epochs=1").out


def test_a_project_that_has_moved_resumes_where_it_now_is():
    write_script("argparse", "old/src")
    os.chdir("old")
    cli("launch", "src/train.py", code=75, env={"STOP_AT": "3"})
    os.chdir("..")
    shutil.copytree("old", "new")
    cli("resume", "new/runs/train")
    assert [str(path) for path in Path().rglob("final.pt")] == ["new/final.pt"]


def test_a_mirrored_script_goes_on_from_an_empty_disk_with_what_resume_added():
    write_script("hydra")
    launch("--name=unbroken", "--", "epochs=3")
    command = "--name=group/a", "runmgr.mirror=mirrored", "--", "epochs=1"
    launch(*command)
    cli("resume", "group/a", "epochs=3", code=75, env={"STOP_AT": "9"})
    assert Path("mirrored/group/a").is_dir()
    shutil.rmtree("runs/group")
    assert "other arguments" in refused("launch", "train.py", *command, "lr=1")
    shutil.rmtree("runs/group")
    launch(*command)
    assert outcome("runs/group/a") == outcome("runs/unbroken")
    assert [each.first_step for each in record("group/a").attempts] == [0, 6, 9]


def test_a_warm_start_is_found_after_hydra_has_changed_directory():
    write_script("hydra")
    launch("--name=a", "--", "epochs=1", f"out={Path('a.pt').absolute()}")
    launch("--name=b", "runmgr.warm_start=a.pt", "--", "epochs=1", "lr=0")
    assert same_weights(Run("runs/b").latest().load("model"), torch.load("a.pt"))


def test_a_module_is_resumed_as_a_module():
    write_script("argparse", "pkg")
    change("pkg/train.py", "runmgr, helper", "runmgr\nfrom . import helper")

    def main():
        sys.argv, sys.path[0] = ["-m", "--lr=0.1"], os.getcwd()
        runpy.run_module("pkg.train", run_name="__main__", alter_sys=True)

    in_child(main, code=75, env={"STOP_AT": "3"})
    cli("resume", "train_lr=0.1")
    assert Run("runs/train_lr=0.1").step == 18


def test_arguments_stay_text():
    write("train.py", "import runmgr, sys\nwith runmgr.Run(hparams={'all': sys.argv[1:]}): pass")
    words = ["$(touch x)", "a b\n'\"", "../../up", "--name", "--", "", "{lr}", "1e3", "\x1b[31m"]
    result = launch("--", *words)
    ((name, folder),) = all_runs(None).items()
    assert Run(folder.path).hparams.all == words
    assert name.isascii() and not {*name} & {*"$ /'\n\x1b"}
    assert "\x1b" not in result.out + result.err
    script = cli("submit", "train.py", "--dry-run", "--name=b", "--", *words).out
    assert "touch" not in script


def test_hydras_output_goes_to_the_run_unless_it_is_set():
    write_script("hydra")
    launch("--name", "a, b: c")
    assert Path("runs/a, b: c/hydra/final.pt").exists()
    assert not Path("outputs").exists()
    launch("--name", "${b}")
    assert len(list(Path("outputs").rglob("final.pt"))) == 1
    write("conf/config.yaml", CONFIG + "  run: {dir: set}")
    launch()
    assert Path("set/final.pt").exists()


def test_each_job_of_hydras_multirun_is_a_run_of_its_own():
    write_script("hydra")
    python("train.py", "-m", "lr=0.1,0.2", "epochs=1")
    assert list(all_runs(None)) == ["train_epochs=1_lr=0.1", "train_epochs=1_lr=0.2"]
    assert record("train_epochs=1_lr=0.2").script.arguments == ["lr=0.2", "epochs=1"]
    assert "--sweep" in launch("--", "-m", "lr=0.1,0.2", code=1).err


def test_a_path_inside_hydras_dated_folder_is_warned_of():
    write_script("hydra")
    change("train.py", "Run(hparams=", "Run('run', hparams=")
    assert "a new one at every start" in python("train.py", "epochs=1").err
    assert "arning" not in python("train.py", "epochs=1", "hydra.run.dir=fixed").err


def test_a_trainer_takes_the_launchers_run_and_else_its_own_folder():
    code = """
    from runmgr.integrations.opening import chosen
    for folder in ("first", "first", "second"):
        with chosen(None, folder) as run:
            print("in", run.path.name)
    """
    write("train.py", code)
    assert launch().out.splitlines()[1:4] == ["in train", "in train", "in second"]
    assert python("train.py").out.splitlines() == ["in first", "in first", "in second"]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("launch none.py", "There is no script none.py"),
        ("submit none.py --dry-run", "There is no script none.py"),
        ("rehearse none.py", "There is no script none.py"),
        ("launch idle.py", "ended without opening a run"),
        ("launch train.py --sweep lr=1,2 -- --lr {rl}", "--lr {lr}"),
        ("launch train.py runmgr.retriez=2", "Did you mean retries?"),
        ("launch train.py runmgr.entry=a.py:b", "not for scripts"),
        ("launch train.py --test", "is a script"),
        ("launch train.py -- --lr fast", "invalid float value"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(command, said):
    write_script("argparse")
    write("idle.py", "def main(run): pass")
    assert said in refused(*command.split())
    assert not Path("runs").exists()


def test_a_scripts_help_is_shown():
    write_script("argparse")
    assert "--dropout" in launch("--", "--help").out
    assert not Path("runs").exists()


def test_run_needs_a_path_where_there_is_no_script():
    def interactive():
        vars(sys.modules["__main__"]).pop("__file__", None)
        Run()

    assert "Give it a folder" in in_child(interactive, code=1).err
