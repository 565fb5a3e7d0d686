"""Libraries' values that a public constructor makes again from plain pieces.

A checkpoint names a recipe of this table, and never a function. The pieces are stored like any
other value, so a piece that has no recipe is reported in the usual way.
"""

from contextlib import suppress
from typing import Any

from runmgr.errors import Misfit
from runmgr.objects import digests, services
from runmgr.objects.recipes import for_arrow, for_pandas, for_python, for_scipy

# By package and class.
_RECIPES = for_python.RECIPES | for_pandas.RECIPES | for_arrow.RECIPES | for_scipy.RECIPES


@services.per_class
def name_of(kind: type) -> str | None:
    own, *bases = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    inherited = (name for name in bases if name in _RECIPES and _RECIPES[name].is_inherited)
    return own if own in _RECIPES else next(inherited, None)


def is_refilled(kind: type) -> bool:
    return bool((name := name_of(kind)) and _RECIPES[name].refill)


def of(value: Any) -> list[Any]:
    """The name of its recipe and its pieces. Empty if it has none."""
    with suppress(Exception):  # A library may raise anything. The value is then reported.
        pieces = _RECIPES[name].pieces(value) if (name := name_of(type(value))) else None
        return [] if pieces is None else [name, *pieces]
    return []


def made(name: str, *pieces: Any) -> Any:
    try:
        return _RECIPES[name].make(*pieces)
    except Misfit:
        raise
    except Exception as error:
        raise Misfit(f"it is a {name}, which cannot be made again ({error})") from None


def refill(value: Any, recipe: list[Any]) -> None:
    """It may have its values by now, from an array whose memory it shares. Then it keeps that."""
    if not recipe:
        raise Misfit("its library could not take it apart")
    wanted, put = made(*recipe), _RECIPES[recipe[0]].refill
    digest = digests.of_pickle(of(wanted))
    if put and (digest is None or digest != digests.of_pickle(of(value))):
        put(value, wanted)
