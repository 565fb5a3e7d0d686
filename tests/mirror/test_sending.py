"""What is sent, and what a store that is slow, absent or silent does to training."""

import errno
import os
import signal
import threading
from pathlib import Path

import pytest
import torch

from runmgr import Run, RunBusyError, RunError, RunWarning
from runmgr.commands.pull import pull
from runmgr.commands.upkeep import prune
from runmgr.mirror import folder, layout, sender, view
from runmgr.mirror.folder import Folder
from runmgr.mirror.stores import StoreError
from runmgr.store import files
from tests.mirror.mirrors import count, last_attempt, steps, wipe
from tests.s3 import contents
from tests.support import files_in, flip_bit, in_child, memory_growth, wait_until


class Line:
    """Stands between the runs of this process and their mirror's folder."""

    def __init__(self, monkeypatch):
        self.is_down = False
        self.open = threading.Event()  # While it is clear, pieces wait.
        self.open.set()
        self.waiting, self.sent, self.heads = 0, [], []
        for name in ("head", "swap", "put", "get", "sizes", "delete"):
            monkeypatch.setattr(Folder, name, self._through(name, getattr(Folder, name)))
        monkeypatch.setattr(view, "PATIENCE", 0.2)
        monkeypatch.setattr(sender, "LONGEST_PAUSE", 0.05)

    def _through(self, name, request):
        def call(store, *arguments):
            if self.is_down:
                raise StoreError("there is no connection")
            if name == "put" and len(arguments[1]) > 1000:
                self.waiting += 1
                self.open.wait()
            result = request(store, *arguments)
            if name == "put":
                self.sent.append(len(arguments[1]))
            if name == "swap":
                self.heads.append(layout.decode_head(arguments[0], ""))
            return result

        return call

    def steps(self):
        """Of each head so far."""
        return [[int(name.split("step")[1]) for name in head.checkpoints] for head in self.heads]

    def await_step(self, step):
        wait_until(lambda: not step or step in self.steps()[-1])


@pytest.fixture
def line(mirror, monkeypatch):
    found = Line(monkeypatch)
    yield found
    found.open.set()


def test_a_stuck_store_stalls_nothing_and_uploads_skip_to_the_newest_and_the_best(line, mirror):
    def at(run):
        if run.step == 1:
            line.open.clear()
        if run.step == 2:
            wait_until(lambda: line.waiting)
        if run.step == 9:  # Step 1 is on its way, and is pruned all the same.
            assert steps() == [2, 4, 7, 8]
            line.open.set()
            wait_until(lambda: line.steps()[-1] == [2, 4, 7, 8])

    count("run", 9, at, keep_last=2, keep_every=4, best_metric="score", best_mode="min")
    with_checkpoints = [each for each in line.steps() if each]
    assert with_checkpoints[:4] == [[1], [2, 8], [2, 7, 8], [2, 4, 7, 8]]
    assert contents(mirror)["steps"] == steps()
    assert not contents(mirror)["leftovers"] and not list(Path("run").rglob(".runmgr-*"))


def test_an_outage_is_reported_once_and_made_up_for(line, mirror, capfd):
    said = []

    def at(run):
        line.is_down = 2 <= run.step < 6
        if run.step in (5, 7):
            words = "has failed" if run.step == 5 else "works again"
            wait_until(lambda: said.append(capfd.readouterr().err) or words in "".join(said))

    count("run", 7, at)
    assert "".join(said).count("has failed: there is no connection") == 1
    assert contents(mirror)["steps"] == steps()


def test_the_end_says_that_the_upload_failed_and_the_same_command_sends_it(line, mirror):
    def at(run):
        if run.step == 3:
            line.await_step(2)
            line.is_down = True

    with pytest.warns(RunWarning, match="upload to mirror/run failed: there is no.*It has step 2"):
        count("run", 4, at)
    assert last_attempt()["ending"] == "finished" and "failed" in last_attempt()["notes"][0]
    line.is_down = False
    count("run", 4)
    assert contents(mirror)["steps"] == steps()


@pytest.mark.parametrize("has_disk", [False, True])
def test_a_mirror_that_cannot_be_read_at_the_start_stops_the_run(line, mirror, has_disk):
    count("run", 3)
    if not has_disk:
        wipe()
    before, line.is_down, trained = files_in("mirror"), True, []
    with pytest.raises(RunError, match=r"(?s)Cannot start from the mirror.*RUNMGR_MIRROR=off"):
        count("run", 5, trained.append)
    assert not trained and files_in("mirror") == before
    line.is_down = False
    count("run", 5, trained.append)
    assert len(trained) == 2


def test_a_download_that_keeps_failing_leaves_no_copies_behind(line, mirror, monkeypatch):
    count("run", 1, floats=1000)
    wipe()
    get, copies = Folder.get, []

    def failing(store, key):
        if len(data := get(store, key)) > 4000 and len(copies) < 3:
            copies.append(len(list(Path("run/checkpoints").glob(".runmgr-*/.runmgr-*"))))
            raise StoreError("it does not answer")
        return data

    monkeypatch.setattr(Folder, "get", failing)
    monkeypatch.setattr(view, "PATIENCE", 100)
    pull(mirror, root=".")
    assert len(copies) == 3 and max(copies) <= 1 and steps() == [1]


def test_a_swap_whose_answer_is_lost_is_no_takeover(mirror, monkeypatch):
    swap, calls = Folder.swap, []

    def without_answer(*arguments):
        calls.append(swap(*arguments))
        if len(calls) % 3 == 1:
            raise StoreError("it does not answer")
        return calls[-1] if len(calls) % 3 == 0 else None  # As after a library's own retry.

    monkeypatch.setattr(Folder, "swap", without_answer)
    count("run", 5)
    assert contents(mirror)["steps"] == steps() and not contents(mirror)["lost"]


def test_a_mirror_that_is_deleted_is_filled_again(line, mirror):
    def at(run):
        if run.step == 3:
            line.await_step(2)
            os.rename(mirror, "gone")

    count("run", 4, at)
    assert contents(mirror)["steps"] == steps() and not contents(mirror)["lost"]


def test_a_checkpoint_that_rots_before_it_is_sent_does_not_replace_a_sound_one(line, mirror):
    def at(run):
        line.await_step(min(run.step - 1, 1))
        line.is_down = run.step > 1

    said = r"model\.safetensors does not match its hash.*has step 1"
    with pytest.warns(RunWarning, match=said), Run("run") as run:
        run.restore(model=torch.nn.Linear(1, 1))
        for _ in run.steps(until=2):
            at(run)
            run.save()
        flip_bit(run.latest().path / "model.safetensors")
        line.is_down = False
    assert contents(mirror)["steps"] == [1]


def test_only_what_is_new_is_sent(line, mirror):
    def at(run):
        line.await_step(run.step - 1)
        for _ in range(300):
            run.log(loss=0.5)

    count("run", 16, at, floats=500_000)
    logs = sum(
        path.stat().st_size for path in Path("run").rglob("*") if layout.LOGS.search(str(path))
    )
    assert sum(size > 2_000_000 for size in line.sent) == 1  # The weights never change.
    assert sum(line.sent) < 2_000_000 + 4 * logs + 16 * 30_000
    assert all(len(pieces) <= 6 for pieces in line.heads[-1].logs.values())
    line.sent.clear()
    count("run", 17, floats=500_000)
    assert sum(line.sent) < 70_000
    assert Run("run").metrics() == pull(mirror, root="copy").metrics()


def test_memory_does_not_grow_with_the_checkpoint(mirror, monkeypatch):
    monkeypatch.setattr(layout, "PIECE_BYTES", 1 << 20)
    count("run", 1, floats=16_000_000, mirror="off")
    Path("run/hparams.yaml").write_text("{}")
    assert memory_growth(prune, "run") < 24_000_000
    assert contents(mirror)["bytes"] > 64_000_000
    assert memory_growth(pull, mirror, root="copy") < 24_000_000
    Run("copy/run").latest().verify()


def test_prune_applies_to_the_mirror_too(mirror):
    count("run", 4, keep_last="all")
    Path("run/hparams.yaml").write_text("runmgr: {keep_last: 1}")
    prune("run")
    assert contents(mirror)["steps"] == [4] and not contents(mirror)["leftovers"]


def test_leftovers_are_swept_and_other_files_are_left(mirror):
    count("run", 1)
    ours, theirs = Path(mirror, "pieces", "a" * 32), Path(mirror, "pieces", "notes.txt")
    ours.touch(), theirs.touch()
    count("run", 2)
    assert theirs.exists() and not ours.exists()


def test_a_store_that_cannot_delete_gets_everything_and_says_so_once(mirror, monkeypatch, capfd):
    def refuse(*arguments):
        raise StoreError("it answered 501 Not Implemented")

    monkeypatch.setattr(Folder, "delete", refuse)
    count("run", 2, keep_last=1)
    capfd.readouterr()
    count("run", 5, keep_last=1)
    assert capfd.readouterr().err.count("cannot delete what has been pruned") == 1
    assert contents(mirror)["steps"] == [2, 5] and not last_attempt()["notes"]


def test_a_second_ctrl_c_does_not_wait_for_the_upload(line, mirror):
    def at(run):
        line.open.clear()
        if run.step == 2:
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)

    said = in_child(count, "run", 5, at, code=1).err
    assert "not waiting for the mirror" in said and steps() == [1]


def test_an_idle_writer_shows_that_it_lives_and_learns_of_a_takeover(line, mirror, monkeypatch):
    monkeypatch.setattr(view, "HEARTBEAT", 0.02)

    def at(run):
        wait_until(lambda: len(line.heads) > 5)
        store = Folder(Path(mirror))
        wait_until(lambda: store.swap(layout.encode_head(layout.Head(owner="x")), store.head()[1]))
        wait_until(lambda: run._attempt.role._mirror.error)

    with pytest.warns(RunWarning), pytest.raises(RunBusyError, match="has taken over"):
        count("run", 5, at)
    assert steps() == [1]


def test_a_full_mirror_costs_no_checkpoint(line, mirror, monkeypatch):
    write_file = files.write_file

    def refuse(path, pieces):
        if path.parent.name == "pieces":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_file(path, pieces)

    monkeypatch.setattr(files, "write_file", refuse)
    with pytest.warns(RunWarning, match="failed: No space left on device"):
        count("run", 3)
    assert steps() == [1, 2, 3]


def test_a_folders_head_is_swapped_only_from_the_current_one(monkeypatch):
    store = Folder(Path("place").absolute())
    assert store.swap(b"a", None) == 1 and store.swap(b"x", None) is None
    assert store.swap(b"b", 1) == 2 and store.swap(b"x", 1) is None
    rename = os.rename

    def wake_late(*paths):  # Head 3 comes and goes between the draft and its renaming.
        monkeypatch.setattr(os, "rename", rename)
        assert store.swap(b"d", store.swap(b"c", 2)) == 4
        rename(*paths)

    monkeypatch.setattr(os, "rename", wake_late)
    assert store.swap(b"x", 2) is None
    assert store.head() == (b"d", 4) and os.listdir(Path("place", folder.HEADS)) == ["4"]
