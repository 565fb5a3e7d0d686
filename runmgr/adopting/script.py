"""Running a script as `python` would, and adopting it if it knows nothing of runmgr."""

import builtins
import importlib.util
import io
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from runmgr import patching
from runmgr.adopting.adoption import Adoption
from runmgr.adopting.spawned import passing_stops_on
from runmgr.adopting.survey import Survey
from runmgr.run import entered_runs
from runmgr.store import code
from runmgr.store.launcher import Launch
from runmgr.usercode import is_users_file

# Other JSON files are data, or results that another run may add to.
_CONFIGURATION = re.compile(r"(\.(ya?ml|toml|gin|ini|cfg|py)|(config|params|configs/)[^/]*\.json)$")
_OPENING = "pathlib", "runmgr.patching", "runmgr.store.outputs", __name__
_NO_READERS = "runmgr.", "runpy", "inspect", "linecache", "tokenize", "torch."
_LARGEST = 100_000  # Bytes.


def _file_of(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    if spec and spec.submodule_search_locations:
        spec = importlib.util.find_spec(f"{module}.__main__")
    return Path(spec.origin if spec and spec.origin else module)


@contextmanager
def _noting_configuration() -> Iterator[None]:
    """A small file that the script reads before its run is entered counts as its code."""
    written = set[str]()

    def opened(
        original: Callable[..., Any], file: Any, mode: str = "r", *more: Any, **options: Any
    ) -> Any:
        found = original(file, mode, *more, **options)
        if isinstance(file, str | os.PathLike) and _CONFIGURATION.search(str(file)):
            path = os.path.abspath(file)
            callers = (
                frame.f_globals.get("__name__", "")
                for frame, _ in traceback.walk_stack(sys._getframe())
            )
            is_ours = next(name for name in callers if not name.startswith(_OPENING)).startswith(
                _NO_READERS
            )
            if set(mode) & set("wax+"):
                written.add(path)
                code.also_read.discard(path)
            elif _is_configuration(path) and not (is_ours or path in written or entered_runs()):
                code.also_read.add(path)
        return found

    with patching.wrapped(builtins, "open", opened), patching.wrapped(io, "open", opened):
        try:
            yield
        finally:
            code.also_read.clear()


def _is_configuration(path: str) -> bool:
    is_hidden = any(
        part.startswith(".") for part in Path(os.path.relpath(path)).parts if part != ".."
    )
    return is_users_file(path) and not is_hidden and os.path.getsize(path) < _LARGEST


def run_as_main(target: str, is_module: bool, launch: Launch, is_driven: bool = True) -> None:
    """Unless it `is_driven`, it gets the same seed and scratch files, and nothing else."""
    file = _file_of(target) if is_module else Path(os.path.abspath(target))
    with ExitStack() as stack:
        stack.enter_context(passing_stops_on(launch.folder))
        stack.enter_context(_noting_configuration())
        compiled: Callable[[bytes, str, str], CodeType] = partial(compile, dont_inherit=True)
        if not (survey := Survey(file)).knows_runmgr:
            adoption = Adoption(file, survey if is_driven else None, launch, {}, stack)
            stack.enter_context(adoption.around_work())
            compiled = adoption.imports.code_of_script if is_driven else compiled
        # It stays, unlike that of `runpy.run_path`. A thread or `atexit` may pickle its classes.
        space = vars(main := ModuleType("__main__"))
        sys.modules["__main__"], space["__builtins__"] = main, builtins
        if is_module:
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        else:
            loader = SourceFileLoader("__main__", str(file))
            space.update(__file__=loader.path, __cached__=None, __loader__=loader)
            exec(compiled(loader.get_data(loader.path), loader.path, "exec"), space)
