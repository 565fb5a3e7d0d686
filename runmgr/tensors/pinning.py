"""Pinning host memory, so that a GPU can copy into it at full speed.

We pin memory of our own, because torch's pinned allocator rounds each size up to a power of two.
"""

import functools
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from runmgr import forks
from runmgr.tensors import cuda_graphs


def pin(memory: torch.Tensor, gpu: torch.device, owner: object) -> None:
    """Until `owner` is gone. If the system refuses, the memory still works, but more slowly."""

    def register() -> bool:
        torch.cuda.set_device(gpu)  # Or this thread would take memory on GPU 0.
        return int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == 0

    # In a thread of its own: CUDA would report a refusal again, as a failure of the next kernel
    # that the same thread launches.
    with forks.held_off(), ThreadPoolExecutor(1) as thread:
        if thread.submit(register).result():
            # The garbage collector may come at any time, even during a capture.
            unpin = functools.partial(_unpin, memory)
            weakref.finalize(owner, cuda_graphs.outside_capture, unpin).atexit = False


def _unpin(memory: torch.Tensor) -> None:
    with suppress(RuntimeError):  # A forked child cannot use CUDA, and has nothing pinned.
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
