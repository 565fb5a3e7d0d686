"""Deciding, under the lease, which checkpoints go. `pruning.py` says how that is made safe."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runmgr.config.settings import read_settings
from runmgr.errors import DamagedCheckpointError, RunError
from runmgr.store import catalog, files, holds, pruning, retention
from runmgr.store.annotations import Annotations
from runmgr.store.catalog import Entry
from runmgr.store.claim import Claim
from runmgr.store.holds import Held
from runmgr.store.manifest import read_manifest
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record
from runmgr.store.retention import Rules
from runmgr.store.snapshot import read_snapshot


class Decision(NamedTuple):
    """The checkpoints that the rules and the pins do not keep."""

    doomed: list[Entry]
    held: list[Entry]  # A follower has yet to read these.
    holds: list[Held]


def stored_rules(folder: RunFolder) -> Rules:
    return Rules(read_settings(read_snapshot(folder) or {}), ends=read_record(folder).ends())


def decide(
    entries: Sequence[Entry], rules: Rules, annotations: Annotations, found: list[Held]
) -> Decision:
    """While an annotation cannot be read, nothing goes: it might be a pin."""
    expired = [] if annotations.problems else retention.expired(entries, rules, annotations.pins)
    first = min((each.first for each in found if each.is_live), default=float("inf"))
    doomed = [entry for entry in expired if catalog.sequence(entry.path.name) < first]
    return Decision(doomed, expired[len(doomed) :], found)


def preview(folder: RunFolder, rules: Rules) -> Decision:
    """What would go now. This needs no lease."""
    found, listed = holds.read_holds(folder), catalog.scan(folder)
    return decide(listed.entries, rules, listed.annotations, found)


def _clock(claim: Claim) -> Callable[[], float]:
    return lambda: claim.lease.last_beat() or time.time()


def _look(claim: Claim) -> tuple[list[Held], bool]:
    """The holds, and whether there are new annotations."""
    # In this order: a follower adds its score first, and then lets go of the checkpoint.
    found = holds.read_holds(claim.folder, _clock(claim))
    return found, claim.refresh_annotations()


def plan(claim: Claim, rules: Rules) -> Decision:
    found, _ = _look(claim)
    return decide(claim.entries, rules, claim.annotations, found)


def _are_entries_true(claim: Claim, rules: Rules, doomed: list[Entry]) -> bool:
    """One that has been deleted or damaged since it was saved must not count as kept."""
    with suppress(DamagedCheckpointError, FileNotFoundError, NotADirectoryError):
        for entry in (*doomed, *retention.replacements(claim.entries, rules, doomed)):
            read_manifest(entry.path)
        return True
    return False


def _note_extremes(claim: Claim, gone: list[Entry]) -> None:
    """So that `run.best` can tell when a better checkpoint has been pruned."""
    before, found = claim.record.pruned, dict(claim.record.pruned)
    for name, value in (item for entry in gone for item in entry.manifest.metrics.items()):
        if math.isfinite(value):
            values = [*found.get(name, ()), value]
            found[name] = [min(values), max(values)]
    claim.record.pruned = found
    if found != before:
        with suppress(RunError):
            claim.write()


def take_out(claim: Claim, rules: Rules, decision: Decision) -> dict[Path, Path]:
    """Take the doomed out of the run, unless something has come to keep them since the decision.

    Returns where each lies now, for `pruning.delete`.
    """
    for each in decision.holds:
        if not each.is_live:
            with suppress(OSError):
                each.path.unlink()
    if not (doomed := decision.doomed):
        return {}
    slots, moved = pruning.make_slots(doomed), {}
    try:
        claim.lease.check()
        if is_stale := not _are_entries_true(claim, rules, doomed):
            claim.rescan()
        found, has_news = _look(claim)
        if is_stale or has_news or found != decision.holds:
            doomed = decide(claim.entries, rules, claim.annotations, found).doomed
        for path, _ in doomed:
            if path in slots and (place := pruning.move_into(slots[path], path)):
                moved[path] = place
        files.sync(claim.folder.checkpoints)
    finally:
        names = {path.name for path in moved}
        _note_extremes(claim, [entry for entry in doomed if entry.path in moved])
        claim.entries = [entry for entry in claim.entries if entry.manifest.name not in names]
        for path in slots.keys() - moved.keys():
            with suppress(OSError):
                pruning.remove_if_empty(slots[path])
    return moved
