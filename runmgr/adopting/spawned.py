"""Stopping a script whose run is in processes that it has started, as with `mp.spawn`."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from runmgr.errors import EXIT_STOPPED, Stopped
from runmgr.store import lease
from runmgr.store.paths import RunFolder
from runmgr.store.record import trained_in


@contextmanager
def passing_stops_on(folder: RunFolder) -> Iterator[None]:
    """Slurm and `kill` may signal only the process that they started."""
    own = os.getpid()

    def pass_on(number: int, frame: Any) -> None:
        ranks = [p.pid for p in multiprocessing.active_children() if p.pid and not p.daemon]
        for pid in ranks if os.getpid() == own else ():
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        if os.getpid() != own or not (ranks and lease.live_holder(trained_in(folder).lease)):
            signal.signal(number, signal.SIG_DFL)  # Nobody has anything to save.
            signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [
        n
        for n in (signal.SIGTERM, signal.SIGUSR1)
        if is_main and signal.getsignal(n) is signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, pass_on)
    try:
        yield
    except Exception as error:
        if getattr(error, "exit_code", None) == EXIT_STOPPED:  # From torch.multiprocessing.
            raise Stopped from None
        raise
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
