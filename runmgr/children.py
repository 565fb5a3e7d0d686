"""Child processes that outlive a signal to the whole job.

Slurm and terminals signal every process. If a pool's worker or an environment died then, the step
would fail or hang before the last save. So the children of `multiprocessing` catch the stop signals
and go on. They neither block nor ignore them, which their own children would inherit.
"""

import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from runmgr import patching

SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP}

_DYING = 5.0  # Seconds that we wait for a child's exit status.
_SIGNALLED = 0
# For each child, in shared memory: whether it has been `_SIGNALLED`, and by a signal's number,
# whether it has another handler than ours.
_flags = weakref.WeakKeyDictionary[Any, Any]()


def catch(numbers: Collection[int], handler: Callable[[int, Any], None]) -> None:
    """In a child that was started with the signals `held_back`."""
    for number in numbers:
        signal.signal(number, handler)
    forking = threading.local()

    def before_fork() -> None:
        # Until the child has the default handlers again, a signal to it would be lost.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        for number in SIGNALS:
            if signal.getsignal(number) is handler:
                is_interrupt = number == signal.SIGINT
                signal.signal(
                    number, signal.default_int_handler if is_interrupt else signal.SIG_DFL
                )
        after_fork()

    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=in_child)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


@contextmanager
def held_back(start_method: str) -> Iterator[None]:
    """Children that start in this block inherit the mask, which covers them until they `catch`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        if start_method != "fork":  # Starting the resource tracker unblocks signals.
            multiprocessing.resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def follow(parent: int, is_dismissed: Callable[[float], Any] = time.sleep) -> None:
    """End this process with its parent, since SIGTERM would not. It asks once a second."""

    def wait() -> None:
        while not is_dismissed(1.0):
            try:
                os.kill(parent, 0)
            except OSError:
                os._exit(1)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def _is_users(handler: Any) -> bool:
    is_ours = str(getattr(handler, "__module__", "")).startswith("runmgr.")
    return not (is_ours or handler in (signal.SIG_DFL, signal.default_int_handler))


def _run(parent: int, flags: Any) -> None:
    """In the child, in place of its `run`."""
    process = multiprocessing.current_process()

    def note(number: int, frame: object) -> None:
        if not flags[_SIGNALLED]:
            flags[_SIGNALLED] = True
            follow(parent)

    def assign(original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
        if os.getpid() == own and signalnum in SIGNALS:
            flags[signalnum] = handler is not note
        return original(signalnum, handler)

    own = os.getpid()
    for number in SIGNALS:
        flags[number] = _is_users(signal.getsignal(number))
    catch([number for number in SIGNALS if not flags[number]], note)
    del process.run
    with patching.wrapped(signal, "signal", assign):
        process.run()


def _start(original: Callable[..., None], process: Any) -> None:
    method = getattr(process, "_start_method", "")
    method = multiprocessing.get_start_method() if method is None else method
    # torch's own children are a loader's workers, which `data/workers.py` covers, or ranks.
    home = str(getattr(vars(process).get("_target"), "__module__", ""))
    is_others = home.startswith(("torch.", "torchdata.")) or "run" in vars(process)
    if is_others or method not in multiprocessing.get_all_start_methods():
        return original(process)
    if method == "forkserver":  # It would pass the mask on to children that come after the run.
        server = vars(multiprocessing.forkserver)["_forkserver"]
        first = ["runmgr.fork_server", *server._preload_modules]
        with patching.replaced(server, "_preload_modules", first):
            server.ensure_running()
    flags = multiprocessing.RawArray("b", signal.NSIG)
    process.run = functools.partial(_run, os.getpid(), flags)
    try:
        with held_back(method):
            original(process)
    finally:
        del process.run
    _flags[popen := process._popen] = flags
    # Python ends a child with this at its exit, which is after the end of our patches.
    popen.terminate = functools.partial(_terminate, weakref.ref(popen))


def _ends_in_earnest(popen: Any, number: int) -> bool:
    """The program itself signals a child. If we would catch that, end it as the signal would."""
    if is_caught := number in SIGNALS and popen.returncode is None and not _flags[popen][number]:
        popen.kill()
        if popen.wait(_DYING) == -signal.SIGKILL:
            popen.returncode = -number
    return is_caught


def _terminate(reference: Any) -> None:
    if not _ends_in_earnest(popen := reference(), signal.SIGTERM):
        type(popen).terminate(popen)


def _kill(original: Callable[..., None], pid: int, number: int, /) -> None:
    if not any(_ends_in_earnest(each, number) for each in list(_flags) if each.pid == pid):
        original(pid, number)


def _end_the_signalled() -> None:
    """Python would wait for them at its exit. It ends the daemons by itself."""
    for child in multiprocessing.active_children():
        flags = _flags.get(vars(child)["_popen"])
        if flags and flags[_SIGNALLED] and not child.daemon:
            child.terminate()


@contextmanager
def shielded() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patching.wrapped(BaseProcess, "start", _start))
        stack.enter_context(patching.wrapped(os, "kill", _kill))
        stack.callback(_end_the_signalled)
        yield
