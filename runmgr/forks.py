"""Keeping a fork, such as a DataLoader's, from meeting one of our threads in native code.

A child inherits every lock as it was, but only the thread that forked. If another thread was inside
torch or libc at that moment, the child can wait for ever on a lock that nobody will release. So our
threads hold `held_off()` around such calls, and a fork waits for it. They do not hold it for plain
system calls, so a fork never waits for a checkpoint to reach the disk.

The capture of a CUDA graph takes the same lock: see `tensors/cuda_graphs.py`.
"""

import os
import threading
from contextlib import AbstractContextManager

_gate = threading.RLock()


def held_off() -> AbstractContextManager[object]:
    """No thread forks within this block. Take it before any other lock."""
    return _gate


os.register_at_fork(
    before=_gate.acquire,
    after_in_parent=_gate.release,
    after_in_child=_gate._at_fork_reinit,  # type: ignore[attr-defined]
)
