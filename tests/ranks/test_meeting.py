"""srun gives the ranks no address to meet at. This needs no Slurm, so it runs on every torch."""

import os
import socket

import torch

from runmgr import Run
from runmgr.ranks import meeting
from runmgr.store.paths import RunFolder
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
    assert not [name for name in os.listdir("run") if name.startswith(".")]


def test_tasks_get_the_variables_of_torchrun_and_a_port_that_rank_0_can_serve_on():
    def show():
        socket.gethostbyname = lambda name: "127.0.0.1"
        meeting.introduce(RunFolder("run"))
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT"
        print(*(values := [os.environ[name] for name in names.split()]))
        if values[0] == "0":
            socket.create_server((values[4], int(values[5]))).close()

    step = {"SLURM_STEP_NUM_TASKS": "5", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1"}
    tasks = [
        Child(show, env=step | {"SLURM_PROCID": n, "SLURM_NODEID": node, "SLURM_LOCALID": local})
        for n, node, local in ("000", "311", "420")
    ]
    shown = [expect(task.wait()).out.split() for task in tasks]
    assert ["".join(each[:4]) for each in shown] == ["0502", "3512", "4501"]
    assert len({tuple(each[4:]) for each in shown}) == 1
