"""A small digest of all that some variables lead to, made without calling the user's code.

Each value splits its weight equally among what it holds, and the heaviest value is visited first.
So when time runs out, what is skipped lies deep inside a large container, and the small variables
beside it have been seen.
"""

import gc
import heapq
import itertools
import time
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from runmgr.resume.checks import frames
from runmgr.resume.checks.looks import SCALARS, Look, Seen, Sort, named, way_to_look_at
from runmgr.resume.checks.samples import hashed
from runmgr.usercode import is_users_file

DATA = "data"  # The name of the loader in `run.steps`, as if it were a variable.
DATA_PLACE = "run.steps"
DEEPEST = 10
FEWEST_VALUES = 200  # Visited even if time has run out.
_MOST_VALUES = 4000
SECONDS = 0.005


@dataclass(eq=False)
class Root:
    """A variable."""

    key: str  # The same in every attempt.
    name: str
    place: str  # Its file and function, for messages.
    value: Any
    is_used_elsewhere: bool = False  # By a function other than those that are running.


class Leaf(NamedTuple):
    """One value that a variable leads to."""

    root: Root
    path: tuple[Any, ...]  # Attributes, as `.name`, and keys, each in a tuple of its own.
    owner: Any
    value: Any
    sort: Sort
    digest: int


class Walk:
    """One walk through the variables. It yields their leaves, by key."""

    def __init__(
        self,
        tracked: Mapping[int, str],
        skipped: set[int],
        shared: Callable[[types.FunctionType, str, bool], Root | bool],
    ) -> None:
        """`tracked` and `skipped` hold the ids of objects.

        `shared` looks up a global or a closure cell of a function. It returns the variable to
        visit, True if the cell belongs to the function alone, or False to skip it.
        """
        self.leaves: dict[str, Leaf] = {}
        self._tracked = tracked
        self._skipped = skipped
        self._shared = shared
        self._pending: list[tuple[Any, ...]] = []  # A heap.
        self._order = itertools.count()
        self._roots: set[str] = set()
        self._seen: set[tuple[int, int]] = set()
        self._ways: dict[int, Look] = {}  # By id of class.

    def add(self, root: Root, is_tracked: bool = False) -> None:
        """Add a variable. In a tracked object, only what a checkpoint may miss is visited."""
        if root.key not in self._roots:
            self._roots.add(root.key)
            self._push(1, root, root.key, (), None, root.value, is_tracked)

    def _push(self, rarity: int, *rest: Any) -> None:
        """`rarity` is the inverse of the value's weight."""
        heapq.heappush(self._pending, (rarity, next(self._order), *rest))

    def run(self, seconds: float = SECONDS, deepest: int = DEEPEST) -> dict[str, Leaf]:
        deadline = time.thread_time() + seconds
        for count in range(round(_MOST_VALUES * seconds / SECONDS)):
            if not self._pending or (count > FEWEST_VALUES and time.thread_time() > deadline):
                break
            rarity, _, root, key, path, owner, value, is_tracked = heapq.heappop(self._pending)
            try:
                seen = self._look(value, is_tracked, is_root=not path)
                if seen is None:
                    continue
                self.leaves[key] = Leaf(root, path, owner, value, seen[0], seen[1])
                visit = id(value), id(root)  # Once for each variable, as any may be the one used.
                if seen[0] is Sort.SHARED and root.key != (own := _shared_key(value)):
                    name = value.__name__
                    self.add(Root(own, name, getattr(value, "__module__", name), value, True))
                    continue
                if seen[2] and len(path) < deepest and visit not in self._seen:
                    self._seen.add(visit)
                    rarity *= len(children := list(seen[2]))
                    for part, item in children:
                        item_key, item_path = f"{key}\0{part}", (*path, part)
                        self._push(rarity, root, item_key, item_path, value, item, is_tracked)
            except Exception:  # A check must not fail on an object that it does not understand.
                continue
        self._pending.clear()
        self._ways.clear()  # Otherwise a reference cycle would keep the user's values alive.
        return self.leaves

    def _look(self, value: Any, is_tracked: bool, is_root: bool) -> Seen:
        kind = type(value)
        if kind in SCALARS:
            return Sort.NUMBER, hashed(repr(value)), ()
        if id(value) in self._tracked and not (is_tracked and is_root):
            return Sort.TRACKED, hashed(self._tracked[id(value)]), ()
        if id(value) in self._skipped:
            return None
        if id(kind) not in self._ways:
            self._ways[id(kind)] = (
                self._function if kind is types.FunctionType else way_to_look_at(kind)
            )
        return self._ways[id(kind)](value, is_tracked)

    def _function(self, function: types.FunctionType, is_tracked: bool) -> Seen:
        code = function.__code__
        digest = hashed(code.co_qualname)
        if not is_users_file(code.co_filename):
            return Sort.CODE, digest, ()
        if code.co_name == "<lambda>":  # Its name does not tell it from another.
            numbers = [each for each in code.co_consts if type(each) in SCALARS]
            digest ^= hashed(code.co_code) ^ hashed(repr((numbers, code.co_names)))
        own = vars(function) | (function.__kwdefaults__ or {})
        own |= {"defaults": function.__defaults__} if function.__defaults__ else {}
        names = [(name, False) for name in frames.globals_read_by(code)]
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, is_cell in [*names, *((name, True) for name in cells)]:
            found = self._shared(function, name, is_cell)
            if isinstance(found, Root):
                self.add(found)
            elif found and gc.get_referents(cells[name]):
                own[name] = cells[name].cell_contents
        return Sort.CODE, digest, named(own)


def _shared_key(value: Any) -> str:
    is_class = isinstance(value, type)
    return f"class {value.__module__}.{value.__qualname__}" if is_class else value.__name__
