"""Classes and functions by name. Nothing is imported to find one."""

import sys
import types
from collections.abc import Iterator
from typing import Any

import xxhash

_NAMED = type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType


def class_name(kind: Any) -> str:
    """Or a function's. One such as `str.strip` has its module only through its class."""
    owner = kind.__objclass__ if type(kind) is types.MethodDescriptorType else kind
    return f"{owner.__module__}:{kind.__qualname__}"


def is_named_code(value: Any) -> bool:
    return issubclass(type(value), _NAMED)


def description(value: Any) -> str:
    """A text by which the next attempt can recognise this code or resource."""
    if isinstance(value, types.MethodType):
        value = value.__func__
    if isinstance(value, types.FunctionType) and by_name(class_name(value)) is not value:
        return f"code {value.__module__}:{value.__code__.co_qualname}"  # A wrapper's true name.
    if is_named_code(value):
        return f"code {class_name(value)}"
    return class_name(type(value))


def by_name(name: str) -> Any:
    """Look up `module:name`, without importing anything. None if it is not there."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found.__func__ if type(found) is staticmethod else found


def is_found(kind: type) -> bool:
    """Whether its name leads to it."""
    return by_name(class_name(kind)) is kind


def builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ in ("builtins", "types"))


def descendants(base: type) -> Iterator[type]:
    kind: type
    pending, seen = [base], {id(base)}
    while pending:
        for kind in reversed(type.__subclasses__(pending.pop())):
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
                yield kind


def find_class(name: str, base: type = object) -> Any:
    """A class that the program has defined; the latest, if a function has defined it many times."""
    if isinstance(found := by_name(name), type):
        return found if issubclass(found, base) else None
    qualified = name.partition(":")[2]
    kinds = (kind for kind in descendants(base) if kind.__qualname__ == qualified)
    return next((kind for kind in kinds if class_name(kind) == name), None)


def signature(code: types.CodeType) -> int:
    """Tells one `lambda` of a function from another. It does not depend on their lines."""
    plain = [each for each in code.co_consts if type(each) not in (types.CodeType, frozenset)]
    return xxhash.xxh3_64_intdigest(code.co_code + ascii((code.co_names, plain)).encode())
