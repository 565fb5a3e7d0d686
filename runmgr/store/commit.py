"""Making a checkpoint appear in one atomic step."""

import os
from collections.abc import Iterable
from pathlib import Path

from runmgr.store import catalog, files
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
        _make_parents(staging, name)
        digests[name] = files.write_file(staging / name, pieces)
    _sync_parents(staging, digests)
    return digests


def link(staging: Path, source: Path, names: list[str]) -> list[str]:
    """Give a staging folder hard links to a checkpoint's files. Returns those left to copy."""
    refused = []
    for name in names:
        _make_parents(staging, name)
        try:
            os.link(source / name, staging / name)
        except OSError:  # Some filesystems have none, or only so many. A copy reports all else.
            refused.append(name)
    _sync_parents(staging, names)
    return refused


def _make_parents(staging: Path, name: str) -> None:
    for folder in reversed(Path(name).parents[:-1]):
        (staging / folder).mkdir(exist_ok=True)


def _sync_parents(staging: Path, names: Iterable[str]) -> None:
    for folder in {folder for name in names for folder in Path(name).parents[:-1]}:
        files.sync(staging / folder)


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
