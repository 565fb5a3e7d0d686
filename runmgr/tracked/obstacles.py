"""Warning of what would stop a resume while the run still trains, and only if that is certain.

What no checkpoint can make may still come back, from code that a resume runs again: the top of an
epoch, or the code between two loops.
"""

from collections.abc import Iterable

from runmgr.objects import foresight
from runmgr.objects.baseline import label
from runmgr.objects.graph import Graph
from runmgr.objects.variables import is_manager, is_operand
from runmgr.tracked.kinds.base import STATEFUL
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.telling import Telling, shown
from runmgr.tracked.tracker import Tracker

_PUT_BACK = "unnamed/variables/", "unnamed/changes/"  # All else the code makes again.


class Obstacles:
    """They are known by their descriptions."""

    def __init__(self, tracker: Tracker, telling: Telling) -> None:
        self.doubtful: set[str] = set()  # Seen in an epoch. Its end will show if they outlast it.
        self._tracker, self._telling = tracker, telling
        self._settled: set[str] = set()
        self._earlier: set[str] = set()  # The code between two loops may have made these.
        self._loop, self._judged_loop, self._is_in_epoch = 0, 1, False

    def stand_at(self, loop: int, is_in_epoch: bool) -> None:
        """Before a capture: the outermost loop that is running, or 0."""
        self._loop, self._is_in_epoch = loop, is_in_epoch

    def judge(self, graph: Graph, lookup: Lookup, self_loading: Iterable[str]) -> None:
        if not self._loop:
            return
        changed = (each.value for each in lookup.search.changed.values())
        known = self._tracker.set_up.supplies | self._earlier
        loaders = [*self._tracker.of_kind(STATEFUL), *(label([name]) for name in self_loading)]
        found = {
            path: description
            for path, description in foresight.obstacles(graph, changed, known, lookup.baseline)
            if path.startswith(_PUT_BACK) and not (is_manager(path) or is_operand(path))
            if not any(f"{shown(path)}.".startswith(f"{name}.") for name in loaders)
        }
        if self._loop != self._judged_loop:
            self._judged_loop = self._loop
            self._earlier.update(found.values())
        elif self._is_in_epoch:
            self.doubtful |= set(found.values()) - self._settled
        else:
            for path, description in found.items():
                self._telling.of_obstacle(path, description)

    def settle(self) -> None:
        self._settled |= self.doubtful
        self.doubtful.clear()
