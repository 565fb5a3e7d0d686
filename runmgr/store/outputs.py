"""The files that a script's training writes, such as its own checkpoints and logs.

A resume runs the script again from its first line, and that code must neither see nor spoil them:

- Until the first loop, the files that earlier attempts have created are hidden. So the set-up
  builds what it built the first time, and does not load a checkpoint of its own.
- Until training goes on, writing to any of their files has no effect. A file that is still open
  then, such as a log, goes on from where it stood at the checkpoint.
"""

import builtins
import errno
import io
import itertools
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from runmgr import patching
from runmgr.store import catalog, repeats
from runmgr.store.paths import RunFolder
from runmgr.store.repeats import DELETED, MADE, Repeats
from runmgr.store.rewrites import Rewrites
from runmgr.usercode import caller

# What these read or write is no input or output of the script's.
_CACHING = (
    "runmgr.", "torch._", "triton", "tempfile", "multiprocessing", "filelock", "importlib",
    "tensorboard", "wandb", "mlflow", "datasets", "huggingface_hub", "matplotlib.font_manager",
)  # fmt: skip
_PASSING_ON = __name__, "runmgr.store.inputs", "runmgr.patching", "pathlib", "os", "shutil"


def absolute(path: Any) -> str | None:
    return (
        os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None
    )


def is_for_a_library() -> bool:
    frame = caller(_PASSING_ON)
    return bool(frame.f_globals.get("__name__", "").startswith(_CACHING))


def _throwaway(name: str, flags: int) -> int:
    """Not `os.memfd_create`, which conda's builds of Python lack."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Entries:
    """What `os.scandir` returns, less the hidden entries."""

    def __init__(self, entries: Any, is_hidden: Callable[[Any], bool]) -> None:
        self._entries, self._is_hidden, self.close = entries, is_hidden, entries.close

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(each for each in self._entries if not self._is_hidden(each.path))

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Outputs:
    """`outputs.jsonl` lists each path before it is first written, so a kill cannot hide one."""

    def __init__(self, folder: RunFolder, stack: ExitStack, scratch: Path | None) -> None:
        """With `scratch`, as in a rehearsal, files are written there instead."""
        self._folder, self._scratch = folder, scratch
        self._known: dict[str, bool] = {}  # Whether the run has created it.
        for _, path, is_new in repeats.entries(folder.outputs):
            if type(is_new) is bool:
                self._known.setdefault(path, is_new)
        self._repeats, self.rewrites = Repeats(folder.outputs), Rewrites(folder.outputs)
        self._hidden = {path for path, is_new in self._known.items() if is_new}
        has_checkpoint = self._known and catalog.has_checkpoints(folder)
        self._guarded = set(self._known) if has_checkpoint else set()
        self._is_new: dict[str, bool] = {}  # Of all that this process has written.
        self._is_training = False
        self._open: dict[str, weakref.ref[Any]] = {}
        self._held_back: list[tuple[weakref.ref[Any], str, str]] = []
        self._hiding = stack.enter_context(ExitStack())
        self._stack = stack
        for owner in (builtins, io):
            stack.enter_context(patching.wrapped(owner, "open", self._opened))
        for name in ("replace", "rename"):
            stack.enter_context(patching.wrapped(os, name, self._moved))
        stack.enter_context(patching.wrapped(os, "mkdir", self._made_folder))
        if self._hidden or scratch:
            self._hide(stack if scratch else self._hiding)
        for name in ("symlink", "link"):
            stack.enter_context(patching.wrapped(os, name, self._linked))
        for owner, name in (os, "remove"), (os, "unlink"), (shutil, "rmtree"):
            stack.enter_context(patching.wrapped(owner, name, self._removed))

    def watch_torch(self, torch: Any) -> None:
        self._stack.enter_context(patching.wrapped(torch, "save", self._saved))

    def watch_safetensors(self, module: Any) -> None:
        self._stack.enter_context(patching.wrapped(module, "serialize_file", self._serialized))

    # Before the first loop.

    def _is_hidden(self, path: Any) -> bool:
        return bool(self._hidden) and absolute(path) in self._hidden

    def _hide(self, stack: ExitStack) -> None:
        def stat(original: Callable[..., Any], path: Any, **options: Any) -> Any:
            return original(self._to_read(path), **options)

        def listdir(original: Callable[..., Any], path: Any = ".") -> Any:
            names = original(path)
            return (
                names
                if type(path) is int
                else [n for n in names if not self._is_hidden(os.path.join(path, n))]
            )

        def scandir(original: Callable[..., Any], path: Any = ".") -> Any:
            return (
                original(path) if type(path) is int else _Entries(original(path), self._is_hidden)
            )

        for name, around in (
            ("stat", stat),
            ("lstat", stat),
            ("listdir", listdir),
            ("scandir", scandir),
        ):
            stack.enter_context(patching.wrapped(os, name, around))

    def _to_read(self, path: Any) -> Any:
        if self._is_hidden(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        copy = self._in_scratch(path)
        return copy if copy is not path and os.access(copy, os.F_OK) else path

    def _in_scratch(self, path: Any) -> Any:
        if not self._scratch or (whole := absolute(path)) is None or not self._is_theirs(whole):
            return path
        return f"{self._scratch}/{whole.replace('%', '%%').replace(os.sep, '%-')[-250:]}"

    def _is_theirs(self, path: str) -> bool:
        ours = self._scratch.parent if self._scratch else self._folder.path
        return not f"{path}/".startswith(("/dev/", "/proc/", f"{ours}/"))

    def end_set_up(self) -> None:
        self._hidden.clear()
        self._hiding.close()

    def begin_training(self) -> None:
        """The run's folder exists now. Of the set-up's files, those that are still open count."""
        for path, _ in self._still_open():
            self._list(path)
        self._repeats.begin_training()
        self._is_training = True

    # Writing.

    def _list(self, path: str) -> None:
        """The folders around it too, if the script has made them."""
        parents = (p for p in map(str, Path(path).parents) if self._is_new.get(p))
        if new := [each for each in (path, *parents) if each not in self._known]:
            self._known |= {each: self._is_new.get(each, False) for each in new}
            repeats.append(self._folder.outputs, [(each, self._known[each]) for each in new])

    def _before_writing(self, path: Any, is_appended: bool = False) -> str | None:
        """Returns the whole path, if it is an output."""
        if (whole := self._output(path)) is None:
            return None
        self._hidden.discard(whole)
        is_due = self._is_training and not (is_appended or self._guarded)
        if is_due and (whole in self._known or os.access(whole, os.F_OK)):
            self.rewrites.rewriting(whole)
        if whole not in self._known:
            self._is_new.setdefault(whole, not os.access(whole, os.F_OK))
            if self._is_training:
                self._list(whole)
        return whole

    def _is_guarded(self, path: str | None) -> bool:
        return path in self._guarded and os.access(self._in_scratch(path), os.F_OK)

    def _opened(
        self, original: Callable[..., Any], file: Any, mode: str = "r", *more: Any, **options: Any
    ) -> Any:
        if not any(letter in mode for letter in "wax"):
            path = self._to_read(file) if self._hidden or self._scratch else file
            opened = original(path, mode, *more, **options)
            self.rewrites.reading(absolute(file))
            return opened
        if (path := self._before_writing(file, is_appended="a" in mode)) is None:
            return original(file, mode, *more, **options)
        if self._is_guarded(path):
            options["opener"] = _throwaway
            opened = original(file, mode, *more, **options)
            self._held_back.append((weakref.ref(opened), path, mode))
        else:
            real = mode.replace("x", "w") if self._repeats.is_due(path, MADE) else mode
            with self._repeats.doing(path if "x" in mode else None, MADE):
                opened = original(self._in_scratch(file), real, *more, **options)
        self._open[path] = weakref.ref(opened)
        return opened

    def _saved(
        self, original: Callable[..., Any], obj: Any, f: Any, *more: Any, **options: Any
    ) -> None:
        if not self._is_guarded(path := self._before_writing(f)):
            original(obj, self._in_scratch(f) if path else f, *more, **options)

    def _serialized(
        self, original: Callable[..., Any], data: Any, filename: Any, *more: Any, **options: Any
    ) -> None:
        """Never to scratch, where the library's reader would not find it."""
        if self._scratch or not self._is_guarded(self._before_writing(filename)):
            original(data, filename, *more, **options)

    def _moved(self, original: Callable[..., Any], src: Any, dst: Any, **options: Any) -> None:
        if options or (path := self._before_writing(dst)) is None:
            original(src, dst, **options)
        elif self._is_guarded(path):
            if not (self._is_guarded(absolute(src)) or os.path.isdir(src)):
                os.remove(src)
        elif not self._is_guarded(absolute(src)):
            original(
                self._to_read(src) if not self._scratch else self._in_scratch(src),
                self._in_scratch(dst),
            )

    def _output(self, path: Any) -> str | None:
        """The whole path, if it is an output."""
        whole = absolute(path)
        return whole if whole and self._is_theirs(whole) and not is_for_a_library() else None

    def _made_folder(
        self, original: Callable[..., Any], path: Any, *more: Any, **options: Any
    ) -> None:
        whole = None if options.get("dir_fd") else absolute(path)
        with (
            suppress(*[FileExistsError] * (whole in self._hidden)),
            self._repeats.doing(self._output(whole), MADE),
        ):
            original(path, *more, **options)
        if whole and not self._folder.path.is_relative_to(whole):
            self._hidden.discard(whole)
            self._is_new[whole] = True

    def _linked(
        self, original: Callable[..., Any], src: Any, dst: Any, *more: Any, **options: Any
    ) -> None:
        is_relative = options.get("dir_fd") or options.get("dst_dir_fd")
        with self._repeats.doing(None if is_relative else self._output(dst), MADE):
            original(src, dst, *more, **options)

    def _removed(self, original: Callable[..., Any], path: Any, *more: Any, **options: Any) -> None:
        whole = None if options.get("dir_fd") or is_for_a_library() else absolute(path)
        inside = (f"{each}/".startswith(f"{whole}/") for each in self._guarded)
        if whole and (self._is_guarded(whole) or any(inside)):
            return
        if whole and self._scratch and self._is_theirs(whole):
            with suppress(FileNotFoundError):
                os.unlink(self._in_scratch(path))
            return
        with self._repeats.doing(whole if whole and self._is_theirs(whole) else None, DELETED):
            original(path, *more, **options)

    # Around a checkpoint.

    def _still_open(self) -> Iterator[tuple[str, Any]]:
        self._open = {
            path: ref for path, ref in self._open.items() if (f := ref()) and not f.closed
        }
        return ((path, ref()) for path, ref in list(self._open.items()))

    def to_record(self) -> dict[str, Any]:
        """`sizes` are of the files that are open, with all that has been written to them."""
        found = {}
        for path, file in self._still_open():
            with suppress(OSError, ValueError):
                file.flush()
                found[path] = os.fstat(file.fileno()).st_size
        return {"sizes": found} | self.rewrites.to_record() | self._repeats.to_record()

    def go_on(self, record: dict[str, Any]) -> None:
        """Training goes on from a checkpoint with this record."""
        self._guarded.clear()
        self._repeats.go_on(record)
        self.rewrites.go_on(record)
        sizes = record.get("sizes", {})
        for reference, path, mode in self._held_back:
            if (file := reference()) is not None and not file.closed:
                file.flush()
                real = os.open(self._in_scratch(path), os.O_RDWR | os.O_APPEND * ("a" in mode))
                # Never one that is appended to: other runs may write to it too.
                if "a" not in mode and sizes.get(path, sys.maxsize) < os.fstat(real).st_size:
                    os.ftruncate(real, sizes[path])
                os.dup2(real, file.fileno(), inheritable=False)
                os.close(real)
                file.seek(0, os.SEEK_END)
        self._held_back.clear()


class EarlierFiles(Outputs):
    """For a program that lists no outputs: it cannot change a file older than a checkpoint.

    A newer file may be one that this attempt has written, and is to write again.
    """

    def __init__(self, folder: RunFolder, stack: ExitStack, checkpoint: Path) -> None:
        super().__init__(folder, stack, None)
        self.spared: dict[Path, None] = {}
        self._until = os.stat(checkpoint).st_mtime_ns
        self.watch_torch(sys.modules["torch"])
        if module := sys.modules.get("safetensors.torch"):
            self.watch_safetensors(module)

    def _is_theirs(self, path: str) -> bool:
        return not path.startswith(("/dev/", "/proc/", "/sys/"))

    def _is_guarded(self, path: str | None) -> bool:
        """A folder is, if it holds such a file."""
        if not path:
            return False
        found = itertools.chain([Path(path)], Path(path).rglob("*"))
        if not any(each.is_file() and each.stat().st_mtime_ns <= self._until for each in found):
            return False
        self.spared[Path(path)] = None
        self._repeats.expect(path, MADE)  # The code may think that it has cleared the way.
        return True
