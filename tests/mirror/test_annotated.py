"""Pins, notes and later scores in a mirror."""

import os
from pathlib import Path

import pytest

from runmgr import Run, RunWarning
from runmgr.commands.annotate import note, pin, unpin
from runmgr.commands.pull import pull
from runmgr.commands.reports import history
from runmgr.commands.upkeep import prune
from runmgr.mirror import address, view
from runmgr.mirror.folder import Folder
from runmgr.store.annotations import read_annotations
from runmgr.store.paths import RunFolder
from tests.mirror.mirrors import count, steps, wipe
from tests.s3 import contents
from tests.store.keeping import save_each_step
from tests.support import Child, cli, expect, files_in, flip_bit, in_child, wait_until
from tests.trainings import experiment


def mirrored(url):
    return view.look_at(address.parse(url), lambda found: [e.manifest.step for e in found.entries])


def pieces(url):
    return view.Remote(address.parse(url)).read_head()[0].annotations


def await_upload(run):
    wait_until(lambda: run._attempt.role._mirror._is_done)


def notes(path):
    return [each.text for each in read_annotations(RunFolder(path)).notes]


def test_what_is_added_during_training_decides_what_the_mirror_keeps_and_survives_the_disk(mirror):
    def at(run):
        await_upload(run)
        if run.step == 2:
            in_child(pin, "run")
        if run.step == 4:
            in_child(Run("run").latest().add_metrics, score=-1)
            in_child(note, "run", "promising")

    count("run", 6, at, keep_last=1, best_metric="score", best_mode="min")
    assert mirrored(mirror) == steps() == [1, 3, 6]
    assert [row["step"] for row in history(mirror) if row["best"]] == [3]
    wipe()
    count("run", 8, keep_last=1, best_metric="score", best_mode="min")
    assert mirrored(mirror) == steps() == [1, 3, 6, 8] and notes("run") == ["promising"]
    assert set(contents(mirror)["leftovers"]) <= {piece.key for piece in pieces(mirror)}


def test_what_is_added_after_the_end_arrives_without_an_attempt_and_comes_back_with_pull(mirror):
    count("run", 3)
    pull(mirror, root="copy")
    pin("run@1")
    for number in range(20):
        Run("run").latest().add_metrics(bleu=number)
    assert len(pieces(mirror)) <= 8
    assert set(contents(mirror)["leftovers"]) <= {piece.key for piece in pieces(mirror)}
    for root in ("copy", "fresh"):
        assert pull(mirror, root=root).latest().metrics["bleu"] == 19
        assert len(prune("run", keep_last=1, dry_run=True, root=root)) == 1
    prune("run", keep_last=1)
    assert mirrored(mirror) == [1, 3]
    unpin("run@1")
    prune("run", keep_last=1)
    assert mirrored(mirror) == [3]


def test_a_pin_on_a_pulled_copy_reaches_the_run_that_trains_elsewhere(mirror):
    def at(run):
        await_upload(run)
        if run.step == 2:
            in_child(pull, mirror, root="laptop")
            in_child(pin, "run@1", root="laptop", env={"RUNMGR_ROOT": "laptop"})

    count("run", 4, at, keep_last=1)
    assert mirrored(mirror) == [1, 4] and read_annotations(RunFolder("run")).pins
    count("run", 5, keep_last=1)
    assert steps() == [1, 4, 5]


def test_a_pin_that_arrives_just_before_the_owners_swap_is_not_pruned_by_it(mirror, monkeypatch):
    swap, owner = Folder.swap, os.getpid()

    def overtaken(store, data, expected):
        if os.getpid() == owner and b"_step2" in data and Path("due").exists():
            Path("due").unlink()
            pin("laptop/run@1")
        return swap(store, data, expected)

    def at(run):
        await_upload(run)
        if run.step == 2:
            pull(mirror, root="laptop")
            Path("due").touch()

    monkeypatch.setattr(Folder, "swap", overtaken)
    count("run", 3, at, keep_last=1)
    assert mirrored(mirror) == [1, 3] and not contents(mirror)["lost"]


def test_a_follower_that_ends_after_the_run_leaves_its_scores_and_no_backlog(mirror):
    def score():
        following = Run("run").follow()
        Path("following").touch()
        wait_until(Path("finished").exists)
        for checkpoint in following:
            checkpoint.add_metrics(bleu=checkpoint.step)

    scoring = Child(score)
    wait_until(Path("following").exists)
    save_each_step(4)
    Path("finished").touch()
    expect(scoring.wait())
    assert mirrored(mirror) == [4]
    assert [row["bleu"] for row in pull(mirror, root="copy").metrics()] == [1, 2, 3, 4]


def test_what_could_not_be_sent_is_reported_and_the_next_launch_sends_it(mirror, monkeypatch):
    experiment()
    cli("launch", "tiny", "--name=run")
    Path("mirror").rename("away")
    Path("mirror").touch()
    with pytest.warns(RunWarning, match="saved in runs/run, but has not reached its mirror"):
        note("run", "offline")
    Path("mirror").unlink()
    Path("away").rename("mirror")
    cli("launch", "tiny", "--name=run")
    assert notes(pull(mirror, root="copy").path) == ["offline"]


def test_damaged_annotations_in_the_mirror_are_reported_and_sent_again(mirror):
    count("run", 1)
    note("run", "first")
    flip_bit(Path(mirror, "pieces", pieces(mirror)[0].key))
    with pytest.warns(RunWarning, match="pins, notes or scores in the mirror .* are damaged"):
        assert pull(mirror, root="copy").step == 1
    note("run", "second")
    assert notes(pull(mirror, root="copy").path) == ["first", "second"]


def test_nothing_is_added_to_the_mirror_of_another_run_of_the_same_name(mirror):
    count("run", 1)
    in_child(count, "other/run", 1, env={"RUNMGR_MIRROR": "off"})
    before = files_in("mirror")
    note("other/run", "not for that one")
    assert files_in("mirror") == before
