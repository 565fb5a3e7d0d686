"""The check on steps that are trained twice: they must log what they logged before."""

import collections
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from runmgr.config.hparams import same

MOST_ROWS = 1000
# A metric with such a word in its name is a measurement, which no two attempts share.
_MEASUREMENTS = frozenset(
    "time times timer timing timings runtime walltime clock elapsed duration latency dt s ms sec "  # noqa: SIM905
    "secs second seconds minutes hours eta throughput speed fps sps wps ips tps mfu flops tflops "
    "mem memory ram vram rss util utilization".split()
)


def is_measurement(name: str) -> bool:
    return not _MEASUREMENTS.isdisjoint(map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", name)))


class Mismatch(NamedTuple):
    """One value that was logged twice, differently."""

    name: str
    step: int
    was: float
    now: float

    def is_within(self, tolerance: float) -> bool:
        return math.isclose(self.was, self.now, rel_tol=tolerance, abs_tol=tolerance * 1e-3)


class Repeats:
    """The metrics that a resume has cut away, until they have been logged again."""

    def __init__(self, rows: Iterable[dict[str, Any]], is_clock: Callable[[str], bool]) -> None:
        self._is_clock = is_clock
        self._values: dict[tuple[int, str], collections.deque[float]] = {}
        self._clocks: set[str] = set()
        self._last_step = -1
        self.mismatches: list[Mismatch] = []
        for row in rows:
            self._last_step = step = row.pop("step")
            for name, value in row.items():
                self._values.setdefault((step, name), collections.deque()).append(value)

    def is_waiting(self, step: int) -> bool:
        return step <= self._last_step

    def compare(self, step: int, values: Mapping[str, float]) -> None:
        for name, now in values.items():
            before = self._values.get((step, name))
            if before and not same(was := before.popleft(), now) and name not in self._clocks:
                if self._is_clock(name):
                    self._clocks.add(name)
                else:
                    self.mismatches.append(Mismatch(name, step, was, now))

    def first_mismatches(self) -> list[Mismatch]:
        """The mismatches of the first step that has any.

        Comparing ends: later ones follow from them.
        """
        found, self.mismatches = self.mismatches, []
        self._last_step = -1
        return [each for each in found if each.step == found[0].step]
