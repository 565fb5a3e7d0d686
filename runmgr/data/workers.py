"""DataLoader workers that outlive a signal to the whole process group.

Slurm and terminals signal every process. A worker that dies makes torch raise in the training
thread, in the middle of the last save. That goes for a validation loader too, so for the length of
an attempt every DataLoader starts its workers with the stop signals blocked.

Persistent workers start once in each process, so more often in a resumed run than in an unbroken
one. Their start must therefore draw nothing from training's generators.
"""

import functools
import itertools
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, Self

import torch
import xxhash
from torch.utils.data import DataLoader

from runmgr.state import rng

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP}


def _obey_only_parent(parent: int) -> None:
    # Ignoring SIGTERM outright would hang the parent's exit, which ends workers with it.
    while True:
        info = signal.sigtimedwait(_SIGNALS, 1.0)
        if info and info.si_signo == signal.SIGTERM and info.si_pid == parent:
            os._exit(0)
        # torch misses a parent that died as the worker started, and no SIGTERM could end it.
        try:
            os.kill(parent, 0)
        except OSError:
            os._exit(1)


def _start_worker(parent: int, users_init: Callable[[int], None] | None, worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=_obey_only_parent, args=(parent,), daemon=True).start()
    if users_init:
        users_init(worker)


def _shielded(start: Callable[[Any], Any]) -> Callable[[Any], Any]:
    starts = itertools.count()

    @functools.wraps(start)
    def shielded_start(loader: Any) -> Any:
        if not loader.num_workers:
            return start(loader)
        if (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
            # Starting this helper unblocks signals, so it must not happen below.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            multiprocessing.resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        users_init, users_generator = loader.worker_init_fn, loader.generator
        if loader.persistent_workers:
            state = (users_generator or torch.default_generator).get_state()
            seed = rng.derive(xxhash.xxh3_64_intdigest(state.numpy().data), next(starts))
            loader.generator = torch.Generator().manual_seed(seed)
        loader.worker_init_fn = functools.partial(_start_worker, os.getpid(), users_init)
        # Children inherit the mask, which covers their start-up and every thread that they make.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            return start(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            loader.worker_init_fn, loader.generator = users_init, users_generator

    return shielded_start


class Shield:
    def __init__(self) -> None:
        self._originals: dict[Any, Any] = {}

    def __enter__(self) -> Self:
        self.extend()
        return self

    def extend(self) -> None:
        """Cover the kinds of DataLoader that have been imported by now."""
        kinds: list[Any] = [DataLoader, *DataLoader.__subclasses__()]
        for kind in kinds if hasattr(signal, "sigtimedwait") else ():
            if "_get_iterator" in vars(kind) and kind not in self._originals:
                self._originals[kind] = kind._get_iterator
                kind._get_iterator = _shielded(kind._get_iterator)

    def __exit__(self, *exception: object) -> None:
        for kind, original in self._originals.items():
            kind._get_iterator = original
