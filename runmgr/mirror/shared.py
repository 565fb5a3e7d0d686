"""The files of frozen tensors, which checkpoints share. Each travels once, in either direction."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from runmgr.store import commit, files
from runmgr.store.catalog import Entry
from runmgr.store.files import Digest
from runmgr.store.frozen_names import frozen_files, is_frozen
from runmgr.store.manifest import Manifest

# With the name, since the parity of a single part has the part's content, and must stay a copy.
Key = tuple[str, Digest]


def keys_of(manifest: Manifest) -> list[Key]:
    return [(name, digest) for name, digest in manifest.files.items() if is_frozen(name)]


def is_parity(name: str) -> bool:
    return name.endswith(".parity")


def bytes_to_fetch(wanted: Iterable[Entry], present: Iterable[Entry]) -> int:
    manifests = [entry.manifest for entry in wanted]
    shared = {key for manifest in manifests for key in keys_of(manifest)}
    shared -= {key for entry in present for key in keys_of(entry.manifest)}
    own = [d.size for each in manifests for name, d in each.files.items() if not is_frozen(name)]
    return sum(own) + sum(digest.size for _, digest in shared)


def _group_of(manifest: Manifest, name: str) -> list[str]:
    """The parts and the parity file among which this is. Any one can be rebuilt from the others."""
    groups = (frozen_files(manifest.files, file) for file in manifest.files if not is_frozen(file))
    return next((group for group in groups if name in group), [])


def can_be_rebuilt(manifest: Manifest, damaged: Sequence[str]) -> bool:
    return all(len({*_group_of(manifest, name)} & {*damaged}) == 1 for name in damaged)


def rebuild(folder: Path, manifest: Manifest, name: str) -> bool:
    """Replace a damaged file by the XOR of the rest of its group. Returns whether it is sound."""
    others = [folder / each for each in _group_of(manifest, name) if each != name]
    (folder / name).unlink()
    found = commit.stage(folder, [(name, _xor(others, manifest.files[name].size))])
    return found[name] == manifest.files[name]


def _xor(paths: Sequence[Path], size: int) -> Iterator[bytes]:
    # By integers, since the mirror does without NumPy.
    readers = [files.read_pieces(path, size) for path in paths]
    for pieces in itertools.zip_longest(*readers, fillvalue=b""):
        total = 0
        for piece in pieces:
            total ^= int.from_bytes(piece, "little")
        yield total.to_bytes(max(map(len, pieces)), "little")


def take_from(
    sources: Sequence[Entry], is_sound: Callable[[Entry, str], bool], entry: Entry, target: Path
) -> set[str]:
    """Link those of a checkpoint's shared files that are on this disk. Returns their names."""
    taken = set()
    for name, digest in keys_of(entry.manifest):
        holders = (each for each in sources if each.manifest.files.get(name) == digest)
        if source := next((each.path for each in holders if is_sound(each, name)), None):
            target.mkdir(exist_ok=True)
            if commit.link(target, source, [name]):  # This filesystem has no hard links.
                copy = commit.stage(target, [(name, files.read_pieces(source / name))])
                if copy[name] != digest:
                    (target / name).unlink()
                    continue
            taken.add(name)
    return taken
