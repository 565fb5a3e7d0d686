"""`save_every: auto`: how long to train between saves, by what they are seen to cost."""

SHARE = 0.01  # Of the time, that saving may take.
SHORTEST, LONGEST = 60.0, 600.0  # Seconds.


class Pacer:
    """A save costs the time until it has been written and uploaded, less the training done in it.

    That training is counted at the pace of the steps from before the save.
    """

    def __init__(self, now: float) -> None:
        self.cost = 0.0
        self._saved = self._kept = now  # The last save, and the last that was not interim.
        self._steps = 0
        self._quiet = now, 0  # The time and the count of steps, when the last save was over.
        self._step_time = 0.0
        self._busy_since: int | None = None  # The count as the save began, until it is over.
        self._blocked = 0.0

    def step(self) -> None:
        self._steps += 1

    def begin(self, now: float, is_interim: bool) -> None:
        if self._busy_since is None and self._steps > self._quiet[1]:
            self._step_time = (now - self._quiet[0]) / (self._steps - self._quiet[1])
        self._saved, self._busy_since = now, self._steps
        self._kept = self._kept if is_interim else now

    def go_on(self, now: float) -> None:
        """The save has let training go on."""
        self._blocked = now - self._saved

    def is_interim(self, now: float) -> bool:
        return now - self._kept < LONGEST

    def is_due(self, now: float, is_busy: bool, busy_until: float) -> bool:
        """`busy_until` is when the write or the upload was last at work."""
        if self._busy_since is not None and not is_busy:
            lost = now - self._saved - (self._steps - self._busy_since) * self._step_time
            # One long step, or an evaluation, may have outlasted the save.
            self.cost = max(min(lost, busy_until - self._saved), self._blocked)
            self._quiet, self._busy_since = (now, self._steps), None
        interval = LONGEST if is_busy else min(max(self.cost / SHARE, SHORTEST), LONGEST)
        return now - self._saved >= interval
