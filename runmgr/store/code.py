"""The user's files that a run has imported: noting them, and telling whether they have changed.

`logs/code.jsonl` only grows. It holds each text once, and each *version*: a digest for each file.
"""

import ast
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from runmgr import credentials
from runmgr.config import yaml_io
from runmgr.config.experiment import entry_file
from runmgr.errors import ConfigError
from runmgr.store import files
from runmgr.store.paths import FROZEN_NOTE, RunFolder
from runmgr.usercode import is_users_file

Version = dict[str, str]  # By the file's path from the folder of the script or experiment.

also_read: set[str] = set()  # Configuration files, which count as code.
_libraries: dict[int, Any] = {}  # By id, the thousands of modules that need no second look.
# torch writes these modules into temporary folders, which the next attempt's machine lacks.
_GENERATED = "torch.", "_remote_module_"


class Frozen(NamedTuple):
    """The note in the copy of the code that `submit` has made."""

    root: str  # Where it was copied from.
    commit: str | None
    dirty: bool | None

    def inside(self, folder: RunFolder, path: str | Path) -> Path | None:
        """Where the frozen copy of `path` is, or None if it was not copied."""
        original = Path(os.path.realpath(Path(path).parent), Path(path).name)
        if not original.is_relative_to(self.root):
            return None
        copy = folder.code / original.relative_to(self.root)
        return copy if copy.exists() else None


def read_frozen(folder: RunFolder) -> Frozen | None:
    try:
        return Frozen(**json.loads((folder.code / FROZEN_NOTE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="surrogateescape"))


def _meaning(name: str, text: str) -> Any:
    """What is left without comments, docstrings and layout."""
    with suppress(SyntaxError, ValueError, ConfigError):
        if name.lower().endswith((".yaml", ".yml")):
            return repr(yaml_io.parse(text, name)[0])
        tree = ast.parse(text.encode(errors="surrogateescape"))
        for node in ast.walk(tree):
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = [
                    e
                    for e in body
                    if not isinstance(getattr(e, "value", None), ast.Constant)
                    or not isinstance(e, ast.Expr)
                ]
        return ast.dump(tree)
    return text.split()


def is_code(file: str) -> bool:
    return file.endswith(".py") and is_users_file(file)


def _imported_files() -> Iterator[str]:
    for module in [each for each in list(sys.modules.values()) if id(each) not in _libraries]:
        file = vars(module).get("__file__") if type(module) is type(sys) else None
        if type(file) is not str:
            continue
        if not (name := str(vars(module).get("__name__"))).startswith(_GENERATED) and is_code(file):
            yield file
        elif name != "__main__":
            _libraries[id(module)] = module


def main_file() -> str | None:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return file if file and is_code(file) else None


def digest_of_entry(entry: str | None) -> str | None:
    with suppress(OSError):
        text = Path(entry_file(entry or "") or "").read_bytes().decode(errors="surrogateescape")
        return _digest(credentials.scrub_source(text))
    return None


class StoredCode:
    """What a run holds of its code."""

    def __init__(self, folder: RunFolder) -> None:
        self.versions: dict[str, Version] = {}
        self._lines: dict[str, bytes] = {}  # The texts, by digest. Most are never decoded.
        self._folder = folder
        with suppress(OSError):
            for line in folder.code_log.read_bytes().splitlines():
                if line.startswith(b'["text"') and line.endswith(b'"]'):
                    self._lines[line[10:26].decode(errors="replace")] = line
                elif line:
                    with suppress(ValueError):  # A kill has cut it short.
                        _, name, self.versions[name] = json.loads(line)

    def text(self, digest: str | None) -> str | None:
        with suppress(KeyError, ValueError):
            return str(json.loads(self._lines[digest or ""])[2])
        return None

    def add(self, version: Version, texts: dict[str, str], fence: files.Fence) -> str:
        name = _digest(json.dumps(sorted(version.items())))[:8]
        new = {
            key: json.dumps(["text", key, texts[key]]).encode()
            for key in texts.keys() - self._lines.keys()
        }
        if name not in self.versions:
            lines = [b"", *new.values(), json.dumps(["version", name, version]).encode(), b""]
            files.make_folder(self._folder.logs)
            fence()
            with open(self._folder.code_log, "ab") as file:
                file.write(b"\n".join(lines))
            self.versions[name] = version
            self._lines |= new
        return name


def is_same(name: str, a: str | None, b: str | None) -> bool:
    return a is not None and b is not None and _meaning(name, a) == _meaning(name, b)


def differing(a: StoredCode, one: Version, b: StoredCode, other: Version) -> Iterator[str]:
    """Among the files that both have. An attempt may end before it has imported them all."""
    for name in sorted(one.keys() & other.keys()):
        if one[name] != other[name] and not is_same(name, a.text(one[name]), b.text(other[name])):
            yield name


class Project:
    """The user's files as they are now."""

    def __init__(self, folder: RunFolder, entry: str | None, is_frozen: bool = False) -> None:
        script = entry_file(entry or "") or (None if entry else main_file())
        self._root = os.path.realpath(Path(script).parent if script else os.curdir)
        self._folder = folder
        self._copy = read_frozen(folder) if is_frozen else None

    def _name(self, file: str) -> str:
        path, copy = os.path.abspath(file), f"{self._folder.code}{os.sep}"
        if self._copy and path.startswith(copy):
            path = os.path.join(self._copy.root, path.removeprefix(copy))
        if path.startswith(f"{self._root}{os.sep}"):
            return path[len(self._root) + 1 :]
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        # One that lies far off, such as an editable library, does not move with the project.
        return path if (near := os.path.relpath(path, self._root)).startswith("../../../") else near

    def text(self, name: str) -> str | None:
        path = os.path.normpath(os.path.join(self._root, name))
        with (
            suppress(OSError),
            open((self._copy and self._copy.inside(self._folder, path)) or path, "rb") as file,
        ):
            return credentials.scrub_source(file.read().decode(errors="surrogateescape"))
        return None

    def imported(self) -> set[str]:
        return set(map(self._name, [*_imported_files(), *also_read]))

    def edited(self, stored: StoredCode, version: Version) -> list[str]:
        """The files of that version which mean something else now, or are gone."""
        now = ((name, self.text(name)) for name in version)
        return [
            name
            for name, text in now
            if text is None
            or not (
                _digest(text) == version[name] or is_same(name, text, stored.text(version[name]))
            )
        ]

    def is_version(self, name: str | None) -> bool:
        """Whether it has no other files so far, and none with another meaning."""
        version = (stored := StoredCode(self._folder)).versions.get(name or "", {})
        return self.imported() <= version.keys() and not self.edited(stored, version)

    def read(self, names: Iterable[str]) -> tuple[Version, dict[str, str]]:
        """Their digests, and their texts by digest."""
        texts = {name: text for name in sorted(names) if (text := self.text(name)) is not None}
        version = {name: _digest(text) for name, text in texts.items()}
        return version, {version[name]: text for name, text in texts.items()}


class Noting:
    """The code of one attempt. A file is read once, when it is first seen to be imported."""

    def __init__(self, folder: RunFolder, project: Project, before: str | None) -> None:
        """`before`: the version that the run has last trained with."""
        self._project = project
        self._stored = StoredCode(folder)
        earlier = self._stored.versions.get(before or "", {})
        self.edited = project.edited(self._stored, earlier)
        self._version = {name: each for name, each in earlier.items() if name not in self.edited}
        self._counts = 0, 0
        self._name: str | None = None

    def version(self, fence: files.Fence) -> str | None:
        if (counts := (len(sys.modules), len(also_read))) != self._counts:
            self._counts = counts
            new, texts = self._project.read(self._project.imported() - self._version.keys())
            self._version = self._version | new
            self._name = self._stored.add(self._version, texts, fence) if self._version else None
        return self._name
