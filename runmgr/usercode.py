"""Telling the user's code from ours and from the libraries'."""

import functools
import os

_OURS = os.path.dirname(__file__) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def is_our_file(filename: str) -> bool:
    return filename.startswith(_OURS)


@functools.cache
def is_users_file(filename: str) -> bool:
    is_installed = any(folder in filename for folder in _INSTALLED)
    return not (is_installed or filename.startswith((_OURS, _STANDARD, "<frozen")))
