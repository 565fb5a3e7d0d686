"""A save is a snapshot, then a write. One is in flight at a time."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import torch

from runmgr import forks
from runmgr.attempt.safeguards import Safeguards
from runmgr.checkpoint import Checkpoint
from runmgr.config import yaml_io
from runmgr.config.direction import direction
from runmgr.config.hparams import SETTINGS_KEY, Values
from runmgr.config.settings import read_settings
from runmgr.logs.logbook import CheckpointEntry, Logbook
from runmgr.messages import failing_to, size, warn
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.position import Position
from runmgr.store import commit, files
from runmgr.store.commit import Files
from runmgr.store.files import Digest
from runmgr.store.manifest import Manifest, NotFinite, Occasion
from runmgr.store.paths import TRAINER_STATE, state_file
from runmgr.tensors import bulk
from runmgr.tensors import snapshot as snapshots
from runmgr.tensors.frozen import Sharing, Shelf, SplitFiles, frozen_bytes
from runmgr.tensors.snapshot import Buffers, Documents, Late, Snapshot
from runmgr.tracked.capture import Capture

_WORTH_A_HINT = 100_000_000  # Bytes of frozen tensors.


def _size(documents: Documents) -> int:
    return sum(tensor.nbytes for each in documents.values() for tensor in each.tensors.values())


def _copied(parts: Documents, others: int) -> Files | None:
    """In memory that is given back once they are written. None if there is not enough."""
    if not parts:
        return ()
    (buffers := Buffers(torch.device("cpu"))).others = others
    try:
        return Snapshot(parts, [], buffers).complete()
    except MemoryError:
        return None


class Saver:
    """The save in flight, its thread, and the memory that it is written from."""

    def __init__(
        self,
        role: Role,
        ranks: Ranks,
        values: Values,
        logbook: Logbook,
        device: torch.device,
    ) -> None:
        self._folder = role.folder
        self._role = role
        self._ranks = ranks.for_writer()
        self._settings = read_settings(values)
        self._named = values.get(SETTINGS_KEY) or {}
        self._hparams = yaml_io.dump(values)
        self._logbook = logbook
        self._device = device
        self._buffers = Buffers(device)
        self._shelf = Shelf()
        self._is_first = True  # Whether the run has yet to save.
        self._thread: threading.Thread | None = None
        self._snapshot: Snapshot | None = None
        self._overlaps = True
        self._was_torn = False
        self.error: BaseException | None = None
        self.began = self.busy_until = time.monotonic()  # The latter is infinite during a write.
        self.is_interim = False  # Of the next save.
        self.blocked = 0.0  # Seconds that training has waited for checkpoints.
        self._safeguards = Safeguards(role)
        self.not_finite: NotFinite | None = None
        self.needs: tuple[int, ...] = ()  # Steps whose checkpoints the code wants kept.

    def follow(self, checkpoint: Checkpoint, frozen: Mapping[str, Any]) -> None:
        """All ranks call this, with the checkpoint that is resumed from and its frozen tensors."""
        manifest, self._is_first = checkpoint._manifest, False
        self._shelf.follow(checkpoint.path, manifest.files, frozen)
        self.needs, self.not_finite = manifest.needs, manifest.not_finite
        if manifest.not_finite:
            self._ranks.first(lambda: self._safeguards.check_weights(self._settings))

    def at_the_end(self) -> None:
        if self._role.keeps_logs:
            self._safeguards.at_the_end(self._settings, self._logbook.latest)

    def close(self) -> None:
        """Free the copy of the state now: the process may go on to another run."""
        self._buffers = Buffers(self._device)

    def default_to(self, **settings: Any) -> None:
        """A framework's own choices, which hold where the run's settings are silent."""
        unnamed = {name: value for name, value in settings.items() if self._named.get(name) is None}
        self._settings = self._settings._replace(**unnamed)

    def choose_best_metric(self, names: Iterable[str]) -> None:
        """Unless the run has one: the first whose name says whether less or more is better."""
        known = (name for name in names if isinstance(name, str) and direction(name))
        if not self._settings.best_metric and (metric := next(known, None)):
            mode = self._named.get("best_mode") or direction(metric)
            self._settings = self._settings._replace(best_metric=metric, best_mode=str(mode))
            self._role.remember(best_metric=metric)

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def must_retake(self) -> bool:
        return self._was_torn

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self.error = error
            self.busy_until = time.monotonic()

        self.busy_until = math.inf
        # A daemon, so that a second Ctrl-C need not wait for it.
        self._thread = threading.Thread(target=guarded, name="runmgr-writer", daemon=True)
        self._thread.start()

    def prepare(self, capture: Callable[[], Capture]) -> None:
        """Get the buffers ready for the next save, now that the size of the state is known."""
        captured = capture()  # It also warns of what no checkpoint can hold.
        if not self._settings.background_save:
            return
        needs, earlier = self._buffers.needs(self._expected(captured)), self._thread

        def work() -> None:
            if earlier:  # A `run.save` from before the optimizer had its state.
                earlier.join()
            self._buffers.prepare(needs)

        self._buffers.hurry.clear()
        self._start(work)

    def _expected(self, capture: Capture) -> Documents:
        frozen = capture.frozen if self._settings.share_frozen else {}
        return self._shelf.expected(capture.documents, frozen)

    def _plan(self, documents: Documents, frozen: dict[str, list[str]]) -> SplitFiles:
        is_first, self._is_first = self._is_first, False
        plan = self._shelf.plan(documents, frozen if self._settings.share_frozen else {})
        if record := plan.sharing.record:
            documents[state_file(TRAINER_STATE, self._ranks.rank)].tree["frozen"] = record
        if is_first and not self._settings.share_frozen and self._named.get("share_frozen") is None:
            gain, whole = frozen_bytes(documents, frozen), _size(documents)
            if gain > max(_WORTH_A_HINT, whole / 2):
                self._role.say(
                    f"{size(gain)} of each checkpoint's {size(whole)} are frozen weights. To store "
                    "them only once, set runmgr.share_frozen: true"
                )
        return plan

    def release_optimizers(self) -> None:
        if snapshot := self._snapshot:
            snapshot.release()
            self.blocked += snapshot.waited
            self._snapshot = None

    def wait(self) -> None:
        """Until the last save is on the disk. Its failure is raised here."""
        self.release_optimizers()
        if self._thread:
            started = time.monotonic()
            self._buffers.hurry.set()
            self._thread.join()
            self.blocked += time.monotonic() - started
        if error := self.error:
            self.error = None
            raise error

    @bulk.no_collection()
    def save(
        self,
        capture: Callable[[], Capture],
        position: Position,
        metrics: bool,
        wait: bool,
        occasion: Occasion,
    ) -> None:
        self.wait()
        started = time.monotonic()
        if self._was_torn:
            self._was_torn = self._overlaps = False
            warn(
                "Optimizer state was changed outside optimizer.step() while it was being copied. "
                "That save was dropped and is taken again; from now on all is copied at once."
            )
        documents, late, kinds, weights, frozen, _ = capture()
        documents, parts, sharing = self._plan(documents, frozen)
        weights = {
            file: {name: label for name, label in labels.items() if name in documents[file].tensors}
            for file, labels in weights.items()
        }
        entry = self._logbook.add_checkpoint(position.step if metrics else None)
        manifest = Manifest(
            name="",
            run="",
            step=position.step,
            epoch=position.epoch_of_step,
            created=datetime.now(UTC),
            metrics={},
            objects=kinds,
            files={},
            hparams=self._hparams,
            ranks=self._ranks.size,
            seconds=started - self.began,
            blocked=self.blocked,
            occasion=occasion,
            needs=self.needs,
            is_interim=self.is_interim,
        )

        def write(
            pieces: Files, tensors: Callable[[str], Mapping[str, Any]], is_torn: Callable[[], bool]
        ) -> None:
            found: list[str | None] = []

            def checked() -> Files:
                for file, content in pieces:
                    yield file, content
                    if file in weights:  # Now, while the optimizer's state is still being copied.
                        found.append(snapshots.first_not_finite(tensors(file), weights[file]))

            self._write(checked(), sharing, manifest, entry, is_torn, filter(None, found))

        late = late if self._overlaps and not wait else []
        self._buffers.others = others = self._needed_by_others(documents | parts)
        copied = _copied(parts, others) if self._settings.background_save else None
        if copied is not None and (snapshot := self._take_snapshot(documents, late)):
            self._snapshot = snapshot
            self._start(
                lambda: write(
                    chain(snapshot.complete(), copied), snapshot.tensors, snapshot.is_torn
                )
            )
        else:
            pieces = snapshots.stream_files(documents | parts)
            write(pieces, lambda file: documents[file].tensors, lambda: False)
        self.blocked += time.monotonic() - started
        if wait:
            self.wait()

    def _needed_by_others(self, documents: Documents) -> int:
        """The memory that the other ranks on this host are about to take for their copies."""
        if self._ranks.size == 1:
            return 0
        host, own = os.uname().nodename, max(_size(documents) - self._buffers.capacity, 0)
        own *= self._settings.background_save
        return sum(need for at, need in self._ranks.each(lambda: (host, own)) if at == host) - own

    def _take_snapshot(self, documents: Documents, late: list[Late]) -> Snapshot | None:
        try:
            return Snapshot(documents, late, self._buffers)
        except MemoryError:
            self._settings = self._settings._replace(background_save=False)
            warn(
                f"There is no memory for a copy of the state ({size(_size(documents))}), so "
                "training now waits while each checkpoint is written. Ask for more memory, or "
                "choose this with runmgr.background_save: false."
            )
            return None

    def _write(
        self,
        pieces: Files,
        sharing: Sharing,
        manifest: Manifest,
        entry: CheckpointEntry,
        is_torn: Callable[[], bool],
        not_finite: Iterator[str],
    ) -> None:
        ranks, action = self._ranks, f"save step {manifest.step} of {self._folder}"
        advice = "Earlier checkpoints are intact; the same command carries on from the last."
        staging = self._folder.checkpoints / ranks.first(files.scratch_name)

        def write_own() -> tuple[dict[str, Digest], bool, str | None]:
            with failing_to(action, advice):
                digests = commit.stage(staging, pieces)
                digests |= self._shelf.stage(staging, sharing, manifest)
            with forks.held_off():
                return digests, is_torn(), next(not_finite, None)

        def publish() -> str:
            with failing_to(action, advice):
                lengths, metrics = self._logbook.make_durable(entry)
                whole = manifest._replace(
                    files=digests,
                    logs=lengths,
                    metrics=metrics,
                    not_finite=self.not_finite,
                )
                self._safeguards.before_pruning(whole, self._settings, self._logbook.latest)
                self._role.publish(staging, whole, self._settings)
            self._safeguards.check_weights(self._settings)
            return self._role.claim.entries[-1].path.name

        try:
            written = ranks.each(write_own)
            self._was_torn = any(torn for _, torn, *_ in written)
            if not self._was_torn:
                tensor = next((tensor for _, _, tensor in written if tensor), None)
                first = tensor and (self.not_finite or NotFinite(manifest.step, tensor))
                self.not_finite = first or None
                digests = {name: Digest(*each) for own, *_ in written for name, each in own.items()}
                path = self._folder.checkpoints / ranks.first(publish)
                self._shelf.follow(path, digests, sharing.record)
        finally:
            self._role.discard(staging)
