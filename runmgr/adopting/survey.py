"""Reading the user's source files to learn which functions and loops train.

Source does not say an object's class, so this is a guess. It decides only where checkpoints can be
taken, and a loop that it misses is reported at its first `backward`.
"""

import ast
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from runmgr.adopting.outline import ANYONE, CALLED, GRAPH, Code, Definition, Outline
from runmgr.usercode import is_users_file

_GRADIENTS = frozenset({"backward", "manual_backward", "zero_grad"})
_UPDATE = "step"
_CLASS = re.compile(rb"^[ \t]*class[ \t]+(\w+)[^(:\n]*\(([^)]*)", re.MULTILINE)
_IMPORT = re.compile(
    rb"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import[ \t]*(\([^)]*\)|.*)|import[ \t]+(.*))", re.MULTILINE
)
_WORD = re.compile(rb"[\w.]+")
_PROSE = re.compile(
    rb"""#.*|""{2}(?s:.*?)"{3}|''{2}(?s:.*?)'{3}|"(?:[^"\\\n]+|\\.)*+"|'(?:[^'\\\n]+|\\.)*+'"""
)
_SPACED = re.sub(rb"[^\w\x80-\xff]", b" ", bytes(range(256)))  # All that is no part of a name.


class _Leading:
    """The definitions that lead to one kind of thing."""

    def __init__(self, ends: Iterable[str] = (), is_strict: bool = False) -> None:
        """`ends` are that thing themselves. If it `is_strict`, no function is `ANYONE`'s."""
        self.owners = {name: {CALLED} for name in ends}
        self._left_out = {ANYONE} if is_strict else set()

    def has(self, code: Code) -> bool:
        known = self.owners
        return any(name in known and known[name] & owners for name, owners in code.uses)

    def add(self, name: str, owners: set[str]) -> bool:
        """Returns whether that is news."""
        known = self.owners.setdefault(name, set())
        known |= (new := owners - known - self._left_out)
        return bool(new)


class Survey:
    """What is known of the files that the script imports, and of the rest of their packages."""

    def __init__(self, script: Path) -> None:
        self.knows_runmgr = False
        self._training = _Leading([*_GRADIENTS, GRAPH])
        self._surely_training = _Leading([*_GRADIENTS, GRAPH], is_strict=True)
        self._descending = _Leading(_GRADIENTS)
        self._updating = _Leading([_UPDATE])
        self._ending = _Leading([_UPDATE, "zero_grad"])  # A library may hide the update.
        self._looping = _Leading()  # To a loop that has both a gradient and an update.
        self._roots = [script.parent, *script.parents[1:3]]
        self._seen: set[Path] = set()
        self._unparsed: dict[Path, set[bytes]] = {}  # With their words.
        self._definitions: list[Definition] = []
        self._bases: defaultdict[str, set[str]] = defaultdict(set)
        self._heirs: defaultdict[str, set[str]] = defaultdict(set)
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
                self._unparsed[file] = _words(source := file.read_bytes())
                for name, bases in _CLASS.findall(source):
                    for base in _words(bases):
                        self._bases[name.decode()].add(base.decode())
                        self._heirs[base.decode()].add(name.decode())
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
        """Returns whether there is news."""
        wanted = self._wanted()
        for file in [file for file, words in self._unparsed.items() if words & wanted]:
            del self._unparsed[file]
            with suppress(OSError, SyntaxError, ValueError):  # Python says so, if it is imported.
                self._definitions += Outline(ast.parse(file.read_bytes()), file).definitions
        is_news = False
        for name, owners, code, home in self._definitions:
            found = [e for e in (self._updating, self._ending, self._descending) if e.has(code)]
            if self.trains(code):
                found += [self._training, *[self._surely_training] * self.surely_trains(code)]
                found += [self._looping] * self.has_steps(code)
            for each in found:
                is_news |= each.add(name, self._relatives(home) | owners)
        return is_news

    def _relatives(self, kind: str | None) -> set[str]:
        """The classes that share an instance with this one, so that `self` may be either."""
        return _reached(_reached({kind}, self._heirs), self._bases) if kind else set()

    def _wanted(self) -> set[bytes]:
        names = *self._training.owners, _UPDATE, "autograd"
        return {each.encode() for each in names}

    def may_train(self, source: bytes) -> bool:
        return not self._wanted().isdisjoint(_words(source))

    def trains(self, code: Code) -> bool:
        return self._training.has(code)

    def surely_trains(self, code: Code) -> bool:
        """Whether that holds without a method of a class that its caller's file never names."""
        return self._surely_training.has(code)

    def only_gathers(self, code: Code) -> bool:
        """Whether it neither uses its gradients up nor clears them, as an attack's loop does."""
        return not self._ending.has(code)

    def builds_graph(self, code: Code) -> bool:
        """Whether all its gradients are differentiated again, as those of a Laplacian are."""
        return not self._descending.has(code)

    def has_steps(self, code: Code) -> bool:
        """Whether it leads to a loop that trains. One that only gathers gradients is none."""
        updates = self._updating.has
        return self._looping.has(code) or any(
            self.trains(each) and (updates(each) or not updates(code)) for each in code.loops
        )


def _words(source: bytes) -> set[bytes]:
    """The names in the code. That is far quicker than parsing it."""
    return set(_PROSE.sub(b" ", source).translate(_SPACED).split())


def _reached(names: set[str], links: dict[str, set[str]]) -> set[str]:
    while new := {each for name in names for each in links.get(name, ())} - names:
        names = names | new
    return names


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
