"""A checkpoint's files, verified and in memory."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from runmgr import credentials
from runmgr.errors import DamagedCheckpointError
from runmgr.messages import warn
from runmgr.objects.encoder import Decoder
from runmgr.store import manifest as manifests
from runmgr.store.frozen_names import frozen_files, is_frozen
from runmgr.store.manifest import Manifest
from runmgr.store.paths import TRAINER_STATE, state_file
from runmgr.tensors import parity, sharded, tensorread
from runmgr.tensors.tensorread import FileContents, Test, Views
from runmgr.tracked.kinds.base import MODULE, OPTIMIZER

Place = Callable[[torch.Tensor, str], torch.Tensor]
Sharing = dict[int, dict[int, Any]]  # For each file, what occurs twice in it.
_FILES_AT_ONCE = 2


class _File(NamedTuple):
    tree: Any
    tensors: dict[str, torch.Tensor]
    offsets: dict[str, list[int]]


class Saved:
    """Files are read when first needed, and their hashes checked in that same read."""

    def __init__(
        self, path: Path, manifest: Manifest, rank: int = 0, device: torch.device | None = None
    ) -> None:
        """`device` is given by an attempt that resumes on it. As nothing can prune the checkpoint
        then, tensors that will only be copied into place are views of the files, until `close`.
        """
        self.path = path
        self.manifest = manifest
        self.kinds = dict(manifest.objects)  # Rank 0's, until a rank puts in what it has named.
        self._rank = rank
        self._device = device
        self._views = Views()
        self._files: dict[str, _File] = {}
        self._verified: set[str] = set()
        self._has_damage: set[str] = set()  # The modules' files with damage among their parts.

    def read_share(self, ranks: int) -> None:
        """Read what this rank needs. Between them, `ranks` ranks verify every file."""

        def read(name: str) -> None:
            owner = int(name.partition("/")[0].removeprefix("rank")) if "/" in name else 0
            if owner in (0, self._rank):
                self._read(name)
                self._check_parity(name)
            elif owner % ranks == self._rank:
                manifests.verify_file(self.path, name, self.manifest)
                if frozen_files(self.manifest.files, name):
                    self._read(name, is_others=True)

        names = [name for name in self.manifest.files if not is_frozen(name)]
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(read, names))
        self._verified = set(names)

    def close(self) -> int:
        """Let go of the files. Returns how many of their bytes were still in use, and so copied."""
        for file in self._files.values():
            file.tensors.clear()
        self._files.clear()
        return self._views.detach()

    def _read(self, name: str, wanted: Test | None = None, is_others: bool = False) -> _File:
        """With its frozen tensors. Of another rank's file, only a few shards will be used."""
        if name not in self._files:
            metadata, tensors, _ = self._contents(name, wanted, is_others)
            try:
                tree, offsets = (
                    json.loads(credentials.reveal(metadata[key], as_json=True))
                    for key in ("state", "offsets")
                )
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise manifests.damaged(self.path, f"{name} is unreadable, as {error}") from None
            for part in frozen_files(self.manifest.files, name)[:-1]:
                # A part may still have an old value of a tensor that is no longer frozen.
                tensors = self._part(name, part, wanted, is_others).tensors | tensors
            self._files[name] = _File(tree, tensors, offsets)
        return self._files[name]

    def _contents(self, name: str, wanted: Test | None, is_others: bool) -> FileContents:
        manifests.check_size(self.path, name, self.manifest)
        views = self._views if self._device or is_others else None
        try:
            if is_others and name in self._verified:
                return tensorread.view(self.path / name, self._views)
            private = None if is_others else self._taken_over
            contents = tensorread.read(self.path / name, wanted, views, private)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise manifests.damaged(self.path, f"{name} is unreadable, as {error}") from None
        manifests.check_digest(self.path, name, self.manifest, contents.digest)
        return contents

    def _taken_over(self, metadata: dict[str, str]) -> Test:
        """An optimizer on the CPU keeps the very tensors that it is given, shards aside."""
        is_on_cpu = self._device is not None and self._device.type == "cpu"
        kinds = self.manifest.objects.items() if is_on_cpu else ()
        prefixes = tuple(f"{name}/" for name, kind in kinds if kind == OPTIMIZER)
        shards = json.loads(metadata["offsets"])
        return lambda tensor: tensor.startswith(prefixes) and tensor not in shards

    def _part(self, file: str, part: str, wanted: Test | None, is_others: bool) -> FileContents:
        try:
            return self._contents(part, wanted, is_others)
        except DamagedCheckpointError as error:
            rest = [self.path / n for n in frozen_files(self.manifest.files, file) if n != part]
            if (content := parity.rebuilt(rest, self.manifest.files[part])) is None:
                raise
            self._has_damage.add(file)
            warn(f"{error} Its content was rebuilt from the parity file, so nothing is lost.")
            return tensorread.view(content, Views())

    def _check_parity(self, file: str) -> None:
        for name in frozen_files(self.manifest.files, file)[-1:]:
            try:
                manifests.verify_file(self.path, name, self.manifest)
            except DamagedCheckpointError as error:
                self._has_damage.add(file)
                warn(f"{error} The weights are sound, so nothing is lost.")

    def frozen_record(self) -> dict[str, Any]:
        """What this rank's next save may share with this checkpoint: nothing that is damaged."""
        own = self._files.get(state_file(TRAINER_STATE, self._rank))
        record = own.tree.get("frozen", {}) if own else {}
        return {file: known for file, known in record.items() if file not in self._has_damage}

    def frozen_keys(self, name: str) -> set[str]:
        """The keys of a module's parameters that took no gradient, tied ones under each key."""
        extras = self._read(state_file(TRAINER_STATE), lambda tensor: False).tree.get("extras", {})
        frozen = set(extras.get(name, {}).get("frozen", ()))
        tree = self._read(state_file(name), lambda tensor: False).tree
        stored = {k: node.get("name", k) for k, node in tree.items() if isinstance(node, dict)}
        tied = {stored[key] for key in frozen & stored.keys()}
        return {key for key in stored if stored[key] in tied}

    def read_trainers_again(self) -> None:
        """For when tensors that were handed out have been changed."""
        names = {state_file(TRAINER_STATE, rank) for rank in (0, self._rank)} & self._files.keys()
        for name in names:
            del self._files[name]
            self._read(name)

    def _chunks(self, stem: str, tensor: str) -> Iterator[sharded.Chunk]:
        # Own file first: with the same ranks as before, no other is opened.
        for rank in sorted(range(self.manifest.ranks), key=lambda rank: rank != self._rank):
            if (name := state_file(stem, rank)) in self.manifest.files:
                file = self._read(name, is_others=True)
                if tensor in file.offsets:
                    part = file.tensors[tensor]
                    yield sharded.Chunk(file.offsets[tensor], part.shape, part.__getitem__)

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
        if self.kinds[name] != MODULE:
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

    def unnamed(self, place: Place, shared: Sharing) -> Any:
        """This rank's unnamed state. The named objects that it shares with are decoded first."""
        file = next(self._trainers(False))
        common = shared.setdefault(id(file), {})
        return self._decode(TRAINER_STATE, file, file.tree["unnamed"]["state"], place, common)

    def only(self, name: str) -> Any:
        """One object's state, without keeping the other tensors of its file."""
        if self.kinds[name] not in (MODULE, OPTIMIZER):  # An optimizer may refer to the others.
            self._read(state_file(TRAINER_STATE), lambda tensor: tensor.startswith(name))
        return self.state(name)
