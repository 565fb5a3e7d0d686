"""pandas' tables, indexes and columns."""

import operator
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from runmgr.objects.recipes.recipe import Recipe


def _pandas() -> Any:
    return import_module("pandas")


def _values(column: Any) -> Any:
    return np.array(column.to_numpy()) if isinstance(column.dtype, np.dtype) else column.array


def _labelled(value: Any, attrs: dict[Any, Any], allows_duplicates: bool) -> Any:
    value.attrs, value.flags.allows_duplicate_labels = attrs, allows_duplicates
    return value


def _labels(value: Any) -> tuple[Any, ...]:
    return dict(value.attrs), value.flags.allows_duplicate_labels


def _frame_pieces(frame: Any) -> Sequence[Any]:
    """Numbers of one type are one array, whose layout decides how a sum rounds."""
    kinds = set(frame.dtypes)
    is_one = len(kinds) == 1 and isinstance(kind := kinds.pop(), np.dtype) and kind.kind in "biufc"
    values = np.array(frame.to_numpy()) if is_one else [_values(each) for _, each in frame.items()]
    return values, frame.index, frame.columns, *_labels(frame)


def _frame(values: Any, index: Any, columns: Any, *labels: Any) -> Any:
    pandas = _pandas()
    if type(values) is list:
        values = {at: pandas.Series(each, dtype=each.dtype) for at, each in enumerate(values)}
    frame = pandas.DataFrame(values, range(len(index)), copy=type(values) is dict)
    frame.index, frame.columns = index, columns
    return _labelled(frame, *labels)


def _refill(value: Any, wanted: Any) -> None:
    value.__init__(wanted, copy=False)
    _labelled(value, *_labels(wanted))


def _series(values: Any, index: Any, name: Any, *labels: Any) -> Any:
    return _labelled(_pandas().Series(values, index, values.dtype, name), *labels)


def _index(values: Any, name: Any, frequency: str | None) -> Any:
    index = _pandas().Index(values, values.dtype, name=name, tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency else index


def _column_pieces(column: Any) -> Sequence[Any]:
    values = np.array(column.astype(object))
    values[np.asarray(column.isna())] = None
    try:
        is_named = _pandas().api.types.pandas_dtype(str(column.dtype)) == column.dtype
    except (TypeError, NotImplementedError):
        is_named = False
    return values, str(column.dtype) if is_named else column.dtype


_INDEX = Recipe(lambda each: (_values(each), each.name, getattr(each, "freqstr", None)), _index)
_COLUMN = Recipe(_column_pieces, lambda values, dtype: _pandas().array(values, dtype))
RECIPES = {
    "pandas.DataFrame": Recipe(_frame_pieces, _frame, _refill),
    "pandas.Series": Recipe(
        lambda each: (_values(each), each.index, each.name, *_labels(each)), _series, _refill
    ),
    **{f"pandas.{kind}Index": _INDEX for kind in ("", "Categorical", "Datetime", "Timedelta")},
    "pandas.RangeIndex": Recipe(
        operator.attrgetter("start", "stop", "step", "name"),
        lambda start, stop, step, name: _pandas().RangeIndex(start, stop, step, name=name),
    ),
    "pandas.MultiIndex": Recipe(
        lambda each: ([*each.levels], [*map(np.array, each.codes)], [*each.names]),
        lambda levels, codes, names: _pandas().MultiIndex(levels, codes, names=names),
    ),
    "pandas.Categorical": Recipe(
        lambda each: (np.array(each.codes), each.categories, each.ordered),
        lambda *pieces: _pandas().Categorical.from_codes(*pieces),
    ),
    **{
        f"pandas.{kind}Array": _COLUMN
        for kind in ("Integer", "Floating", "Boolean", "String", "ArrowString", "Datetime")
    },
    "pandas.IntervalIndex": Recipe(
        operator.attrgetter("left", "right", "closed", "name"),
        lambda *pieces: _pandas().IntervalIndex.from_arrays(*pieces),
    ),
    "pandas.NAType": Recipe(lambda _: (), lambda: _pandas().NA),
}
