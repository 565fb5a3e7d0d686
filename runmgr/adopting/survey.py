"""Reading the user's source files to learn which functions and loops train.

This goes by names, so it is a guess. It decides only where checkpoints can be taken: a loop that is
driven by mistake still resumes exactly, and one that is missed is reported at its first `backward`.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runmgr.usercode import is_users_file

Loop = ast.For | ast.While

_GRADIENTS = frozenset({"backward", "manual_backward", "zero_grad"})
_UPDATE = "step"
# Every module has these, and calling them trains nothing.
_OF_EVERY_CLASS = frozenset({"forward", "__init__", "__call__"})
_IMPORT = re.compile(
    rb"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import[ \t]*(\([^)]*\)|.*)|import[ \t]+(.*))", re.MULTILINE
)
_WORD = re.compile(rb"[\w.]+")


def mentions(nodes: list[ast.stmt]) -> set[str]:
    """The names that this code uses, and the methods that it calls."""
    every = [each for node in nodes for each in ast.walk(node)]
    found = {e.id for e in every if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Load)}
    for call in (e for e in every if isinstance(e, ast.Call) and isinstance(e.func, ast.Attribute)):
        assert isinstance(call.func, ast.Attribute)
        name, owner = call.func.attr, ast.unparse(call.func.value).lower()
        has_data = call.keywords or any(not isinstance(each, ast.Constant) for each in call.args)
        if name == "train" and not has_data and not re.search("^self$|trainer|agent|solver", owner):
            continue  # It switches a module's mode.
        is_update = name == _UPDATE and "opt" in owner
        found |= (
            {name, "backward"}
            if is_update or (name, owner[-8:]) == ("grad", "autograd")
            else {name}
        )
    return found - _OF_EVERY_CLASS


class Survey:
    """What is known of the files that the script imports, and of the rest of their packages."""

    def __init__(self, script: Path) -> None:
        self.training = set(_GRADIENTS)  # The names that lead to a gradient,
        self.updating = {_UPDATE}  # to a step of an optimizer,
        self.looping: set[str] = set()  # and to a loop that has both.
        self.knows_runmgr = False
        self._roots = [script.parent, *script.parents[1:3]]
        self._seen: set[Path] = set()
        self._unparsed: dict[Path, bytes] = {}
        self._bodies: list[tuple[str, list[ast.stmt], set[str]]] = []
        self.add(script)

    def add(self, file: Path) -> None:
        if file in self._seen:
            return
        pending = [(file, True)]
        while pending:
            file, is_imported = pending.pop()
            if file in self._seen:
                continue
            self._seen.add(file)
            with suppress(OSError):
                self._unparsed[file] = source = file.read_bytes()
                pending += ((each, True) for each in self._imports(file, source) if is_imported)
                if file.name == "__init__.py":  # It may import them by their names.
                    pending[:0] = ((each, False) for each in file.parent.glob("*.py"))
        while self._learn():
            pass

    def _imports(self, file: Path, source: bytes) -> Iterator[Path]:
        roots = dict.fromkeys([*map(Path, filter(_is_users_folder, sys.path)), *self._roots])
        for origin, names, plain in _IMPORT.findall(source):
            words = [
                w.decode()
                for w in _WORD.findall(
                    (names or plain).partition(b"#")[0] if b"(" not in names else names
                )
            ]
            module = origin.decode().lstrip(".")
            levels = len(origin) - len(origin.lstrip(b"."))
            dotted = [module, *(f"{module}.{w}".lstrip(".") for w in words)] if origin else words
            self.knows_runmgr |= not levels and any(d.partition(".")[0] == "runmgr" for d in dotted)
            for root in file.parents[levels - 1 : levels] if levels else roots:
                for name in dotted:
                    yield from _files_on_the_way(root, name)

    def _learn(self) -> bool:
        """Returns whether there are new names."""
        pattern = re.compile(rf"\b({'|'.join(self.training)})\b|\.step\(|autograd".encode())
        for file in [file for file, source in self._unparsed.items() if pattern.search(source)]:
            with suppress(SyntaxError, ValueError):  # Python will say so, if it is imported.
                self._bodies += _named_code(ast.parse(self._unparsed.pop(file)))
        count = len(self.training) + len(self.updating) + len(self.looping)
        for name, body, used in self._bodies:
            if name and used & self.training:
                self.training.add(name)
                if name not in self.looping and (used & self.looping or self.has_steps(body)):
                    self.looping.add(name)
            self.updating |= {name} if used & self.updating else set()
        return count != len(self.training) + len(self.updating) + len(self.looping)

    def may_train(self, source: bytes) -> bool:
        return bool(re.search(rf"\b({'|'.join(self.training)}|step|grad)\b".encode(), source))

    def trains(self, loop: Loop) -> bool:
        return bool(mentions(loop.body) & self.training)

    def has_steps(self, body: list[ast.stmt]) -> bool:
        """Whether it leads to a loop that trains. One that only gathers gradients is none."""
        used = mentions(body)
        loops = (each for node in body for each in ast.walk(node) if isinstance(each, Loop))
        return bool(used & self.looping) or any(
            self.trains(each) and (mentions(each.body) & self.updating or not used & self.updating)
            for each in loops
        )


def _is_users_folder(path: str) -> bool:
    return is_users_file(os.path.abspath(path) + os.sep)


def _files_on_the_way(root: Path, module: str) -> Iterator[Path]:
    for part in filter(None, module.split(".")):
        if os.path.isfile(file := root / f"{part}.py"):
            yield file
        if not os.path.isdir(root := root / part) or not is_users_file(f"{root}{os.sep}"):
            return
        if os.path.isfile(file := root / "__init__.py"):
            yield file


def _named_code(tree: ast.Module) -> Iterator[tuple[str, list[ast.stmt], set[str]]]:
    """Each function, and each name for one, as in `step = torch.compile(train_step)`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name not in _OF_EVERY_CLASS:
            yield node.name, node.body, mentions(node.body)
        elif isinstance(node, ast.Assign) and (used := _functions_in(node.value)):
            for target in node.targets:
                yield getattr(target, "id", None) or getattr(target, "attr", ""), [], used


def _functions_in(value: ast.expr) -> set[str]:
    """What an assignment may give another name to. A call's own function gives only a result."""
    if isinstance(value, ast.Lambda):
        return mentions([ast.Expr(value.body)])
    if isinstance(value, ast.IfExp):
        return _functions_in(value.body) | _functions_in(value.orelse)
    if isinstance(value, ast.Call):
        is_wrapping = re.search("compile|partial|jit|graphed|wrap", ast.unparse(value.func))
        return _functions_in(value.args[0]) if is_wrapping and value.args else set()
    return {getattr(value, "id", None) or getattr(value, "attr", "")} - {""}
