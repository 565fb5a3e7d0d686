"""Credentials that training has copied to where no name marks them, such as a list or a URL.

Only those are masked that the next attempt will be given too: by its environment or its arguments,
or in its set-up. Any other text of that form may be data, as the URLs in a stream's buffer are.
"""

import functools
from collections.abc import Iterable

from runmgr import credentials
from runmgr.errors import ConfigError, Misfit
from runmgr.objects.baseline import Baseline


class Masks:
    """For one save or load."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        """For each credential of the set-up. They are numbered, so one may be renewed."""
        texts = (joined(column.values) for column in self._baseline.columns)
        found = dict.fromkeys(part for text in texts for part in credentials.by_form(text))
        return {part: f"set_up.{number}" for number, part in enumerate(found)}

    def masked(self, text: str) -> str:
        if not credentials.may_occur_in(text):
            return text
        return credentials.masked(text, self._names)

    def unmasked(self, text: str, path: str) -> str:
        try:
            return credentials.unmasked(text, self._names)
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
