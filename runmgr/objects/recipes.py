"""Libraries' values that a public constructor makes again from plain pieces.

A checkpoint names a recipe of this table, and never a function. The pieces are stored like any
other value, so a piece that has no recipe is reported in the usual way.
"""

import gc
import operator
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from runmgr.errors import Misfit
from runmgr.objects import digests, names, services


class Recipe(NamedTuple):
    pieces: Callable[[Any], Sequence[Any] | None]  # None while it cannot be looked into.
    make: Callable[..., Any]
    is_refilled: bool = False  # Whether its `__init__` turns one such value into another.


# pandas.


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


# The rest.


def _image_pieces(image: Any) -> Sequence[Any]:
    data = np.frombuffer(image.tobytes(), np.uint8)
    colours = image.palette and (image.getpalette(None), image.palette.mode)
    return image.mode, image.size, data, colours, image.info


def _image(mode: str, size: tuple[int, int], data: Any, colours: Any, info: Any) -> Any:
    image = import_module("PIL.Image").frombytes(mode, size, data.tobytes())
    if colours:
        image.putpalette(*colours)
    image.info = info
    return image


def _builtin(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _error_pieces(error: Any) -> Sequence[Any]:
    """Not its traceback, which holds frames."""
    arguments = _builtin(type(error)).__reduce__(error)[1]
    return names.class_name(type(error)), arguments, dict(vars(error))


def _error(name: str, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    if (kind := names.find_class(name, BaseException)) is None:
        raise Misfit(f"it is a {name}, a class that the program has not defined by now")
    error = _builtin(kind).__new__(kind, *arguments)
    _builtin(kind).__init__(error, *arguments)
    vars(error).update(attributes)
    return error


def _future_pieces(future: Future[Any]) -> Sequence[Any] | None:
    if not future.done():
        return None
    error = None if future.cancelled() else future.exception()
    return future.cancelled(), error, None if future.cancelled() or error else future.result()


def _future(is_cancelled: bool, error: Any, result: Any) -> Future[Any]:
    future = Future[Any]()
    if is_cancelled:
        future.cancel()
    if future.set_running_or_notify_cancel():
        future.set_exception(error) if error else future.set_result(result)
    return future


_ERROR = "builtins.BaseException"
_RECIPES = {
    _ERROR: Recipe(_error_pieces, _error),
    "concurrent.Future": Recipe(_future_pieces, _future),
    "builtins.object": Recipe(lambda _: (), object),
    "re.Pattern": Recipe(operator.attrgetter("pattern", "flags"), re.compile),
    "operator.itemgetter": Recipe(lambda getter: getter.__reduce__()[1], operator.itemgetter),
    **{
        f"builtins.{type(view(kind())).__name__}": Recipe(gc.get_referents, view)
        for kind in (dict, OrderedDict)
        for view in map(vars(kind).__getitem__, ("keys", "values", "items"))
    },
    "PIL.Image": Recipe(_image_pieces, _image),
    "pandas.DataFrame": Recipe(_frame_pieces, _frame, is_refilled=True),
    "pandas.Series": Recipe(
        lambda each: (_values(each), each.index, each.name, *_labels(each)), _series, True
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
}


@services.per_class
def name_of(kind: type) -> str | None:
    """Other than an exception, a subclass has none, as it may hold more."""
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    return _ERROR if issubclass(kind, BaseException) else name if name in _RECIPES else None


def is_refilled(kind: type) -> bool:
    return bool((name := name_of(kind)) and _RECIPES[name].is_refilled)


def of(value: Any) -> list[Any]:
    """The name of its recipe and its pieces. Empty if it has none."""
    pieces = _RECIPES[name].pieces(value) if (name := name_of(type(value))) else None
    return [] if pieces is None else [name, *pieces]


def made(name: str, *pieces: Any) -> Any:
    return _RECIPES[name].make(*pieces)


def refill(value: Any, recipe: list[Any]) -> None:
    """It may have its values by now, from an array whose memory it shares. Then it keeps that."""
    wanted = made(*recipe)
    if (digest := digests.of_pickle(of(wanted))) is None or digest != digests.of_pickle(of(value)):
        value.__init__(wanted, copy=False)
        _labelled(value, *_labels(wanted))
