"""`rm` and `mv`. Both act on the run's mirror too, and neither on a run that is under way."""

import os
from collections.abc import Sequence
from pathlib import Path

from runmgr.commands.reports import is_under_way
from runmgr.commands.selection import distinct_runs
from runmgr.errors import ConfigError, RunBusyError, RunError
from runmgr.messages import failing_to, listed
from runmgr.mirror import address, upkeep
from runmgr.mirror.view import Remote
from runmgr.run import Run
from runmgr.store import files, own_files
from runmgr.store.claim import claimed
from runmgr.store.paths import PathLike, RunFolder, all_runs, find_run, named_run
from runmgr.store.record import read_record, recorded_entry, recorded_script
from runmgr.store.snapshot import read_snapshot


def _require_movable(folder: RunFolder, together_with: Sequence[RunFolder] = ()) -> None:
    if is_under_way(folder):
        raise RunBusyError(
            f"{folder} is running or queued. First:  runmgr stop {folder.argument()}"
        )
    if own_files.holds_the_project(folder, read_record(folder)):
        raise ConfigError(f"{folder} holds your code or the current folder, so it is left alone.")
    named = {each.path for each in together_with}
    if inner := [each for each in all_runs(folder.path).values() if each.path not in named]:
        raise ConfigError(f"{folder} has other runs inside it: {listed(inner)}.")


def removable(runs: Sequence[PathLike], root: PathLike | None) -> dict[RunFolder, Remote | None]:
    """Each run with its mirror, inner ones first. All are checked before any is touched."""
    folders = sorted(distinct_runs(runs, root), key=lambda each: each.path, reverse=True)
    for folder in folders:
        _require_movable(folder, folders)
    return {folder: upkeep.remote_of(folder) for folder in folders}


def remove(folder: RunFolder, remote: Remote | None) -> None:
    with failing_to(f"delete {folder}"), claimed(folder):
        if remote:  # First, or the same command would fetch the run again.
            upkeep.erase(remote)
        files.discard(folder.path.resolve())
        folder.path.unlink(missing_ok=True)  # A link to it.


def rm(*runs: PathLike, root: PathLike | None = None) -> list[Path]:
    """Delete runs, on the disk and in their mirrors. Unlike the command, it does not ask."""
    doomed = removable(runs, root)
    for folder, remote in doomed.items():
        remove(folder, remote)
    return [folder.path for folder in doomed]


def mv(run: PathLike, name: str, *, root: PathLike | None = None) -> Run:
    """Give a run another name. Its mirror is uploaded anew, and then the old one is deleted."""
    old, new = find_run(run, root), named_run(name, root)
    _require_movable(old)
    if os.path.lexists(new.path) or new.path.is_relative_to(old.path):
        raise ConfigError(f"{new} is taken. Choose another name.")
    remote = upkeep.remote_of(old)
    if target := address.of_run(new, read_snapshot(old)):
        with (there := Remote(target)).reading():
            if there.patiently(there.read_head)[0].texts:
                raise ConfigError(f"The mirror has a run at {there}. Choose another name.")
    with failing_to(f"move {old} to {new}"):
        with claimed(old) as claim:
            own = upkeep.pull(claim, remote) if remote else set()
            entry, script = recorded_entry(old, claim.record), recorded_script(old, claim.record)
        files.make_folder(new.path.parent)
        os.rename(old.path, new.path)
    with claimed(new) as claim:
        claim.record.script, claim.record.follows = script, None
        claim.record.set_entry(entry, new)
        claim.write()
        if remote and not upkeep.update(claim, own=own.__contains__):
            raise RunError(f"{old} is now {new}, but the mirror still has it as {remote}.")
    if remote:
        upkeep.erase(remote)
    return Run(new.path)
