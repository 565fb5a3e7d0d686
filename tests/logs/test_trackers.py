"""The real clients of W&B and MLflow, offline or against the servers of `remotes.py`."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from runmgr import Run
from runmgr.attempt.attempt import Observer
from runmgr.commands.fork import fork
from runmgr.logs import trackers
from runmgr.run import for_command
from runmgr.store import files
from runmgr.store.claim import Origin
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record, write_record
from tests import trainings
from tests.logs import remotes
from tests.support import (
    REPOSITORY,
    Child,
    cli,
    expect,
    in_child,
    on_ranks,
    outcome,
    signal_own_group,
    wait_until,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    # Longer than any test waits for a child, so a wait that should not be fails the test.
    monkeypatch.setattr(trackers, "PATIENCE", 1000)
    monkeypatch.setattr(trackers, "FIRST_RETRY", 0.5)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with (
        remotes.serving(remotes.Wandb, tmp_path_factory.mktemp("wandb")) as first,
        remotes.serving(remotes.Mlflow, tmp_path_factory.mktemp("mlflow")) as second,
    ):
        yield first, second


@pytest.fixture
def both(servers, monkeypatch):
    for server in servers:
        server.misbehave("")
        (server.folder / "hanging").unlink(missing_ok=True)
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
    return servers


def id_of(path="run"):
    return read_record(RunFolder(path)).id


def logged(path="run"):
    rows = Run(path).metrics()
    points = {(row["step"], name): row[name] for row in rows for name in row if name != "step"}
    return sorted((*key, value) for key, value in points.items())


def assert_complete(servers, path="run"):
    assert logged(path)
    for server in servers:
        assert server.points(id_of(path)) == logged(path)
        assert server.ending(id_of(path)) == "finished"


def have(servers, step, path="run"):
    return lambda: all(any(p[0] >= step for p in each.points(id_of(path))) for each in servers)


def train(servers, at=None, path="run", workers=0, **hparams):
    """Three epochs. `at`: what to do in the middle of which step."""
    settings = {"save_every": 4, "trackers": [getattr(each, "name", each) for each in servers]}
    with Run(path, {**hparams, "runmgr": settings}, allow_changes=True) as run:
        trainings.classic(run, lambda: (at or {}).get(run.step, lambda: None)(), workers)


def stop_once(condition, how):
    def stop():
        wait_until(condition, pause=0.2)
        if how == signal.SIGTERM:  # As Slurm does, to every process of the job.
            for pid in senders():
                os.kill(pid, how)
        signal_own_group(how)

    return stop


def senders():
    """The live processes that send a run in this test's folder."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            command = path.read_text(errors="replace")
            if "runmgr.integrations.sending" in command and f"{Path.cwd()}/" in command:
                found.append(int(path.parent.name))
    return found


def test_stops_kills_and_another_disk_give_one_run_with_each_step_once(both, monkeypatch):
    in_child(train, [], path="alone", workers=2)
    last_of_epoch = next(step for step, name, _ in logged("alone") if name == "val")
    killed_in = last_of_epoch + 4
    monkeypatch.setattr(trackers, "HURRIED_PATIENCE", 60)
    monkeypatch.setenv("RUNMGR_MIRROR", os.path.abspath("mirror"))

    stop = stop_once(have(both, last_of_epoch - 1), signal.SIGTERM)
    in_child(train, both, {last_of_epoch: stop}, workers=2, code=75)
    assert [server.ending(id_of()) for server in both] == ["stopped", "stopped"]
    assert json.loads(both[0].run(id_of())["summary"])["val"] == logged()[-1][2]
    assert both[1].points(id_of()) == logged()

    kill = stop_once(have(both, killed_in - 1), signal.SIGKILL)
    in_child(train, both, {killed_in: kill}, workers=2, code=-9)
    wait_until(lambda: not senders(), pause=0.2)

    shutil.rmtree("run")  # What the mirror has is older than what the trackers have.
    result = in_child(train, both, workers=2)
    assert "resuming at step" in result.err
    assert_complete(both)
    assert outcome("run") == outcome("alone")
    assert "Warning" not in result.err and "may lack" not in result.err


def test_a_fork_is_another_run_and_changed_hparams_are_shown(both):
    wandb, mlflow = both
    in_child(train, both, lr=0.01, net={"depth": 2, "sizes": [1, 2]})
    assert wandb.hparams(id_of()) == {"lr": 0.01, "net": {"depth": 2, "sizes": [1, 2]}}
    assert mlflow.hparams(id_of()) == {"lr": "0.01", "net.depth": "2", "net.sizes": "[1, 2]"}
    assert (wandb.run(id_of())["project"], wandb.run(id_of())["displayName"]) == ("runmgr", "run")
    before = logged()

    fork(Run("run").latest().path, name="branch", root=".")
    longer = {"lr": 0.02, "epochs": 4, "net": {"depth": 2, "sizes": [1, 2]}}
    children = [Child(train, both, path=path, **longer) for path in ("run", "branch")]
    for child in children:
        expect(child.wait())
    assert id_of() != id_of("branch") and len(logged()) > len(before)
    assert_complete(both)
    assert_complete(both, "branch")
    assert wandb.hparams(id_of()) == longer
    assert mlflow.hparams(id_of())["lr"] == "0.01"
    assert mlflow.tags(id_of())["runmgr.now.lr"] == mlflow.hparams(id_of("branch"))["lr"] == "0.02"


def test_trackers_that_hang_hold_up_neither_training_nor_a_stop_and_catch_up(both, monkeypatch):
    def all_hang():
        return all((server.folder / "hanging").exists() for server in both)

    def hang():
        wait_until(have(both, 1), pause=0.2)
        for server in both:
            server.misbehave("hang on data")

    stop = stop_once(all_hang, signal.SIGTERM)
    result = in_child(train, both, {2: hang, 6: stop}, code=75)
    assert Run("run").latest().step == 6
    assert "wandb may lack" in result.err and "mlflow may lack" in result.err
    assert not senders()

    for server in both:
        server.misbehave("hang")
    with monkeypatch.context() as patch:
        patch.setattr(trackers, "PATIENCE", 0.3)
        assert "mlflow may lack" in in_child(train, both).err
    assert read_record(RunFolder("run")).attempts[-1].ending == "finished"

    for server in both:
        server.misbehave("")
    in_child(train, both)
    assert_complete(both)


def test_a_signal_ends_the_wait_for_the_last_steps(both):
    both[1].misbehave("hang")
    child = Child(train, ["mlflow"])
    wait_until(
        lambda: os.path.exists("run/run.json") and "finished" in Path("run/run.json").read_text()
    )
    child.signal(signal.SIGTERM)
    assert "mlflow may lack" in child.wait().err
    assert read_record(RunFolder("run")).attempts[-1].ending == "finished"


def test_a_request_whose_answer_is_lost_is_not_repeated(both):
    mlflow = both[1]

    def lose():
        wait_until(have([mlflow], 1), pause=0.2)
        mlflow.misbehave("lose an answer")

    at = {2: lose, 4: lambda: wait_until(have([mlflow], 3), pause=0.2)}
    at[6] = lambda: wait_until(have([mlflow], 5), pause=0.2)
    result = in_child(train, [mlflow], at)
    assert result.err.count("cannot send to mlflow") == 1
    assert_complete([mlflow])


def test_steps_that_wandb_refused_are_not_taken_for_sent(both):
    wandb = both[0]
    wandb.misbehave("refuse data")
    assert "wandb may lack" in in_child(train, [wandb]).err
    wandb.misbehave("")
    in_child(train, [wandb])
    assert_complete([wandb])


def test_a_run_that_was_deleted_from_wandb_is_sent_whole_under_a_new_id(both):
    wandb = both[0]
    in_child(train, [wandb], {3: stop_once(have([wandb], 1), signal.SIGTERM)}, code=75)
    os.rename(wandb.folder / f"{id_of()}.json", wandb.folder / f"{id_of()}.deleted")
    in_child(train, [wandb])
    assert wandb.points(f"{id_of()}-2") == logged()


def test_a_misconfigured_tracker_is_named_and_training_finishes(both):
    secret = both[1].url.replace("://", "://me:hunter2@")
    both[1].misbehave("down")
    result = in_child(train, both, env={"MLFLOW_TRACKING_URI": secret, "WANDB_MODE": "onlin"})
    assert "cannot send to mlflow" in result.err and "503" in result.err
    assert "cannot send to wandb" in result.err and "onlin" in result.err
    assert "hunter2" not in result.err + Path("run/logs/mlflow.log").read_text()
    assert Run("run").latest().epoch == 2


def test_odd_names_and_values_arrive_and_a_resume_adds_to_the_last_step(both):
    wandb, mlflow = both
    odd = {"acc@1": 1, "acc#1": True, "../up": float("nan"), "_step": 7.0, "a//b": 10**30}

    def log(fails):
        hparams = {"a b?": "x" * 7000, 3: None, "runmgr": {"trackers": ["wandb", "mlflow"]}}
        with Run("run", hparams) as run:
            for _ in run.steps(range(1500)):
                run.log(loss=0.0)
                run.log(loss=run.step)
                if run.step == 1:
                    run.log(**odd)
            assert not fails
            run.log(test=0.5)

    result = in_child(log, True, code=1)
    assert result.err.count("step 1 has more than one value of loss") == 2
    for server, last in ((wandb, 1499), (mlflow, 1500)):
        losses = [(step, value) for step, name, value in server.points(id_of()) if name == "loss"]
        assert losses == [(step, step) for step in range(1, last + 1)]
        assert server.ending(id_of()) == "failed"
    first = [{n: v for step, n, v in each.points(id_of()) if n != "loss"} for each in both]
    assert first[0] == {"acc@1": 1, "acc#1": 1, "../up": "nan", "_step_": 7, "a//b": 1e30}
    assert first[1] == {"acc_1": 1, "acc_1_": 1, "_/up": "nan", "_step": 7, "a/_/b": 1e30}
    assert mlflow.hparams(id_of()) == {"a b_": "x" * 6000, "3": "null"}

    in_child(log, False)
    for server in both:
        assert server.points(id_of())[-3:] == [
            (1499, "loss", 1499),
            (1500, "loss", 1500),
            (1500, "test", 0.5),
        ]


def offline_points():
    (folder,) = Path("run/wandb").glob(f"offline-run-*-{id_of()}*")
    points = []
    for record in remotes.offline_records(folder):
        row = {
            "".join(each.nested_key) or each.key: each.value_json for each in record.history.item
        }
        step = record.history.step.num
        points += [(step, name, json.loads(row[name])) for name in row if name[0] != "_"]
    return sorted(points)


def test_without_a_server_there_is_one_offline_folder_and_one_local_run():
    def fail():
        raise ZeroDivisionError

    local = remotes.Mlflow(".")
    in_child(train, ["wandb", "mlflow"], {7: fail}, code=1)
    assert offline_points() == local.points(id_of()) == logged()
    result = in_child(train, ["wandb", "mlflow"])
    assert "wandb sync" in result.err
    assert offline_points() == logged()
    assert_complete([local])


def test_the_users_own_runs_are_left_alone(both, monkeypatch):
    wandb_server, mlflow_server = both
    monkeypatch.setenv("WANDB_RUN_ID", "mine")

    def with_own_runs():
        import mlflow
        import wandb

        mlflow.set_experiment("chosen")
        with wandb.init() as own, mlflow.start_run() as other:
            train(both)
            assert wandb.run is own and mlflow.active_run() is other
            own.log({"mine": 1})
            print(other.info.run_id)

    result = in_child(with_own_runs)
    assert result.err.count("has opened a run of its own") == 2
    assert_complete(both)
    assert wandb_server.points("mine") == [(0, "mine", 1)]
    chosen = "select run_uuid from runs join experiments e using (experiment_id) where e.name = ?"
    assert len(mlflow_server.query(chosen, "chosen")) == 2


def test_only_rank_0_sends_and_no_rank_imports_a_client(both):
    def on_a_rank():
        for name in ("wandb", "mlflow"):
            sys.modules.pop(name, None)
        with Run("run", {"runmgr": {"trackers": "mlflow"}}) as run:
            for _ in run.steps(until=3):
                run.log(rank=run.rank)
        assert not {"wandb", "mlflow"} & sys.modules.keys()

    first, second = on_ranks(2, on_a_rank)
    assert "mlflow: sending to" in first.err and "mlflow" not in second.err
    assert both[1].points(id_of()) == [(step, "rank", 0) for step in (1, 2, 3)]


def test_the_sender_of_an_attempt_that_was_taken_over_stands_back(both):
    mlflow = both[1]

    def take_over():
        wait_until(have([mlflow], 2), pause=0.2)
        record = read_record(folder := RunFolder("run"))
        record.attempts.append(record.attempts[0])
        write_record(folder, record, files.unfenced)

    def leave():
        wait_until(lambda: "taken over" in Path("run/logs/output.log").read_text(), pause=0.2)
        os._exit(0)

    in_child(train, [mlflow], {3: take_over, 4: leave})
    assert max(step for step, *_ in mlflow.points(id_of())) == 2


def test_a_missing_client_is_said_at_the_start():
    def without():
        with Run("so_that_all_else_is_imported") as run:
            list(run.steps(until=1))
        sys.path[:] = [".", *(each for each in sys.path if "site-packages" not in each)]
        sys.modules.pop("wandb", None)
        os.mkdir("wandb")
        with Run("run", {"runmgr": {"trackers": "wandb"}}) as run:
            print("begun", file=sys.stderr)
            for _ in run.steps(until=2):
                run.log(loss=1)

    before, after = in_child(without).err.split("begun")
    assert 'pip install ".[wandb]"' in before and "wandb" not in after


def test_an_attempt_that_is_observed_as_in_a_rehearsal_sends_nothing():
    def observed():
        probe = type("Probe", (Observer,), {})()
        with for_command("run", {"runmgr": {"trackers": "wandb"}}, Origin(), observer=probe) as run:
            run.log(loss=1)

    assert "wandb" not in in_child(observed).err
    assert not os.path.exists("run/logs/wandb.log")


def test_wandb_can_be_disabled():
    assert "nothing is sent" in in_child(train, ["wandb"], env={"WANDB_MODE": "disabled"}).err
    assert not list(Path().glob("**/*.wandb"))


def test_a_sender_or_its_helper_that_is_killed_is_replaced(both):
    def kill(step, victims):
        def act():
            wait_until(have(both, step - 1), pause=0.2)
            for pid in victims():
                os.kill(pid, signal.SIGKILL)

        return act

    def helpers():
        lists = [Path(f"/proc/{pid}/task/{pid}/children").read_text() for pid in senders()]
        assert any(lists)
        return [int(pid) for each in lists for pid in each.split()]

    in_child(train, both, {3: kill(3, senders), 6: kill(6, helpers), 9: kill(9, list)})
    assert_complete(both)


def test_a_disk_that_is_lost_before_the_first_checkpoint_makes_no_second_run(both, monkeypatch):
    monkeypatch.setenv("RUNMGR_MIRROR", os.path.abspath("mirror"))
    in_child(train, both, {2: stop_once(have(both, 1), signal.SIGKILL)}, code=-9)
    first = id_of()
    shutil.rmtree("run")
    in_child(train, both)
    assert id_of() == first
    assert_complete(both)


def test_runs_that_start_together_share_a_new_local_store():
    for child in [Child(train, ["mlflow"], path=path) for path in "abc"]:
        expect(child.wait())
    for path in "abc":
        assert_complete([remotes.Mlflow(".")], path)


def test_a_rehearsal_sends_nothing(both):
    trainings.experiment(settings="{trackers: mlflow}")
    count = both[1].query("select count(*) from runs")
    env = {"PYTHONPATH": str(REPOSITORY)}
    assert "resumes exactly" in cli("rehearse", "tiny", "--steps=6", env=env).out
    assert both[1].query("select count(*) from runs") == count
