"""Ranks and their hosts. There is one host here and no GPU, so both are stood in for."""

import os
import socket
import types

import pytest
import torch

from runmgr import ConfigError, Run
from runmgr.ranks import group, meeting
from runmgr.resume.restorer import Restorer
from runmgr.store.paths import RunFolder
from runmgr.tensors import memory, snapshot
from tests.support import on_ranks, write


@pytest.mark.parametrize(
    ("visible", "environment", "is_refused"),
    [
        (4, {}, False),
        (2, {}, True),
        (2, {"RUNMGR_SHARE_GPUS": "1"}, False),
        (1, {}, True),
        (1, {"CUDA_VISIBLE_DEVICES": "3"}, False),
        (1, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "4"}, False),
        (1, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "1"}, True),
    ],
)
def test_four_ranks_share_no_gpu_unasked(monkeypatch, visible, environment, is_refused):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for name, value in (environment | {"LOCAL_WORLD_SIZE": "4"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(group, "local_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: visible)
    if is_refused:
        with pytest.raises(ConfigError, match="RUNMGR_SHARE_GPUS"):
            _ = Run("run", {}).device
    else:
        assert Run("run", {}).device.type == "cuda"


@pytest.mark.parametrize(("spare", "fits"), [(6_000_000, False), (10_000_000, True)])
def test_the_copies_of_all_ranks_on_a_host_must_fit_together(spare, fits):
    def train():
        memory.spare, snapshot._WORTH_A_LOOK = lambda: spare, 0
        with Run("run") as run:
            run.restore(own=torch.zeros(1_000_000), per_rank="own")
            run.save()

    assert all(("no memory for a copy" not in each.err) == fits for each in on_ranks(2, train))


@pytest.mark.parametrize(
    ("address", "local", "chosen"),
    [("127.0.1.1", 2, "ib0"), ("10.0.0.7", 2, None), ("127.0.1.1", 4, None)],
)
def test_gloo_is_kept_off_loopback_in_a_job_of_several_nodes(monkeypatch, address, local, chosen):
    monkeypatch.setattr(
        os, "environ", {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": str(local)}
    )
    monkeypatch.setattr(socket, "gethostbyname", lambda name: address)
    routes = write(
        "route", "Iface Destination Gateway\ndocker0 000011AC 0\nib0 00000000 0100000A\n"
    )
    monkeypatch.setattr(meeting, "ROUTES", routes)
    meeting.choose_interface()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen


def test_a_folder_that_nfs_remembers_as_missing_is_found_by_listing_its_parent(monkeypatch):
    folder, listdir = RunFolder("runs/run"), os.listdir
    note = folder.rendezvous("1")

    def refreshing(path):
        if path == folder.path.parent:
            write(note, '["node", "10.0.0.7", 5]')
        return listdir(path)

    os.mkdir("runs")
    monkeypatch.setattr(os, "listdir", refreshing)
    monkeypatch.setattr(meeting, "TIMEOUT", 1)
    assert meeting._read_note(folder, note).port == 5


@pytest.mark.parametrize(
    ("rank", "is_shared", "expected"),
    [(1, False, "cuda:3"), (0, True, "cuda:3"), (1, True, "cuda:2")],
)
def test_a_rank_with_several_gpus_gets_its_tensors_back_on_each(
    monkeypatch, rank, is_shared, expected
):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    restorer = Restorer.__new__(Restorer)
    ranks, device = group.Ranks(rank, 2), torch.device("cuda:2")
    vars(restorer).update(_ranks=ranks, _same_ranks=True, _device=device, _saved_device="cuda:2")
    tensor = types.SimpleNamespace(to=lambda device, copy: str(device))
    assert restorer._place(tensor, "cuda:3", is_shared) == expected
