"""Values of the standard library, and PIL's images."""

import gc
import operator
import re
import sys
import threading
import typing
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from importlib import import_module
from multiprocessing.pool import ApplyResult
from types import MappingProxyType, ModuleType, NoneType, SimpleNamespace, UnionType
from typing import Any

import numpy as np

from runmgr.errors import Misfit
from runmgr.objects import names
from runmgr.objects.recipes.recipe import Recipe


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


def _error_pieces(error: Any) -> Sequence[Any]:
    """Not its traceback, which holds frames."""
    arguments = names.builtin_base(type(error)).__reduce__(error)[1]
    return names.class_name(type(error)), arguments, dict(vars(error))


def _error(name: str, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    if (kind := names.find_class(name, BaseException)) is None:
        raise Misfit(f"it is a {name}, a class that the program has not defined by now")
    error = names.builtin_base(kind).__new__(kind, *arguments)
    names.builtin_base(kind).__init__(error, *arguments)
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


def _outcome_pieces(outcome: Any) -> Sequence[Any] | None:
    return (outcome.successful(), outcome._value) if outcome.ready() else None


def _outcome(is_successful: bool, value: Any) -> Any:
    """What a pool's `apply_async` has returned, once its task is done."""
    outcome: Any = ApplyResult(SimpleNamespace(_cache={}), None, None)  # type: ignore[arg-type]
    outcome._set(0, (is_successful, value))
    return outcome


def _local(attributes: dict[str, Any]) -> threading.local:
    vars(local := threading.local()).update(attributes)
    return local


def _proxy_pieces(proxy: Any) -> Sequence[Any] | None:
    """That of a class is code."""
    return None if "__module__" in proxy else gc.get_referents(proxy)


def _module_pieces(module: ModuleType) -> Sequence[Any] | None:
    is_imported = sys.modules.get(name := vars(module).get("__name__", "")) is module
    return [name] if is_imported and name.partition(".")[0] not in sys.stdlib_module_names else None


def _module(name: str) -> ModuleType:
    if name not in sys.modules or not _module_pieces(sys.modules[name]):
        raise Misfit(f"it is the module {name}, which the program has not imported by now")
    return sys.modules[name]


def _hint_pieces(hint: Any) -> Sequence[Any]:
    """A type hint, such as a signature holds: its name in `typing`, or else what it subscripts."""
    if isinstance(hint, UnionType):
        origin, arguments = typing.Union, typing.get_args(hint)
    elif isinstance(reduced := hint.__reduce__(), str):
        return [reduced]
    else:
        origin, arguments = reduced[1]
    if type(arguments) is tuple:
        arguments = tuple(None if each is NoneType else each for each in arguments)
    return origin, arguments


def _hint(origin: Any, *arguments: Any) -> Any:
    found = origin if arguments else vars(typing)[origin]
    if not (isinstance(found, type) or type(found).__module__ == "typing"):
        raise ValueError(origin)
    return found[arguments[0]] if arguments else found


_HINTS = (
    *("typing._BaseGenericAlias", "typing._SpecialForm", "typing.Union"),
    *("types.GenericAlias", "types.UnionType"),
)
RECIPES = {
    **dict.fromkeys(_HINTS, Recipe(_hint_pieces, _hint, is_inherited=True)),
    "builtins.module": Recipe(_module_pieces, _module),
    "builtins.BaseException": Recipe(_error_pieces, _error, is_inherited=True),
    "concurrent.Future": Recipe(_future_pieces, _future),
    "multiprocessing.ApplyResult": Recipe(_outcome_pieces, _outcome, is_inherited=True),
    "_thread._local": Recipe(lambda local: [dict(vars(local))], _local),
    "builtins.ellipsis": Recipe(lambda _: (), lambda: ...),
    "builtins.object": Recipe(lambda _: (), object),
    "builtins.mappingproxy": Recipe(_proxy_pieces, MappingProxyType),
    "builtins.staticmethod": Recipe(lambda method: [method.__func__], staticmethod),
    "builtins.classmethod": Recipe(lambda method: [method.__func__], classmethod),
    "builtins.property": Recipe(operator.attrgetter("fget", "fset", "fdel"), property),
    "re.Pattern": Recipe(operator.attrgetter("pattern", "flags"), re.compile),
    "operator.itemgetter": Recipe(lambda getter: getter.__reduce__()[1], operator.itemgetter),
    **{
        f"builtins.{type(view(kind())).__name__}": Recipe(gc.get_referents, view)
        for kind in (dict, OrderedDict)
        for view in map(vars(kind).__getitem__, ("keys", "values", "items"))
    },
    "PIL.Image": Recipe(_image_pieces, _image),
}
