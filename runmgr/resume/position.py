"""Where in the user's loops a run is. Stored in every checkpoint, for each rank."""

from dataclasses import dataclass, field
from typing import Any

from runmgr.data.passes import Pass


@dataclass
class Position:
    step: int = 0
    epoch: int = 0  # Completed.
    last_epoch: int = 0  # That of the latest step.
    passes: int = 0  # Begun.
    finished: bool = False

    loop: int = 0  # Outermost loops begun.
    limit: int | None = None  # The latest one's `n` or `until`.
    closed: bool = False  # Whether it has ended,
    saves: int = 0  # and how often `run.save` was called since.
    opening_saves: int = 0  # How often it was called before the first loop.
    inner: int = 0  # `steps` loops begun in this epoch.
    current: Pass | None = None

    # The seed and number of ranks that the global generators were last seeded for.
    seeded_for: tuple[int, int] | None = None
    # Random state at the start of each stretch of code that a resume runs again.
    marks: dict[str, Any] = field(default_factory=dict)
    # For data with a state of its own, by the number of its loop within the epoch.
    streams: dict[int, dict[str, Any]] = field(default_factory=dict)

    def state(self) -> dict[str, Any]:
        return vars(self) | {"current": self.current and dict(vars(self.current))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Position":
        current = state.pop("current", None)
        return cls(**state, current=current and Pass(**current))

    def forget(self, generators: list[str]) -> None:
        for name in generators:
            for mark in self.marks.values():
                mark["generators"].pop(name, None)
            if self.current:
                self.current.opening.pop(name, None)

    def end_epoch(self) -> None:
        self.last_epoch = self.epoch
        self.epoch += 1
        self.inner, self.current = 0, None
