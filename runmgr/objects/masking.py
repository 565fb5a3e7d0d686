"""Credentials that training has copied to where no name marks them, such as a list or a URL.

Only those are masked that the next attempt will be given too: by its environment or its arguments,
or in its set-up. Any other text of that form may be data, as the URLs in a stream's buffer are.
"""

import weakref
from collections.abc import Iterable

from runmgr import credentials
from runmgr.errors import ConfigError, Misfit
from runmgr.objects.baseline import Baseline

# With the number of columns that it had. Only more columns bring more texts.
_known: "weakref.WeakKeyDictionary[Baseline, tuple[int, dict[str, str]]]"
_known = weakref.WeakKeyDictionary()


def _names(baseline: Baseline) -> dict[str, str]:
    """For each credential of the set-up. They are numbered, so one may be renewed."""
    count, names = _known.get(baseline, (0, {}))
    if count != len(baseline.columns):
        texts = (joined(column.values) for column in baseline.columns)
        found = dict.fromkeys(part for text in texts for part in credentials.by_form(text))
        names = {part: f"set_up.{number}" for number, part in enumerate(found)}
        _known[baseline] = len(baseline.columns), names
    return names


def masked(baseline: Baseline, text: str) -> str:
    return credentials.masked(text, _names(baseline)) if credentials.may_occur_in(text) else text


def unmasked(baseline: Baseline, text: str, path: str) -> str:
    try:
        return credentials.unmasked(text, _names(baseline))
    except ConfigError as error:
        raise Misfit(f"{path} is a text with a credential. {error}") from None


def joined(values: Iterable[object]) -> str:
    """The texts among these, also those in tuples."""
    found = (
        each if type(each) is str else joined(tuple.__iter__(each))  # type: ignore[arg-type]
        for each in values
        if type(each) is str or issubclass(type(each), tuple)
    )
    return " ".join(found)
