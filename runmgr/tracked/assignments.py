"""What the user's code assigns in libraries, as in `F.dropout = mine`.

Libraries change their own globals all the time, and those belong to one process. So a library is
not looked into, but for the places that the user's code names on the left of an `=`, or in a
`setattr`.
"""

import dis
import functools
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from runmgr.objects import authors, frames, instances, services
from runmgr.objects.switches import Assigned
from runmgr.tracked.imports import Code

Chain = tuple[str, ...]  # A variable or an import, and then attributes.
_LOCAL, _IMPORT = "local ", "import "  # How its first name begins, unless that is a global's.
_ATTRIBUTES, _ITEMS = ("STORE_ATTR", "DELETE_ATTR"), ("STORE_SUBSCR", "DELETE_SUBSCR")
_CALLS = ("setattr",), ("delattr",)
_WRITING = frozenset(dis.opmap[name] for name in (*_ATTRIBUTES, *_ITEMS))


class _Reading(NamedTuple):
    """What one function's bytecode says."""

    targets: list[tuple[Chain, str, bool]]  # An owner, a key, and whether that is an item's.
    aliases: list[tuple[str, Chain]]  # What its local variables are given.


@functools.lru_cache(4096)
def _read(code: CodeType) -> _Reading:
    skipped = "EXTENDED_ARG", "PUSH_NULL"
    steps = [step for step in dis.get_instructions(code) if step.opname not in skipped]
    found, chain, before, imported = _Reading([], []), Chain(), Chain(), ("", False)
    for earlier, step, following in zip(steps, steps[1:], steps[2:], strict=False):
        name, value = step.opname, step.argval
        if name == "LOAD_ATTR" and chain:
            chain += (value,)
            continue
        if chain and name in _ATTRIBUTES:
            found.targets.append((chain, value, False))
        elif chain and (name, following.opname) == ("COPY", "LOAD_ATTR"):  # As `+=` begins.
            found.targets.append((chain, following.argval, False))
        elif chain and name == "LOAD_CONST" and type(value) is str:
            if following.opname in _ITEMS or before in _CALLS:
                found.targets.append((chain, value, following.opname in _ITEMS))
        elif chain and name.startswith(("STORE_FAST", "STORE_DEREF")):
            found.aliases.append((_LOCAL + (value[0] if type(value) is tuple else value), chain))
        before, chain = chain, ()
        if name == "IMPORT_NAME":
            imported = _IMPORT + value, bool(earlier.argval)
            chain = (imported[0].partition(".")[0],)
        elif name == "IMPORT_FROM":  # Also the last step of `import a.b as c`.
            chain = (imported[0], value) if imported[1] else imported[:1]
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            chain = (value,)
        elif "LOAD" in name and any(frames.accesses(step)):
            chain = (_LOCAL + (value[-1] if type(value) is tuple else value),)
    return found


def _may_assign(code: CodeType) -> bool:
    has_call = any(call in code.co_names for (call,) in _CALLS)
    return has_call or not _WRITING.isdisjoint(code.co_code[::2])


def _spelt_out(chain: Chain, aliases: Mapping[str, set[Chain]], hops: int = 3) -> list[Chain]:
    """Each way to write it without a local variable. `node = node.next` would give endless ones."""
    if not chain[0].startswith(_LOCAL):
        return [chain]
    starts = sorted(aliases.get(chain[0], ())) if hops else []
    return [each for start in starts for each in _spelt_out(start + chain[1:], aliases, hops - 1)]


def _is_service(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return value is sys or services.is_listed(instances.own_dict(value).get("__name__", ""))
    return services.is_service(value if issubclass(type(value), type) else type(value))


def _owner(chain: Chain, space: dict[str, Any]) -> Any:
    """None unless it leads from a library's module or class to something that holds state."""
    module = chain[0].removeprefix(_IMPORT)
    found = space.get(module) if module == chain[0] else sys.modules.get(module)
    is_library = issubclass(type(found), ModuleType | type) and not authors.is_users(found)
    if not (is_library or found is os.environ):
        return None
    for name in chain[1:]:
        found = None if _is_service(found) else inspect.getattr_static(found, name, None)
    return None if _is_service(found) and found is not os.environ else found


def roots(codes: Sequence[Code]) -> Iterator[tuple[str, Assigned]]:
    scopes = defaultdict[CodeType, list[CodeType]](list)  # Whose variables each may use.
    for code, _ in codes:
        for inner in (code, *(each for each in frames.nested(code) if each.co_freevars)):
            scopes[inner].append(code)
    for code, space in (each for each in codes if _may_assign(each[0])):
        aliases = defaultdict[str, set[Chain]](set)
        for name, chain in (each for scope in scopes[code] for each in _read(scope).aliases):
            aliases[name].add(chain)
        for written, key, is_item in _read(code).targets:
            for chain in _spelt_out(written, aliases):
                owner = _owner(chain, space)
                has_items = issubclass(type(owner), dict) or owner is os.environ
                if has_items if is_item else owner is not None:
                    name = f"{key} in {space.get('__name__')}:{'.'.join(chain)}"
                    yield name.replace(_IMPORT, ""), Assigned(owner, key, is_item)
