"""Credentials in a program's state, also where no name marks them, such as in a list or a URL.

Only those are masked that the next attempt will be given too: by its environment or its arguments,
or in its set-up. Any other text of that form may be data, as the URLs in a stream's buffer are.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from runmgr import credentials
from runmgr.errors import ConfigError, Misfit
from runmgr.objects.baseline import Baseline, Column
from runmgr.objects.records import Composed

_known: "weakref.WeakKeyDictionary[Baseline, Masks]" = weakref.WeakKeyDictionary()


class Masks:
    """A name for each credential of the set-up. They are numbered, so one may be renewed."""

    def __init__(self) -> None:
        self._by_name: dict[str, str] = {}  # Those under a key such as `api_key`.
        self._uses = Counter[str]()
        self._by_form: dict[str, str] = {}
        self._columns = 0  # How many of the baseline's are known. Only more bring more texts.
        self._unread: list[Column] = []  # For `_by_form`, which is slow and seldom needed.

    def _read(self, baseline: Baseline) -> None:
        new, self._columns = baseline.columns[self._columns :], len(baseline.columns)
        self._unread += [weakref.proxy(each) for each in new]
        for key, text in (each for column in new for each in _under_a_name(column)):
            if text not in self._by_name:
                self._by_name[text] = f"set_up.{key}.{self._uses[key]}"
                self._uses[key] += 1

    def _forms(self) -> dict[str, str]:
        unread, self._unread = self._unread, []
        for part in (each for e in unread for each in credentials.by_form(joined(e.values))):
            self._by_form.setdefault(part, f"set_up.{len(self._by_form)}")
        return self._by_form

    def may_be_among(self, texts: Sequence[str]) -> bool:
        is_named = bool(self._by_name) and not self._by_name.keys().isdisjoint(texts)
        return is_named or credentials.may_occur_in(" ".join(texts))

    def masked(self, text: str) -> str:
        found = credentials.masked(text, self._forms()) if credentials.may_occur_in(text) else text
        is_named = found == text and text in self._by_name
        return f"<hidden:{self._by_name[text]}>" if is_named else found

    def without(self, settings: Any) -> Any:
        """A credential is no setting, so a dict of those simply lacks it."""
        if type(settings) is not dict:
            return settings
        return {k: v for k, v in settings.items() if type(v) is not str or self.masked(v) == v}

    def unmasked(self, text: str, path: str) -> str:
        try:
            return credentials.unmasked(text, [*self._by_name.items(), *self._forms().items()])
        except ConfigError as error:
            raise Misfit(f"{path} is a text with a credential. {error}") from None


def of(baseline: Baseline) -> Masks:
    if (masks := _known.get(baseline)) is None:
        masks = _known[baseline] = Masks()
    masks._read(baseline)
    return masks


def is_masked(stored: object) -> bool:
    return type(stored) is Composed and stored.how == "masked"


def _under_a_name(column: Column) -> Iterator[tuple[str, str]]:
    keys = column.table.columns[0].values
    if column.values is not keys and str in set(map(type, column.values)):
        names = set(filter(credentials.is_telling, {key for key in keys if type(key) is str}))
        for key, value in zip(keys, column.values, strict=True) if names else ():
            if type(key) is str and key in names and credentials.is_withheld(key, value):
                yield credentials.spelled(key), value


def joined(values: Iterable[object]) -> str:
    """The texts among these, also those in tuples."""
    found = (
        each if type(each) is str else joined(tuple.__iter__(each))  # type: ignore[arg-type]
        for each in values
        if type(each) is str or issubclass(type(each), tuple)
    )
    return " ".join(found)
