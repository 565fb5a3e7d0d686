"""A save is a snapshot, then a write. One is in flight at a time."""

import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import torch

from runmgr import forks
from runmgr.attempt.safeguards import Safeguards
from runmgr.config import yaml_io
from runmgr.config.hparams import SETTINGS_KEY, Values
from runmgr.config.settings import read_settings
from runmgr.logs.logbook import CheckpointEntry, Logbook
from runmgr.messages import failing_to, size, warn
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.position import Position
from runmgr.state import snapshot as snapshots
from runmgr.state.snapshot import Buffers, Documents, Late, Snapshot
from runmgr.state.tracker import Capture
from runmgr.store import commit, files
from runmgr.store.commit import Files
from runmgr.store.files import Digest
from runmgr.store.manifest import Manifest, NotFinite, Occasion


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
        self._buffers = Buffers(device)
        self._thread: threading.Thread | None = None
        self._snapshot: Snapshot | None = None
        self._overlaps = True
        self._was_torn = False
        self.error: BaseException | None = None
        self.began = time.monotonic()
        self.blocked = 0.0  # Seconds that training has waited for checkpoints.
        self._safeguards = Safeguards(role)
        self._not_finite: NotFinite | None = None
        self.needs: tuple[int, ...] = ()  # Steps whose checkpoints the code wants kept.

    def follow(self, manifest: Manifest) -> None:
        """All ranks call this, with the checkpoint that is resumed from."""
        self.needs, self._not_finite = manifest.needs, manifest.not_finite
        if manifest.not_finite:
            self._ranks.first(lambda: self._safeguards.check_weights(self._settings))

    def at_the_end(self) -> None:
        if self._role.keeps_logs:
            self._safeguards.at_the_end(self._settings, self._logbook.latest)

    def default_to(self, **settings: Any) -> None:
        """A framework's own choices, which hold where the run's settings are silent."""
        unnamed = {name: value for name, value in settings.items() if self._named.get(name) is None}
        self._settings = self._settings._replace(**unnamed)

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

        # A daemon, so that a second Ctrl-C need not wait for it.
        self._thread = threading.Thread(target=guarded, name="runmgr-writer", daemon=True)
        self._thread.start()

    def prepare(self, capture: Callable[[], Capture]) -> None:
        """Get the buffers ready for the first save, now that the size of the state is known."""
        if self._settings.background_save and self._thread is None:
            outlines = snapshots.outlines(capture().documents)
            self._start(lambda: self._buffers.prepare(outlines))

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
        documents, late, kinds, weights, format = capture()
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
            format=max(format, 2) if self.needs else format,  # The first release would prune them.
            occasion=occasion,
            needs=self.needs,
        )

        def write(
            pieces: Files, tensors: Callable[[str], Mapping[str, Any]], is_torn: Callable[[], bool]
        ) -> None:
            found = (snapshots.first_not_finite(tensors(file), weights[file]) for file in weights)
            self._write(pieces, manifest, entry, is_torn, next(filter(None, found), None))

        if snapshot := self._take_snapshot(documents, late if self._overlaps and not wait else []):
            self._snapshot = snapshot
            self._start(lambda: write(snapshot.complete(), snapshot.tensors, snapshot.is_torn))
        else:
            write(snapshots.stream_files(documents), lambda f: documents[f].tensors, lambda: False)
        self.blocked += time.monotonic() - started
        if wait:
            self.wait()

    def _take_snapshot(self, documents: Documents, late: list[Late]) -> Snapshot | None:
        try:
            return (
                Snapshot(documents, late, self._buffers) if self._settings.background_save else None
            )
        except MemoryError:
            self._settings = self._settings._replace(background_save=False)
            needed = sum(t.nbytes for each in documents.values() for t in each.tensors.values())
            warn(
                f"There is no memory for a copy of the state ({size(needed)}), so training now "
                "waits while each checkpoint is written. Ask for more memory, or choose this with "
                "runmgr.background_save: false."
            )
            return None

    def _write(
        self,
        pieces: Files,
        manifest: Manifest,
        entry: CheckpointEntry,
        is_torn: Callable[[], bool],
        not_finite: str | None,
    ) -> None:
        ranks, action = self._ranks, f"save step {manifest.step} of {self._folder}"
        advice = "Earlier checkpoints are intact; the same command carries on from the last."
        staging = self._folder.checkpoints / ranks.first(files.scratch_name)

        def write_own() -> tuple[dict[str, Digest], bool, str | None, int]:
            with failing_to(action, advice):
                digests = commit.stage(staging, pieces)
            with forks.held_off():
                return digests, is_torn(), not_finite, manifest.format

        def publish() -> None:
            with failing_to(action, advice):
                lengths, metrics = self._logbook.make_durable(entry)
                digests = {name: Digest(*each) for own, *_ in written for name, each in own.items()}
                # The first release would prune the last finite checkpoint.
                format = max(2 if self._not_finite else 1, *(format for *_, format in written))
                whole = manifest._replace(
                    files=digests,
                    logs=lengths,
                    metrics=metrics,
                    format=format,
                    not_finite=self._not_finite,
                )
                self._safeguards.before_pruning(whole, self._settings, self._logbook.latest)
                self._role.publish(staging, whole, self._settings)
            self._safeguards.check_weights(self._settings)

        try:
            written = ranks.each(write_own)
            self._was_torn = any(torn for _, torn, *_ in written)
            if not self._was_torn:
                tensor = next((tensor for _, _, tensor, _ in written if tensor), None)
                first = tensor and (self._not_finite or NotFinite(manifest.step, tensor))
                self._not_finite = first or None
                ranks.first(publish)
        finally:
            self._role.discard(staging)
