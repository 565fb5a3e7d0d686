"""Comparing a run's folder with its mirror: which is further on, and what they have in common."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from runmgr.errors import ConfigError
from runmgr.mirror.view import MirrorView
from runmgr.store import catalog, logs
from runmgr.store.catalog import Entry
from runmgr.store.paths import RunFolder
from runmgr.store.record import RunRecord


def identity(entry: Entry) -> tuple[str, datetime, int]:
    """The name is not enough: two disks may save the same step in the same second."""
    return entry.path.name, entry.manifest.created, entry.manifest.attempt


class Side(NamedTuple):
    """One copy of a run."""

    record: RunRecord
    entries: Sequence[Entry]  # Oldest first.
    has_logs: bool  # Whether they reach as far as the newest checkpoint.

    @property
    def id(self) -> str | None:
        return self.record.id or next((entry.manifest.run for entry in self.entries[-1:]), None)

    @property
    def step(self) -> int:
        return self.entries[-1].manifest.step if self.entries else 0

    @property
    def has_work(self) -> bool:
        return bool(self.entries) or any(a.ending == "finished" for a in self.record.attempts)

    def attempts(self) -> list[tuple[str, str, int]]:
        return [(each.started, each.host, each.pid) for each in self.record.attempts]

    def progress(self) -> tuple[int, ...]:
        """The step decides first. Two disks' checkpoint numbers and clocks cannot be compared."""
        attempts = self.record.attempts
        newest = catalog.sequence(self.entries[-1].path.name) if self.entries else 0
        has_ended = bool(attempts and attempts[-1].ending)
        return self.has_work, self.step, newest, self.has_logs, len(attempts), has_ended

    def shared_with(self, winner: "Side") -> list[Entry]:
        """Those of our checkpoints that belong to the winner's history, and so fit its logs."""
        if not winner.entries or self.id != winner.id:
            return []
        own = {catalog.sequence(each.path.name): identity(each) for each in winner.entries}
        ours, theirs = self.attempts(), winner.attempts()

        def is_ancestor(entry: Entry) -> bool:
            number, count = catalog.sequence(entry.path.name), entry.manifest.attempt
            if number in own:
                return own[number] == identity(entry)
            later = [each.first_step for each in winner.record.attempts[count:]]
            is_earlier = number < max(own) and entry.manifest.step <= min([winner.step, *later])
            return is_earlier and ours[:count] == theirs[:count]

        return list(filter(is_ancestor, self.entries))


def _reach(folder: RunFolder, entries: Sequence[Entry], sizes: dict[str, int]) -> bool:
    if not entries:
        return True
    lengths = entries[-1].manifest.logs
    events = logs.event_file(folder, lengths.event_file).relative_to(folder.path)
    needed = {folder.metrics.name: lengths.metrics, str(events): lengths.events}
    return all(sizes.get(name, 0) >= length for name, length in needed.items())


def on_disk(
    folder: RunFolder, record: RunRecord, entries: Sequence[Entry], sizes: dict[str, int]
) -> Side:
    return Side(record, entries, _reach(folder, entries, sizes))


def in_mirror(view: MirrorView) -> Side:
    sizes = {name: sum(piece.size for piece in each) for name, each in view.head.logs.items()}
    return Side(view.known, view.entries, _reach(view, view.entries, sizes))


def is_mirror_ahead(folder: RunFolder, local: Side, view: MirrorView) -> bool:
    """Raises if the two are different runs of one name."""
    mirrored = in_mirror(view)
    if not view.head.texts:
        return False
    require_same_run(folder, local, view)
    return mirrored.progress() > local.progress() or not (local.entries or folder.exists())


def require_same_run(folder: RunFolder, local: Side, view: MirrorView) -> None:
    mirrored = in_mirror(view)
    if view.head.texts and local.id != mirrored.id and local.has_work and mirrored.has_work:
        raise ConfigError(
            f"{folder} and its mirror {view} are different runs of the same name. "
            "Rename the folder to keep both, or move it away to carry on with the mirrored run."
        )
