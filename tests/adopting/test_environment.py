"""Scripts that take values from environment variables, or from the machine."""

import json

import pytest

from runmgr import Run
from runmgr.store.record import read_record
from tests.support import cli, files_in, refused, write

SCRIPT = """
import argparse, os, signal, torch

def setting(name, default):
    return type(default)(os.getenv(name, default))

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=setting("RATE", 0.1))
parser.add_argument("--cores", type=int, default=len(open("cores").read()))
args = parser.parse_args()
weight, mode = setting("WEIGHT", 1.0), os.environ["MODE"] if "MODE" in os.environ else None
job, rank = os.environ.get("SLURM_PROCID"), os.environ.get("LOCAL_RANK")
token, login = os.environ.get("HUB_TOKEN"), os.environ.get("DB_LOGIN")
for_a_child = [os.environ.copy(), {**os.environ}, [v for k, v in os.environ.items()]].clear()
os.environ["OWN"] = str(os.getpid())
own = os.environ["OWN"]

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), args.rate)
for step in range(6):
    (weight * model(torch.rand(2)).square()).backward()
    optimizer.step()
    if os.environ.get("STOP") == str(step):
        signal.raise_signal(signal.SIGTERM)
"""
LAUNCH = "launch", "train.py"


@pytest.fixture(autouse=True)
def script():
    write("train.py", SCRIPT), write("cores", "..")


def stop(*more, **variables):
    cli(*LAUNCH, *more, code=75, env=variables | {"STOP": "2"})


def attempts(name="train"):
    return read_record(Run(f"runs/{name}")._folder).attempts


@pytest.mark.parametrize(
    ("then", "now", "told"),
    [
        ({"WEIGHT": "0.5"}, {"WEIGHT": "2e-3"}, "WEIGHT: 0.5 -> 2e-3"),
        ({"WEIGHT": "0.5"}, {}, "WEIGHT: 0.5 -> (not set)"),
        ({}, {"WEIGHT": "3"}, "WEIGHT: (not set) -> 3"),
        ({"MODE": "fast"}, {"MODE": "slow"}, "MODE: text "),
    ],
)
def test_a_resume_with_another_value_is_not_exact(then, now, told):
    stop(**then)
    assert (
        f"the environment has changed since step 3: {told}" in cli("resume", "train", env=now).err
    )
    assert attempts()[-1].verdict == "changed"
    assert json.loads(cli("show", "train", "--json").out)["pinned"] == [3]


def test_a_fork_knows_them_too():
    stop(WEIGHT="0.5")
    cli("fork", "train", "--name", "other")
    assert "WEIGHT: 0.5 -> (not set)" in cli("resume", "other").err


def test_what_is_no_setting_may_differ_and_no_secret_is_stored():
    same = {"WEIGHT": "0.5", "DB_LOGIN": "opensesame"}
    first, second = (
        {"SLURM_PROCID": n, "LOCAL_RANK": n, "UNREAD": n, "HUB_TOKEN": f"{n}a1b2c3d4e5f6g7h8i9"}
        for n in "01"
    )
    stop(**same, **first)
    assert "environment" not in cli(*LAUNCH, env=same | second).err
    assert attempts()[-1].verdict == "exact"
    assert [*attempts()[-1].environment] == ["DB_LOGIN", "MODE", "OWN", "RATE", "WEIGHT"]
    assert "already finished" in cli(*LAUNCH, env=same | first).out
    assert "WEIGHT=0.5" in cli("show", "train").out
    stored = b"".join(files_in("runs").values())
    assert b"opensesame" not in stored and b"a1b2c3d4e5f6g7h8i9" not in stored


@pytest.mark.parametrize(
    ("more", "now"), [(["runmgr.untracked=[MODE]"], {}), ([], {"SLURM_RESTART_COUNT": "1"})]
)
def test_one_that_is_untracked_or_a_restarted_jobs_may_differ(more, now):
    stop(*more, MODE="first host")
    cli(*LAUNCH, *more, env=now | {"MODE": "second host"})
    assert attempts()[-1].verdict == "exact"


def test_a_finished_run_does_not_pass_for_one_with_another_value():
    cli(*LAUNCH, env={"WEIGHT": "0.5"})
    said = refused(*LAUNCH, env={"WEIGHT": "2"})
    assert "the environment (WEIGHT: 0.5 -> 2) changed" in said and "--again" in said
    assert "already finished" in cli(*LAUNCH, "--keep").out
    cli(*LAUNCH, "--again", env={"WEIGHT": "2"})
    assert "already finished" in cli(*LAUNCH, env={"WEIGHT": "2"}).out
    assert '$WEIGHT: "0.5" -> "2"' in cli("diff", "train", "train.2").out


def test_a_default_that_the_machine_gives_may_change():
    stop()
    write("cores", "....")
    assert "cores: 2 -> 4" in cli(*LAUNCH).err
    assert (attempts()[-1].verdict, attempts()[-1].ending) == ("changed", "finished")
    assert Run("runs/train").hparams.cores == 4


@pytest.mark.parametrize("cause", ["a variable", "an edit", "another script"])
def test_one_that_a_person_has_changed_is_still_refused(cause):
    stop("--name=job")
    file = "other.py" if cause == "another script" else "train.py"
    write(file, SCRIPT if cause == "a variable" else SCRIPT.replace("0.1", "0.2"))
    variables = {"RATE": "0.2"} if cause == "a variable" else {}
    assert "rate: 0.1 -> 0.2" in refused("launch", file, "--name=job", env=variables)


def test_compiled_code_may_read_them_in_the_set_up():
    compiled = 'lambda x: x * 2 if os.getenv("TWICE") or "MORE" in os.environ else x'
    warm_up = f'torch.compile({compiled}, fullgraph=True, backend="eager")(torch.ones(2))'
    write("train.py", SCRIPT.replace("for step in", f"{warm_up}\nfor step in"))
    assert "finished at step 6" in cli(*LAUNCH).out
