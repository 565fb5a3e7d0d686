"""Starting the process group, and agreeing among ranks. Only CPU tensors and JSON are exchanged."""

import atexit
import copy
import json
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from runmgr import compat, errors, forks
from runmgr.errors import ConfigError, RunError
from runmgr.ranks import meeting
from runmgr.store import provenance
from runmgr.store.paths import RunFolder

T = TypeVar("T")

# How long to wait for a rank that hangs; one that dies is noticed at once. It is this long because
# the others also wait while rank 0 runs an evaluation alone.
TIMEOUT = timedelta(hours=2)

_CPU = torch.device("cpu")
_groups: dict[Any, list[Any]] = {}  # Ours, for each default group.
_visible_gpus: list[str | None] = []  # CUDA_VISIBLE_DEVICES when we first used CUDA, if we have.


def local_device() -> torch.device:
    # A CUDA build names its accelerator even on a machine that has none.
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if not accelerator:
        return _CPU
    if accelerator.type == "cuda" and not _visible_gpus:
        _visible_gpus.append(os.environ.get("CUDA_VISIBLE_DEVICES"))
    index = torch.accelerator.current_device_index()
    if provenance.launched_ranks()[1] > 1:
        index = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or index)
    return torch.device(accelerator.type, index % torch.accelerator.device_count())


def own_device() -> torch.device:
    """For the user's code, which takes it that no other rank has the same GPU."""
    device, ranks = local_device(), int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    if device.type == "cuda" and not os.environ.get("RUNMGR_SHARE_GPUS"):
        visible = torch.accelerator.device_count()
        # A launcher may show each rank only its own.
        is_bound = visible == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
        gpus = int(os.environ.get("SLURM_GPUS_ON_NODE") or ranks) if is_bound else visible
        if gpus < ranks:
            raise ConfigError(
                f"The {ranks} ranks on this node have {gpus} GPU{'s' * (gpus > 1)} between them. "
                "Start one rank for each GPU, or let them share with RUNMGR_SHARE_GPUS=1."
            )
    return device


def is_choice_of_gpus_ignored() -> bool:
    """Whether CUDA_VISIBLE_DEVICES has changed since CUDA read it, which it does only once."""
    return any(then != os.environ.get("CUDA_VISIBLE_DEVICES") for then in _visible_gpus)


def _store_at(place: meeting.MeetingPlace, size: int) -> Any:
    options: dict[str, Any] = {"timeout": timedelta(seconds=meeting.TIMEOUT)}
    if place.reservation:
        # Left to itself, torch would listen on every address of the host.
        place.reservation.listen(socket.SOMAXCONN)
        options |= {"is_master": True, **compat.listening_on(place.reservation.detach())}
    return dist.TCPStore(place.host, place.port, size, **options)


def backend_for(device: torch.device) -> str:
    """With gloo for CPU tensors, which NCCL refuses. FSDP2 with CPU offload has such gradients."""
    own = dist.get_default_backend_for_device(device)
    return own if own == "gloo" else f"cpu:gloo,{device.type}:{own}"


def _start_default_group(place: meeting.MeetingPlace | None, rank: int, size: int) -> None:
    device = local_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    store = None
    if "RUNMGR_STORE" in os.environ:
        store = dist.FileStore(os.environ["RUNMGR_STORE"], size)
    elif place:
        store = _store_at(place, size)
    dist.init_process_group(backend_for(device), store=store, rank=rank, world_size=size)
    atexit.register(_end_default_group)


def _meet(folder: RunFolder) -> None:
    """Start the default group, unless there is one rank only or the user's code has done it."""
    rank, size = provenance.launched_ranks()
    is_needed = size > 1 and not dist.is_initialized()
    meeting.choose_interface()
    if is_needed:
        meeting.introduce(folder)
    place = meeting.take_place()
    try:
        if is_needed:
            _start_default_group(place, rank, size)
    finally:
        if place:
            place.clear()


def _end_default_group() -> None:
    # After a failure the others may be inside a collective, and a GPU backend would wait for it.
    if dist.is_initialized() and (dist.get_backend() == "gloo" or not Ranks.has_failed):
        dist.destroy_process_group()


@atexit.register
def _end_own_groups() -> None:
    """Let go of them while the interpreter is whole, which joins their threads.

    Such a thread may free a collective's tensors some time after the collective has returned. If
    the interpreter ends meanwhile, the process aborts.
    """
    while _groups:
        world, own = _groups.popitem()
        # The backends must outlast every reference to a group, even a loop's variable. Torch 2.6
        # keeps the GIL as it frees a group, but not a backend, and the threads need it to end.
        backends = [each._get_backend(_CPU) for each in (world, *own) if _CPU in each._device_types]
        while own and world is dist.group.WORLD:
            dist.destroy_process_group(own.pop())
        del world, own, backends


class Ranks:
    """This process's place among the ranks, and a channel on which they agree."""

    has_failed = False

    def __init__(self, rank: int = 0, size: int = 1, groups: Iterable[Any] = ()) -> None:
        self.rank = rank
        self.size = size
        self._groups = list(groups)  # One for each channel.
        self._channel = 0
        self._guard: AbstractContextManager[object] = nullcontext()  # Around calls into torch.

    @classmethod
    def join(cls, folder: RunFolder) -> "Ranks":
        _meet(folder)
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return cls()
        if (world := dist.group.WORLD) not in _groups:
            _groups[world] = [dist.new_group(backend="gloo", timeout=TIMEOUT) for _ in range(2)]
        return cls(dist.get_rank(), dist.get_world_size(), _groups[world])

    def leave(self) -> None:
        """Close both channels, so that no part of a past attempt keeps their groups alive."""
        self._groups.clear()

    def for_writer(self) -> "Ranks":
        """The same ranks on a channel of their own, as threads must not share one."""
        ranks = copy.copy(self)
        ranks._channel, ranks._guard = 1, forks.held_off()
        return ranks

    def _collective(self, operation: Callable[..., Any], *arguments: Any) -> None:
        group = self._groups[self._channel]  # Held, or the exit would wait for this collective.
        try:
            with self._guard:
                work = operation(*arguments, group=group, async_op=True)
            work.wait()  # Unguarded: a fork need not wait for the other ranks.
        except RuntimeError as error:
            raise RunError(
                f"Rank {self.rank} lost touch with another rank, whose log may say why. "
                "The same command carries on from the last checkpoint."
            ) from error

    def agree(self, place: int, flags: int) -> int:
        """The union of every rank's flags. All must have come to the same place."""
        if self.size == 1:
            return flags
        votes = torch.tensor([int(flags), place, ~place], device="cpu")
        self._collective(dist.all_reduce, votes, dist.ReduceOp.BOR)
        flags, ones, zeros = votes.tolist()
        if ones & zeros:
            raise RunError(
                "The ranks are at different places in the code. Every rank must run the same loops "
                "and call run.restore. Outside a loop, every rank must also call run.save."
            )
        return flags

    def _gather(self, value: Any) -> list[Any]:
        data = bytearray(json.dumps(value).encode())
        with self._guard:
            longest = torch.tensor([len(data)], device="cpu")
        self._collective(dist.all_reduce, longest, dist.ReduceOp.MAX)
        with self._guard:
            own = torch.frombuffer(data.ljust(int(longest)), dtype=torch.uint8)
            gathered = [torch.empty_like(own) for _ in range(self.size)]
        self._collective(dist.all_gather, gathered, own)
        with self._guard:
            return [json.loads(each.numpy().tobytes()) for each in gathered]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result, by way of JSON. If one of them fails, all raise."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._gather({"error": type(error).__name__, "text": str(error)})
            raise
        outcomes = self._gather({"result": result})
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                kind = getattr(errors, outcome["error"], RunError)
                raise kind(f"{outcome['text']} (on rank {rank})")
        return [outcome["result"] for outcome in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None)
        return results[0]
