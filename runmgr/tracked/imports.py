"""What the code imports while it trains.

A resume imports that again, if the user's code has an `import` for it. A module of the user's joins
the baseline. A library's module or function is stored as the `import` that gives it.
"""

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
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from runmgr import patching
from runmgr.errors import Misfit
from runmgr.objects import authors, frames, instances, parts
from runmgr.objects.baseline import Baseline
from runmgr.objects.parts import Treatment
from runmgr.objects.records import Composed
from runmgr.usercode import is_users_file

PREFIX = "import:"  # Of their roots.
_BY_NAME, _ANY = {"import_module", "__import__"}, "*"
Import = tuple[str, str]  # A module, and the name that is taken from it, or else "".
Code = tuple[CodeType, dict[str, Any]]  # With its globals.


def users_code(baseline: Baseline, running: Iterable[FrameType]) -> list[Code]:
    """Of the baseline's functions and these frames, and of all that is defined in them."""
    functions = (each for _, each in baseline.of_kind(FunctionType) if authors.is_users(each))
    found = [(frame.f_code, frame.f_globals) for frame in running]
    found += [(each.__code__, each.__globals__) for each in functions]
    return [(code, space) for outer, space in found for code in (outer, *frames.nested(outer))]


@functools.lru_cache(4096)
def _imports_in(code: CodeType, own: str) -> set[Import]:
    """`own` is the package, which stands for whatever a relative import gives."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found = {(_ANY, "")} if _BY_NAME.intersection(code.co_names) else set()
    for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and level.argval:
            found.add((own, ""))
        elif step.opname == "IMPORT_NAME":
            found |= {(step.argval, name) for name in taken.argval or [""]}
            found |= set() if taken.argval else {(step.argval.partition(".")[0], "")}
    return found


def _packages(imports: Iterable[Import]) -> set[str]:
    return {module.partition(".")[0] for module, _ in imports}


class LocalImports:
    """A package leads to its modules, so only the outermost needs to be a root."""

    def __init__(self, on_import: Callable[[dict[str, ModuleType]], None]) -> None:
        """`on_import` gets the user's modules that an `import` of this thread has just run."""
        self._on_import = on_import
        self._imports: set[Import] = set()  # All that the user's code has.
        self._awaited: set[str] = set()  # Their modules that the set-up has not loaded.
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

    def missing(self, baseline: Baseline, codes: Iterable[Code]) -> dict[str, ModuleType]:
        """Those that the baseline lacks, although this code imports them."""
        wanted = set[str]()
        for code, space in codes:
            self._imports |= (own := _imports_in(code, space.get("__package__") or ""))
            # What the top of a file imports is in its variables.
            wanted |= _packages(own) if code.co_flags & inspect.CO_OPTIMIZED else set()
        found = ((name, sys.modules.get(name)) for name in sorted(wanted))
        return {
            name: module
            for name, module in found
            if module and authors.is_users(module) and baseline.number_of(module) is None
        }

    def _modules(self) -> set[str]:
        """What `from` takes may be a module too."""
        return {each for pair in self._imports for each in (pair[0], ".".join(pair))}

    def note_libraries(self) -> None:
        """As training begins."""
        self._awaited = self._modules() - sys.modules.keys()

    def late_libraries(self) -> list[str]:
        found = self._awaited & sys.modules.keys()
        return sorted(name for name in found if not authors.is_users(sys.modules[name]))

    def repeat(self, names: Iterable[str]) -> None:
        """Import these again, as far as the code itself could. A checkpoint chooses no others."""
        for name in names:
            is_known = _packages(self._imports) & {(package := name.partition(".")[0]), _ANY}
            if name in self._awaited or (is_known and _is_users(package)):
                with suppress(ImportError):  # If its state is needed, that is reported.
                    importlib.import_module(name)

    def stand_ins(self) -> dict[int, Composed]:
        found = ((_from_library(*each), each) for each in sorted(self._imports))
        return {
            id(value): Composed("import", [*each]) for value, each in found if value is not None
        }

    def find(self, module: str, name: str) -> Any:
        """It runs the import, since only an earlier attempt's set-up may have loaded the module."""
        if (module, name) in self._imports:
            with suppress(ImportError):
                __import__(module, fromlist=[name] if name else [])
                if (found := _from_library(module, name)) is not None:
                    return found
        statement = f"from {module} import {name}" if name else f"import {module}"
        raise Misfit(f"it came from `{statement}`, which this code lacks or cannot run")


def _from_library(module: str, name: str) -> Any:
    """What this import has given, if that is a library's code or service. Else None."""
    if (home := sys.modules.get(module)) is None or authors.is_users(home):
        return None
    value = instances.own_dict(home).get(name) if name else home
    if (role := parts.shape_of(type(value)).role) is Treatment.FOREIGN:
        return value if callable(value) else None
    is_patch = type(value) is FunctionType and authors.is_users(value)
    return value if role in (Treatment.CODE, Treatment.SERVICE) and not is_patch else None


def _is_users(package: str) -> bool:
    if package in sys.modules:
        return authors.is_users(sys.modules[package])
    spec = importlib.util.find_spec(package)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any(os.path.exists(each) and is_users_file(each) for each in places)


def borrowed(new: Container[str]) -> Iterator[Any]:
    """What the user's other modules hold. If it is training's, importing does not make it."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name not in new and authors.is_users(module):
            yield from parts.attributes(module).values()
