"""The files that the user's code puts into a run's folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from runmgr import Run
from runmgr.commands.pull import pull
from runmgr.commands.reports import show
from runmgr.commands.upkeep import prune
from runmgr.mirror import layout
from tests.mirror.mirrors import count, wipe
from tests.s3 import contents
from tests.support import cli, files_in, in_child, write

TOKEN = "hf_" + "k3" * 12


def pulled(mirror):
    folder = pull(mirror, root="copy").path
    return {name: (folder / name).read_text() for name in show(folder)["files"]}


def test_they_are_listed_mirrored_and_pulled_but_for_hidden_ones_links_and_other_runs(mirror):
    write("outside", "not the run's")

    def at(run):
        write(run.path / "samples" / "a b.txt", str(run.step))
        write(run.path / ".env", "hidden")
        if run.step == 1:
            (run.path / "link").symlink_to(Path("outside").absolute())
            write(run.path / "empty", "")
            write(run.path / "inner" / "run.json", "{}")
            write(run.path / "inner" / "x", "")

    count("run", 3, at)
    assert pulled(mirror) == {"empty": "", "samples/a b.txt": "3"}
    assert "samples/a b.txt (1 B)" in cli("show", "run").out
    assert not contents(mirror)["leftovers"] and not contents(mirror)["lost"]


def test_a_new_disk_gets_them_and_the_code_may_delete_them(mirror):
    count("run", 1, lambda run: [write(run.path / name, name) for name in "ab"])
    wipe()
    prune(pull(mirror, root="other").path, keep_last=1)
    count("run", 3, lambda run: run.step == 3 and (run.path / "a").unlink())
    assert pulled(mirror) == {"b": "b"}


def test_a_pull_keeps_a_file_that_was_edited_since(mirror):
    count("run", 1, lambda run: write(run.path / "a", "old"))
    write("run/a", "edited")
    pull(mirror, root=".")
    assert Path("run/a").read_text() == "edited"


@pytest.mark.parametrize("how", [(), ("-m", "runmgr", "launch")])
def test_what_is_written_after_the_with_block_is_sent_too(how):
    text = """
    import runmgr
    with runmgr.Run() as run:
        for step in run.steps(until=2): pass
    (run.path / "final.txt").write_text("done")
    """
    command = [sys.executable, *how, write("train.py", text)]
    subprocess.run(command, check=True, env=os.environ | {"RUNMGR_MIRROR": "mirror"})
    assert pulled("mirror/train") == {"final.txt": "done"}


def test_one_that_holds_a_credential_stays_behind_even_when_the_run_is_renamed(mirror):
    def at(run):
        write(run.path / "config.yaml", f"key: {TOKEN}")

    assert "holds a credential" in in_child(count, "run", 2, at, env={"HF_TOKEN": TOKEN}).err
    cli("mv", "run", "new")
    assert Path("mirror/new").exists()
    assert not any(TOKEN.encode() in data for data in files_in("mirror").values())


def test_a_run_in_the_projects_own_folder_has_none(monkeypatch):
    write("project/data.csv", "private")
    monkeypatch.setenv("RUNMGR_MIRROR", str(Path("mirror").absolute()))
    monkeypatch.chdir("project")
    count(".", 1)
    assert Run(".").step == 1 and not show(".")["files"]
    assert not any(b"private" in data for data in files_in("../mirror").values())


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "code/x.py", "a/run.json", ".lease"])
def test_a_mirror_cannot_name_a_file_that_is_not_the_users(name):
    assert layout.decode_own_files(json.dumps({"x": [0, []]}).encode())
    assert layout.decode_own_files(json.dumps({name: [0, []]}).encode()) is None
