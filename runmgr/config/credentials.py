"""Telling a credential from other text, so that it is never written."""

import re
from typing import Any

_NAME = re.compile(
    r"(token|secret|password|passwd|credentials?|authorization|(api|access|secret|private)_?key)$"
)
_VALUE = re.compile(r"((Bearer|Basic) )?[!-~]{16,}")


def is_credential(name: Any, value: Any) -> bool:
    """Both must look it: a `pad_token` is short, and a checksum has another name."""
    if type(name) is not str or type(value) is not str or len(value) < 16:
        return False
    is_special_token = value[0] + value[-1] in ("<>", "[]")
    words = name.lower().replace("-", "_")
    return bool(_NAME.search(words) and _VALUE.fullmatch(value)) and not is_special_token
