"""Standard streams that are closed or broken must not harm a run."""

import errno
import os
import sys
from contextlib import suppress
from typing import Any

_GONE = (errno.EPIPE, errno.EIO, errno.EBADF)


def reopen_closed() -> None:
    """Point closed standard streams at /dev/null.

    Otherwise the next file that is opened would take the stream's number, and get its output.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(getattr(sys, name), "closed", getattr(sys, name) is None):
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115


def write(stream: Any, text: str = "", flush: bool = False) -> None:
    """Write to a standard stream, and ignore any failure."""
    if stream is None or getattr(stream, "closed", False):
        return
    try:
        stream.write(text)
        if flush and hasattr(stream, "flush"):
            stream.flush()
    except OSError as error:
        # Redirect a broken stream, or Python's last flush would fail and change the exit status.
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            if error.errno in _GONE:
                os.dup2(nowhere.fileno(), stream.fileno())
