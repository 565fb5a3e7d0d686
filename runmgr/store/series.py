"""`NAME`, `NAME.2` and so on: the runs that one command has meant, of which it means the last."""

import glob
import itertools
import shlex
from collections.abc import Sequence
from contextlib import suppress

from runmgr.errors import ConfigError, RunError
from runmgr.messages import listed
from runmgr.store import code
from runmgr.store.paths import RunFolder
from runmgr.store.record import RunRecord, read_record, trained_in


def _numbered(first: RunFolder, number: int) -> RunFolder:
    return RunFolder(f"{first.path}.{number}", f"{first.name}.{number}")


def _later(first: RunFolder) -> list[int]:
    """Their records say so, as `lr=1.2` may as well be a name of its own."""
    found = []
    for path in first.path.parent.glob(f"{glob.escape(first.path.name)}.[0-9]*"):
        with suppress(ValueError, RunError):
            number = int(path.name.removeprefix(f"{first.path.name}."))
            found += [number] * (read_record(RunFolder(path)).follows == first.path.name)
    return found


def following(first: RunFolder) -> RunFolder:
    """The folder for one more."""
    numbers = itertools.count(max(_later(first), default=1) + 1)
    return next(each for n in numbers if not (each := _numbered(first, n)).exists())


def latest(first: RunFolder) -> RunFolder:
    if later := _later(first):
        return _numbered(first, max(later))
    return following(first) if read_record(first).follows else first


def is_over(record: RunRecord) -> bool:
    """Whether it has finished. If the code after its `with` has failed, an edit may be the fix."""
    last = record.attempts[-1] if record.attempts else None
    return bool(
        last
        and last.ending == "finished"
        and not (last.has_script_failed or record.pending_changes)
    )


def edited_since_finishing(folder: RunFolder, entry: str | None) -> list[str]:
    record = read_record(folder := trained_in(folder))
    if not (is_over(record) and record.code):
        return []
    stored = code.StoredCode(folder)
    return code.Project(folder, entry).edited(stored, stored.versions.get(record.code, {}))


def why_anew(folder: RunFolder, edited: Sequence[str], new: RunFolder) -> str:
    return f"{folder} has finished, and {listed(edited)} changed since, so this is a new run: {new}"


def refusal(folder: RunFolder, what: str, *ways: tuple[str, str]) -> ConfigError:
    width = max(len(purpose) for purpose, _ in ways) + 3
    lines = (f"\n{f'{purpose}:':<{width}}{way}" for purpose, way in ways)
    return ConfigError(f"{folder} has finished, but {what} since.{''.join(lines)}")


def resume_command(folder: RunFolder) -> str:
    return f"runmgr resume {shlex.quote(str(folder))}"
