"""What only CUDA makes go wrong, with its behaviour acted out. See also release/test_devices.py."""

import os
import random
import threading
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from runmgr import Run, compat
from runmgr.attempt import attempt
from runmgr.logs import logbook
from runmgr.objects import rng
from runmgr.ranks import group
from runmgr.store import commit
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record
from runmgr.tensors import cuda_graphs, pinning, sharded
from tests import cuda_stand_ins
from tests.support import cli, in_child, on_ranks, run_main, write


@pytest.mark.parametrize("is_in_epoch", [False, True])
def test_the_ending_is_recorded_although_every_later_call_to_the_device_fails(is_in_epoch):
    error = compat.device_error()

    def fail(*arguments):
        raise error("CUDA error: once more")

    def train():
        with Run("run", {"runmgr": {"save_every": 2}}) as run:
            run.restore(model=nn.Linear(1, 1))
            for _ in run.epochs(1) if is_in_epoch else [0]:
                for step in run.steps(until=5):
                    if step == 2:
                        commit.stage = lambda *_: has_failed.wait(30) and fail()
                    if step == 3:
                        logbook.arrived = rng.capture = rng.apply = fail
                        run.log(loss=1)
                        threading.Timer(0.1, has_failed.set).start()
                        raise error("CUDA error: device-side assert triggered")

    has_failed = threading.Event()
    said = in_child(train, code=1).err
    (ended,) = read_record(RunFolder(Path("run"))).attempts
    assert (ended.ending, ended.last_step) == ("failed", 3)
    assert "device-side assert" in ended.reason and "device-side assert" in said.splitlines()[-1]
    assert "in train" in Path("run/logs/output.log").read_text()
    assert "the last save was not completed" in said and "Exception ignored" not in said


def test_the_experiment_is_imported_before_the_device_is_looked_for():
    source = """
        import logging, os, random

        os.environ["CUDA_VISIBLE_DEVICES"] = "3"
        logging.basicConfig(force=True)
        print("drawn at import:", random.random())

        def main(run):
            logging.warning("logged in main")
        """
    write("experiments/chooses.py", source)
    write("experiments/chooses.yaml", "seed: 0")

    def launch():
        def local_device():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"
            print("looked for the device")
            return torch.device("cpu")

        attempt.local_device = local_device
        run_main("launch", "chooses")

    assert "looked for the device" in in_child(launch).out
    log = Path("runs/chooses_seed0/logs/output.log").read_text()
    assert f"drawn at import: {random.Random(0).random()}" in log and "logged in main" in log


def test_an_error_at_import_is_still_the_attempts_ending():
    write("experiments/broken.py", "def main(run): pass\nraise KeyError('at import')")
    write("experiments/broken.yaml", "seed: 0")
    cli("launch", "broken", code=1)
    (ended,) = read_record(RunFolder(Path("runs/broken_seed0"))).attempts
    assert (ended.ending, ended.reason) == ("failed", "KeyError: 'at import'")


@pytest.mark.parametrize("is_late", [False, True])
def test_a_choice_of_gpus_that_comes_too_late_is_a_warning(is_late):
    def train():
        with pytest.MonkeyPatch.context() as patch:  # For a moment, there is a GPU.
            patch.setattr(torch.accelerator, "is_available", lambda: True)
            patch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
            patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
            patch.setattr(torch.accelerator, "device_count", lambda: 1)
            assert group.local_device() == torch.device("cuda", 0)
        with Run("run") as run:
            os.environ["CUDA_VISIBLE_DEVICES"] += "1" if is_late else ""
            run.restore(model=nn.Linear(1, 1))

    assert ("CUDA_VISIBLE_DEVICES was changed after" in in_child(train).err) == is_late


def test_ranks_with_a_gpu_can_exchange_cpu_tensors_too():
    config = dist.distributed_c10d.BackendConfig(group.backend_for(torch.device("cuda", 1)))
    assert config.get_device_backend_map() == {"cpu": "gloo", "cuda": "nccl"}
    assert group.backend_for(torch.device("cpu")) == "gloo"


def test_an_offloaded_shard_stays_on_the_cpu_although_its_mesh_is_of_gpus():
    def rank():
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        with Run("run"):
            mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(10.0).view(5, 2)
            like = distribute_tensor(torch.zeros(5, 2, dtype=torch.bfloat16), mesh, [Shard(0)])
            expected = sharded.fit(whole, like).to_local()
            type(mesh).device_type = property(lambda self: "cuda", lambda self, value: None)
            fitted = sharded.fit(whole, like)
            assert (fitted.placements, fitted.dtype) == (like.placements, torch.float32)
            assert fitted.to_local().is_cpu and torch.equal(fitted.to_local(), expected)

    on_ranks(2, rank)


def test_a_capture_that_an_exception_cuts_short_does_not_hold_up_the_next_save():
    def train():
        cuda_stand_ins.install_graphs()
        cuda_stand_ins.Graph.capture_begin = begin = lambda self: None
        with Run("run", {"runmgr": {"save_every": 1}}) as run:
            run.restore(model=nn.Linear(1, 1))
            for _ in run.steps(until=2):
                torch.cuda.CUDAGraph().capture_begin()
                assert not cuda_stand_ins.can_another_thread_call_torch()
            torch.cuda.CUDAGraph().capture_begin()
        assert torch.cuda.CUDAGraph.capture_begin is begin

    in_child(train)
    assert Run("run").step == 2


@pytest.mark.parametrize("status", [0, 2])
def test_memory_is_pinned_from_another_thread_and_never_unpinned_during_a_capture(status):
    class Owner:
        pass

    def pin():
        def register(address, size, flags):
            calls.append(("pin", address, size, threading.get_ident() != main))
            return status

        calls, main, memory = [], threading.get_ident(), torch.zeros(8)
        runtime = types.SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=calls.append)
        torch.cuda.cudart, torch.cuda.set_device = lambda: runtime, lambda gpu: None
        cuda_stand_ins.install_graphs()
        pinning.pin(memory, torch.device("cuda", 0), owner := Owner())
        with cuda_graphs.watched(lambda: None):
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            del owner
            assert calls == [("pin", memory.data_ptr(), 32, True)]
            graph.capture_end()
        assert calls[1:] == ([] if status else [memory.data_ptr()])

    in_child(pin)


def test_tensor_parallel_ranks_draw_the_same_dropout():
    from torch.distributed.tensor import init_device_mesh, parallel

    def rank():
        with Run("run") as run:
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Dropout(0.5))
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
            run.restore(model=model)
            for _ in run.steps(until=2):
                (output := model(torch.ones(8, 4))).sum().backward()
                model.zero_grad()
                print(output.tolist())

    first, second = on_ranks(2, rank)
    assert first.out == second.out != ""
