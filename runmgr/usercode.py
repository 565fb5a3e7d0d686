"""Telling the user's code from ours and from the libraries'."""

import functools
import glob
import io
import os
import sys
import traceback
from collections.abc import Container
from types import FrameType

_OURS = os.path.dirname(__file__) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def caller(passing_on: Container[str]) -> FrameType:
    """The innermost frame outside these modules. In a thread of C code, it may be this one."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    outside = (each for each in frames if each.f_globals.get("__name__") not in passing_on)
    return next(outside, None) or sys._getframe()


def is_our_file(filename: str) -> bool:
    return filename.startswith(_OURS)


@functools.cache
def is_users_file(filename: str) -> bool:
    if any(folder in filename for folder in _INSTALLED):
        return False
    targets = (_installed_in(each) for each in sys.path if filename.startswith(f"{each}{os.sep}"))
    path = filename + os.sep
    return not any(map(path.startswith, [(_OURS, _STANDARD, "<frozen"), *targets]))


@functools.cache
def _installed_in(folder: str) -> tuple[str, ...]:
    """What `pip install --target` has put there. The user's own files may lie beside it."""
    names = set()
    for record in glob.glob(os.path.join(glob.escape(str(folder)), "*.dist-info", "RECORD")):
        with io.FileIO(record) as file:  # Our own wrapper of `open` asks whose file it is.
            names |= {line.split(b",")[0].split(b"/")[0] for line in file.read().splitlines()}
    return tuple(os.path.join(folder, os.fsdecode(name), "") for name in names if name)
