"""Programs that a step runs, and that a signal to the whole job may end.

The step may take that for an ordinary failure, and go on with a reward of 0. It must not be saved.
"""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from runmgr import patching
from runmgr.usercode import caller, is_our_file

_PASSING_ON = __name__, "runmgr.patching", "subprocess", "os"
_BY_A_SHELL = 128  # It adds this to the signal that has ended its command.


@contextmanager
def watched(on_death: Callable[[int], None]) -> Iterator[None]:
    """`on_death` is told the signal that has ended a program for which the code has waited."""

    def note(code: int) -> None:
        is_signal = code < 0 or code > _BY_A_SHELL
        if is_signal and not is_our_file(caller(_PASSING_ON).f_code.co_filename):
            on_death(-code if code < 0 else code - _BY_A_SHELL)

    def wait(original: Callable[..., int], *arguments: Any, **options: Any) -> int:
        note(code := original(*arguments, **options))
        return code

    def system(original: Callable[..., int], *arguments: Any, **options: Any) -> int:
        if (status := original(*arguments, **options)) > 0:
            note(os.waitstatus_to_exitcode(status))
        return status

    with patching.wrapped(subprocess.Popen, "wait", wait), patching.wrapped(os, "system", system):
        yield
