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
    samples: int = 0  # Only in formats 1 and 2.
    # The state of the tracked objects that decide the order, as the pass began, by name.
    opening: dict[str, Any] = field(default_factory=dict)


@dataclass
class Plan:
    """How a pass was begun, so that a resume begins it alike and can check that it has."""

    number: int = -1
    is_old: bool = False  # From a checkpoint of format 1 or 2, whose order holds until its end.
    epochs: dict[str, int | None] = field(default_factory=dict)  # The user's epoch for each part.
    stages: dict[str, int] = field(default_factory=dict)  # The epochs of a webdataset's stages.
    iteration: int | None = None  # A prepared loader's own count of its passes.
    batch_size: int | None = None
    length: int | None = None

    # Of data that can skip ahead: the place of each loader, and the digest of a batch held ahead.
    places: list[Any] = field(default_factory=list)
    held: list[int | None] | None = None

    is_held: bool = False  # Whether its iterator is stored, and not read again.

    # Of a stream.
    random: dict[str, Any] = field(default_factory=dict)  # The generators as it was opened.
    memories: list[Any] = field(default_factory=list)  # Its persistent workers at that moment.
    draws: dict[str, Any] | None = None
    has_thread: bool = False  # That reads ahead. See `read_ahead.py`.
    is_restless: bool = False  # Whether that was drawing numbers during a save.
    worker_draws: int = 0  # A bit for each global generator that workers have drawn from.
    before_upcoming: dict[str, Any] = field(default_factory=dict)  # The generators.
    first: list[int | None] | None = None  # The digest of the first batch.
    upcoming: list[int | None] | None = None  # The digest of the batch after the checkpoint.
    inside: tuple[int, dict[str, Any]] | None = None  # After so many batches: `Stream.inside`.
    # After a change of batch size: how many batches of the old size, plus samples, have been used.
    place: tuple[int, int] | None = None
    states: list[Any] = field(default_factory=list)  # The data's own state at the start, if known.

    # Of an old pass: the parts that the user's `set_epoch` had seeded; and by generator, for each
    # rank, the lowest rank that drew the same numbers from it.
    seeded: list[str] = field(default_factory=list)
    groups: dict[str, list[int]] = field(default_factory=dict)


def from_record(kind: type[T], record: Mapping[str, Any]) -> T:
    """Build the dataclass from a record, ignoring keys that a later release has added."""
    names = {each.name for each in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in record.items() if name in names})
