"""A checkpoint that `warm_start` names in a mirror: `URL`, `URL@best` or `URL@STEP`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runmgr.checkpoint import Checkpoint, find_checkpoint
from runmgr.errors import DamagedCheckpointError, RunError
from runmgr.messages import failing_to
from runmgr.mirror import address
from runmgr.mirror.view import MirrorView, look_at
from runmgr.store import files
from runmgr.store.catalog import Entry
from runmgr.store.paths import RunFolder, split_reference


def _split(reference: str) -> tuple[str, str]:
    """A run's own name may hold an @, and no disk is there to tell."""
    run, which = split_reference(reference)
    return (
        (run, which) if which in ("best", "latest") or which.isdecimal() else (reference, "latest")
    )


def is_mirrored(reference: str) -> bool:
    return address.is_mirrored(_split(reference)[0])


def _pick(view: MirrorView, which: str) -> Entry:
    try:
        found = find_checkpoint(f"{view.path}@{which}")
    except RunError as error:
        raise type(error)(view.in_own_words(error)) from None
    return Entry(found.path, found._manifest)


def look_up(reference: str) -> Path:
    """Raises unless the checkpoint is there. Returns its name, and fetches no weights."""
    run, which = _split(reference)
    return look_at(address.parse(run), lambda view: Path(_pick(view, which).path.name))


@contextmanager
def source(folder: RunFolder, reference: str) -> Iterator[tuple[Checkpoint, str] | None]:
    """A temporary copy of the checkpoint and a name for messages, or None if it is not mirrored."""
    if not is_mirrored(reference):
        yield None
        return
    run, which = _split(reference)
    copy = folder.path / files.scratch_name()  # The run's disk has room for a checkpoint.

    def fetch(view: MirrorView) -> tuple[Checkpoint, str]:
        entry = _pick(view, which)
        with failing_to(f"write to {folder}"):
            files.make_folder(folder.path)
            files.discard(copy)
            if not view.fetch_checkpoint(entry, copy):
                raise DamagedCheckpointError(view.damage[entry.path.name])
        return Checkpoint(copy, entry.manifest), f"{view}@{entry.manifest.step}"

    try:
        yield look_at(address.parse(run), fetch)
    finally:
        files.discard(copy)
