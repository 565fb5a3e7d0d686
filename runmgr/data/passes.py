"""How a pass over the data was begun, and how far it has got."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class Pass:
    """A pass over the data that has begun."""

    number: int
    seed: int
    workers: int
    batches: int = 0
    samples: int = 0
    index_sum: int | None = None  # The sum of those samples' indices, to notice a changed order.
    pieces: int = 0  # How many chunks of batches have been drawn from the sampler.
    # The state of the tracked objects that decide the order, as the pass began, by name.
    opening: dict[str, Any] = field(default_factory=dict)


@dataclass
class Plan:
    """How a pass was begun, so that a resume begins it alike and can check that it has."""

    number: int = -1
    is_old: bool = False  # From a checkpoint of format 1, whose order holds until its end.
    epochs: dict[str, int | None] = field(default_factory=dict)  # The user's epoch for each part.
    seeded: list[str] = field(default_factory=list)  # Parts that the user's call has just seeded.
    stages: dict[str, int] = field(default_factory=dict)  # The epochs of a webdataset's stages.
    # By generator: for each rank, the lowest rank that is to draw the same numbers from it.
    groups: dict[str, list[int]] = field(default_factory=dict)
    iteration: int | None = None  # A prepared loader's own count of its passes.
    batch_size: int | None = None
    length: int | None = None
    first: list[int | None] | None = None  # The digest of the first batch.
    upcoming: list[int | None] | None = None  # The digest of the batch after the checkpoint.
    # After a change of batch size: how many batches of the old size, plus samples, have been used.
    place: tuple[int, int] | None = None
    states: list[Any] = field(default_factory=list)  # The data's own state at the start, if known.


def from_record(kind: type[T], record: Mapping[str, Any]) -> T:
    """Build the dataclass from a record, ignoring keys that a later release has added."""
    names = {each.name for each in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in record.items() if name in names})
