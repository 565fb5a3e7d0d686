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


def names(folder: RunFolder) -> list[str]:
    """Of all folders that are named like checkpoints, oldest first."""
    found = filter(_NAME.fullmatch, files.fresh_listing(folder.checkpoints))
    return sorted(found, key=lambda name: (sequence(name), name))


def has_checkpoints(folder: RunFolder) -> bool:
    return bool(names(folder))


def next_name(folder: RunFolder, created: datetime, step: int) -> str:
    # Every save does this, so it looks closely only at the names that may have the highest number.
    listing = files.fresh_listing(folder.checkpoints)
    listing.sort(reverse=True)
    if any(name[6:7].isdigit() for name in listing):  # Past 999999, the order of text is wrong.
        listing = names(folder)[::-1]
    newest = next(filter(_NAME.fullmatch, listing), "0")
    return f"{sequence(newest) + 1:06}_{created:%Y-%m-%dT%H-%M-%S}Z_step{step}"


def scan(folder: RunFolder, run_id: str | None = None) -> Catalog:
    run_id = run_id or read_record(folder).id
    with failing_to(f"read the checkpoints of {folder}"):
        while True:
            listed = names(folder)
            catalog, vanished = _read(folder, listed, run_id, read_annotations(folder))
            # If a live writer has pruned meanwhile, it has also committed a newer checkpoint.
            if not vanished or names(folder) == listed:
                return catalog


def look_up(folder: RunFolder, name: str, annotations: Annotations) -> Catalog:
    """A catalog of this one name. It is empty if the checkpoint is gone."""
    with failing_to(f"read the checkpoints of {folder}"):
        return _read(folder, [name], read_record(folder).id, annotations)[0]


def _read(
    folder: RunFolder, listed: list[str], run_id: str | None, annotations: Annotations
) -> tuple[Catalog, bool]:
    catalog, vanished = Catalog([], {}, [], [], annotations), False
    parent = folder.checkpoints
    for name in listed:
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
                catalog.entries.append(Entry(path, annotations.scored(manifest)))
            else:
                catalog.copies.append(path)
    return catalog, vanished


def free_path(path: Path, suffix: str) -> Path:
    """`NAME.suffix`, with a number if that is taken: a mirror can bring a checkpoint back."""
    target, count = path.with_name(f"{path.name}.{suffix}"), 1
    while target.exists():
        count += 1
        target = path.with_name(f"{path.name}.{suffix}.{count}")
    return target


def set_aside(path: Path, why: str = "damaged") -> Path:
    """Take a checkpoint out of the list, keeping every byte of it."""
    if not path.exists():
        return path.with_name(f"{path.name}.{why}")
    os.rename(path, target := free_path(path, why))
    files.sync(path.parent)
    return target
