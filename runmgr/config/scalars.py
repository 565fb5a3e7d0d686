"""Unquoted text, typed as people mean it.

This is YAML 1.1 less its traps: `1e-4` is a float, `010` is ten, and `12:00:00` and dates are text.
"""

import math
import re

Scalar = None | bool | int | float | str

_WORDS: dict[str, Scalar] = {
    spelling: value
    for words, value in [
        (["", "~", "null"], None),
        (["true", "yes", "on"], True),
        (["false", "no", "off"], False),
        ([".inf", "+.inf"], math.inf),
        (["-.inf"], -math.inf),
        ([".nan"], math.nan),
    ]
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_WORDS[".NaN"] = math.nan
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_INT = re.compile(f"[-+]?{_DIGITS}")
_PREFIXED_INT = re.compile("[-+]?0(?:x[0-9a-fA-F]+|o[0-7]+|b[01]+)")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_LONGEST_NUMBER = 400


def typed(text: str) -> Scalar:
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INT.fullmatch(text):
        return int(text)
    if _PREFIXED_INT.fullmatch(text):
        return int(text, 0)
    # What overflows, such as the commit 12e45678, was not meant as a number.
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return text
