"""Reading a folder of `torch.distributed.checkpoint`, whose own loader would run its pickles."""

import math
from pathlib import Path
from typing import Any

import torch

from runmgr.errors import CheckpointError
from runmgr.interchange import unpickle
from runmgr.interchange.unpickle import fields_of
from runmgr.messages import failing_to
from runmgr.tensors import sharded, tensorread
from runmgr.tensors.model_folder import DCP_METADATA, is_safetensors


def read(folder: Path, only: tuple[str, ...] = ()) -> dict[Any, Any]:
    """The dict that was saved, its shards put together. With `only`, the parts under such a key."""
    # Ranks that save without talking to each other write one file each.
    sources = sorted(folder.glob(f"*{DCP_METADATA}"))
    if not sources:
        raise CheckpointError(f"{folder} has no {DCP_METADATA}, so its save did not finish.")
    try:
        return _Folder(folder, sources).content(only)
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        raise CheckpointError(
            f"{folder} is damaged, or not laid out as usual: {error!r}."
        ) from None


class _Folder:
    """What the metadata says of each value: its place in the dict, and its pieces in the files."""

    def __init__(self, folder: Path, sources: list[Path]) -> None:
        self._folder = folder
        self._described: dict[str, dict[Any, Any]] = {}
        self._paths: dict[str, Any] = {}
        self._pieces: dict[str, dict[Any, dict[Any, Any]]] = {}  # By key, then by offset.
        self._bytes = sum(path.stat().st_size for path in folder.glob("__*.distcp"))
        self._safetensors: dict[Path, dict[str, torch.Tensor]] = {}
        for metadata in (fields_of(unpickle.load(source)) for source in sources):
            self._described |= {k: fields_of(v) for k, v in metadata["state_dict_metadata"].items()}
            self._paths |= fields_of(metadata.get("planner_data"))
            for index, place in metadata["storage_data"].items():
                key, offset = fields_of(index)["fqn"], fields_of(index).get("offset")
                self._pieces.setdefault(key, {})[offset] = fields_of(place)

    def content(self, only: tuple[str, ...]) -> dict[Any, Any]:
        paths = {key: tuple(self._paths.get(key, (key,))) for key in self._described}
        wanted = {key: path for key, path in paths.items() if set(path[:2]) & set(only)}
        content: dict[Any, Any] = {}
        for key, (*above, last) in (wanted or paths).items():
            inner = content
            for name in above:
                inner = inner.setdefault(name, {})
            inner[last] = self._value(key)
        return _with_lists(content)

    def _value(self, key: str) -> Any:
        pieces = self._pieces[key]
        if (shape := self._described[key].get("size")) is None:
            return self._piece(key, next(iter(pieces.values())))
        parts = {offset: self._piece(key, place) for offset, place in pieces.items()}
        if (first := next(iter(parts.values()))).shape == shape:
            return first
        if math.prod(shape) > self._bytes:
            raise CheckpointError(f"The shards of {key} in {self._folder} do not cover it.")
        chunks = [sharded.Chunk(at, part.shape, part.__getitem__) for at, part in parts.items()]
        return sharded.fit(sharded.Shards(key, shape, first.dtype, lambda: chunks))

    def _piece(self, key: str, place: dict[Any, Any]) -> Any:
        if Path(name := place["relative_path"]).name != name:
            raise CheckpointError(f"{self._folder} names {name}, which is not a file in it.")
        path = self._folder / name
        if place.get("transform_descriptors"):
            raise CheckpointError(
                f"{path} is compressed, which runmgr cannot read. Save it again without a "
                "compression extension such as ZStandard."
            )
        if not path.is_file():
            raise CheckpointError(f"{self._folder} lacks {name}. Copy every rank's files into it.")
        with failing_to(f"read {path}"), open(path, "rb") as file:
            if is_safetensors(file.read(16)):
                if path not in self._safetensors:
                    self._safetensors[path] = tensorread.read(path).tensors
                return self._safetensors[path][key]
            file.seek(place["offset"])
            return unpickle.loads(file.read(min(place["length"], self._bytes)), str(path))


def _with_lists(content: dict[Any, Any]) -> Any:
    """Turn dicts with the keys 0, 1, ... back into lists.

    DCP stores the keys of real dicts as text, so an integer in a path is a list's index.
    """
    found = {k: _with_lists(v) if type(v) is dict else v for k, v in content.items()}
    if found and all(type(key) is int for key in found) and sorted(found) == [*range(len(found))]:
        return [found[index] for index in range(len(found))]
    # Keys that were integers, such as an optimizer's positions and a schedule's milestones. The key
    # of a weight stays text.
    if all(str(key).isdecimal() and not torch.is_tensor(value) for key, value in found.items()):
        return {int(key): value for key, value in found.items()}
    return found
