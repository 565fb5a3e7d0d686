"""Which run a framework's Trainer works in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runmgr.run import Run, entered_runs
from runmgr.store.paths import PathLike


@contextmanager
def entered(run: Run | None, folder: PathLike, hparams: Any = None) -> Iterator[Run]:
    """The given run; else the one that the code is inside; else the one at `folder`."""
    inside = entered_runs()
    run = run or (inside[-1] if inside else Run(folder, hparams))
    if run in inside:
        yield run
    else:
        with run:
            yield run
