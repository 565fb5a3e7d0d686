"""With `share_frozen`, a file that several checkpoints have travels once."""

import errno
import os
from pathlib import Path

import pytest
import torch

from runmgr import Run, RunWarning
from runmgr.commands.pull import pull
from runmgr.commands.upkeep import prune, verify
from runmgr.mirror.folder import Folder
from runmgr.store import files
from tests.mirror.mirrors import piece_of, steps, wipe
from tests.s3 import contents
from tests.state.test_frozen import WIDTH, drift_all, plain, shared, train
from tests.support import flip_bit, same_weights

FROZEN = 4 * WIDTH * WIDTH * 4
PART = "frozen/model.1.safetensors"


@pytest.fixture
def traffic(monkeypatch):
    """The bytes that have been sent and fetched, and how often a part was read for sending."""
    found = {"put": 0, "get": 0, "reads": 0}
    put, get, read = Folder.put, Folder.get, files.read_uncached

    def putting(store, key, data):
        found["put"] += len(data)
        put(store, key, data)

    def getting(store, key):
        found["get"] += len((data := get(store, key)) or b"")
        return data

    def reading(descriptor, *rest):
        found["reads"] += PART in os.readlink(f"/proc/self/fd/{descriptor}")
        return read(descriptor, *rest)

    monkeypatch.setattr(Folder, "put", putting)
    monkeypatch.setattr(Folder, "get", getting)
    monkeypatch.setattr(files, "read_uncached", reading)
    return found


def test_it_is_read_sent_and_fetched_once_also_across_attempts_and_pulls(mirror, traffic):
    train(until=3)
    traffic["get"] = 0
    pull(mirror, root="copy")
    assert FROZEN < traffic["get"] < 1.6 * FROZEN
    train(until=5)
    assert traffic["reads"] == 1 and traffic["put"] < 1.7 * FROZEN
    traffic["get"] = 0
    checkpoints = pull(mirror, root="copy").checkpoints()
    assert traffic["get"] < 0.2 * FROZEN and steps("copy/run") == steps()
    assert all(shared(each) == shared(checkpoints[0]) != {} for each in checkpoints)
    assert not any(verify("copy/run").values())


def test_it_is_deleted_only_when_no_checkpoint_lists_it(mirror):
    def replace_all(model, number):
        if number == 3:
            drift_all(model, number)

    train(until=5, change=replace_all)
    old = piece_of(mirror, 1, PART)
    prune("run", keep_last=len(steps()) - 1)
    assert old.exists() and contents(mirror)["steps"][0] == 2
    prune("run", keep_last=1)
    assert not old.exists() and not contents(mirror)["lost"] and not contents(mirror)["leftovers"]
    assert same_weights(pull(mirror, root="copy").latest().load(), plain(5, replace_all))


@pytest.mark.parametrize("name", [PART, "frozen/model.parity"])
def test_one_damaged_piece_of_it_costs_no_checkpoint_and_is_sent_again(mirror, name):
    train(until=3)
    before = steps()
    flip_bit(piece_of(mirror, 1, name))
    wipe()
    with pytest.warns(RunWarning, match="It was rebuilt"):
        model = train(until=4)
    assert same_weights(model.state_dict(), plain(4)) and steps()[: len(before)] == before
    assert pull(mirror, root="copy").step == 4 and not any(verify("copy/run").values())
    assert steps("copy/run") == steps()


def test_the_parity_of_a_single_part_stays_a_second_copy(mirror):
    with Run("run", {"runmgr": {"share_frozen": True}}) as run:
        run.restore(model=torch.nn.Linear(600, 600, bias=False).requires_grad_(False))
        run.save()
    assert piece_of(mirror, 0, PART) != piece_of(mirror, 0, "frozen/model.parity")
    assert len(set(shared(pull(mirror, root="copy").latest()).values())) == 2


def test_a_damaged_file_on_the_disk_is_not_linked_to_and_costs_no_newer_checkpoint(
    mirror, monkeypatch
):
    train(until=2)
    pull(mirror, root="copy")
    flip_bit(Run("copy/run").latest().path / PART)
    train(until=3)
    pull(mirror, root="copy").latest().verify()

    monkeypatch.setenv("RUNMGR_MIRROR", "off")
    train(until=4)
    monkeypatch.setenv("RUNMGR_MIRROR", "mirror")
    flip_bit(Run("run").latest().path / PART)
    with pytest.warns(RunWarning, match="rebuilt from the parity"):
        train(until=5)
    assert not list(Path("run/checkpoints").glob("*.damaged")) and 4 in steps()


def test_without_hard_links_it_is_still_fetched_once(mirror, traffic, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    train(until=3)
    monkeypatch.setattr(os, "link", refuse)
    traffic["get"] = 0
    pull(mirror, root="copy")
    assert traffic["get"] < 1.6 * FROZEN and not any(verify("copy/run").values())
