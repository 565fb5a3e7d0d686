"""The thread that keeps a mirror up to date. Training hands it an offer, and does not wait."""

import functools
import math
import threading
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from runmgr.errors import DamagedCheckpointError, RunBusyError, RunError
from runmgr.messages import duration, notice
from runmgr.mirror import sides, view
from runmgr.mirror.offer import Offer
from runmgr.mirror.stores import RefusedError, StoreError
from runmgr.mirror.view import viewing
from runmgr.mirror.writer import MirrorWriter
from runmgr.store import pruning
from runmgr.store.catalog import Entry
from runmgr.store.claim import Claim

LONGEST_PAUSE = 30.0
_REMINDER = 600.0  # Seconds between two reports of one outage.
_SILENCE = 150.0  # Longer than one try of a request may take; a folder has no limit.


class _BehindError(RunError):
    """This attempt repeats training that the mirror has."""


class Sender:
    """The newest offer, the checkpoints that are on their way, and how the last try went."""

    def __init__(self, claim: Claim, writer: MirrorWriter) -> None:
        self.error: RunError | None = None  # Why the attempt should not train on.
        self.busy_until = 0.0  # Infinite during an upload. A store that fails costs no time.
        self._claim = claim
        self._folder = claim.folder
        self._writer = writer
        self._remote = writer.remote
        self._changed = threading.Condition()
        self._offer: Offer | None = None
        self._committed: Offer | None = None
        self._is_done = True  # With the newest offer.
        self._is_last = self._is_closed = False
        self._held: dict[Path, Path] = {}  # The checkpoints being sent, and where they lie now.
        self._damaged: dict[Path, str] = {}
        self._failure: str | None = None
        self._failing_since = self._last_report = 0.0
        self._has_given_up = False
        threading.Thread(target=self._run, name="runmgr-mirror", daemon=True).start()

    def offer(self, offer: Offer) -> None:
        with self._changed:
            self._offer, self._is_done = offer, False
            self.busy_until = self.busy_until if self._failure else math.inf
            self._changed.notify_all()

    def paused(self) -> AbstractContextManager[object]:
        """Within this block the sender opens no file, so checkpoints may be moved."""
        return self._changed

    def keep_until_sent(self, moved: dict[Path, Path]) -> dict[Path, Path]:
        """Of these pruned checkpoints, we delete those that are being sent. Returns the others."""
        with self._changed:
            self._held |= {path: place for path, place in moved.items() if path in self._held}
            return {path: place for path, place in moved.items() if path not in self._held}

    def finish(self, offer: Offer) -> str | None:
        """Send a last offer, and wait while the upload makes progress. Returns what went wrong."""
        self._remote.note_progress()
        began, has_told = time.monotonic(), False
        with self._changed:
            self._is_last = True
            self.offer(offer)
            while not (self._is_done or self.error or self._has_given_up):
                self._changed.wait(1.0)
                if time.monotonic() - self._remote.last_progress > _SILENCE:
                    self._failure = "it does not answer"
                    break
                if not has_told and time.monotonic() - began > 3:
                    has_told = True
                    notice(f"waiting for the upload to {self._remote}")
        if self.error:
            return str(self.error)
        damage = self._damage_of(offer)
        if self._is_done and not damage:
            return None
        step = self._writer.step
        state = "It may not have this run" if step is None else f"It has step {step}"
        return (
            f"The upload to {self._remote} failed: {(damage or self._failure or '').rstrip('.')}. "
            f"{state}. Keep {self._folder}; the same command sends the rest."
        )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._release()

    def _damage_of(self, offer: Offer) -> str | None:
        return self._damaged.get(offer.entries[-1].path) if offer.entries else None

    def _run(self) -> None:
        pause = 0.0
        while not self.error:
            with self._changed:
                # After a failure, wait out the pause even if a new offer comes. Only the end of
                # the attempt shortens it.
                if self._is_last:
                    self._changed.wait_for(lambda: self._is_closed, min(pause, 1.0))
                else:
                    self._changed.wait_for(lambda: self._is_last or self._is_closed, pause)
                self._changed.wait_for(lambda: self._is_closed or not self._is_done, view.HEARTBEAT)
                if self._is_closed:
                    return
            try:
                if self._is_done:
                    self._writer.beat()
                else:
                    self._send_next()
            except Exception as error:
                pause = min(2 * pause or 0.1, LONGEST_PAUSE)
                self._note_failure(error)
            else:
                if self._failure and self._last_report >= self._failing_since:
                    notice(f"the mirror {self._remote} works again")
                pause, self._failure = 0.0, None
            finally:
                self._release()
                with self._changed:
                    if self._offer and not self._writer.is_ready:  # The mirror has been emptied.
                        self._is_done = False
                    if self._is_done or self._failure:
                        self.busy_until = min(self.busy_until, time.monotonic())
                    self._changed.notify_all()

    def _note_failure(self, error: Exception) -> None:
        if self._is_closed:
            return
        if isinstance(error, RunBusyError | _BehindError):
            self.error = error
            if not self._is_last:
                notice(f"{error} Training ends at the next checkpoint.")
            return
        now = time.monotonic()
        if not self._failure:
            self._failing_since = now
        self._failure = str(error).rstrip(".")
        is_passing = isinstance(error, StoreError) and not isinstance(error, RefusedError)
        if self._is_last:
            self._has_given_up = not is_passing or now - self._remote.last_progress > view.PATIENCE
        elif self._last_report < self._failing_since or now - self._last_report > _REMINDER:
            self._last_report, lasted = now, now - self._failing_since
            since = f" for {duration(lasted)}" if lasted else ""
            notice(
                f"the mirror {self._remote} has failed{since}: {self._failure}. "
                "Training goes on, checkpoints stay on the disk, and the upload is tried again."
            )

    def _take_late(self, offer: Offer) -> None:
        """The mirror has been emptied since the attempt began."""
        head, version = self._writer.read_head_or_clear()
        local = sides.on_disk(self._folder, offer.record, offer.entries, offer.logs)
        with viewing(self._remote, head) as found:
            step = sides.in_mirror(found).step
            if sides.is_mirror_ahead(self._folder, local, found) and step > local.step:
                raise _BehindError(
                    f"The mirror {found} has been filled anew, and is further on than "
                    f"{self._folder}. The same command carries on from it, at step {step}."
                )
            self._writer.take(head, version)
            self._writer.learn(found, local)

    def _send_next(self) -> None:
        """One commit: a new offer's essential checkpoints, or else one of its other ones."""
        writer = self._writer
        assert self._offer
        self._claim.lease.check()
        if writer.is_ready:
            writer.look()
        else:
            self._take_late(self._offer)
        with self._changed:
            offer, is_last = self._offer, self._is_last
            is_new = offer is not self._committed
            due = self._unsent(offer.essential()) if is_new else self._unsent(offer.entries)[-1:]
            self._held = {entry.path: entry.path for entry in due}
        for entry in due:
            try:
                writer.send_checkpoint(entry, functools.partial(self._open, entry.path))
            except DamagedCheckpointError as error:
                self._damaged[entry.path] = str(error)
                notice(f"{error} It is not sent to the mirror.")
        if not self._damage_of(offer):
            if is_last and is_new:
                writer.list_pieces()  # A writer that was replaced may have left more meanwhile.
            self._claim.lease.check()
            writer.commit(offer)
            self._committed = offer
        self._release()
        with self._changed:
            is_over = bool(self._damage_of(offer)) or not self._unsent(offer.entries)
            self._is_done = offer is self._offer and is_over

    def _unsent(self, entries: list[Entry]) -> list[Entry]:
        return [e for e in entries if not self._writer.has(e) and e.path not in self._damaged]

    def _open(self, checkpoint: Path, name: str) -> BinaryIO:
        with self._changed:
            if self._is_closed:
                raise StoreError("the attempt is over")
            return open(self._held[checkpoint] / name, "rb")

    def _release(self) -> None:
        with self._changed:
            held, self._held = self._held, {}
        for path, place in held.items():
            if place != path:
                pruning.delete(place)
