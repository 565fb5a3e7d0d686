"""A run that is made from something else appears whole, or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from runmgr.errors import ConfigError
from runmgr.messages import failing_to
from runmgr.store import files
from runmgr.store.paths import RunFolder
from runmgr.store.record import RunRecord, write_record


@contextmanager
def creating(folder: RunFolder) -> Iterator[tuple[RunFolder, RunRecord]]:
    """Yields a hidden folder to fill, and its record."""
    if os.path.lexists(folder.path):
        raise ConfigError(f"{folder} already exists. Choose another --name.")
    with failing_to(f"create {folder}"):
        files.make_folder(folder.path.parent)
        with files.replacing(folder.path) as scratch:
            draft, record = RunFolder(scratch), RunRecord(id=os.urandom(8).hex())
            files.make_folder(draft.checkpoints)
            yield draft, record
            write_record(draft, record, files.unfenced)
