"""How far a pass over the data has got."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Pass:
    """A pass over the data that has begun."""

    number: int
    seed: int
    workers: int
    batches: int = 0
    samples: int = 0
    index_sum: int | None = None  # Of those samples, to notice another order.
    pieces: int = 0  # Drawn from the sampler.
    # By name: the tracked objects that decide the order, as a resume must show them to the data.
    opening: dict[str, Any] = field(default_factory=dict)
