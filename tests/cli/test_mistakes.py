"""No ordinary mistake ends in a traceback of ours."""

import ctypes
import os
import resource
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from runmgr import Run
from tests import trainings
from tests.support import cli, in_child, outcome, refused, run_main, write


@pytest.fixture(autouse=True)
def experiment(in_an_empty_folder):
    trainings.experiment()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("launch tinny", "Did you mean tiny?"),
        ("launch missing.yaml", "No experiment missing.yaml"),
        ("launch tiny epoch=1", "Did you mean epochs?"),
        ("launch tiny lr", "Expected key=value"),
        ("launch tiny runmgr.keep_lst=1", "Did you mean keep_last?"),
        ("launch tiny runmgr.save_every=soon", "a number of steps, or a time"),
        ("launch tiny runmgr.entry=none.py:main", "none.py, does not exist"),
        ("launch tiny runmgr.entry=no.module:main", "there is no module no"),
        ("launch tiny --name ../outside", "cannot name a run"),
        ("launch tiny --name /outside", "cannot name a run"),
        ("launch tiny --lr 1", "No such option"),
        ("resume nothing", "No run nothing"),
        ("history nothing", "No run nothing"),
        ("export nothing -o a.pt", "No run nothing"),
        ("board", "no runs"),
        ("requeue", "belongs in a batch script"),
    ],
)
def test_bad_usage_exits_2_names_the_cause_and_writes_nothing(command, cause):
    assert cause in refused(*command.split())
    assert os.listdir() == ["experiments"]


def test_the_users_own_exception_keeps_its_traceback_also_in_the_log():
    for text in (
        cli("launch", "tiny", "+fail=1", "--name=run", code=1).err,
        cli("logs", "run").out,
    ):
        assert 'tiny.py", line' in text
        assert "ZeroDivisionError: in the user's code" in text
    write("experiments/tiny.py", "def main(run):\n    open('data.csv')")
    assert 'tiny.py", line 2' in cli("launch", "tiny", code=1).err


def test_a_mistyped_hparam_in_the_code_is_named():
    write("experiments/tiny.py", "def main(run):\n    run.hparams.epoch")
    assert "Did you mean epochs" in cli("launch", "tiny", code=1).err


def test_a_read_only_run_can_be_read_and_says_why_it_cannot_be_trained():
    def as_a_reader(*arguments):
        # Drop every capability, by which root would write anyway.
        assert ctypes.CDLL(None).capset(struct.pack("Ii", 0x20080522, 0), bytes(24)) == 0
        run_main(*arguments)

    cli("launch", "tiny", code=75, env={"STOP_AT": "3"})
    subprocess.run(["chmod", "-R", "a-w", "runs"], check=True)
    assert "latest" in in_child(as_a_reader, "history", "tiny_seed0").out
    in_child(as_a_reader, "export", "tiny_seed0", "-o", "model.pt")
    for name in ("tiny_seed0", "another"):
        message = in_child(as_a_reader, "launch", "tiny", "--name", name, code=1).err
        assert f"Cannot write to runs/{name}: Permission denied" in message
        assert "Traceback" not in message


def test_a_disk_that_fills_is_named_and_the_same_command_then_carries_on():
    def with_no_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        run_main("launch", "tiny")

    cli("launch", "tiny", code=75, env={"STOP_AT": "3"})
    message = in_child(with_no_room, code=1).err
    assert "Cannot save step 4" in message
    assert "Traceback" not in message
    cli("launch", "tiny")
    in_child(trainings.train, "unbroken")
    assert outcome("runs/tiny_seed0") == outcome("unbroken")


def test_an_ascii_locale_reads_and_prints_accents():
    write("experiments/tiny.yaml", "note: été")
    write(
        "experiments/tiny.py",
        "def main(run):\n    run.restore(s={})\n    run.save({run.hparams.note: 1})",
    )
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for command in ("launch tiny --name=été", "ls", "show été", "history été"):
        subprocess.run(
            [sys.executable, "-m", "runmgr", *command.split()], env=environment, check=True
        )
    assert Run(Path("runs/été")).latest().metrics == {"été": 1}


@pytest.mark.parametrize(
    ("line", "completed"), [("hist", "history"), ("launch ti", "tiny"), ("show my", "my_run")]
)
def test_the_shell_completes_commands_experiments_and_runs(line, completed):
    write("runs/my_run/run.json", "{}")
    words = f"COMP_WORDS=(runmgr {line}); COMP_CWORD={len(line.split())}"
    script = (
        f'eval "$(runmgr --show-completion)"; {words}; _runmgr_completion runmgr; echo $COMPREPLY'
    )
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    found = subprocess.check_output(["bash", "-c", script], env=os.environ | path, text=True)
    assert found.strip() == completed
