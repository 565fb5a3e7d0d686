"""The ranks that a script starts by itself, which must be adopted as it is."""

import multiprocessing.process
import multiprocessing.spawn
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from runmgr import patching


class _OnArrival:
    """A spawned process makes this call as it reads its orders, before it imports the script."""

    def __init__(self, call: tuple[Callable[..., Any], tuple[Any, ...]]) -> None:
        self._call = call

    def __reduce__(self) -> Any:
        return self._call


def follow(
    stack: ExitStack,
    script: Path,
    on_arrival: Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]],
    around_work: Callable[[], AbstractContextManager[Any]],
) -> None:
    def prepare(original: Callable[..., Any], name: str) -> Any:
        return original(name) | {"runmgr": _OnArrival(on_arrival())}

    def bootstrap(original: Callable[..., Any], process: Any, *more: Any, **options: Any) -> Any:
        work = process.run

        def run() -> None:
            with around_work():
                work()

        process.run = run
        return original(process, *more, **options)

    def start(
        original: Callable[..., Any], process: Any, args: Any, *more: Any, **options: Any
    ) -> None:
        """Lightning starts the script again for each further rank."""
        if isinstance(args, list) and args[:1] == [sys.executable] and len(args) > 1:
            spec = sys.modules["__main__"].__spec__
            if args[1:3] == ["-m", spec and spec.name] or Path(args[1]).absolute() == script:
                args = [sys.executable, "-P", "-m", "runmgr.adopting", *args[1:]]
        original(process, args, *more, **options)

    stack.enter_context(patching.wrapped(multiprocessing.spawn, "get_preparation_data", prepare))
    stack.enter_context(
        patching.wrapped(multiprocessing.process.BaseProcess, "_bootstrap", bootstrap)
    )
    stack.enter_context(patching.wrapped(subprocess.Popen, "__init__", start))
