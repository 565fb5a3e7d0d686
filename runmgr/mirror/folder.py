"""A mirror in a folder. obstore can neither swap a file's content nor sync it, so we do both."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runmgr.mirror.layout import HEAD, KEY, PIECES
from runmgr.mirror.stores import RefusedError, StoreError
from runmgr.store import files

HEADS = ".head"


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_final = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
        raise (RefusedError if is_final else StoreError)(error.strerror or str(error)) from None


def _names(path: Path) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


class Folder:
    """The files under one path. The head lies in a numbered folder, and the highest counts.

    Head 8 is written inside folder 7, and then renamed to 8. The rename fails if 8 exists. It also
    fails if 8 has come and gone, because 7 was deleted before it. So a swap needs no lock, and a
    writer may freeze at any point.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._heads = path / HEADS
        self._pieces = path / PIECES

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in _names(self._heads) if name.isdecimal())

    def head(self) -> tuple[bytes, int] | None:
        with _asking():
            while numbers := self._numbers():
                try:
                    return (self._heads / str(numbers[-1]) / HEAD).read_bytes(), numbers[-1]
                except FileNotFoundError:
                    if self._numbers() == numbers:
                        return b"", numbers[-1]
        return None

    def swap(self, data: bytes, expected: int | None) -> int | None:
        number = (expected or 0) + 1
        with _asking():
            files.make_folder(self._pieces)
            files.sync(self._pieces)
            if expected:
                draft = inner = self._heads / str(expected) / files.scratch_name()
            else:
                draft = self._path / files.scratch_name()
                inner = draft / "1"
            try:
                for each in dict.fromkeys([draft, inner]):
                    each.mkdir()
                files.write_file(inner / HEAD, [data])
                for each in {draft, inner}:
                    files.sync(each)
                os.rename(draft, target := self._heads / str(number) if expected else self._heads)
            except OSError as error:
                files.discard(draft)
                if error.errno in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ESTALE):
                    return None
                raise
            files.sync(target.parent)
            for older in self._numbers():
                if older < number:
                    files.discard(self._heads / str(older))
            for parent in (self._heads, self._path):
                files.clear_leftovers(parent, files.unfenced)
        return number

    def put(self, key: str, data: bytes | memoryview) -> None:
        with _asking():
            files.write_file(self._pieces / key, [data])

    def get(self, key: str) -> bytes | None:
        with _asking(), suppress(FileNotFoundError):
            return (self._pieces / key).read_bytes()
        return None

    def sizes(self) -> dict[str, int]:
        found = {}
        with _asking():
            for key in filter(KEY.fullmatch, _names(self._pieces)):
                with suppress(FileNotFoundError):
                    found[key] = (self._pieces / key).stat().st_size
        return found

    def delete(self, keys: list[str]) -> None:
        with _asking():
            for key in keys:
                (self._pieces / key).unlink(missing_ok=True)

    def delete_head(self) -> None:
        with _asking():
            files.discard(self._heads)
        with suppress(OSError):  # Other runs may lie inside it.
            self._pieces.rmdir()
            self._path.rmdir()

    def children(self) -> list[str]:
        with _asking():
            paths = [self._path / name for name in _names(self._path)]
            return [path.name for path in paths if path.is_dir() and not path.is_symlink()]
