"""`Run.follow`: each checkpoint in turn, in another process than the one that trains."""

import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from runmgr.checkpoint import Checkpoint
from runmgr.errors import RunBusyError, RunError
from runmgr.messages import failing_to, notice, warn
from runmgr.mirror import upkeep
from runmgr.store import catalog, lease, pruner, pruning
from runmgr.store.annotations import Annotations
from runmgr.store.claim import claimed
from runmgr.store.holds import Hold
from runmgr.store.nearest import nearest_folder
from runmgr.store.paths import RunFolder
from runmgr.store.pruner import stored_rules
from runmgr.store.record import read_record, status

_LONGEST_PAUSE = 1.0


class _Follower:
    """Which checkpoints one follower has seen, and its hold on the others."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._annotations = Annotations(folder)
        self._seen: set[str] = set()
        self._hold: Hold | None = None
        self._newest = 0  # The highest number that it has seen, or that was there when it began.
        self._state = status(folder, read_record(folder))
        self._has_seen_training = self._state != "finished"

    @property
    def may_have_kept_some(self) -> bool:
        """Whether the writer may have left checkpoints unpruned for this follower."""
        return self._has_seen_training and self._hold is not None

    def hold(self) -> None:
        folder = self._folder
        nearest = None if folder.path.exists() else nearest_folder(Path(str(folder)))
        try:
            self._hold = Hold(folder)
            pruning.protect(folder)
        except OSError as error:
            if self._has_seen_training:
                warn(
                    f"Cannot write to {folder}: {error.strerror}. Its checkpoints are followed, "
                    "but each may be pruned before or while it is read."
                )
        with failing_to(f"read the checkpoints of {folder}"):
            self._newest = max(map(catalog.sequence, catalog.names(folder)), default=0)
        self._say_if_waiting(f" (or did you mean {nearest}?)" if nearest else "")

    def release(self) -> None:
        if self._hold:
            self._hold.release()

    def _hold_from(self, number: int) -> None:
        if self._hold:
            self._hold.move_to(number)

    def _say_if_waiting(self, hint: str = "") -> None:
        if self._state not in ("running", "finished"):
            awaited = "has not started" if self._state == "new" else "is not training"
            notice(f"{self._folder} {awaited}; waiting for its next checkpoint{hint}")

    def checkpoints(self) -> Iterator[Checkpoint]:
        folder, pause = self._folder, 0.01
        while True:
            # Before the listing: if the run has finished, that then has its last checkpoint.
            state = status(folder, read_record(folder))
            self._has_seen_training |= state != "finished"
            with failing_to(f"read the checkpoints of {folder}"):
                names = [name for name in catalog.names(folder) if name not in self._seen]
            for name in names:
                yield from self._visit(name)
            if state == "finished":
                return
            if not names and state != self._state:
                self._state = state
                self._say_if_waiting()
            pause = 0.01 if names else min(1.5 * pause, _LONGEST_PAUSE)
            time.sleep(pause)

    def _visit(self, name: str) -> Iterator[Checkpoint]:
        number = catalog.sequence(name)
        self._seen.add(name)
        self._hold_from(number)
        self._annotations.refresh()
        found = catalog.look_up(self._folder, name, self._annotations)
        if found.copies:
            return
        is_gone = not (found.entries or found.broken or found.set_aside)
        if missed := max(number - self._newest - 1, 0) + is_gone:
            warn(
                f"This follower missed {missed} of the checkpoints of {self._folder}: they were "
                "gone before it could read them."
            )
        self._newest = max(self._newest, number)
        for error in found.broken.values():
            warn(f"{error} It is skipped.")
        for entry in found.entries:
            checkpoint = Checkpoint(*entry)
            checkpoint._annotations = self._annotations
            yield checkpoint
        self._hold_from(number + 1)


def _prune_what_was_held(folder: RunFolder) -> None:
    """The run has finished, so there is no further save that would do it."""
    rules = stored_rules(folder)
    if not pruner.preview(folder, rules).doomed:
        return
    while lease.live_holder(folder.lease):  # The last attempt may still be sending to its mirror.
        if status(folder, read_record(folder)) != "finished":
            return
        time.sleep(lease.HEARTBEAT / 10)
    with suppress(RunBusyError), claimed(folder, is_brief=True) as claim:
        rules = stored_rules(folder)
        with failing_to(f"prune {folder}"):
            for place in pruner.take_out(claim, rules, pruner.plan(claim, rules)).values():
                pruning.delete(place)
        upkeep.update(claim)


def _follow(folder: RunFolder) -> Generator[Checkpoint | None, None, None]:
    follower = _Follower(folder)
    try:
        follower.hold()
        yield None
        yield from follower.checkpoints()
    finally:
        follower.release()
    if follower.may_have_kept_some:
        try:
            _prune_what_was_held(folder)
        except RunError as error:
            warn(f"The checkpoints that were kept for this follower have not been pruned. {error}")


def follow(folder: RunFolder) -> Iterator[Checkpoint]:
    following = _follow(folder)
    next(following)  # So that the hold begins with the call, and not with the first checkpoint.
    return cast(Iterator[Checkpoint], following)
