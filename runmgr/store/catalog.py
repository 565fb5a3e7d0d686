"""The one definition of a run's checkpoints, shared by listing, resuming and pruning."""

import os
import re
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from runmgr.errors import DamagedCheckpointError
from runmgr.messages import failing_to
from runmgr.store import files
from runmgr.store.annotations import Annotations, read_annotations
from runmgr.store.manifest import Manifest, read_manifest
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record

_NAME = re.compile(r"([0-9]{6,})_[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9-]{8}Z_step[0-9]+(\.damaged)?")


class Entry(NamedTuple):
    path: Path
    manifest: Manifest


class Catalog(NamedTuple):
    """A run's checkpoints at one moment. Their metrics include the scores that were added later."""

    entries: list[Entry]  # Oldest first. Their manifests are sound; their files are not checked.
    broken: dict[Path, DamagedCheckpointError]  # Those whose manifest is not.
    set_aside: list[Path]
    copies: list[Path]  # Named like checkpoints, but made under another name or by another run.
    annotations: Annotations


def sequence(name: str) -> int:
    return int(name.partition("_")[0])


def is_name(name: str) -> bool:
    """Whether a checkpoint that is in use may be called this."""
    return bool((match := _NAME.fullmatch(name)) and not match[2])


def _names(folder: RunFolder) -> list[str]:
    try:
        names = os.listdir(folder.checkpoints)
    except FileNotFoundError:
        return []
    return sorted(filter(_NAME.fullmatch, names), key=lambda name: (sequence(name), name))


def has_checkpoints(folder: RunFolder) -> bool:
    return bool(_names(folder))


def next_name(folder: RunFolder, created: datetime, step: int) -> str:
    number = max(map(sequence, _names(folder)), default=0) + 1
    return f"{number:06}_{created:%Y-%m-%dT%H-%M-%S}Z_step{step}"


def scan(folder: RunFolder, run_id: str | None = None) -> Catalog:
    run_id = run_id or read_record(folder).id
    with failing_to(f"read the checkpoints of {folder}"):
        while True:
            names = _names(folder)
            catalog, vanished = _read(folder, names, run_id)
            # A live writer pruned meanwhile, so it has committed something newer too.
            if not vanished or _names(folder) == names:
                return catalog


def _read(folder: RunFolder, names: list[str], run_id: str | None) -> tuple[Catalog, bool]:
    catalog, vanished = Catalog([], {}, [], [], read_annotations(folder)), False
    parent = folder.checkpoints
    for name in names:
        path = parent / name
        if name.endswith(".damaged"):
            catalog.set_aside.append(path)
            continue
        try:
            manifest = read_manifest(path)
        except (FileNotFoundError, NotADirectoryError):
            vanished = True
        except DamagedCheckpointError as error:
            catalog.broken[path] = error
        else:
            if manifest.name == name and run_id in (None, manifest.run):
                catalog.entries.append(Entry(path, catalog.annotations.scored(manifest)))
            else:
                catalog.copies.append(path)
    return catalog, vanished


def set_aside(path: Path, why: str = "damaged") -> Path:
    """Take a checkpoint out of the list, keeping every byte of it."""
    target, count = path.with_name(f"{path.name}.{why}"), 1
    if path.exists():
        while target.exists():  # A mirror has brought it back since it was last set aside.
            count += 1
            target = path.with_name(f"{path.name}.{why}.{count}")
        os.rename(path, target)
        files.sync(path.parent)
    return target
