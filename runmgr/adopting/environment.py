"""The environment variables that a script's own code reads before it trains, as in `LR=0.1 ...`.

They decide a result as arguments do. But people keep secrets there, so of any value other than a
number a run stores only a digest that is too short to give it away.
"""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import CodeType
from typing import TYPE_CHECKING, Any

import xxhash

from runmgr import credentials, patching
from runmgr.adopting.importing import Imports
from runmgr.config.hparams import Change, Values, diff, flatten
from runmgr.messages import listed
from runmgr.run import Run
from runmgr.store import code, provenance
from runmgr.store.paths import RunFolder
from runmgr.store.record import NotedVariables, Verdict, read_record, trained_in
from runmgr.store.series import is_over
from runmgr.store.snapshot import read_snapshot
from runmgr.usercode import caller, is_users_file

if TYPE_CHECKING:
    from runmgr.attempt.attempt import Attempt

# A scheduler, a launcher or a shell gives these, and others to each job or rank.
_NO_SETTING = re.compile(
    r"(SLURMD?|SRUN|PBS|LSB|SGE|PMIX?|OMPI|TORCHELASTIC|MASTER|NCCL|OMP|SSH|RUNMGR)_\w+"
    r"|((LOCAL|GLOBAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|\w+_VISIBLE_DEVICES"
    r"|PYTHON\w+|HOSTNAME|TMPDIR|PWD|TERM|DISPLAY"
)
_NUMBER = re.compile(r"[-+]?(\d{1,12}\.?\d{0,17}|\.\d{1,17})(e[-+]?\d+)?|true|false", re.IGNORECASE)
_PASSING_ON = __name__, "runmgr.patching", "os", "collections.abc"


def _noted(value: str | None) -> str | None:
    if value is None or _NUMBER.fullmatch(value):
        return value
    return f"text {xxhash.xxh32_hexdigest(os.fsencode(value))[:4]}"


def _is_credential(name: str, value: str | None) -> bool:
    return value is not None and credentials.hide(name, value) != value


def _changes(then: NotedVariables, environment: Mapping[str, str]) -> list[str]:
    now = {name: _noted(environment.get(name)) for name in then}
    return [
        f"{name}: {then[name] or '(not set)'} -> {now[name] or '(not set)'}"
        for name in then
        if then[name] != now[name] and not _is_credential(name, environment.get(name))
    ]


def changes_since_finishing(folder: RunFolder) -> list[str]:
    record = read_record(trained_in(folder))
    then = record.attempts[-1].environment if is_over(record) else {}
    if folder.job.exists():  # The lines of `slurm.setup` may have set more.
        then = {name: value for name, value in then.items() if name in os.environ}
    return _changes(then, os.environ)


def _reader() -> tuple[CodeType, int]:
    frame = caller(_PASSING_ON)
    return frame.f_code, frame.f_lasti


class EnvironmentReads:
    """As the script was started with it. What the script assigns follows from that and its code."""

    def __init__(self, imports: Imports, stack: ExitStack) -> None:
        self.given = dict(os.environ)
        self.read: set[str] = set()
        self._new_defaults: list[Change] = []
        self._listing: set[tuple[CodeType, int]] = set()  # Such as a call of `environ.copy()`.
        self._is_compiling: Callable[[], bool] = bool  # The compiler cannot look at frames.
        imports.after("torch", lambda m: setattr(self, "_is_compiling", m.compiler.is_compiling))
        watching = stack.enter_context(ExitStack())
        watching.enter_context(patching.wrapped(type(os.environ), "__getitem__", self._get))
        watching.enter_context(patching.wrapped(type(os.environ), "__iter__", self._list))
        self.end_set_up = watching.close

    def _list(self, original: Callable[..., Any], environ: Any) -> Any:
        if not self._is_compiling():
            self._listing.add(_reader())
        return original(environ)

    def _get(self, original: Callable[..., Any], environ: Any, name: Any) -> Any:
        if not self._is_compiling() and type(name) is str:
            place = _reader()
            if is_users_file(place[0].co_filename) and place not in self._listing:
                self.read.add(name)
        return original(environ, name)

    def _changes(self, then: NotedVariables) -> list[str]:
        """What differs in a restarted job is the machine's."""
        return [] if provenance.is_restart() else _changes(then, self.given)

    def allow_new_defaults(self, run: Run, parsed: Values) -> None:
        """Under one command, code and environment, a default such as `os.cpu_count()` may differ.

        No person has asked for other values then, and none may be there to answer a refusal.
        """
        if not (launch := run._launch) or launch.allows_changes:
            return
        stored = read_snapshot(run._folder)
        found = diff(stored, run._given or {}) if stored else []
        if found and {each.key for each in found} <= flatten(parsed).keys():
            record = read_record(run._folder)
            project = code.Project(run._folder, launch.entry, is_frozen=launch.version is not None)
            if project.is_version(record.code) and not self._changes(record.environment):
                run._allow_changes, self._new_defaults = True, found

    def compare(self, attempt: "Attempt") -> None:
        """On rank 0. A name stays noted, since only the building of a cache may have read it."""
        role, then = attempt.role, attempt.role.claim.record.environment
        now = {
            name: _noted(self.given.get(name))
            for name in sorted({*self.read, *then})
            if not (_NO_SETTING.fullmatch(name) or attempt.unnamed.untracked(name))
            if not _is_credential(name, self.given.get(name))
        }
        role.record(environment=now)
        if self._new_defaults:
            role.note(f"this machine gives other defaults: {listed(self._new_defaults)}")
        found = self._changes({name: then[name] for name in then if name in now})
        if found and (checkpoint := attempt.start.checkpoint):
            role.note(f"the environment has changed since step {checkpoint.step}: {listed(found)}")
            role.keep(checkpoint._manifest)
            attempt.checks.findings.lower(Verdict.CHANGED)
