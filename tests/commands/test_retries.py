"""`retries` under `launch`, and `stop` for a run that does not answer."""

import multiprocessing
import os
import shutil
import time
from pathlib import Path

import pytest

from runmgr import Run
from runmgr.commands import local_ranks, stop
from runmgr.store import files
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record
from tests import trainings
from tests.support import (
    REPOSITORY,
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

pytestmark = pytest.mark.slow

RUN = "runs/job_seed0"
# Each start takes one line from the file `faults`: a step, and the code to run in it.
CODE = """
import ctypes, os, pathlib, signal, time
import runmgr, torch
from tests import trainings

def wait_for(name):
    pathlib.Path("waiting").touch()
    while not os.path.exists(name):
        time.sleep(0.02)

def main(run):
    first, *rest = pathlib.Path("faults").read_text().splitlines() or ["-1 pass"]
    pathlib.Path("faults").write_text("\\n".join(rest))
    step, _, code = first.partition(" ")

    def tick():
        if run.step == int(step):
            run.checkpoints()  # Waits for a save in flight.
            exec(code, globals(), {"run": run})

    trainings.classic(run, tick, 0)
"""
CRASH, KILL = "1 / 0", "os.kill(os.getpid(), signal.SIGKILL)"


def experiment(*faults, retries=2, settings=""):
    write("experiments/job.yaml", f"runmgr: {{save_every: 2, retries: {retries}, {settings}}}")
    write("experiments/job.py", CODE)
    write("faults", "\n".join(faults))


def endings():
    return [each.cause or each.ending for each in read_record(RunFolder(RUN)).attempts]


def is_like_an_unbroken_run():
    in_child(trainings.train, "unbroken")
    return outcome(RUN) == outcome("unbroken")


class Forked(multiprocessing.get_context("fork").Process):
    """What Popen would start, without importing torch again."""

    def __init__(self, command, env, preexec_fn):
        def start():
            preexec_fn()
            os.environ.update(env)
            run_main(*command[command.index("runmgr") + 1 :])

        super().__init__(target=start)
        self.start()

    returncode = property(lambda self: self.exitcode)
    poll = returncode.fget
    wait = multiprocessing.Process.join


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr(local_ranks, "subprocess", type("Module", (), {"Popen": Forked}))
    monkeypatch.setattr(local_ranks, "_FIRST_PAUSE", 0.01)


quick = pytest.mark.usefixtures("forked")


def test_one_launch_outlives_a_kill_in_a_process_like_any_other():
    experiment(f"3 open('seen', 'w').write(str(sorted(os.environ))); {KILL}", retries=1)
    result = cli("launch", "job", env={"PYTHONPATH": str(REPOSITORY)})
    assert "killed by SIGKILL; starting it again (retry 1 of 1)" in result.err
    assert endings() == [None, "finished"]
    assert is_like_an_unbroken_run()
    assert "'RANK'" not in Path("seen").read_text()
    assert not list(Path(RUN).glob(".*"))


@quick
def test_a_new_checkpoint_starts_the_count_afresh():
    experiment(f"3 {CRASH}", f"5 {KILL}", "7 os._exit(9)", "9 raise SystemExit('no')", retries=1)
    cli("launch", "job")
    assert endings() == ["error", None, None, "error", "finished"]
    assert is_like_an_unbroken_run()


@quick
def test_a_launch_with_retries_carries_on_from_the_mirror_on_an_empty_disk():
    faults = "3 signal.raise_signal(signal.SIGTERM)", f"7 {CRASH}"
    experiment(*faults, settings="mirror: mirror")
    cli("launch", "job", code=75)
    shutil.rmtree("runs")
    assert "at step 3" in cli("launch", "job").err
    assert endings() == ["signal", "error", "finished"]
    assert is_like_an_unbroken_run()


@quick
@pytest.mark.parametrize("step", [1, 3])
def test_a_run_that_always_crashes_stops_after_its_retries(step):
    experiment(*[f"{step} {CRASH}"] * 9)
    assert "runmgr.retries is 2" in cli("launch", "job", code=1).err
    assert endings() == ["error"] * 3


@quick
def test_saving_the_same_step_again_is_no_progress():
    experiment()
    write("experiments/job.py", "def main(run):\n run.restore(a={})\n run.save()\n 1 / 0")
    cli("launch", "job", code=1)
    assert endings() == ["error"] * 3


@quick
@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("signal.raise_signal(signal.SIGTERM)", 75),
        ("signal.raise_signal(signal.SIGUSR2)", 75),  # It has no handler for that.
        ("signal.raise_signal(signal.SIGINT)", 130),
        ("raise runmgr.ConfigError('a mistake')", 2),
        ("raise runmgr.RunBusyError('replaced')", 1),
    ],
)
def test_a_stop_or_a_mistake_is_not_retried(code, status):
    experiment(f"3 {code}")
    cli("launch", "job", code=status)
    assert len(endings()) == 1


@quick
def test_a_hang_is_retried():
    experiment("3 time.sleep(1e6)", settings="hang_timeout: 8")
    cli("launch", "job")
    assert endings() == ["hang", "finished"]
    assert is_like_an_unbroken_run()


@quick
def test_weights_that_on_nan_has_stopped_are_not_retried():
    experiment(settings="on_nan: stop")
    write(
        "experiments/job.py",
        """
        import torch

        def main(run):
            run.restore(model=(model := torch.nn.Linear(1, 1)))
            for _ in run.steps(until=99):
                model.bias.data.fill_(torch.nan)
                run.checkpoints()
        """,
    )
    cli("launch", "job", code=1)
    assert endings() == ["nan"]


@quick
def test_a_resume_that_on_inexact_has_stopped_is_not_retried():
    experiment()
    write(
        "experiments/job.py",
        """
        import pandas

        def main(run):
            offset = pandas.Series([0], dtype="Sparse[int]")
            for _ in run.steps(until=9):
                offset += 1
                run.log(loss=offset.sum())
                run.checkpoints()
                assert run.step < 6
        """,
    )
    assert "Nothing was saved" in cli("launch", "job", code=1).err
    assert endings() == ["error"] * 2


@quick
def test_a_crash_after_a_signal_to_the_launcher_is_not_retried():
    experiment(f"3 os.kill(os.getppid(), signal.SIGTERM); time.sleep(0.5); {CRASH}")
    assert "ZeroDivisionError" in cli("launch", "job", code=75).err
    assert len(endings()) == 1


@quick
def test_stop_reaches_a_launcher_between_two_attempts(monkeypatch):
    monkeypatch.setattr(local_ranks, "_FIRST_PAUSE", 60)
    experiment(f"3 {CRASH}")
    launcher = Child(run_main, "launch", "job")
    wait_until(lambda: endings() == ["error"] and not Path(RUN, ".lease").exists())
    assert "is in use" in refused("launch", "job", code=1)
    assert "is stopped" in cli("stop", "job_seed0").out
    expect(launcher.wait(), 75)
    assert endings() == ["error"]


@quick
@pytest.mark.parametrize(("then", "status"), [("pass", 75), (CRASH, 1), (KILL, 1)])
def test_stop_gives_up_on_a_hung_step_and_its_request_stays(monkeypatch, then, status):
    monkeypatch.setattr(stop, "_PATIENCE", 0.5)
    experiment(f"3 wait_for('go'); {then}")
    launcher = Child(run_main, "launch", "job")
    wait_until(Path("waiting").exists)
    pid = read_record(RunFolder(RUN)).attempts[0].pid
    assert f"kill -KILL {pid} " in refused("stop", "job_seed0", code=1)
    time.sleep(1.1)  # The loop looks for a request only now and then.
    Path("go").touch()
    expect(launcher.wait(), status)
    assert len(endings()) == 1
    cli("launch", "job")
    assert is_like_an_unbroken_run()


def test_stop_does_not_take_a_run_that_has_long_held_the_gil_for_ended(monkeypatch):
    monkeypatch.setattr(stop, "_PATIENCE", 0.5)
    experiment("3 wait_for('faults'); ctypes.PyDLL(None).sleep(10**6)", retries=0)
    Child(run_main, "launch", "job")
    wait_until(Path("waiting").exists)
    time.sleep(1)
    os.utime(f"{RUN}/.lease", (0, 0))
    assert "has not stopped" in refused("stop", "job_seed0", code=1)


def test_stop_waits_on_while_a_checkpoint_grows(monkeypatch):
    def hold():
        write_all = files.write_all

        def slowly(descriptor, data):
            is_state = os.readlink(f"/proc/self/fd/{descriptor}").endswith(".safetensors")
            for at in range(0, len(data), piece := len(data) // 12 + 1 if is_state else len(data)):
                write_all(descriptor, data[at : at + piece])
                time.sleep(0.3 * is_state)

        files.write_all = slowly
        with Run("run") as run:
            run.restore(state={})
            for _ in run.steps(until=10**9):
                Path("holding").touch()
                time.sleep(0.01)

    monkeypatch.setattr(stop, "_PATIENCE", 3)
    holder = Child(hold)
    wait_until(Path("holding").exists)
    assert "is stopped" in cli("stop", "run").out
    expect(holder.wait(), 75)
    assert not list(Path("run").glob(".*"))
