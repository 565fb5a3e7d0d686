"""Work that a command does as an attempt begins, before the attempt first touches a GPU.

CUDA reads `CUDA_VISIBLE_DEVICES` once, when it is first used. An experiment may set that variable
as it is imported, so the import is done here: the run has its lease and its log by then, but has
not yet looked for its device. This file imports no torch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from runmgr.config.hparams import Values

_work: ContextVar[Callable[[Values], None] | None] = ContextVar("prelude", default=None)


@contextmanager
def arranged(work: Callable[[Values], None]) -> Iterator[None]:
    """The first attempt that begins in this block calls `work` with its hyperparameters."""
    token = _work.set(work)
    try:
        yield
    finally:
        _work.reset(token)


def carry_out(values: Values) -> None:
    if work := _work.get():
        _work.set(None)
        work(values)
