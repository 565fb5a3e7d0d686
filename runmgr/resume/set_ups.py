"""Whether the set-up has built the same as before. No checkpoint holds what it builds."""

from collections.abc import Container, Iterator, Mapping
from itertools import takewhile
from typing import Any

import numpy as np

from runmgr.errors import Misfit
from runmgr.objects import tally
from runmgr.objects.baseline import label
from runmgr.objects.search import Search
from runmgr.tensors import bulk
from runmgr.tensors.bulk import Numbers
from runmgr.tracked.unnamed import Unnamed

_OTHER_ORDER = (
    "the set-up has put its values in another order than before. A set of strings has another in "
    "each process, and so may a folder's files or an unseeded shuffle. The earlier order is not "
    "known any more, so sort or seed it, and train from the start"
)
_OTHER_DRAWS = (
    "it has other values than before, and the set-up has drawn other random numbers. If it draws "
    "some only while it builds a cache, delete that cache and run the same command. If its seed "
    "varies, give it the earlier one"
)
_AFTER_RESTORE = (
    "it has other values than before. It is made after run.restore, so it may be computed from the "
    "loaded state; make it before run.restore, or pass it to run.restore too"
)
_INSIDE_A_MODULE = "._modules", "._parameters", "._buffers"


def _shown(difference: tally.Difference) -> str:
    """A module stands for all its weights."""
    outer = takewhile(lambda step: step not in _INSIDE_A_MODULE, difference.path)
    return label(list(outer) if difference.is_array else difference.path)


class Comparison:
    def __init__(
        self, unnamed: Unnamed, notes: Mapping[str, Any], search: Search, loaded: list[int]
    ) -> None:
        """`search` has looked at the program once all was put back. `loaded`: the numbers of the
        objects that a named object's load has written into."""
        self._unnamed, self._set_up = unnamed, unnamed.tracker.set_up
        self._notes = notes
        self._search = search
        self._loaded = loaded

    def settings(self, apart: Container[str]) -> list[str]:
        then, now = self._notes["settings"], self._set_up.settings
        return [key for key in then if now.get(key, then[key]) != then[key] and key not in apart]

    def values(self, has_same_setup: bool, is_edited: bool) -> Iterator[tuple[str, Misfit | None]]:
        """What differs; with a cause, if the run cannot go on with that.

        Rounding, a clock or a folder's name may explain other values, but neither another order nor
        other random numbers. A list that no code reads any more may have spoilt what was made from
        it, such as an encoded text.
        """
        unnamed, then, now = self._unnamed, self._notes.get("tally"), self._set_up.tally
        if then is None or now is None:
            return
        found = tally.differences(self._set_up.baseline, then, now, self._fates)
        own = [each for each in found if not unnamed.untracked(label(each.path))]
        reordered = [each for each in own if each.is_reordered]
        is_alike = has_same_setup and not is_edited
        for each in (each for each in own if each.is_used):
            is_late = each.is_array and each.path[0] in unnamed.after_restore.assigned
            if has_same_setup and is_late:
                yield _shown(each), Misfit(_AFTER_RESTORE)
            elif is_alike and self._notes["draws"] != self._set_up.draws:
                yield _shown(each), Misfit(_OTHER_DRAWS)
            elif is_alike and reordered:
                cause = each if each.is_reordered else reordered[0]
                yield _shown(cause), Misfit(_OTHER_ORDER)
            else:
                yield _shown(each), None

    def _fates(self, values: tally.Values) -> Numbers:
        group, column, at = values.group, values.column, values.at
        rows = column.table.rows_of(at) if column else at
        numbers = group.first + rows
        is_read, is_put_back = self._search.is_seen[numbers], np.isin(numbers, self._loaded)
        if column is None:  # One that a checkpoint holds has no digest, unless it was named late.
            is_named = bulk.among(group.addresses[at], self._search.exempt.contents)
            is_put_back |= (values.digests == 0) | is_named
        else:
            is_put_back |= column.table.is_marked[rows] | (column.addresses[at] == 0)
        if column and group.is_roots:
            is_read = np.isin(column.table.columns[0].values[at], self._notes["live"])
        return np.select([is_put_back, is_read], [tally.PUT_BACK, tally.USED], tally.UNREAD)
