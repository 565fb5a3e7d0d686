"""Taking a run for writing: the lease, the snapshot and the record of attempts."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from runmgr import credentials
from runmgr.config import yaml_io
from runmgr.config.experiment import entry_file
from runmgr.config.hparams import Values, same
from runmgr.errors import RunError
from runmgr.messages import failing_to
from runmgr.store import catalog, files, logs, provenance, pruning, snapshot
from runmgr.store.catalog import Entry
from runmgr.store.lease import Lease
from runmgr.store.paths import RunFolder
from runmgr.store.record import AttemptRecord, ScriptRecord, now, read_record, write_record


class Origin(NamedTuple):
    """What a launcher knows of the code. It is empty for a script that opens a run itself."""

    entry: str | None = None
    command: list[str] | None = None
    launched: Values | None = None
    version: tuple[str | None, bool | None] | None = None  # Of a frozen copy.
    script: ScriptRecord | None = None
    first: str | None = None  # The folder's name of the command's first run.
    is_named_by_us: bool = False
    is_resume: bool = False  # Whether the user has asked for this very run.


class Claim:
    """A run whose lease this process holds."""

    def __init__(self, folder: RunFolder, lease: Lease) -> None:
        self.folder = folder
        self.lease = lease
        self._lock = threading.RLock()  # The threads that save and log have news to record too.
        self.reload()

    def reload(self) -> None:
        self.record = read_record(self.folder)
        self._scan(self.record.id)
        # If run.json is lost, the run keeps the id that its checkpoints have.
        inherited = self.entries[-1].manifest.run if self.entries else None
        self.id = self.record.id = self.record.id or inherited or os.urandom(8).hex()

    def rescan(self) -> None:
        self._scan(self.id)

    def _scan(self, run_id: str | None) -> None:
        found = catalog.scan(self.folder, run_id)
        self.entries, self.annotations = found.entries, found.annotations

    def refresh_annotations(self) -> bool:
        """Take in what other processes have pinned and scored. Returns whether anything changed."""
        if touched := self.annotations.refresh():
            self.entries = [
                Entry(entry.path, self.annotations.scored(entry.manifest))
                if entry.manifest.name in touched
                else entry
                for entry in self.entries
            ]
        return bool(touched or self.annotations.problems)

    def configure(self, given: Values | None, allow_changes: bool, origin: Origin) -> Values:
        values, changes = snapshot.settle(self.folder, self.record, given, allow_changes)
        step = self.entries[-1].manifest.step if self.entries else 0
        self.record.pending_changes += [change.as_json() | {"step": step} for change in changes]
        if origin.entry:
            self.record.set_entry(origin.entry, self.folder)
        self.record.script = origin.script or self.record.script
        if origin.first and origin.first != self.folder.path.name:
            self.record.follows = origin.first
        if origin.command:
            self.record.command = origin.command
            self.record.launched = yaml_io.dump(credentials.hide_values(origin.launched))
        # The change is recorded before it is made, so a kill between the two cannot hide it.
        if changes:
            self.write()
        if not same(values, snapshot.read_snapshot(self.folder)):
            with failing_to(f"write to {self.folder}"):
                snapshot.write_snapshot(self.folder, values, self.lease.check)
        return values

    def _may_last_attempt_wake(self) -> bool:
        """Whether it might only be frozen, with the log files still open."""
        if not self.record.attempts or (last := self.record.attempts[-1]).ending:
            return False
        dead = self.lease.dead_predecessor
        return not dead or (dead.host, dead.pid) != (last.host, last.pid)

    def begin_attempt(self, origin: Origin, ranks: int, versions: dict[str, str]) -> None:
        if self._may_last_attempt_wake():
            with failing_to(f"write the logs of {self.folder}"):
                logs.renew(self.folder, self.lease.check)
        script = entry_file(origin.entry or "") or Path(sys.argv[0] if not origin.entry else "")
        commit, dirty = origin.version or provenance.code_version(script.parent)
        attempt = AttemptRecord(
            started=now(),
            host=os.uname().nodename,
            pid=os.getpid(),
            ranks=ranks,
            job=provenance.job_id(),
            restart=provenance.restart_count(),
            git_commit=commit,
            git_dirty=dirty,
            versions=versions,
            first_step=self.entries[-1].manifest.step if self.entries else 0,
            changes=self.record.pending_changes,
        )
        self.record.attempts.append(attempt)
        self.record.pending_changes = []
        self.write()

    def withdraw_attempt(self) -> None:
        """It has been refused, and the run is as it was."""
        self.record.pending_changes = self.record.attempts.pop().changes
        self.write()

    def update_attempt(self, **values: Any) -> None:
        with self._lock:
            known = vars(self.record.attempts[-1])
            if any(known[name] != value for name, value in values.items()):
                known.update(values)
                self.write()

    def write(self) -> None:
        with self._lock, failing_to(f"write to {self.folder}"):
            write_record(self.folder, self.record, self.lease.check)


@contextmanager
def claimed(folder: RunFolder, is_brief: bool = False) -> Iterator[Claim]:
    """An attempt that starts during a brief claim waits for it to end."""
    with ExitStack() as stack:
        with failing_to(f"write to {folder}"):
            files.make_folder(folder.checkpoints)
            lease = stack.enter_context(Lease(folder.lease, str(folder), is_brief))
            for path in (folder.checkpoints, folder.tensorboard, folder.logs, folder.path):
                files.clear_leftovers(path, lease.check)
            pruning.finish_interrupted(folder, lease.check)
            folder.keep_name()
            claim = Claim(folder, lease)
        yield claim


def note_script_failure(folder: RunFolder) -> None:
    """The code after the `with` block has failed."""
    with suppress(RunError):
        if [each.ending for each in read_record(folder).attempts[-1:]] == ["finished"]:
            with claimed(folder, is_brief=True) as claim:
                claim.update_attempt(has_script_failed=True)
