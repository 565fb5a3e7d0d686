"""srun gives the ranks no address to meet at. This needs no Slurm, so it runs on every torch."""

import socket

import torch

from runmgr import Run
from tests.support import Child, expect


def test_ranks_that_were_given_no_address_meet_through_the_folder():
    def add_up():
        socket.gethostbyname = lambda name: "127.0.0.1"
        with Run("run") as run:
            torch.distributed.all_reduce(total := torch.tensor(run.rank + 1))
            print(total.item())

    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}
    ranks = [Child(add_up, env=step | {"SLURM_PROCID": str(rank)}) for rank in range(2)]
    assert [expect(rank.wait()).out for rank in ranks] == ["3\n", "3\n"]
