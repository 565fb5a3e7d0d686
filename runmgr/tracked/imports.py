"""The user's modules that no variable leads to: those that a function imports as it runs."""

import dis
import functools
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from runmgr import patching
from runmgr.objects import frames, parts
from runmgr.objects.baseline import Baseline
from runmgr.usercode import is_users_file

PREFIX = "import:"  # Of their roots.
_BY_NAME, _ANY = {"import_module", "__import__"}, "*"


@functools.lru_cache(4096)
def _packages_in(code: CodeType, own: str) -> set[str]:
    """The first part of each name that it imports. `own` is that of a relative import."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return ({_ANY} if _BY_NAME.intersection(code.co_names) else set()) | {
        (own if level.argval else step.argval).partition(".")[0]
        for level, step in zip(steps, steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
    }


class LocalImports:
    """A package leads to its modules, so only the outermost needs to be a root."""

    def __init__(self, on_import: Callable[[dict[str, ModuleType]], None]) -> None:
        """`on_import` gets the user's modules that an `import` of this thread has just run."""
        self._on_import = on_import
        self._packages: set[str] = set()  # All that the user's code has an `import` for.
        self._owner = os.getpid(), threading.get_ident()
        self._new: dict[str, ModuleType] | None = None  # While an import is running.

    def watched(self) -> Any:
        return patching.wrapped(SourceFileLoader, "exec_module", self._execute)

    def _execute(self, execute: Callable[..., None], loader: Any, module: ModuleType) -> None:
        if self._owner != (os.getpid(), threading.get_ident()):
            return execute(loader, module)
        outer = self._new
        new = self._new = {} if outer is None else outer
        new |= {loader.name: module} if is_users_file(loader.path) else {}
        try:
            execute(loader, module)
        except BaseException:
            new.pop(loader.name, None)
            raise
        finally:
            self._new = outer
            if new and outer is None:
                self._on_import(new)

    def missing(self, baseline: Baseline, running: Iterable[Any]) -> dict[str, ModuleType]:
        """Those that the baseline lacks, although its functions or these frames import them."""
        codes, wanted = [(frame.f_code, frame.f_globals) for frame in running], set[str]()
        functions = (each for _, each in baseline.of_kind(FunctionType) if parts.is_users(each))
        for outer, space in [*codes, *((each.__code__, each.__globals__) for each in functions)]:
            for code in (outer, *frames.nested(outer)):
                self._packages |= (own := _packages_in(code, space.get("__package__") or ""))
                # What the top of a file imports is in its variables.
                wanted |= own if code.co_flags & inspect.CO_OPTIMIZED else set()
        found = ((name, sys.modules.get(name)) for name in sorted(wanted))
        return {
            name: module
            for name, module in found
            if module and parts.is_users(module) and baseline.number_of(module) is None
        }

    def repeat(self, names: Iterable[str]) -> None:
        """Import these again, as far as the code itself could. A checkpoint chooses no others."""
        for name in names:
            if self._packages & {(package := name.partition(".")[0]), _ANY} and _is_users(package):
                with suppress(ModuleNotFoundError):  # If its state is needed, that is reported.
                    importlib.import_module(name)


def _is_users(package: str) -> bool:
    if package in sys.modules:
        return parts.is_users(sys.modules[package])
    spec = importlib.util.find_spec(package)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any(os.path.exists(each) and is_users_file(each) for each in places)


def borrowed(new: Container[str]) -> Iterator[Any]:
    """What the user's other modules hold. If it is training's, importing does not make it."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name not in new and parts.is_users(module):
            yield from parts.attributes(module).values()
