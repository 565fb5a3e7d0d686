"""A checkpoint's files, verified and in memory."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from runmgr.state import sharded, tensorfile
from runmgr.state.codec import Decoder
from runmgr.state.objects import MODULE
from runmgr.store import manifest as manifests
from runmgr.store.manifest import Manifest
from runmgr.store.paths import TRAINER_STATE, state_file

Place = Callable[[torch.Tensor, str], torch.Tensor]
Sharing = dict[int, dict[int, Any]]  # For each file, what occurs twice in it.


class _File(NamedTuple):
    tree: Any
    tensors: dict[str, torch.Tensor]
    offsets: dict[str, list[int]]


class Saved:
    """Files are read when first needed, and their hashes checked in that same read."""

    def __init__(self, path: Path, manifest: Manifest, rank: int = 0) -> None:
        self.path = path
        self.manifest = manifest
        self._rank = rank
        self._files: dict[str, _File] = {}
        self._verified: set[str] = set()
        self._lazy: dict[str, tuple[Any, dict[str, list[int]]]] = {}

    def read_share(self, ranks: int) -> None:
        """Read what this rank needs. Between them, `ranks` ranks verify every file."""
        for name in self.manifest.files:
            owner = int(name.partition("/")[0].removeprefix("rank")) if "/" in name else 0
            if owner in (0, self._rank):
                self._read(name)
            elif owner % ranks == self._rank:
                manifests.verify_file(self.path, name, self.manifest)
        self._verified = set(self.manifest.files)

    def _read(self, name: str, wanted: Callable[[str], bool] | None = None) -> _File:
        if name not in self._files:
            manifests.check_size(self.path, name, self.manifest)
            try:
                metadata, tensors, digest = tensorfile.read(self.path / name, wanted)
                manifests.check_digest(self.path, name, self.manifest, digest)
                tree, offsets = (json.loads(metadata[key]) for key in ("state", "offsets"))
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise manifests.damaged(self.path, f"{name} is unreadable, as {error}") from None
            self._files[name] = _File(tree, tensors, offsets)
        return self._files[name]

    def read_trainers_again(self) -> None:
        """For when tensors that were handed out have been changed."""
        names = {state_file(TRAINER_STATE, rank) for rank in (0, self._rank)} & self._files.keys()
        for name in names:
            del self._files[name]
            self._read(name)

    def _chunks(self, stem: str, tensor: str) -> Iterator[sharded.Chunk]:
        # Own file first: with the same ranks as before, no other is opened.
        for rank in sorted(range(self.manifest.ranks), key=lambda rank: rank != self._rank):
            name = state_file(stem, rank)
            if file := self._files.get(name):
                if tensor in file.offsets:
                    part = file.tensors[tensor]
                    yield sharded.Chunk(file.offsets[tensor], part.shape, part.__getitem__)
            elif name in self.manifest.files:
                handle, offsets = self._open_lazily(name)
                if tensor in offsets:
                    part = handle.get_slice(tensor)
                    yield sharded.Chunk(offsets[tensor], part.get_shape(), part.__getitem__)

    def _open_lazily(self, name: str) -> tuple[Any, dict[str, list[int]]]:
        if name not in self._lazy:
            if name not in self._verified:
                manifests.verify_file(self.path, name, self.manifest)
            handle = tensorfile.open_lazily(self.path / name)
            self._lazy[name] = handle, json.loads(handle.metadata()["offsets"])
        return self._lazy[name]

    def _decode(
        self, stem: str, file: _File, tree: Any, place: Place | None, shared: Any = None
    ) -> Any:
        decoder = Decoder(file.tensors, lambda tensor: self._chunks(stem, tensor), place, shared)
        return decoder.decode(tree)

    def _trainers(self, shared: bool) -> Iterator[_File]:
        """This rank's own trainer state, then rank 0's, which holds all that is shared."""
        if 0 < self._rank < self.manifest.ranks and not shared:
            yield self._read(state_file(TRAINER_STATE, self._rank))
        yield self._read(state_file(TRAINER_STATE))

    def get(
        self,
        section: str,
        name: str,
        default: Any = None,
        place: Place | None = None,
        shared: bool = False,
    ) -> Any:
        """A new decoding each time. Its tensors are the reader's own, unless `place` copies."""
        for file in self._trainers(shared):
            if name in file.tree.get(section, {}):
                return self._decode(TRAINER_STATE, file, file.tree[section][name], place)
        return default

    def extras(self, name: str, place: Place, shared: bool = False) -> dict[str, Any]:
        """Only `attributes` are placed. Gradients and buffers are copied into live tensors."""
        for file in self._trainers(shared):
            if node := file.tree.get("extras", {}).get(name):
                return {
                    key: self._decode(
                        TRAINER_STATE, file, item, place if key == "attributes" else None
                    )
                    for key, item in node.items()
                }
        return {}

    def state(self, name: str, place: Place | None = None, shared: Sharing | None = None) -> Any:
        """Objects that are decoded with one `shared` have in common what they had at the save."""
        shared = {} if shared is None else shared
        if self.manifest.objects[name] != MODULE:
            for file in self._trainers(False):
                if name in file.tree.get("objects", {}):
                    tree, common = file.tree["objects"][name], shared.setdefault(id(file), {})
                    return self._decode(TRAINER_STATE, file, tree, place, common)
            return None
        own = state_file(name, self._rank)
        file = self._read(own if own in self.manifest.files else state_file(name))
        if file.tree is None:
            file = self._read(state_file(name))
        return self._decode(name, file, file.tree, place, {})

    def only(self, name: str) -> Any:
        """One object's state, without keeping the other tensors of its file."""
        if self.manifest.objects[name] != MODULE:
            self._read(state_file(TRAINER_STATE), lambda tensor: tensor.startswith(name))
        return self.state(name)
