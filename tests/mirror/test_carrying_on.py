"""Which side a run goes on from. The mirror is a folder here; test_on_s3.py has the server."""

import shutil
import signal
from datetime import datetime
from pathlib import Path

import pytest

from runmgr import Run
from runmgr.mirror import layout
from runmgr.mirror.folder import Folder
from runmgr.mirror.view import MirrorView
from runmgr.store import catalog
from runmgr.store.claim import Origin, claimed
from runmgr.store.paths import RunFolder
from tests.mirror.mirrors import head_file, killed, piece_of, steps, stopped, unbroken, wipe
from tests.s3 import contents
from tests.support import (
    Child,
    curve,
    expect,
    files_in,
    flip_bit,
    in_child,
    on_ranks,
    outcome,
    wait_until,
)
from tests.trainings import train

OFF = {"env": {"RUNMGR_MIRROR": "off"}}


def finish(path="run", **options):
    said = in_child(train, path, **options).err
    assert outcome(path) == unbroken()
    assert [step for step, _ in curve(path, "loss")] == list(range(1, 13))
    assert not list(Path(path).rglob(".runmgr-*"))
    return said


def test_an_empty_disk_carries_on_from_a_stop_with_all_its_logs(mirror):
    stopped("run", 5)
    wipe()
    said = finish()
    assert "resuming at step 5" in said and "Warning" not in said
    assert Path("run/logs/output.log").read_text().count("--- ") == 2
    found = contents(mirror)
    assert found["steps"] == steps() and found["ending"] == "finished"
    assert not found["leftovers"] and not found["lost"]


@pytest.mark.parametrize("step", [1, 7])
def test_an_empty_disk_carries_on_from_a_kill(mirror, step):
    killed("run", step)
    wipe()
    finish()


def test_every_ranks_state_and_output_come_back(mirror):
    on_ranks(2, train, "whole")
    on_ranks(2, train, "run", stop_at=5, code=75)
    wipe()
    assert "resuming at step 5" in on_ranks(2, train, "run")[0].err
    assert outcome("run") == outcome("whole")
    assert Path("run/logs/rank1.log").read_text().count("--- ") == 2


def test_a_folder_that_a_launcher_has_prepared_follows_the_mirror(mirror):
    stopped("other/run", 5)
    with claimed(RunFolder("run")) as claim:
        claim.configure({"runmgr": {"save_every": 2}}, False, Origin())
        claim.write()
    assert "resuming at step 5" in finish()


def test_a_stale_disk_follows_the_mirror(mirror):
    stopped("run", 3)
    stopped("other/run", 9)
    said = finish()
    assert "resuming at step 9" in said and "different ways" not in said


def test_a_stale_mirror_follows_the_disk(mirror):
    stopped("run", 3)
    stopped("run", 9, **OFF)
    said = stopped("run", 10).err
    assert "resuming at step 9" in said and "fetching" not in said
    assert contents(mirror)["steps"] == steps()
    wipe()
    finish()


def test_of_two_ways_the_further_wins_and_the_other_is_kept(mirror):
    stopped("run", 1)
    for step in (2, 3, 5):  # More checkpoints than the other side has, but fewer steps.
        stopped("run", step, **OFF)
    own = {path.name: data for path, data in files_in(Run("run").latest().path).items()}
    stopped("other/run", 7, settings={"save_every": 100})
    said = finish()
    assert "resuming at step 7" in said and "step 7 against 5" in said
    (kept,) = Path("run/checkpoints").glob("*step5.replaced")
    assert {path.name: data for path, data in files_in(kept).items()} == own


def test_checkpoints_of_one_name_from_two_disks_are_told_apart(mirror, monkeypatch):
    name = catalog.next_name
    monkeypatch.setattr(catalog, "next_name", lambda a, _, b: name(a, datetime(2030, 1, 1), b))
    stopped("run", 2)
    stopped("run", 3, **OFF)
    stopped("run", 4, **OFF)
    stopped("other/run", 3)
    stopped("other/run", 5)
    killed("run", 6)
    ours, theirs = ([each.created for each in Run(p).checkpoints()] for p in ("run", "other/run"))
    assert ours[-3:] == theirs
    finish()


def test_the_mirror_drops_the_way_that_lost(mirror):
    keep = {"settings": {"keep_last": "all"}}
    stopped("run", 2, **keep)
    stopped("other/run", 5, **keep)
    stopped("run", 7, **OFF, **keep)
    finish(**keep)
    assert contents(mirror)["checkpoints"] == [each.path.name for each in Run("run").checkpoints()]


def test_damage_on_the_disk_is_mended_from_the_mirror_time_and_again(mirror):
    stopped("run", 5)
    for _ in range(2):
        flip_bit(Run("run").latest().path / "model.safetensors")
        said = killed("run", 6).err
        assert "does not match its hash" in said and "resuming at step 5" in said
    assert len(list(Path("run/checkpoints").glob("*.damaged*"))) == 2
    finish()


@pytest.mark.parametrize("lost", ["metrics.jsonl", "checkpoints", "run.json"])
def test_what_the_disk_has_lost_comes_back(mirror, lost):
    stopped("run", 5)
    shutil.move(f"run/{lost}", "gone")
    assert "resuming at step 5" in finish()


@pytest.mark.parametrize("harm", [flip_bit, Path.unlink])
def test_damage_in_the_mirror_goes_back_one_checkpoint_and_is_not_used_again(mirror, harm):
    stopped("run", 5)
    harm(piece_of(mirror, 5))
    wipe()
    # The same step is saved again, with the very bytes that the damaged piece should have.
    said = stopped("run", 5).err
    assert "step5 is damaged in the mirror" in said and "resuming at step 4" in said
    wipe()
    said = finish()
    assert "resuming at step 5" in said and "damaged" not in said


def test_a_mirror_without_a_sound_checkpoint_is_never_a_fresh_start(mirror):
    stopped("run", 1)
    flip_bit(piece_of(mirror, 1))
    wipe()
    for _ in range(2):
        assert "nor its mirror has a sound checkpoint" in in_child(train, "run", code=1).err
    assert contents(mirror)["steps"] == [1]


def test_a_damaged_head_is_an_error_on_an_empty_disk_and_is_mended_from_a_full_one(mirror):
    stopped("run", 5)
    flip_bit(head_file(mirror), 300)
    assert "mirror.json cannot be understood" in in_child(train, "other/run", code=1).err
    stopped("run", 7)
    assert "resuming at step 7" in finish("other/run")


def test_another_run_of_the_same_name_is_refused_and_neither_changes(mirror):
    stopped("other/run", 3)
    stopped("run", 5, **OFF)
    before = files_in("mirror"), files_in("run")
    assert "different runs of the same name" in in_child(train, "run", code=1).err
    assert (files_in("mirror"), files_in("run")) == before


def test_other_hyperparameters_are_refused_before_the_mirror_is_taken(mirror):
    stopped("other/run", 3, lr=0.01)
    before = files_in("mirror")
    assert "lr: 0.01 -> 0.5" in in_child(train, "run", lr=0.5, code=1).err
    assert files_in("mirror") == before


def test_a_writer_that_was_replaced_ends_and_changes_nothing(mirror):
    # In the background, the save of step 4 might be frozen too, and be the one at which it ends.
    settings = {"background_save": False}
    first = Child(train, "run", stop_at=5, how=signal.SIGSTOP, settings=settings)
    wait_until(lambda: first.is_frozen)
    stopped("other/run", 7)
    head, pieces = head_file(mirror).read_bytes(), files_in(f"{mirror}/pieces")
    first.signal(signal.SIGCONT)
    assert "Another process has taken over" in first.wait().err
    assert head_file(mirror).read_bytes() == head
    assert pieces.items() <= files_in(f"{mirror}/pieces").items()
    assert steps()[-1] >= 6
    finish("other/run")
    assert not contents(mirror)["leftovers"]


def test_a_writer_that_commits_all_the_time_is_replaced_all_the_same(mirror, monkeypatch):
    stopped("other/run", 5)
    store, look = Folder(Path(mirror)), MirrorView.__init__
    owner = layout.decode_head(store.head()[0], mirror).owner

    def slowly(*arguments):
        data, version = store.head()
        if layout.decode_head(data, mirror).owner == owner:
            store.swap(data, version)
        look(*arguments)

    monkeypatch.setattr(MirrorView, "__init__", slowly)
    assert "resuming at step 5" in finish()


def test_a_run_in_another_runs_name_is_kept_apart(mirror):
    stopped("runs/g/x", 3)
    expect(in_child(train, "runs/g"))
    assert contents("mirror/g/x")["steps"] == steps("runs/g/x")
    assert not contents("mirror/g/x")["lost"]
