"""Whether a function, a class or a module is the user's own, or a library's."""

import inspect
import sys
import types
from typing import Any

import torch

from runmgr.objects import names, services
from runmgr.usercode import is_users_file


def is_users(code: Any) -> bool:
    """Whether a function, a class or a module is the user's own."""
    if isinstance(code, types.FunctionType):
        return is_users_file(code.__code__.co_filename)
    module = sys.modules.get(code.__module__) if isinstance(code, type) else code
    if module is None or vars(module).get("__name__") == "__main__":
        return True
    if type(module) is types.ModuleType and not (module.__spec__ or "." in module.__name__):
        return is_users_file(vars(module).get("__file__") or "")  # Such as a config, from `exec`.
    # A folder without `__init__.py` has no file.
    folders = vars(module).get("__path__", ()) if type(module) is types.ModuleType else ()
    return is_users_file(vars(module).get("__file__") or next(iter(folders), "<frozen>"))


def is_looked_into(code: Any) -> bool:
    """Of a library's classes, only one that it makes for a single layer, as `parametrize` does."""
    if is_users(code):
        return True
    is_layer = issubclass(type(code), type) and issubclass(code, torch.nn.Module)
    return (
        is_layer
        and "<locals>" not in code.__qualname__
        and not (names.is_found(code) or services.is_service(code))
    )


def is_users_callable(value: Any) -> bool:
    """Such as their own wrapper of `optimizer.step`, where libraries put theirs too."""
    function = value.__func__ if type(value) is types.MethodType else value
    return is_users(function) if type(function) is types.FunctionType else callable(value)


def wraps_users(function: Any) -> bool:
    """If so, the user's code takes it for its own, as in `evaluate.calls += 1`."""
    return type(inner := inspect.unwrap(function)) is types.FunctionType and is_users(inner)
