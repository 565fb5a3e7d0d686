"""`share_frozen`: tensors that training leaves alone are written once, and linked from then on.

They are spread over a few files, the *parts*, beside a parity file. Every checkpoint has hard links
to these, so its folder is complete, and any one of the files can be lost.
"""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from runmgr.store import commit, files
from runmgr.store.files import Digest
from runmgr.store.frozen_names import frozen_files, frozen_parity, frozen_part
from runmgr.store.manifest import Manifest, check_digest
from runmgr.tensors import parity
from runmgr.tensors.checksum import checksums
from runmgr.tensors.snapshot import Documents
from runmgr.tensors.tensorfile import Document

Sums = dict[str, str]  # By tensor: where its checksum was computed, its type, shape and checksum.
_MOST_PARTS = 8
_LEAST_BYTES = 1 << 20


class _Known(NamedTuple):
    """What the last checkpoint had of one module's frozen tensors."""

    shared: Sums  # Those in its parts,
    rest: Sums  # and those in the module's own file.


class Sharing(NamedTuple):
    """Which files of frozen tensors one checkpoint has."""

    written: list[str]  # New parts.
    links: list[str]  # Parts and parity files of the last checkpoint.
    record: dict[str, dict[str, Sums]]  # A `_Known` for each module's own file.


class SplitFiles(NamedTuple):
    """One checkpoint's files, with the frozen tensors taken out of the modules' own."""

    documents: Documents
    parts: Documents
    sharing: Sharing


def _bytes(document: Document, names: Iterable[str]) -> int:
    return sum(document.tensors[name].nbytes for name in names)


def _without(document: Document, names: Collection[str]) -> Document:
    return document._replace(tensors={k: t for k, t in document.tensors.items() if k not in names})


def _is_worth_sharing(document: Document, names: Iterable[str]) -> bool:
    return _bytes(document, names) >= max(_LEAST_BYTES, _bytes(document, document.tensors) // 10)


def _sums(tensors: Mapping[str, torch.Tensor]) -> Sums:
    found = zip(tensors.items(), checksums(list(tensors.values())), strict=True)
    return {k: f"{t.device.type} {t.dtype} {list(t.shape)} {each.hex()}" for (k, t), each in found}


def _has_changed(before: str | None, now: str) -> bool:
    # Each kind of device has its own checksum, so after a move there is no telling.
    return before is not None and before != now and before.split()[0] == now.split()[0]


def _spread(file: str, tensors: Mapping[str, torch.Tensor]) -> Documents:
    """In parts of like size: the parity file is as large as the largest."""
    sizes = [tensor.nbytes for tensor in tensors.values()]
    count = min(_MOST_PARTS, math.ceil(sum(sizes) / max(sizes)))
    parts, loads = [Document(None, {}, {}) for _ in range(count)], [0] * count
    for name in sorted(tensors, key=lambda name: -tensors[name].nbytes):
        lightest = loads.index(min(loads))
        parts[lightest].tensors[name] = tensors[name]
        loads[lightest] += tensors[name].nbytes
    return {frozen_part(file, number): part for number, part in enumerate(parts, 1)}


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns


def frozen_bytes(documents: Documents, frozen: Mapping[str, list[str]]) -> int:
    return sum(_bytes(documents[file], names) for file, names in frozen.items())


class Shelf:
    """This rank's frozen tensors that are on the disk, and the checkpoint that has them."""

    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}  # By the module's own file.
        self._folder = Path()
        self._digests: dict[str, Digest] = {}
        self._stamps: dict[str, tuple[int, int] | None] = {}

    def follow(
        self, folder: Path, digests: Mapping[str, Digest], record: Mapping[str, Mapping[str, Sums]]
    ) -> None:
        """Link from this checkpoint, whose files have just been written or verified."""
        self._known = {file: _Known(**known) for file, known in record.items()}
        names = [name for file in record for name in frozen_files(digests, file)]
        self._folder, self._digests = folder, {name: digests[name] for name in names}
        self._stamps = {name: _stamp(folder / name) for name in names}

    def _intact(self, file: str) -> list[str]:
        """The module's shared files, unless anything has touched one of them."""
        names = frozen_files(self._digests, file)
        stamps = [_stamp(self._folder / name) for name in names]
        return names if all(stamps) and stamps == [self._stamps[name] for name in names] else []

    def expected(self, documents: Documents, frozen: Mapping[str, list[str]]) -> Documents:
        """What the next save will probably copy. Nothing is hashed."""
        found = dict(documents)
        for file, names in frozen.items():
            if _is_worth_sharing(documents[file], names):
                known = self._known.get(file)
                found[file] = _without(documents[file], known.shared if known else set(names))
        return found

    def plan(self, documents: Documents, frozen: Mapping[str, list[str]]) -> SplitFiles:
        """`frozen` names, for each module's file, the tensors that take no gradient."""
        plan = SplitFiles(dict(documents), {}, sharing := Sharing([], [], {}))
        for file, names in frozen.items():
            if not _is_worth_sharing(document := documents[file], names):
                continue
            # By content, since a write through `.data` leaves no other trace.
            sums = _sums({name: document.tensors[name] for name in names})
            known, links = self._known.get(file, _Known({}, {})), self._intact(file)
            before = known.shared | known.rest
            # What changed since the last save, as an average of the weights does, will again.
            steady = {k: now for k, now in sums.items() if not _has_changed(before.get(k), now)}
            shared = {k: now for k, now in steady.items() if links and known.shared.get(k) == now}
            unshared = _bytes(document, steady) - _bytes(document, shared)
            stored = sum(self._digests[name].size for name in links[:-1])
            if not _is_worth_sharing(document, steady):
                shared = {}
            elif 4 * unshared > _bytes(document, shared) or stored > 2 * _bytes(document, shared):
                shared = steady
                plan.parts.update(_spread(file, {k: document.tensors[k] for k in shared}))
            else:
                sharing.links.extend(links)
            plan.documents[file] = _without(document, shared)
            rest = {k: now for k, now in sums.items() if k not in shared}
            sharing.record[file] = _Known(shared, rest)._asdict()
        sharing.written.extend(plan.parts)
        return plan

    def stage(self, staging: Path, sharing: Sharing, manifest: Manifest) -> dict[str, Digest]:
        """Add the links, and the parity of new parts, to a folder that has all other files."""
        digests = {name: self._digests[name] for name in sharing.links}
        unlinked = commit.link(staging, self._folder, sharing.links)
        copies = ((name, files.read_pieces(self._folder / name)) for name in unlinked)
        for name, found in commit.stage(staging, copies).items():
            check_digest(self._folder, name, manifest._replace(files=digests), found)
        groups = {file: frozen_files(sharing.written, file) for file in sharing.record}
        parities = (
            (frozen_parity(file), parity.xor([staging / name for name in names]))
            for file, names in groups.items()
            if names
        )
        return digests | commit.stage(staging, parities)
