"""`checkpoint.json`: what a checkpoint holds, and the hashes that prove it."""

import enum
import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from runmgr.errors import CheckpointError, DamagedCheckpointError
from runmgr.store import files
from runmgr.store.files import Digest
from runmgr.store.paths import FORMAT, MANIFEST, shown

# The first line holds the hash of every byte after it.
_HASH_LINE = b'{"xxh3": "%s",\n'
_FILE_NAME = re.compile(r"(rank[0-9]+/)?(frozen/)?[^/\0]+\.(safetensors|parity)")
_MAX_BYTES = 64 << 20


class LogLengths(NamedTuple):
    """How far the logs had got: bytes of metrics, and bytes of the event file with this number."""

    metrics: int = 0
    event_file: int = 0
    events: int = 0


class Occasion(enum.StrEnum):
    """Why a checkpoint was taken."""

    CODE = "code"  # `run.save`, or a loop's end.
    COUNT = "count"  # `save_every`, in steps.
    CHANCE = "chance"  # A stop, or `save_every` as a time.


class NotFinite(NamedTuple):
    """The step of the first checkpoint whose weights had NaN or infinity, and one such tensor."""

    since: int
    tensor: str


class Manifest(NamedTuple):
    name: str
    run: str
    step: int
    epoch: int
    created: datetime
    metrics: dict[str, float]
    objects: dict[str, str]  # The kind of each tracked object.
    files: dict[str, Digest]
    hparams: str  # As YAML.
    logs: LogLengths = LogLengths()
    ranks: int = 1
    attempt: int = 0
    seconds: float = 0.0  # Since the attempt began,
    blocked: float = 0.0  # and how many of them training waited for checkpoints.
    format: int = FORMAT
    occasion: str = Occasion.CODE
    needs: tuple[int, ...] = ()  # Steps whose checkpoints stay while this one is the newest.
    not_finite: NotFinite | None = None
    is_interim: bool = False  # Taken by `save_every: auto`, between two that are ten minutes apart.

    @property
    def size(self) -> int:
        return sum(digest.size for digest in self.files.values())


def damaged(folder: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{shown(folder)} is damaged: {cause}.")


def newer_format(path: Path, found: int, newest: int = FORMAT) -> CheckpointError:
    return CheckpointError(
        f"{shown(path)} has format {found}, which is newer than this runmgr reads ({newest}). "
        "Upgrade runmgr."
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {"format": manifest.format} | manifest._asdict()
    fields["created"] = manifest.created.isoformat()
    fields["files"] = {name: digest._asdict() for name, digest in manifest.files.items()}
    fields["logs"] = manifest.logs._asdict()
    fields["not_finite"] = manifest.not_finite and manifest.not_finite._asdict()
    files.write_file(folder / MANIFEST, [seal(fields)])


def seal(fields: dict[str, Any]) -> bytes:
    body = json.dumps(fields, indent=1).encode().removeprefix(b"{\n") + b"\n"
    return _hash_line(body) + body


def _hash_line(body: bytes) -> bytes:
    return _HASH_LINE % xxhash.xxh3_128_hexdigest(body).encode()


def _is_sealed(data: bytes) -> bool:
    return data.startswith(_hash_line(data.partition(b"\n")[2]))


def read_manifest(folder: Path) -> Manifest:
    """Raises DamagedCheckpointError for wrong content. A failure to read stays an OSError."""
    try:
        with open(f"{folder}/{MANIFEST}", "rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, _MAX_BYTES))
    except (FileNotFoundError, IsADirectoryError):
        raise _missing(folder, MANIFEST) from None
    try:
        fields = json.loads(data)
        found = fields["format"]
        if type(found) is int and found > FORMAT and not _is_flipped_format(data, found):
            raise newer_format(folder, found)
        if not _is_sealed(data):
            raise damaged(folder, f"{MANIFEST} does not match its hash")
        return _from_fields(fields)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise damaged(folder, f"{MANIFEST} cannot be understood") from None


def _is_flipped_format(data: bytes, found: int) -> bool:
    """Whether one flipped bit, and no newer runmgr, raised the format."""
    return any(
        _is_sealed(data.replace(b'"format": %d' % found, b'"format": %d' % known, 1))
        for known in range(1, FORMAT + 1)
        if (found ^ known).bit_count() == 1
    )


def _from_fields(fields: dict[str, Any]) -> Manifest:
    # Format 1 had none of these.
    fields = {
        "occasion": Occasion.CODE,
        "needs": (),
        "not_finite": None,
        "is_interim": False,
    } | fields
    known = {name: fields[name] for name in Manifest._fields}
    known["created"] = datetime.fromisoformat(known["created"]).astimezone(UTC)
    known["files"] = {name: Digest(**digest) for name, digest in known["files"].items()}
    known["logs"] = LogLengths(**known["logs"])
    known["needs"] = tuple(known["needs"])
    if bad := known["not_finite"]:
        known["not_finite"] = NotFinite(int(bad["since"]), str(bad["tensor"]))
    found = Manifest(**known)
    counts = [found.step, found.epoch, found.attempt, found.ranks - 1, *found.logs, *found.needs]
    counts += [digest.size for digest in found.files.values()]
    numbers = [found.seconds, found.blocked, *found.metrics.values()]
    texts = [found.name, found.run, found.hparams, *found.objects.values()]
    if not (
        all(type(count) is int and 0 <= count < 2**63 for count in counts)
        and found.ranks <= len(found.files)
        and all(isinstance(number, int | float) for number in numbers)
        and all(type(text) is str for text in texts)
        and all(map(_FILE_NAME.fullmatch, found.files))
    ):
        raise ValueError
    return found


def _missing(folder: Path, name: str) -> Exception:
    if folder.is_dir():
        return damaged(folder, f"{name} is missing")
    return FileNotFoundError(2, "The checkpoint is gone; it may have been pruned", str(folder))


def check_size(folder: Path, name: str, manifest: Manifest) -> None:
    if name not in manifest.files:
        raise damaged(folder, f"{MANIFEST} does not list {name}")
    try:
        size = os.stat(folder / name).st_size
    except (FileNotFoundError, NotADirectoryError):
        raise _missing(folder, name) from None
    if size != manifest.files[name].size:
        raise damaged(folder, f"{name} has {size:,} bytes instead of {manifest.files[name].size:,}")


def check_digest(folder: Path, name: str, manifest: Manifest, found: Digest | None) -> None:
    if found != manifest.files[name]:
        raise damaged(folder, f"{name} does not match its hash")


def verify_file(folder: Path, name: str, manifest: Manifest) -> None:
    check_size(folder, name, manifest)
    check_digest(folder, name, manifest, files.digest_of(folder / name))
