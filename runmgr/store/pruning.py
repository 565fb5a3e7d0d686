"""Removing the checkpoints that nothing keeps, while other processes may pin or follow them.

Only the lease's holder prunes. Anybody may pin, score or follow. The two sides take no lock, and
either may be killed or frozen at any point:

- The pruner makes an empty *slot* for each checkpoint that it means to remove. Only then does it
  read the pins, scores and holds for the last time, and rename each checkpoint into its slot.
- The other side writes its pin, score or hold. Only then does it remove the empty slots
  (`protect`), and look whether the checkpoint is still there.

So either the pruner sees the pin, or its rename fails, or the other side finds the checkpoint gone.
"""

import errno
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runmgr.errors import DamagedCheckpointError
from runmgr.store import catalog, files
from runmgr.store.catalog import Entry
from runmgr.store.files import Fence
from runmgr.store.manifest import Manifest, read_manifest
from runmgr.store.paths import MANIFEST, RunFolder

_SLOT = re.compile(r"\.pruning-(.+)-[0-9a-f]{16}")
_GONE = errno.ENOENT, errno.ESTALE


def make_slots(entries: Iterable[Entry]) -> dict[Path, Path]:
    """A slot for each checkpoint; on a full disk, for as many as there is room for."""
    slots: dict[Path, Path] = {}
    for path, _ in entries:
        try:
            os.mkdir(slot := path.with_name(f".pruning-{path.name}-{os.urandom(8).hex()}"))
        except OSError as error:
            if not slots or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            break
        slots[path] = slot
    return slots


def move_into(slot: Path, checkpoint: Path) -> Path | None:
    """Take a checkpoint out of the run. Returns where it lies now, or None if the slot is gone."""
    try:
        os.rename(checkpoint, slot / checkpoint.name)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return None
    return slot / checkpoint.name


def _slots(folder: RunFolder) -> dict[Path, str]:
    """Each with the name of its checkpoint."""
    matches = map(_SLOT.fullmatch, files.fresh_listing(folder.checkpoints))
    return {folder.checkpoints / m[0]: m[1] for m in matches if m and catalog.is_name(m[1])}


def remove_if_empty(slot: Path) -> None:
    try:
        os.rmdir(slot)
    except OSError as error:
        if error.errno not in (*_GONE, errno.ENOTEMPTY, errno.EEXIST):
            raise


def protect(folder: RunFolder, name: str | None = None) -> None:
    """Cancel a removal of this checkpoint, or of any, that has been decided but not yet done."""
    for slot, doomed in _slots(folder).items():
        if name in (None, doomed):
            remove_if_empty(slot)


def finish_interrupted(folder: RunFolder, fence: Fence) -> None:
    """Clear the slots of an earlier writer. If it was only frozen, it can then prune nothing."""
    slots = _slots(folder)
    fence()
    for slot, name in slots.items():
        remove_if_empty(slot)
        if os.path.lexists(slot / name):
            delete(slot / name)


def _own_files(path: Path, manifest: Manifest) -> list[Path]:
    """The manifest comes last. What lies behind a link that the user has made is not ours."""
    return [
        path / name
        for name in (*manifest.files, MANIFEST)
        if not any((path / inner).is_symlink() for inner in Path(name).parents)
    ]


def delete(path: Path) -> Path | None:
    """Delete a checkpoint that lies in its slot. If that fails, the next attempt tries again.

    Files that the user has put into its folder move to `NAME.pruned`, whose path is returned.
    """
    with suppress(OSError):
        kept = None
        if path.is_symlink():
            os.unlink(path)
        elif _delete_own_files(path):
            kept = catalog.free_path(path.parent.with_name(path.name), "pruned")
            os.rename(path, kept)
        else:
            os.rmdir(path)
        os.rmdir(path.parent)
        return kept
    return None


def _delete_own_files(path: Path) -> bool:
    """Returns whether files of the user's are left."""
    with suppress(DamagedCheckpointError):  # After a kill, the manifest may be gone already.
        *tensors, manifest = _own_files(path, read_manifest(path))
        for file in tensors:
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(file)
        inners = {path / each for file in tensors for each in file.relative_to(path).parents[:-1]}
        for inner in sorted(inners, reverse=True):  # The deepest first.
            if inner.is_dir() and not _has_foreign(inner):
                os.rmdir(inner)
        os.unlink(manifest)
    return _has_foreign(path)


def _has_foreign(path: Path) -> bool:
    # NFS gives such a name to a deleted file for as long as a process has it open.
    return any(not name.startswith(".nfs") for name in os.listdir(path))


def stats_of(entry: Entry) -> list[os.stat_result]:
    """Of the files that deleting this checkpoint would unlink."""
    found = []
    for file in _own_files(*entry):
        with suppress(FileNotFoundError):
            found.append(os.lstat(file))
    return found


def freed(deleted: Iterable[os.stat_result]) -> int:
    """A file with several hard links frees its bytes once, and only if all of its links go."""
    links = Counter((each.st_dev, each.st_ino, each.st_nlink, each.st_size) for each in deleted)
    return sum(size for (_, _, total, size), count in links.items() if count >= total)
