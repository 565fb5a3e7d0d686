"""Limits that count from where the run is, as in `run.steps(data, until=run.step + 100)`.

A replay computes such a limit from the checkpoint's step, and so gets a later one than before. The
same holds for one that is computed from anything else that training changes.
"""

from typing import Any

from runmgr.ranks.lead import Role
from runmgr.resume.start import Start


class Limits:
    """The limits of the current outer and inner loop, and how far away each was at its start."""

    def __init__(self, start: Start, role: Role) -> None:
        self.was_count_read = False  # Whether the code has asked for `run.step` or `run.epoch`.
        self._start = start
        self._role = role
        self._spans: list[tuple[int, int] | None] = start.records.get("limits", [None, None])
        self.accumulate: int | None = start.records.get("accumulate")  # Of the last `steps`.

    def note(self, is_inner: bool, limit: int | None, count: int) -> int | None:
        self._spans[is_inner] = None if limit is None else (limit, limit - count)
        return limit

    def as_before(self, is_inner: bool, limit: int | None, count: int, is_late: bool) -> int | None:
        """The limit for the loop that the checkpoint lies in: the old one, if it is relative.

        A finished run, or one with changed hyperparameters, takes the new limit. `is_late`: the
        code has computed it after training began.
        """
        span, start = self._spans[is_inner], self._start
        if span and limit == span[0]:
            return limit
        is_relative = span and self.was_count_read and limit == count + span[1]
        is_kept = is_relative or (is_late and start.goes_on_alike)
        if span and is_kept and not (start.changes or start.was_finished):
            self._role.say(
                f"the loop keeps its limit of {span[0]}, although the code now gives it {limit}. "
                "To change it, change a hyperparameter"
            )
            return span[0]
        return self.note(is_inner, limit, count)

    def keep_accumulate(self, given: int | None) -> int | None:
        """For the interrupted loop, as the code above it has seen other state than it first did."""
        if not (given and self.accumulate) or given == self.accumulate:
            return given
        self._role.say(f"the loop goes on with accumulate={self.accumulate}, as it began")
        return self.accumulate

    def to_records(self) -> dict[str, Any]:
        return {"limits": list(self._spans), "accumulate": self.accumulate}
