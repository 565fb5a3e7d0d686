"""Pruning beside other processes, and beside the user's files."""

import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

from runmgr import CheckpointError, Run, RunWarning, compat
from runmgr.commands.annotate import pin, unpin
from runmgr.commands.upkeep import prune
from runmgr.store import catalog, manifest, pruner
from runmgr.store.annotations import read_annotations
from runmgr.store.claim import claimed
from runmgr.store.paths import RunFolder
from tests.store import faults
from tests.store.keeping import leftovers, pretend_to_be_on, save_each_step, steps
from tests.support import Child, expect, flip_bit, in_child, short_lease, wait_until


def each_operation(fault):
    """Prunes step 1 of `run`, with a fault at one operation after the other. Yields the pruner."""

    def pruning(number):
        counter = itertools.count()

        def around(name, call, arguments):
            if next(counter) == number:
                signal.raise_signal(fault)
            return call()

        faults.intercept("run/checkpoints", around)
        prune("run", keep_last=1)

    os.rename("run", "start")
    for number in itertools.count():
        shutil.copytree("start", "run")
        child = Child(pruning, number)
        wait_until(lambda child=child: not child.is_alive or child.is_frozen, pause=0.005)
        if not child.is_alive and child.code != -fault:
            expect(child.wait())
            assert number > 6
            return
        yield child
        shutil.rmtree("run")


@pytest.mark.parametrize("way", ["pin", "follow"])
def test_wherever_the_pruner_is_a_checkpoint_is_either_kept_or_reported_gone(way):
    save_each_step(2, keep_last="all")
    first, outcomes = Run("run").checkpoints()[0], []
    for child in each_operation(signal.SIGSTOP):
        first._annotations = None
        if way == "follow":
            is_kept = next(following := Run("run").follow()).step == 1
        else:
            try:
                is_kept = pin(first) == first
            except CheckpointError as error:
                assert "pruned before it could be pinned" in str(error)
                is_kept = bool(read_annotations(RunFolder("run")).pins)
        child.signal(signal.SIGCONT)
        expect(child.wait())
        assert steps() == ([1, 2] if is_kept else [2]) and not leftovers()
        outcomes.append(is_kept)
        if way == "follow":
            following.close()
    assert outcomes.count(True) >= 2 and False in outcomes


def put_own_files_into(checkpoint):
    (checkpoint.path / "samples").mkdir()
    for name in ("notes.txt", "samples/1.png", "mine.safetensors"):
        (checkpoint.path / name).write_text(name)


def own_files_of(checkpoint):
    kept = Path(f"{checkpoint.path}.pruned")
    return sorted(str(path.relative_to(kept)) for path in kept.rglob("*"))


OWN = ["mine.safetensors", "notes.txt", "samples", "samples/1.png"]


def test_a_kill_at_any_moment_of_pruning_loses_no_file_of_the_users():
    save_each_step(2, keep_last="all")
    put_own_files_into(first := Run("run").checkpoints()[0])
    for _ in each_operation(signal.SIGKILL):
        prune("run", keep_last=1)
        assert own_files_of(first) == OWN and steps() == [2] and not leftovers()


def test_training_prunes_around_the_users_files_and_says_so_once(capfd):
    seen = []

    def at(run):
        if run.step in (2, 3):
            seen.append(run.latest())
            put_own_files_into(seen[-1])

    save_each_step(4, at)
    assert steps() == [4] and list(map(own_files_of, seen)) == [OWN, OWN]
    assert len(os.listdir("run/checkpoints")) == 3
    assert capfd.readouterr().err.count("files of yours") == 1


def test_a_checkpoint_that_was_moved_elsewhere_and_linked_loses_only_the_link():
    save_each_step(2, keep_last="all")
    first = Run("run").checkpoints()[0]
    os.rename(first, "archive")
    first.path.symlink_to(Path("archive").absolute())
    assert prune("run", keep_last=1) == [first.path]
    assert len(os.listdir("archive")) == 2 and len(os.listdir("run/checkpoints")) == 1


def test_a_pin_from_another_process_holds_from_the_next_save_until_it_is_taken_off():
    def at(run):
        if run.step == 2:
            in_child(pin, "run@1")
        if run.step == 5:
            assert steps() == [1, 4]
            in_child(unpin, "run@1")

    save_each_step(5, at)
    assert steps() == [5]


def test_while_an_annotation_is_damaged_nothing_is_pruned():
    def at(run):
        if run.step == 2:
            pin("run")
            flip_bit(next(Path("run/annotations").iterdir()), 0)
        if run.step == 4:
            assert steps() == [1, 2, 3]
            flip_bit(next(Path("run/annotations").iterdir()), 0)

    with pytest.warns(RunWarning, match="Line 1 of run/annotations/.* Nothing is pruned"):
        save_each_step(4, at)
    assert steps() == [1, 4]


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize(
    "harm", [shutil.rmtree, lambda path: flip_bit(path / "checkpoint.json", -5)]
)
def test_a_milestone_that_is_lost_during_training_is_replaced_by_the_next_checkpoint(harm):
    def at(run):
        if run.step == 8:
            assert steps() == [5, 6, 7]
            harm(run.checkpoints()[0].path)

    save_each_step(12, at, keep_last=2, keep_every=5)
    assert steps() == [6, 10, 11, 12]


def test_a_save_reads_no_more_manifests_when_more_checkpoints_are_kept(monkeypatch):
    reads = {}

    def counting(path):
        reads[max(reads, default=0)] = reads.get(max(reads, default=0), 0) + 1
        return manifest.read_manifest(path)

    for module in (catalog, pruner):
        monkeypatch.setattr(module, "read_manifest", counting)
    save_each_step(41, lambda run: reads.setdefault(run.step, 0), keep_every=2)
    assert 0 < reads[40] == reads[10]


def test_on_a_disk_with_room_for_one_folder_prune_still_removes_all(monkeypatch):
    save_each_step(4, keep_last="all")
    mkdir = os.mkdir

    def nearly_full(path, *rest):
        if leftovers():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        mkdir(path, *rest)

    monkeypatch.setattr(os, "mkdir", nearly_full)
    assert len(prune("run", keep_last=1)) == 3


def test_an_attempt_that_starts_during_a_prune_waits_for_it():
    def slow_prune():
        short_lease()
        with claimed(RunFolder("run"), is_brief=True):
            Path("pruning").touch()
            wait_until(Path("done").exists)

    def train():
        short_lease()
        os.dup2(os.open("said", os.O_WRONLY | os.O_CREAT), 2)
        save_each_step(2)

    Path("said").touch()
    Child(slow_prune)
    wait_until(Path("pruning").exists)
    training = Child(train)
    wait_until(lambda: "which is pruning" in Path("said").read_text())
    Path("done").touch()
    expect(training.wait())
    assert steps() == [2]


@pytest.mark.parametrize("killed", ["here", "elsewhere", "elsewhere, then a prune here"])
def test_a_resume_copies_the_logs_only_if_the_killed_attempt_might_still_wake(killed):
    def train(host, kill_at):
        short_lease(0.5)
        if host != "here":
            pretend_to_be_on("elsewhere")

        def at(run):
            run.log(loss=run.step)
            if run.step == kill_at:
                run.metrics()
                signal.raise_signal(signal.SIGKILL)

        save_each_step(4, at)

    def killed_prune():
        short_lease(0.5)
        with claimed(RunFolder("run")):
            signal.raise_signal(signal.SIGKILL)

    in_child(train, killed, 3, code=-9)
    if "prune" in killed:
        in_child(killed_prune, code=-9)
    with open("run/metrics.jsonl") as before:
        in_child(train, "here", None)
        is_same_file = os.path.samestat(os.fstat(before.fileno()), os.stat("run/metrics.jsonl"))
    assert is_same_file == (killed == "here" and not compat.filelock_trusts_pids())
    assert [row["loss"] for row in Run("run").metrics()] == [1, 2, 3, 4]
