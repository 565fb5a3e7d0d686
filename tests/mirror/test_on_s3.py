"""On a real S3 server, on loopback. Every request is made by a child; see tests/s3.py."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from runmgr import RunError
from runmgr.commands import reports
from runmgr.mirror import sender, view, writer
from tests.chaos import DISK_FAULTS, chaos
from tests.mirror.mirrors import count, steps, stopped, unbroken, wipe
from tests.s3 import contents
from tests.support import cli, files_in, in_child, outcome, refused, write
from tests.trainings import experiment, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


@pytest.fixture
def url(server, monkeypatch, tmp_path):
    monkeypatch.setenv("RUNMGR_MIRROR", found := f"s3://runs/{tmp_path.name}")
    return found


def test_a_run_goes_from_disk_to_disk_and_can_be_read_by_url(url):
    name = "a group/ü 100%#"
    stopped(f"runs/{name}", 5)
    wipe("runs")
    assert "resuming at step 5" in in_child(train, f"runs/{name}").err
    assert outcome(f"runs/{name}") == unbroken()
    found = contents(f"{url}/{name}")
    assert found["steps"] == steps(f"runs/{name}") and not found["leftovers"]
    assert cli("ls", url).out == cli("ls").out
    assert cli("history", f"{url}/{name}").out == cli("history", name).out
    cli("pull", f"{url}/{name}", "--root", "copy")
    assert outcome(f"copy/{name}") == unbroken()


def test_a_pin_from_beside_the_writer_counts_for_what_the_bucket_keeps(url):
    def at(run):
        if run.step == 2:
            command = [sys.executable, "-m", "runmgr", "pin", "run@1"]
            subprocess.run(command, check=True)  # Not forked, as this process uses the store.

    in_child(count, "run", 4, at, keep_last=1)
    cli("note", "run", "keep")
    wipe()
    cli("pull", f"{url}/run")
    assert steps("runs/run") == [1, 4] and "keep" in cli("ls").out


def test_keys_in_the_url_are_used_and_never_stored_or_shown(url, monkeypatch):
    experiment()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("RUNMGR_MIRROR", with_keys := url.replace("//", "//dummy:dummy@"))
    results = [cli("launch", "tiny"), cli("ls", with_keys, "--json"), cli("ls", f"{with_keys}/no")]
    results += [cli("pull", f"{with_keys}/tiny_seed0", "--root", "copy")]
    assert outcome("copy/tiny_seed0") == unbroken()
    assert "dummy" not in str(results)
    assert not any(b"dummy" in data for data in files_in(".").values())


def test_wrong_keys_end_a_start_with_or_without_a_checkpoint(url):
    experiment()
    wrong = {"RUNMGR_MIRROR": url.replace("//", "//NOBODY:hunter2@")}
    said = refused("launch", "tiny", code=1, env=wrong)
    cli("launch", "tiny", code=75, env={"STOP_AT": "3"})
    said += refused("launch", "tiny", code=1, env=wrong)
    assert said.count("403 Forbidden (InvalidAccessKeyId)") == 2
    assert steps("runs/tiny_seed0")[-1] == 3
    for text in (said.encode(), *files_in("runs").values()):
        assert b"hunter2" not in text and b"NOBODY" not in text


def test_a_bucket_that_does_not_exist_is_named(server):
    assert "NoSuchBucket" in refused("history", "s3://no-such-bucket/run", code=1)


def test_a_server_that_stops_answering_delays_a_stop_only_so_long(url, server):
    def at(run):
        if run.step == 3:
            os.kill(server.pid, signal.SIGSTOP)
            view.PATIENCE, sender._SILENCE = 0.1, 1
            run.stop()

    try:
        said = in_child(count, "run", 9, at, code=75).err
    finally:
        os.kill(server.pid, signal.SIGCONT)
    assert f"The upload to {url}/run failed: it does not answer" in said
    assert steps()[-1] == 3


def test_mv_and_rm_take_the_mirror_along(url):
    in_child(count, "runs/a", 2, lambda run: write("runs/a/out/ü.txt", "mine"))
    cli("mv", "a", "g/b ü")
    cli("pull", f"{url}/g/b ü", "--root", "copy")
    assert Path("copy/g/b ü/out/ü.txt").read_text() == "mine"
    assert [run["name"] for run in json.loads(cli("ls", url, "--json").out)] == ["g/b ü"]
    cli("rm", "g/b ü", "--yes")
    assert json.loads(cli("ls", url, "--json").out) == []


def test_a_fork_of_a_process_that_has_used_the_store_is_told_so(url):
    def forked():
        with pytest.raises(RunError, match="spawn"):
            reports.ls(url)

    def parent():
        reports.ls(url)
        (child := multiprocessing.get_context("fork").Process(target=forked)).start()
        child.join()
        sys.exit(child.exitcode)

    in_child(parent)


def test_without_obstore_the_extra_is_named(url):
    def without():
        del sys.modules["runmgr.mirror.bucket"]
        sys.modules["obstore"] = None
        count("run", 1)

    assert 'pip install ".[mirror]"' in in_child(without, code=1).err
    assert not Path("run/run.json").exists()


@pytest.mark.filterwarnings("ignore::runmgr.RunWarning")
def test_random_faults_change_nothing(url, server):
    kinds = (*DISK_FAULTS, "damage", "cut-off")
    done, _ = chaos(8, 1, seed=3, kinds=kinds, epochs=3, mirror=url, server=server)
    assert done.total() == 8


def test_chaos_notices_a_missing_fence(url, server, monkeypatch):
    monkeypatch.setattr(writer.MirrorWriter, "_require_own", lambda self, head: None)
    with pytest.raises(AssertionError, match="a writer that was replaced changed the mirror"):
        chaos(50, 1, seed=0, kinds=["far rival"], epochs=3, mirror=url, server=server)
