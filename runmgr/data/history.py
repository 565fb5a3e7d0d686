"""What the passes of one `run.steps` have shown of its data, for the checks on a resume."""

from dataclasses import dataclass, field

from runmgr.objects.loaders.batches import Digest, is_same

# After this many passes of equal length, a different length is reported.
_ENOUGH_PASSES = 2
_ENOUGH_RANDOM_PASSES = 6


@dataclass
class History:
    """Digests and counts only. `Feed` keeps it up to date, and a checkpoint stores it."""

    kind: int = 0  # A hash of the data's classes, to recognise it in a later loop.
    passes: int = 0
    first: Digest | None = None  # The digest of the first pass's beginning.
    has_varied: bool = False  # Whether a later pass began differently.
    is_random: bool = False
    sizes: int | None = None  # A hash of the data's numbers and lengths at the last pass's start.
    length: int | None = None
    steady: int = 0  # Passes that had that length and those sizes; -1 once one has not.
    was_left: bool = False  # Whether the last pass was left before its end.

    # As at the checkpoint.
    # An iterator kept across passes: "place" if it has a position, else "unknown".
    iterator: str | None = None
    is_held: bool = False  # Whether its iterators are unnamed state between two passes.
    workers: int | None = None
    calls: dict[str, tuple[int | None, ...]] = field(default_factory=dict)
    stages: dict[str, int] = field(default_factory=dict)
    iteration: int | None = None  # A prepared loader's own count of its passes.

    def begin(self, sizes: int) -> None:
        if self.sizes not in (None, sizes):
            self.steady = -1
        self.passes, self.sizes, self.was_left = self.passes + 1, sizes, True

    def note_first(self, first: Digest | None) -> None:
        if self.passes == 1:
            self.first = first
        elif not is_same(first, self.first):
            self.has_varied = True

    def is_odd(self, length: int, has_changed: bool) -> bool:
        """Whether a pass's length differs from a steady one, and so should be reported.

        `has_changed` says that the data's sizes differ from those at the start of this same pass.
        """
        enough = _ENOUGH_RANDOM_PASSES if self.is_random or self.has_varied else _ENOUGH_PASSES
        return length != self.length and self.steady >= (1 if has_changed else enough)

    def end(self, length: int) -> None:
        is_steady = self.steady >= 0 and self.length in (None, length)
        self.length, self.steady = length, self.steady + 1 if is_steady else -1
        self.was_left = False
