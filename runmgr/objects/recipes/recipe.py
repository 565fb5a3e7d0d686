"""How to take a value apart, and make it again with a public constructor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    pieces: Callable[[Any], Sequence[Any] | None]  # None while it cannot be looked into.
    make: Callable[..., Any]
    refill: Callable[[Any, Any], None] | None = None  # Makes the first like the second, in place.
    is_inherited: bool = False  # As a rule it is not, since a subclass may hold more.
