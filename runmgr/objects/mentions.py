"""What the user's source passes around by name, such as the function in `act = torch.cat`.

Training can only have stored a library's function if some code has used it as a value. What the
source merely calls is not among these, so a checkpoint cannot name that.
"""

import ast
import builtins
import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from runmgr import patching
from runmgr.objects import authors


def values() -> Iterator[Any]:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            for first, *rest in _dotted_names(module):
                found = vars(module).get(first, vars(builtins).get(first))
                for name in rest:
                    found = vars(found).get(name) if issubclass(type(found), ModuleType) else None
                yield patching.without_wrappers(found)


@functools.cache
def _dotted_names(module: ModuleType) -> list[list[str]]:
    if not authors.is_users(module):
        return []
    nodes = []
    with suppress(OSError, TypeError, SyntaxError):  # It has no source, or that is being edited.
        nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    used = {e.func for e in nodes if isinstance(e, ast.Call)}
    used |= {e.value for e in nodes if isinstance(e, ast.Attribute)}
    variables = {e.arg for e in nodes if isinstance(e, ast.arg)}
    variables |= {e.id for e in nodes if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)}
    texts = {
        ast.unparse(e) for e in nodes if isinstance(e, ast.Name | ast.Attribute) and e not in used
    }
    return [each.split(".") for each in texts - variables]
