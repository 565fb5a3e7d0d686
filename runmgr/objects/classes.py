"""Classes that a name does not identify: those that a function, a loop or `type(...)` has made.

Many may have one name, and each has its own closures and attributes. So such a class is a value
like any other: one of the baseline is stored as its path, and a new one by its parts.
"""

import enum
from types import MemberDescriptorType
from typing import Any

from runmgr.errors import Misfit
from runmgr.objects import authors, names, parts

# A metaclass makes these for each class: Python's, ABCMeta, and that of `autograd.Function`.
_ITS_OWN = "__dict__", "__weakref__", "_abc_impl", "__abstractmethods__", "_backward_cls"


def has_parts(kind: type) -> bool:
    """Enums and namedtuples go by their names, since the decoder makes their values."""
    is_decoded = issubclass(kind, enum.Enum | tuple)
    return authors.is_looked_into(kind) and not is_decoded


def pieces(kind: type) -> list[Any]:
    """Its metaclass and bases, and the likes of `__slots__`. Nothing if its name leads to it."""
    if names.is_found(kind):
        return [[], {}]
    special = {k: v for k, v in vars(kind).items() if k.startswith("__") and parts.is_constant(v)}
    return [_above(kind), special]


def attributes(kind: type) -> dict[str, Any]:
    return _without_its_own(
        {k: v for k, v in parts.own_attributes(kind).items() if k != "__bases__"}
    )


def _without_its_own(found: Any) -> dict[str, Any]:
    pairs = ((name, item) for name, item in found.items() if name not in _ITS_OWN)
    return {name: item for name, item in pairs if type(item) is not MemberDescriptorType}


def is_built_on(kind: type, above: list[Any]) -> bool:
    """Only the bare names count, so that a base may move to another module."""
    return list(map(_bare, above)) == list(map(_bare, _above(kind)))


def _above(kind: type) -> list[Any]:
    return [names.class_name(e) if names.is_found(e) else e for e in (type(kind), *kind.__bases__)]


def _bare(base: Any) -> Any:
    return base.partition(":")[2] if type(base) is str else base


def made(name: str, like: type | None, above: list[Any], special: Any) -> type:
    """It has no parts yet. What only Python and libraries read, it takes from one `like` it."""
    kinds = [names.find_class(each) if type(each) is str else each for each in above]
    if None in kinds or not issubclass(kinds[0], type):
        raise Misfit(f"it is the class {name}, whose base the program has not defined by now")
    qualified = name.partition(":")[2]
    others = vars(like).keys() - parts.attributes(like).keys() if like else ()
    space = _without_its_own({key: vars(like)[key] for key in others})
    space |= special | {"__qualname__": qualified}
    try:
        return kinds[0](qualified.rpartition(".")[2], tuple(kinds[1:]), space)
    except Exception as error:  # A metaclass may raise anything.
        raise Misfit(f"it is the class {name}, which cannot be made again ({error})") from None
