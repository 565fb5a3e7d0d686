"""Copying the state of one moment into reused host memory, from where it is written."""

import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from runmgr import forks
from runmgr.store.commit import Files
from runmgr.store.files import BLOCK, Aligned
from runmgr.tensors import memory, pinning, tensorfile
from runmgr.tensors.blocks import Joined
from runmgr.tensors.tensorfile import Document, Outline

Documents = dict[str, Document]  # By file name.
_TOUCH_CHUNK = _WORTH_A_LOOK = 32 << 20
_COMPARABLE = torch.float32, torch.bfloat16, torch.float16, torch.float64


class Late(NamedTuple):
    """Tensors that only this optimizer's step changes, so that their copy can wait until then."""

    optimizer: Optimizer
    file: str
    names: list[str]


class MemoryNeeds(NamedTuple):
    """The memory that one file needs."""

    outline: Outline
    gpu: torch.device | None  # One that copies into it, for which it is pinned.


class _Image:
    """One file's tensors, laid out in memory as they will be on disk."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self._slots = tensorfile.layout(outline)
        self.size = self._slots[-1].end if self._slots else 0
        self.views: dict[str, torch.Tensor] = {}
        self.described = ""

    def bind(self, pages: "_Memory") -> None:
        self.data = pages.bytes[: self.size]
        whole = pages.tensor
        typed = {dtype: whole.view(dtype) for dtype in {slot.dtype for slot in self._slots}}
        self.views = {
            name: typed[dtype][start // dtype.itemsize : end // dtype.itemsize].view(shape)
            for name, dtype, shape, start, end in self._slots
        }
        self.described = tensorfile.describe(self._slots)


class _Memory:
    def __init__(self, size: int) -> None:
        # Room to grow costs nothing until it is touched.
        self.capacity = (size + size // 16 + (1 << 20)) // BLOCK * BLOCK
        self._has_tried_pinning = False
        pages = tensorfile.allocate(self.capacity, hide_from_children=True)
        self.bytes = memoryview(pages)
        self.tensor = torch.frombuffer(pages, dtype=torch.uint8)

    def touch(self, size: int, hurry: threading.Event) -> None:
        """Touch every page now, so that no save has to wait for the kernel to find it."""
        with forks.held_off():
            pages = self.tensor.numpy()
        for start in range(0, size, _TOUCH_CHUNK):
            if hurry.is_set():
                return
            with forks.held_off():
                pages[start : min(size, start + _TOUCH_CHUNK) : BLOCK] = 0

    def pin(self, gpu: torch.device | None) -> None:
        if gpu is not None and not self._has_tried_pinning:
            self._has_tried_pinning = True
            pinning.pin(self.tensor, gpu, owner=self)


class Buffers:
    """Host memory for one copy of the state, kept from save to save."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory: dict[str, _Memory] = {}
        self._images: dict[str, _Image] = {}
        self.hurry = threading.Event()  # A save is waiting for `prepare`.
        self.others = 0  # Bytes that the other ranks on this host are about to take.

    @property
    def capacity(self) -> int:
        return sum(each.capacity for each in self._memory.values())

    @torch.inference_mode(False)  # Or no later save could write into them.
    def images(self, files: dict[str, Outline], copies: int = 1) -> dict[str, _Image]:
        """Raises MemoryError, and holds nothing, unless there is room for so many `copies`."""
        new = {
            name: _Image(outline)
            for name, outline in files.items()
            if name not in self._images or self._images[name].outline != outline
        }
        sizes = {name: each.capacity for name, each in self._memory.items()}
        larger = {name: each.size for name, each in new.items() if each.size > sizes.get(name, -1)}
        needed = sum(size - sizes.get(name, 0) for name, size in larger.items())
        try:
            if needed > _WORTH_A_LOOK and needed * copies + self.others > memory.spare():
                raise MemoryError
            self._memory |= {name: _Memory(size) for name, size in larger.items()}
        except (OSError, MemoryError):
            self._memory, self._images = {}, {}
            raise MemoryError(needed) from None
        for name, image in new.items():
            image.bind(self._memory[name])
        self._images |= new
        return {name: self._images[name] for name in files}

    def prepare(self, files: dict[str, MemoryNeeds]) -> None:
        """Do ahead of time what the first save would otherwise wait for."""
        try:
            with forks.held_off():
                # Only at a save can the ranks tell each other what they need.
                ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
                images = self.images({name: each.outline for name, each in files.items()}, ranks)
        except MemoryError:
            return  # The first save will try again.
        for name, image in images.items():
            self._memory[name].touch(image.size, self.hurry)
            if not self.hurry.is_set():
                self._memory[name].pin(files[name].gpu)

    def pin(self, documents: Documents) -> None:
        """Pin what `prepare` has not, such as the memory for a state that has grown since."""
        for name, document in documents.items():
            self._memory[name].pin(self._gpu_of(document))

    def needs(self, documents: Documents) -> dict[str, MemoryNeeds]:
        return {
            name: MemoryNeeds(tensorfile.outline(document.tensors), self._gpu_of(document))
            for name, document in documents.items()
        }

    def _gpu_of(self, document: Document) -> torch.device | None:
        if self._device.type != "cuda":
            return None
        return next((each.device for each in document.tensors.values() if each.is_cuda), None)


def outlines(documents: Documents) -> dict[str, Outline]:
    return {name: tensorfile.outline(document.tensors) for name, document in documents.items()}


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    with torch.no_grad():
        others = [source for source in sources if not source.is_cpu]
        if not all(source.is_cuda for source in others):
            # A device that computes lazily, such as XLA, cannot write into a host tensor.
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source.cpu())
        elif targets:
            # torch finishes the copy of a conjugate view on the host, so that one has to block.
            is_queued = not any(source.is_conj() or source.is_neg() for source in others)
            # One call for all of them, during which the GIL is free, and one wait for each GPU.
            with torch._C.DisableTorchFunctionSubclass():  # Two subclasses would refuse each other.
                torch._foreach_copy_(targets, sources, non_blocking=is_queued)
            for gpu in {source.device for source in others}:
                torch.cuda.current_stream(gpu).synchronize()


class WaitingState(MutableMapping[Any, Any]):
    """Stands in for `optimizer.state` while it is being copied: any use waits for the copy."""

    def __init__(self, state: Any, snapshot: "Snapshot") -> None:
        self.real = state
        self._snapshot = snapshot

    def _ready(self) -> Any:
        self._snapshot.release()
        return self.real

    def __getitem__(self, key: Any) -> Any:
        return self._ready()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._ready()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._ready()[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._ready()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ready())

    def __len__(self) -> int:
        return len(self._ready())

    def get(self, key: Any, default: Any = None) -> Any:
        return self._ready().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        return self._ready().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._ready().setdefault(key, default)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ready(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ready().__reduce_ex__(protocol)


class Snapshot:
    """The state of one moment. Made on the training thread; `complete`d on the writer's."""

    def __init__(self, documents: Documents, late: list[Late], buffers: Buffers) -> None:
        # Drop the tensors. Gradients that we kept alive would raise the next step's peak memory.
        self._documents = {name: each._replace(tensors={}) for name, each in documents.items()}
        self._images = buffers.images(outlines(documents))
        buffers.pin(documents)
        self._targets: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        self._guarded: list[tuple[Optimizer, WaitingState]] = []
        self._copied: Future[None] = Future()
        self._late_files = {each.file for each in late}
        self._lock = threading.Lock()
        self._torn = False
        self.waited = 0.0

        pending = {name: dict(document.tensors) for name, document in documents.items()}
        for _, file, names in late:
            for name in names:
                if (tensor := pending[file][name]).is_cpu or tensor.is_cuda:
                    self._targets.append(self._images[file].views[name])
                    self._sources.append(pending[file].pop(name))
        for file, tensors in pending.items():
            for name in [name for name, each in tensors.items() if type(each) is Joined]:
                tensors.pop(name).copy_into(self._images[file].views[name])
            _copy([self._images[file].views[name] for name in tensors], list(tensors.values()))

        self._versions = [tensor._version for tensor in self._sources]
        gpus = {tensor.device for tensor in self._sources if tensor.is_cuda}
        self._events = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}
        for optimizer in {id(each.optimizer): each.optimizer for each in late}.values():
            guard: Any = WaitingState(optimizer.state, self)
            optimizer.state = guard
            self._guarded.append((optimizer, guard))

    def complete(self) -> Files:
        """The content of each file. The others are written while the late tensors are copied."""
        threading.Thread(target=self._copy_late, name="runmgr-copier", daemon=True).start()
        return self._files()

    def _copy_late(self) -> None:
        try:
            with forks.held_off():
                for gpu, event in self._events.items():
                    # This thread's stream waits for the last step, and overlaps with the next.
                    stream = torch.cuda.Stream(gpu)
                    stream.wait_event(event)
                    torch.cuda.set_stream(stream)
                _copy(self._targets, self._sources)
        except BaseException as error:
            self._copied.set_exception(error)
        else:
            self._copied.set_result(None)

    def release(self) -> None:
        """Wait for the copy, after which the optimizers may change their state."""
        if not self._guarded:
            return
        started = time.perf_counter()
        self._copied.exception()  # The writer raises it.
        self.is_torn()
        self._sources = []
        for optimizer, guard in self._guarded:
            if optimizer.state is guard:
                optimizer.state = guard.real
        self._guarded = []
        self.waited += time.perf_counter() - started

    def is_torn(self) -> bool:
        """Whether optimizer state was changed in place, through a reference taken earlier."""
        with self._lock:
            if self._versions:
                self._torn = self._versions != [tensor._version for tensor in self._sources]
                self._versions = []
            return self._torn

    def tensors(self, file: str) -> Mapping[str, torch.Tensor]:
        return self._images[file].views

    def _files(self) -> Files:
        for name, image in sorted(self._images.items(), key=lambda e: e[0] in self._late_files):
            if name in self._late_files:
                self._copied.result()
            header = tensorfile.header(image.described, self._documents[name].metadata())
            yield name, [header, Aligned(image.data)]


def first_not_finite(tensors: Mapping[str, torch.Tensor], labels: dict[str, str]) -> str | None:
    """The label of a tensor that has NaN or +inf. We allow -inf, which masks are made of."""
    with forks.held_off(), torch.no_grad():
        found = {label: tensors[name] for name, label in labels.items()}
        found = {k: torch.view_as_real(t) if t.is_complex() else t for k, t in found.items()}
        found = {k: t for k, t in found.items() if t.dtype in _COMPARABLE and t.numel()}
        if all(tensor.is_cpu for tensor in found.values()):
            # One call for all of them, during which the GIL is free.
            peaks = torch._foreach_max(list(found.values())) if found else ()
        else:
            peaks = tuple(tensor.max() for tensor in found.values())
        pairs = zip(found, peaks, strict=True)
        return next((label for label, peak in pairs if not math.isfinite(peak.item())), None)


def stream_files(documents: Documents) -> Files:
    """The same files, straight from the live tensors."""
    for name, document in documents.items():
        yield name, tensorfile.stream(document.tensors, document.metadata())
