"""Making a checkpoint appear, and old ones disappear, each in one atomic step.

Both rename through a scratch folder that exists before the lease is checked. Whoever takes the
lease over first clears such folders, so a writer that froze after its check fails at the rename.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from runmgr.config.settings import Settings
from runmgr.store import catalog, files, retention
from runmgr.store.catalog import Entry
from runmgr.store.files import Digest, Piece
from runmgr.store.manifest import Manifest, write_manifest
from runmgr.store.paths import RunFolder

Fence = Callable[[], None]  # Raises if the lease is lost.
Files = Iterable[tuple[str, Iterable[Piece]]]  # Names within a checkpoint, and their content.


def stage(staging: Path, contents: Files) -> dict[str, Digest]:
    """Put files on the disk in a hidden folder, which other ranks may be filling too."""
    digests = {}
    staging.mkdir(exist_ok=True)
    for name, pieces in contents:
        if "/" in name:
            (staging / name).parent.mkdir(exist_ok=True)
        digests[name] = files.write_file(staging / name, pieces)
    for folder in {(staging / name).parent for name in digests} - {staging}:
        files.sync(folder)
    return digests


def commit(folder: RunFolder, staging: Path, manifest: Manifest, fence: Fence) -> Entry:
    """Name and publish a staging folder, whose files are already on the disk."""
    manifest = manifest._replace(name=catalog.next_name(folder, manifest.created, manifest.step))
    write_manifest(staging, manifest)
    files.sync(staging)
    fence()
    path = folder.checkpoints / manifest.name
    os.rename(staging, path)
    files.sync(folder.checkpoints)
    return Entry(path, manifest)


def expired(entries: list[Entry], settings: Settings) -> list[Entry]:
    kept = retention.survivors([entry.manifest for entry in entries], settings)
    return [entry for index, entry in enumerate(entries) if index not in kept]


def remove(folder: RunFolder, entries: list[Entry], fence: Fence) -> None:
    if not entries:
        return
    trash = folder.checkpoints / files.scratch_name()
    os.mkdir(trash)
    try:
        fence()
        # Rename first: a half-deleted folder must never be listed.
        for entry in entries:
            if entry.path.exists():
                os.rename(entry.path, trash / entry.path.name)
        files.sync(folder.checkpoints)
    finally:
        files.discard(trash)
