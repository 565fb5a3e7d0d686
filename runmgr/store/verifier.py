"""Checking the files of many checkpoints, without reading a file that they share again."""

import os
from pathlib import Path

from runmgr.errors import DamagedCheckpointError
from runmgr.store import files
from runmgr.store.files import Digest
from runmgr.store.manifest import Manifest, check_digest, check_size


class Verifier:
    """The hashes of the files that it has read, by inode."""

    def __init__(self) -> None:
        self._digests: dict[tuple[int, int, int], Digest] = {}

    def verify(self, folder: Path, name: str, manifest: Manifest) -> None:
        check_size(folder, name, manifest)
        status = os.stat(folder / name)
        # With the time, since a live writer may prune a file and get its inode for a new one.
        key = status.st_dev, status.st_ino, status.st_mtime_ns
        if status.st_nlink < 2 or key not in self._digests:
            self._digests[key] = files.digest_of(folder / name)
        check_digest(folder, name, manifest, self._digests[key])

    def damage(self, folder: Path, name: str, manifest: Manifest) -> str | None:
        try:
            self.verify(folder, name, manifest)
        except DamagedCheckpointError as error:
            return str(error)
        return None
