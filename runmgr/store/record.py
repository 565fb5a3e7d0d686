"""`run.json`: where a run came from, and each attempt at it."""

import enum
import errno
import json
import os
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from runmgr import credentials
from runmgr.config.experiment import absolute_entry, entry_file, is_script_entry, with_entry_file
from runmgr.errors import RunError
from runmgr.messages import failing_to
from runmgr.store import files, lease
from runmgr.store.manifest import newer_format
from runmgr.store.paths import FORMAT, RunFolder, shown

# The environment variables that an adopted script's set-up has read. None for one that is not set.
NotedVariables = dict[str, str | None]


class Cause(enum.StrEnum):
    """What ended an attempt, or asked its process to end."""

    SIGNAL = "signal"
    INTERRUPT = "interrupt"  # Ctrl-C.
    REQUEST = "request"  # `runmgr stop`.
    ERROR = "error"
    HANG = "hang"  # `hang_timeout`.
    NAN = "nan"  # `on_nan: stop`.


class Verdict(enum.StrEnum):
    """What the checks made of an attempt's resume."""

    EXACT = "exact"  # None found a difference.
    INEXACT = "inexact"
    CHANGED = "changed"  # None found one, beyond other hyperparameters or ranks.
    UNCHECKED = "unchecked"  # The checkpoint holds nothing to compare with.


class Ending(NamedTuple):
    """How an attempt ended. Programs go by the state and the cause; the reason is for people."""

    state: Literal["finished", "stopped", "failed"]
    cause: Cause | None = None
    reason: str | None = None


@dataclass
class AttemptRecord:
    """One attempt's entry in `run.json`."""

    started: str
    host: str
    pid: int
    ranks: int = 1
    job: str | None = None
    restart: int = 0
    git_commit: str | None = None
    git_dirty: bool | None = None
    code: str | None = None  # A version in `logs/code.jsonl`.
    environment: NotedVariables = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    first_step: int = 0
    last_step: int | None = None
    ending: str | None = None  # finished, stopped or failed; None if running or killed.
    cause: str | None = None
    reason: str | None = None
    has_saved: bool = False
    has_script_failed: bool = False  # After the run had finished.
    seconds: float | None = None
    blocked: float | None = None
    stalled_since: str | None = None  # While a step takes far longer than any before.
    changes: list[dict[str, Any]] = field(default_factory=list)
    verdict: str | None = None  # None unless it resumed.
    findings: list[str] = field(default_factory=list)  # Why it is inexact.
    notes: list[str] = field(default_factory=list)  # What may have changed its rounding.


@dataclass(frozen=True)
class ScriptRecord:
    """How to start a script that has its own command line. The run's entry names its file."""

    directory: str  # The working directory.
    arguments: list[str]  # As it was launched.
    added: list[str] = field(default_factory=list)  # By `resume`.
    untried: list[str] | None = None  # The same, until an attempt has begun with them.
    settings: dict[str, Any] = field(default_factory=dict)  # From runmgr's own command line.
    has_returned: bool = False  # Whether the code after its `with` has run to the end too.
    trains_in: str | None = None  # A folder that it has opened in place of this run's.


@dataclass
class RunRecord:
    id: str | None = None
    entry: str | None = None
    relative_entry: str | None = None  # From the run's folder, for when both have moved.
    command: list[str] | None = None  # The experiment and overrides that it was launched with,
    launched: str | None = None  # and the hyperparameters that they gave, as YAML.
    script: ScriptRecord | None = None
    follows: str | None = None  # The first run of the same command, if this is `NAME.2` or later.
    code: str | None = None  # The version that saved its newest checkpoint,
    entry_digest: str | None = None  # and the digest of its script or experiment's file.
    environment: NotedVariables = field(default_factory=dict)  # As that checkpoint was saved.
    # By metric: the lowest and the highest value among the checkpoints that have been pruned.
    pruned: dict[str, list[float]] = field(default_factory=dict)
    is_stripped: bool = False  # Whether `prune --only` has taken its last checkpoint,
    best: dict[str, Any] | None = None  # and what `ls` said of its best one before that.
    # What an adopted script's set-up has made from the clock, by the code and process that made it;
    # and the run's first `name`, from which its fresh seeds are made.
    texts: dict[str, Any] = field(default_factory=dict)
    lineage: list[dict[str, Any]] = field(default_factory=list)
    pending_changes: list[dict[str, Any]] = field(default_factory=list)  # Made between attempts.
    attempts: list[AttemptRecord] = field(default_factory=list)

    def ends(self) -> set[int]:
        """The steps at which it has finished. There are several if it has been extended."""
        return {each.last_step or 0 for each in self.attempts if each.ending == "finished"}

    def set_entry(self, entry: str | None, folder: RunFolder) -> None:
        self.entry, self.relative_entry = entry, None
        if not is_script_entry(entry):
            self.script = None
        if entry and (file := entry_file(entry)):
            self.relative_entry = with_entry_file(entry, os.path.relpath(file, folder.path))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _known(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    return {each.name: values[each.name] for each in fields(kind) if each.name in values}


def _attempt(values: dict[str, Any]) -> AttemptRecord:
    attempt = AttemptRecord(**_known(AttemptRecord, values))
    if "has_saved" not in values:  # Format 1 recorded neither this nor the cause.
        if attempt.ending == "stopped" and str(attempt.reason).startswith("signal"):
            attempt.cause = Cause.SIGNAL
        is_orderly = attempt.ending == "finished" or attempt.reason == "runmgr stop"
        attempt.has_saved = bool(attempt.last_step and (is_orderly or attempt.cause))
    return attempt


def _content(folder: RunFolder) -> bytes:
    for _ in range(5):
        try:
            return folder.record.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:  # On NFS: another host has just replaced the file.
                raise
    return folder.record.read_bytes()


def read_record(folder: RunFolder) -> RunRecord:
    with failing_to(f"read {folder}"):
        try:
            data = _content(folder)
        except FileNotFoundError:
            return RunRecord()
    try:
        values = json.loads(data)
        if values["format"] > FORMAT:
            raise newer_format(folder.path, values["format"])
        record = RunRecord(**_known(RunRecord, values))
        record.attempts = [_attempt(each) for each in values["attempts"]]
        if script := values.get("script"):
            record.script = ScriptRecord(**_known(ScriptRecord, script))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise RunError(
            f"{shown(folder.record)} is damaged. Repair it, or delete it and launch again. "
            "If you delete it, only the list of attempts is lost."
        ) from None
    return record


def recorded_entry(folder: RunFolder, record: RunRecord) -> str | None:
    """The run's code. If the two were moved or copied together, it is the code at the new place."""
    if record.relative_entry:
        entry = absolute_entry(record.relative_entry, folder.path)
        if os.path.isfile(entry_file(entry) or ""):
            return entry
    return record.entry


def recorded_script(folder: RunFolder, record: RunRecord) -> ScriptRecord | None:
    """If the script was moved together with the run, its working directory has moved too."""
    old, new = (entry_file(each or "") for each in (record.entry, recorded_entry(folder, record)))
    if (script := record.script) and old and new and old != new:
        moved = os.path.abspath(new.parent / os.path.relpath(script.directory, old.parent))
        return replace(script, directory=moved) if os.path.isdir(moved) else script
    return script


def trained_in(folder: RunFolder) -> RunFolder:
    """Where a launched run's attempts are: a script may have opened a path of its own."""
    script = read_record(folder).script
    return RunFolder(script.trains_in) if script and script.trains_in else folder


def write_record(folder: RunFolder, record: RunRecord, fence: files.Fence) -> None:
    fields: dict[str, Any] = {"format": FORMAT} | asdict(record)
    if script := fields["script"]:  # An earlier release may have stored them as they were given.
        script |= {key: credentials.hide_arguments(script[key]) for key in ("arguments", "added")}
    files.replace_json(folder.record, json.loads(credentials.scrub(json.dumps(fields), 16)), fence)


def verdict_of(record: RunRecord) -> str | None:
    """The worst verdict on any resume that the run's state has come through."""
    attempts = record.attempts
    found = {each.verdict for each in attempts if each.has_saved or each is attempts[-1]}
    order = (Verdict.INEXACT, Verdict.UNCHECKED, Verdict.CHANGED, Verdict.EXACT)
    return next((verdict.value for verdict in order if verdict in found), None)


def status(folder: RunFolder, record: RunRecord) -> str:
    """new, running, stopped, failed, dead or finished."""
    if not record.attempts:
        return "new"
    if ending := record.attempts[-1].ending:
        return "stopped" if ending == "finished" and record.pending_changes else ending
    return "running" if lease.live_holder(folder.lease) else "dead"
