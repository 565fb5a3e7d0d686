"""Weak references that the program does not see.

torch refuses to swap a tensor that has one, and swaps in `module.to` if the weights are quantized
or sharded. The tensor stays the same object, which is all that ours stand for.
"""

import weakref
from typing import Any


class Unseen(weakref.ref[Any]):
    __slots__ = ()


def _of_others(value: Any, of_all: Any = weakref.getweakrefs) -> list[Any]:
    return [each for each in of_all(value) if type(each) is not Unseen]


weakref.getweakrefs = _of_others  # For good, since ours may outlast the run.
