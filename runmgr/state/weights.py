"""Files that hold only weights: reading other people's, and writing ones that need no runmgr."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from runmgr.errors import CheckpointError, ConfigError
from runmgr.messages import failing_to, listed, warn
from runmgr.state import tensorfile, unpickle
from runmgr.state.unpickle import StandIn, fields_of
from runmgr.store import files

_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model")
_MOST_MODULES = 1_000_000


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def read_content(path: Path) -> Any:
    """What a safetensors, torch or pickle file holds, told apart by content."""
    if not is_safetensors(unpickle.check_content(path)):
        return unpickle.load(path)
    try:
        with failing_to(f"read {path}"):
            metadata, tensors, _ = tensorfile.read(path)
    except ValueError:
        raise CheckpointError(f"{path} is cut off or damaged. Copy or download it again.") from None
    if {"state", "offsets"} <= metadata.keys() and json.loads(metadata["offsets"]):
        raise CheckpointError(f"{path} holds one rank's shards. Name its checkpoint's folder.")
    return tensors


def is_module(value: Any) -> bool:
    return isinstance(value, StandIn) and {"_parameters", "_modules"} <= value.fields.keys()


def _walk(module: StandIn) -> Iterator[tuple[str, torch.Tensor]]:
    """What `state_dict` would give. Wrappers are known by the name of their class."""
    pending: list[tuple[str, Any]] = [("", module)]
    for _ in range(_MOST_MODULES):
        if not pending:
            return
        prefix, part = pending.pop()
        fields = fields_of(part)
        hidden = fields.get("_non_persistent_buffers_set")
        for name, tensor in (
            fields_of(fields.get("_parameters")) | fields_of(fields.get("_buffers"))
        ).items():
            if isinstance(tensor, torch.Tensor) and not (
                isinstance(hidden, set) and name in hidden
            ):
                yield f"{prefix}{name}", tensor
        is_wrapper = getattr(part, "kind", "") in (
            "DataParallel",
            "DistributedDataParallel",
            "OptimizedModule",
        )
        children = fields_of(fields.get("_modules")).items()
        pending += [
            (prefix if is_wrapper else f"{prefix}{name}.", child)
            for name, child in reversed(children)
        ]
        if len(prefix) > 10_000:
            break
    raise CheckpointError("The pickled module contains itself.")


def as_weights(value: Any) -> dict[str, torch.Tensor] | None:
    """The tensors of a state dict or a pickled module; None if it is neither."""
    if is_module(value):
        return dict(_walk(value))
    fields = fields_of(value)
    weights = {key: item for key, item in fields.items() if isinstance(item, torch.Tensor)}
    rest = [key for key in fields if key not in weights and not str(key).endswith("_extra_state")]
    if not weights or rest or not all(isinstance(key, str) for key in weights):
        return None
    return weights


def without_prefix(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A foreign file does not say what was wrapped, so here the keys' text has to."""
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):
        if all(key.startswith(prefix) for key in weights):
            weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    return weights


def find_weights(content: Any, path: Path) -> dict[str, torch.Tensor]:
    fields = fields_of(content)
    for candidate in (*(fields.get(key) for key in _WEIGHT_KEYS), content):
        if weights := as_weights(candidate):
            return without_prefix(weights)
    raise CheckpointError(
        f"{path} holds no weights: none of the keys {listed(_WEIGHT_KEYS)} is a state dict. "
        f"It has: {listed(fields, 12)}."
    )


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    return find_weights(read_content(path), path)


def check_output(path: Path) -> None:
    if path.suffix not in (".safetensors", ".pt", ".pth", ".bin"):
        raise ConfigError(f"{path} must end in .safetensors, or in .pt for a torch state dict.")
    if (path.parent / "checkpoint.json").exists():
        raise ConfigError(f"{path} is inside a checkpoint, which must not change.")


def write_weights(path: Path, weights: Mapping[str, Any]) -> None:
    """With every key, tied ones too, so that a strict `load_state_dict` takes it."""
    with failing_to(f"write {path}"):
        files.make_folder(path.absolute().parent)
        with files.replacing(path.absolute()) as scratch:
            if path.suffix != ".safetensors":
                with open(scratch, "wb") as file:
                    torch.save(dict(weights), file)
                files.sync(scratch)
                return
            tensors = {
                key: value.to_dense()
                for key, value in weights.items()
                if isinstance(value, torch.Tensor) and value.dtype in tensorfile.DTYPE_NAMES
            }
            if others := weights.keys() - tensors.keys():
                warn(
                    f"Safetensors cannot hold {listed(sorted(others))}; export to .pt to keep them."
                )
            files.write_file(scratch, tensorfile.stream(tensors, {}))
