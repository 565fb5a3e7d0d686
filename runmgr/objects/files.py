"""A file that the program reads: which one it is, and how far it has got."""

import codecs
import functools
import io
import os
from typing import Any

from runmgr.errors import Misfit
from runmgr.objects import iterators, stacks

_HIDDEN = "hidden"


def position(file: Any) -> int | str | None:
    """Of a file that is only read. An output file is a service."""
    try:
        is_input = file.readable() and not file.writable() and file.seekable()
    except (ValueError, AttributeError):  # It is closed, or has never been opened.
        return None
    try:
        return file.tell() if is_input else None
    except OSError:
        found = _among_lines(file)
        return _HIDDEN if found is None else found


def seek(file: Any, place: int | str | None) -> None:
    if place == _HIDDEN:
        raise Misfit("Python hides the position in this file while next() reads it; use readline()")
    if place is not None:
        file.seek(place)


def _raw(file: Any) -> Any:
    """None unless `open` has made it, from a path."""
    file = file.buffer if type(file) is io.TextIOWrapper else file
    file = file.raw if type(file) is io.BufferedReader else file
    return file if type(file) is io.FileIO and not isinstance(file.name, int) else None


@functools.cache
def _words() -> tuple[int, int] | None:
    """Those of a text file's `newline`, and of the text that it has decoded ahead.

    The word after that says how much of the text is used.
    """
    next(trial := io.TextIOWrapper(io.BytesIO(b"one\rtwo"), "ascii", newline="\r"))
    places = {part: at for at, part in iterators.fields(trial).items() if type(part) is str}
    newline, ahead = places.get("\r"), places.get("one\rtwo")
    is_known = newline and ahead and stacks.word_of(trial, ahead + 1).value == len("one\r")
    return (newline, ahead) if newline and ahead and is_known else None


def _among_lines(file: Any) -> int | None:
    """`for line in file` turns off `tell`. So we go back by what it has read ahead, and check."""
    if type(file) is not io.TextIOWrapper or not _raw(file) or not (words := _words()):
        return None
    own, at = iterators.fields(file), words[1]
    ahead = own.get(at, "")[stacks.word_of(file, at + 1).value :]
    decoder = next(
        each for each in own.values() if hasattr(each, "decode") and hasattr(each, "reset")
    )
    undecoded, flags = decoder.getstate()
    awaits_newline = flags == 1 and type(decoder) is io.IncrementalNewlineDecoder
    if flags and not awaits_newline:  # The encoding has a state of its own.
        return None
    end = file.buffer.tell() - len(undecoded) - awaits_newline
    encoding = codecs.lookup(file.encoding).name.removesuffix("-sig")
    for newline in ("\n", "\r\n"):
        data = ahead.replace("\n", newline).encode(encoding, file.errors or "strict")
        if len(data) <= end and os.pread(file.fileno(), len(data), end - len(data)) == data:
            return end - len(data)
    return None


def origin(file: Any) -> tuple[str | None, list[Any] | None]:
    """Its path, and the arguments for `open` if that can make it."""
    name = getattr(file, "name", None)
    path = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else None
    if type(file) is not io.TextIOWrapper:
        return path, [] if _raw(file) else None
    words = _raw(file) and _words()
    return path, words and [file.encoding, file.errors, iterators.fields(file).get(words[0])]


def can_be_opened_again(file: Any) -> bool:
    return type(position(file)) is int and origin(file)[1] is not None


def again(live: Any, is_free: bool, path: str | None, options: list[Any] | None) -> Any:
    """The file that training had opened. `live` lies in its place, and may be another."""
    exists = bool(path and os.path.isfile(path))
    can_open = exists and options is not None
    if isinstance(live, io.IOBase) and not live.closed and (is_free or not can_open):
        own = origin(live)[0]
        # Each job may have its data in another folder.
        is_moved = own and path and not exists and os.path.basename(own) == os.path.basename(path)
        if own == path or is_moved:
            return live
    if not (path and can_open):
        raise Misfit(f"it reads {path or 'a file'}, which runmgr cannot open again")
    return open(path, "r" if options else "rb", -1, *options or ())
