"""Each way to save and restore. All end in an fsync, which most peers leave to the caller."""

import os
import threading
import time
from collections import defaultdict
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import runmgr
from benchmarks.workload import Workload
from runmgr.store import commit, files
from runmgr.tensors.tensorfile import allocate


class Way:
    can_restore = True
    library: str | None = None  # Imported beforehand, so that no restore pays for that.

    def __init__(self, work: Workload, folder: Path) -> None:
        self.work, self.folder = work, folder
        self.durable_at: float | None = None
        self.stack = ExitStack()

    def between_steps(self, target: Path | None) -> None:
        if target:
            self.save(target)

    def save(self, target: Path) -> None:
        raise NotImplementedError

    def restore(self, target: Path) -> None:
        raise NotImplementedError

    def restore_and_step(self, target: Path) -> None:
        """With the first step, in which a way pays for whatever it has put off."""
        self.restore(target)
        self.work.step()
        self.stepped_at = self.work.now()

    def sync(self, target: Path) -> None:
        for path in (*target.iterdir(), target):
            files.sync(path)
        self.durable_at = time.perf_counter()


class Runmgr(Way):
    in_background = True
    steps: Any = None

    def __init__(self, work: Workload, folder: Path) -> None:
        super().__init__(work, folder)
        real_commit = commit.commit

        def timed_commit(*arguments: Any) -> Any:
            entry = real_commit(*arguments)
            self.durable_at = time.perf_counter()
            return entry

        commit.commit = timed_commit
        # The peers delete nothing either.
        settings = {"keep_last": "all", "background_save": self.in_background}
        # The stopwatch of the process that saves, which is not the one that restores.
        settings["untracked"] = ["optimizer", "found", "index", "began", "quiet"]
        self.run = self.stack.enter_context(runmgr.Run(folder / "run", {"runmgr": settings}))
        self.run.restore(model=work.model, optimizer=work.optimizer)

    def between_steps(self, target: Path | None) -> None:
        self.steps = self.steps or self.run.steps(until=10**9)
        if target:
            self.run.save()
        next(self.steps)

    def restore_and_step(self, target: Path) -> None:
        run = self.run
        for _ in run.steps(until=10**9):
            self.work.step()
            self.stepped_at = self.work.now()
            return


class RunmgrInForeground(Runmgr):
    in_background = False


class TorchSave(Way):
    def save(self, target: Path) -> None:
        torch.save(self.work.state(), target / "state.pt")
        self.sync(target)

    def restore(self, target: Path) -> None:
        self.work.load(torch.load(target / "state.pt"))


class Safetensors(Way):
    def save(self, target: Path) -> None:
        safetensors.torch.save_file(self.work.flat_state(), target / "state.safetensors")
        self.sync(target)

    def restore(self, target: Path) -> None:
        state = self.work.state()
        state["optimizer"]["state"] = moments = defaultdict(dict)
        for name, tensor in safetensors.torch.load_file(target / "state.safetensors").items():
            if name in state["model"]:
                state["model"][name] = tensor
            else:
                # A copy: the tensor is a view of the file, which may be pruned.
                moments[int(name.split("/")[1])][name.split("/")[2]] = tensor.clone()
        self.work.load(state)


class Dcp(Way):
    def save(self, target: Path) -> None:
        dcp.save(self.work.state(), checkpoint_id=target, no_dist=True)
        self.sync(target)

    def restore(self, target: Path) -> None:
        # It loads in place, so the optimizer has to be given state first.
        for parameter in self.work.model.parameters():
            self.work.optimizer.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.empty_like(parameter),
                "exp_avg_sq": torch.empty_like(parameter),
            }
        state = self.work.state()
        dcp.load(state, checkpoint_id=target, no_dist=True)
        self.work.optimizer.load_state_dict(state["optimizer"])


class DcpAsync(Dcp):
    """With one stager, whose buffers are reused."""

    overlaps = False

    def __init__(self, work: Workload, folder: Path) -> None:
        super().__init__(work, folder)
        on_gpu = work.device.type != "cpu"
        self.stager = DefaultStager(StagingOptions(on_gpu, on_gpu, self.overlaps, on_gpu))
        self.stack.callback(self.stager.close)
        self.staging: Future[None] | None = None
        work.optimizer.register_step_pre_hook(lambda *_: self.staging and self.staging.result())

    def save(self, target: Path) -> None:
        options = {"checkpoint_id": target, "async_stager": self.stager, "no_dist": True}
        upload: Any = dcp.async_save(self.work.state(), **options)
        if self.overlaps:
            self.staging, upload = upload.staging_completion, upload.upload_completion
        upload.add_done_callback(lambda done: (done.result(), self.sync(target)))


class DcpOverlapped(DcpAsync):
    """Copies everything during the next step, so a buffer that its forward changes is torn."""

    overlaps = True


class Lightning(TorchSave):
    library = "lightning.pytorch"

    def __init__(self, work: Workload, folder: Path) -> None:
        from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

        super().__init__(work, folder)
        sync = self.sync

        class Synced(TorchCheckpointIO):
            def save_checkpoint(self, checkpoint: Any, path: Any, *rest: Any) -> None:
                super().save_checkpoint(checkpoint, path, *rest)
                sync(path.parent)

        self.plugin = AsyncCheckpointIO(Synced())
        self.stack.callback(self.plugin.teardown)

    def save(self, target: Path) -> None:
        self.plugin.save_checkpoint(self.work.state(), target / "state.pt")


class Accelerate(Way):
    library = "accelerate"

    def __init__(self, work: Workload, folder: Path) -> None:
        from accelerate import Accelerator

        super().__init__(work, folder)
        self.accelerator = Accelerator()
        self.accelerator.prepare(work.model, work.optimizer)

    def save(self, target: Path) -> None:
        self.accelerator.save_state(target)
        self.sync(target)

    def restore(self, target: Path) -> None:
        self.accelerator.load_state(target)


class CopyOfWeights(Way):
    """The least that must happen before the next forward pass, into memory that is ready."""

    can_restore = False

    def __init__(self, work: Workload, folder: Path) -> None:
        super().__init__(work, folder)
        self.weights = list(work.model.state_dict().values())
        pinned = work.device.type != "cpu"
        self.copies = [torch.zeros(each.shape, pin_memory=pinned) for each in self.weights]

    def save(self, target: Path) -> None:
        torch._foreach_copy_(self.copies, self.weights)
        self.durable_at = time.perf_counter()


class DirectWrite(Way):
    """The disk alone: as many bytes, ready in one aligned block, past the page cache."""

    can_restore = False

    def __init__(self, work: Workload, folder: Path) -> None:
        super().__init__(work, folder)
        self.block = allocate(work.size // files.BLOCK * files.BLOCK)
        torch.frombuffer(self.block, dtype=torch.int32).random_()

    def save(self, target: Path) -> None:
        with files.opened(target / "bytes", os.O_WRONLY | os.O_CREAT | os.O_DIRECT) as descriptor:
            files.write_all(descriptor, memoryview(self.block))
        self.sync(target)


class DirectWriteBeside(DirectWrite):
    """The same while training goes on, which a virtual disk slows, and is slowed by."""

    def save(self, target: Path) -> None:
        threading.Thread(target=super().save, args=(target,)).start()


WAYS: dict[str, type[Way]] = {
    "runmgr": Runmgr,
    "runmgr, background off": RunmgrInForeground,
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "DCP save": Dcp,
    "DCP async": DcpAsync,
    "DCP async, overlapped": DcpOverlapped,
    "Lightning async": Lightning,
    "Accelerate": Accelerate,
    "limit: copy the weights": CopyOfWeights,
    "limit: direct write": DirectWrite,
    "limit: direct write, in a thread": DirectWriteBeside,
}
