"""Where in the user's loops a run is, and the record of it that every checkpoint holds."""

from dataclasses import dataclass
from typing import Any

from runmgr.data.passes import Pass

# The record's keys, and the attributes that they are read into.
_KEYS = {
    "step": "step",
    "epoch": "epoch",
    "last_epoch": "epoch_of_step",
    "passes": "passes",
    "finished": "is_finished",
    "loop": "loop",
    "limit": "limit",
    "closed": "has_loop_ended",
    "saves": "saves_after_loop",
    "opening_saves": "saves_before_loops",
    "inner": "inner",
    "seeded_for": "seeded_for",
}
_PASS_KEYS = ("number", "seed", "workers", "batches", "samples", "opening")


@dataclass
class Position:
    """The counts that tell one moment of the user's loops from any other. `Replay` writes them."""

    step: int = 0
    epoch: int = 0  # Epochs completed.
    epoch_of_step: int = 0
    passes: int = 0  # Passes begun.
    is_finished: bool = False  # By `run.finish`.

    loop: int = 0  # Outermost loops begun.
    limit: int | None = None  # The `n` or `until` of the latest of those loops.
    has_loop_ended: bool = False
    saves_after_loop: int = 0
    saves_before_loops: int = 0
    inner: int = 0  # `steps` loops begun in this epoch.
    current: Pass | None = None

    # The seed and number of ranks that training has had.
    seeded_for: tuple[int, int] | None = None

    def to_record(self) -> dict[str, Any]:
        record = {key: getattr(self, attribute) for key, attribute in _KEYS.items()}
        current = self.current and {key: getattr(self.current, key) for key in _PASS_KEYS}
        return record | {"current": current}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Position":
        """An import records only the counts."""
        position = cls(**{_KEYS[key]: record[key] for key in _KEYS.keys() & record.keys()})
        if current := record.get("current"):
            position.current = Pass(**{key: current[key] for key in _PASS_KEYS if key in current})
        return position
