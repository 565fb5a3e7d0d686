"""SciPy's frozen distributions, and the parts of scikit-learn's models that are written in C."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from runmgr.objects import names
from runmgr.objects.recipes.recipe import Recipe

# Their constructors only take numbers.
_COMPILED = "Tree", "BinaryTree64", "BinaryTree32", "DistanceMetric", "CyLossFunction"


def _compiled_pieces(value: Any) -> Sequence[Any]:
    make, arguments, *state = value.__reduce__()
    return names.class_name(type(value)), arguments if make is type(value) else None, state


def _compiled(name: str, arguments: Any, state: list[Any]) -> Any:
    kind = names.by_name(name)
    if not (name.startswith("sklearn.") and any(e.__name__ in _COMPILED for e in kind.__mro__)):
        raise ValueError(name)
    made = kind.__new__(kind) if arguments is None else kind(*arguments)
    for each in state:
        made.__setstate__(each)
    return made


def _frozen_pieces(frozen: Any) -> Sequence[Any] | None:
    """Only for SciPy's own families."""
    family = getattr(import_module("scipy.stats"), frozen.dist.name, None)
    is_own = type(family) is type(frozen.dist)
    return (frozen.dist.name, frozen.args, frozen.kwds, frozen.random_state) if is_own else None


def _frozen(name: str, arguments: Any, options: Any, generator: Any) -> Any:
    frozen = getattr(import_module("scipy.stats"), name).freeze(*arguments, **options)
    frozen.random_state = generator
    return frozen


RECIPES = {
    f"sklearn.{name}": Recipe(_compiled_pieces, _compiled, is_inherited=True) for name in _COMPILED
} | {"scipy.rv_frozen": Recipe(_frozen_pieces, _frozen, is_inherited=True)}
