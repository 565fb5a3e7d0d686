"""Having a say in the imports of a script: its own files, and libraries once they are there."""

import ast
import re
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from runmgr import patching
from runmgr.adopting.clocks import Clocks
from runmgr.adopting.rewriting import Rewriter
from runmgr.adopting.survey import Survey
from runmgr.usercode import is_users_file

_MAY_VARY = re.compile(rb"time|uuid|seed", re.IGNORECASE)


class Imports:
    """No file is changed, and no changed code is cached."""

    def __init__(self, survey: Survey | None, stack: ExitStack) -> None:
        """Without a `survey`, the user's code stays as it is."""
        self.loops = 0  # How many train, in the files that have been imported.
        self._survey = survey
        self._waiting: dict[str, list[Callable[[Any], object]]] = {}
        stack.enter_context(patching.wrapped(SourceFileLoader, "exec_module", self._execute))
        if survey:
            stack.enter_context(
                patching.wrapped(SourceFileLoader, "get_code", self._code_of_module)
            )
            # For a spawned process. It takes the built-in's place there.
            vars(runpy)["compile"] = self.code_of_script
            stack.callback(vars(runpy).pop, "compile")

    def after(self, name: str, action: Callable[[Any], object]) -> None:
        """Not sooner: the script may set environment variables that the library reads."""
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self._waiting.setdefault(name, []).append(action)

    def _execute(self, execute: Callable[..., None], loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        for action in self._waiting.pop(loader.name, ()):
            action(module)

    def _rewritten(self, source: bytes, file: str) -> CodeType | None:
        assert self._survey
        self._survey.add(Path(file))
        if not (self._survey.may_train(source) or _MAY_VARY.search(source)):
            return None
        tree = ast.parse(source, file)
        (rewriter := Rewriter(self._survey, tree, Path(file))).visit(tree)
        (clocks := Clocks(Path(file))).visit(tree)
        self.loops += rewriter.loops
        return (
            compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
            if rewriter.loops or clocks.changes
            else None
        )

    def _code_of_module(self, get_code: Callable[..., Any], loader: Any, name: str) -> Any:
        is_users = is_users_file(loader.path)
        return (
            is_users and self._rewritten(loader.get_data(loader.path), loader.path)
        ) or get_code(loader, name)

    def code_of_script(self, source: bytes, file: str, mode: str) -> CodeType:
        return self._rewritten(source, file) or compile(source, file, mode, dont_inherit=True)
