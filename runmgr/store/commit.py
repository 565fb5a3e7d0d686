"""Making a checkpoint appear in one atomic step, and finding those that it makes expire."""

import os
from collections.abc import Iterable
from pathlib import Path

from runmgr.config.settings import Settings
from runmgr.store import catalog, files, retention
from runmgr.store.catalog import Entry
from runmgr.store.files import Digest, Fence, Piece
from runmgr.store.manifest import Manifest, write_manifest
from runmgr.store.paths import RunFolder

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
