"""What the user's code assigns in libraries, as in `F.dropout = mine`.

Libraries change their own globals all the time, and those belong to one process. So a library is
not looked into, but for the places that the user's code names on the left of an `=`.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

from runmgr.objects import parts, services
from runmgr.objects.switches import Assigned
from runmgr.tracked.imports import Code

Target = tuple[tuple[str, ...], str, bool]  # Its owner's names, its key, and if it is an item.
_ATTRIBUTES, _ITEMS = ("STORE_ATTR", "DELETE_ATTR"), ("STORE_SUBSCR", "DELETE_SUBSCR")
_WRITING = frozenset(dis.opmap[name] for name in (*_ATTRIBUTES, *_ITEMS))


@functools.lru_cache(4096)
def _targets(code: CodeType) -> list[Target]:
    if _WRITING.isdisjoint(code.co_code[::2]):
        return []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found, names = list[Target](), tuple[str, ...]()
    for step, following in itertools.pairwise(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names = (step.argval,)
        elif names and step.opname == "LOAD_ATTR":
            names += (step.argval,)
        elif names:
            if step.opname in _ATTRIBUTES:
                found.append((names, step.argval, False))
            elif (step.opname, following.opname) == ("COPY", "LOAD_ATTR"):  # As `+=` begins.
                found.append((names, following.argval, False))
            elif step.opname == "LOAD_CONST" and following.opname in _ITEMS:
                found += [(names, step.argval, True)] * (type(step.argval) is str)
            names = ()
    return found


def _is_service(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return value is sys or services.is_listed(parts.own_dict(value).get("__name__", ""))
    return services.is_service(value if issubclass(type(value), type) else type(value))


def _owner(names: tuple[str, ...], space: dict[str, Any]) -> Any:
    """None unless these lead from a library's module or class to something that holds state."""
    found = space.get(names[0])
    if not issubclass(type(found), ModuleType | type) or parts.is_users(found):
        return None
    for name in names[1:]:
        found = None if _is_service(found) else inspect.getattr_static(found, name, None)
    return None if _is_service(found) else found


def roots(codes: Iterable[Code]) -> Iterator[tuple[str, Assigned]]:
    for code, space in codes:
        for names, key, is_item in _targets(code):
            owner = _owner(names, space)
            if issubclass(type(owner), dict) if is_item else owner is not None:
                name = f"{key} in {space.get('__name__')}:{'.'.join(names)}"
                yield name, Assigned(owner, key, is_item)
