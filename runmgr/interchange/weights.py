"""Files that hold only weights: reading other people's, and writing ones that need no runmgr."""

import json
import re
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from runmgr.errors import CheckpointError
from runmgr.interchange import dcp, unpickle
from runmgr.interchange.unpickle import Name, StandIn, fields_of
from runmgr.messages import failing_to, listed, warn
from runmgr.objects.records import everything_in
from runmgr.store import files
from runmgr.store.frozen_names import frozen_parity
from runmgr.tensors import model_folder, tensorfile, tensorread
from runmgr.tensors.model_folder import is_safetensors

WEIGHT_KEYS = ("state_dict", "model_state_dict", "model")
_MOST_MODULES = 1_000_000
# No layer of a user's has one of these names.
_WRAPPED = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_POLICY = "policy.pth"


def read_content(path: Path) -> Any:
    """What a file or a DCP folder holds. An index or a shard stands for its whole model."""
    if path.is_dir():
        return dcp.read(path)
    if (parts := model_folder.require_all(path)) == [path]:
        return _read_file(path)
    whole: dict[Any, Any] = {}
    for part in parts:
        content = fields_of(_read_file(part))
        if twice := whole.keys() & content.keys():
            raise CheckpointError(f"{part} repeats {listed(sorted(twice))} of another shard.")
        whole |= content
    listed_keys = model_folder.weight_map(path) if model_folder.is_index(path) else ()
    if missing := [key for key in listed_keys if key not in whole]:
        raise CheckpointError(f"{path} lists {listed(missing)}, which none of its shards holds.")
    return whole


def is_agent(path: Path) -> bool:
    """Whether it is a zip of Stable-Baselines3."""
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return _POLICY in archive.namelist()
    return False


def _read_agent(path: Path) -> dict[str, Any]:
    """Each torch file in it, under its name without the suffix; and `data`, as JSON has it."""
    try:
        with failing_to(f"read {path}"), zipfile.ZipFile(path) as archive:
            unpickle.check_archive(archive, path.stat().st_size, path)
            names = archive.namelist()
            return {"data": json.loads(archive.read("data")) if "data" in names else {}} | {
                name.removesuffix(".pth"): unpickle.loads(archive.read(name), f"{name} in {path}")
                for name in names
                if name.endswith(".pth")
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RecursionError):
        raise model_folder.cut_off(path) from None


def _read_file(path: Path) -> Any:
    """Safetensors, a torch file, a pickle or an agent, told apart by content."""
    if is_agent(path):
        return _read_agent(path)
    if not is_safetensors(unpickle.check_content(path)):
        return unpickle.load(path)
    try:
        with failing_to(f"read {path}"):
            metadata, tensors, _ = tensorread.read(path)
    except ValueError:
        raise model_folder.cut_off(path) from None
    if {"state", "offsets"} <= metadata.keys() and json.loads(metadata["offsets"]):
        raise CheckpointError(f"{path} holds one rank's shards. Name its checkpoint's folder.")
    if "state" in metadata and (path.parent / frozen_parity(path.name)).exists():
        raise CheckpointError(f"{path} lacks the frozen tensors. Name its checkpoint's folder.")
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
    return {key: item for key, item in fields.items() if key in weights or _is_data(item)}


def _is_data(value: Any) -> bool:
    return not any(isinstance(each, StandIn | Name) for each in everything_in(value))


def without_prefix(weights: dict[str, Any]) -> dict[str, Any]:
    """A foreign file does not say what was wrapped, so here the keys' text has to."""
    weights = {_WRAPPED.sub("", key): value for key, value in weights.items()}
    if all(key.startswith("module.") for key in weights):
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
    return weights


def unwrapped(content: Any) -> Any:
    """A checkpoint's dict in the usual layout, with the weights under one of its keys."""
    fields = fields_of(content)
    if (any(key in fields for key in WEIGHT_KEYS) and len(fields) > 1) or as_weights(content):
        return content
    # As torchtitan saves: the weights at the top, among the rest.
    loose = {key: value for key, value in fields.items() if isinstance(value, torch.Tensor)}
    if any("." in str(key) for key in loose):
        weights = {key: value for key, value in loose.items() if "." in str(key) or value.ndim}
        return {key: fields[key] for key in fields if key not in weights} | {"model": weights}
    if len(fields) == 1:  # All under one key, such as `app` in the examples of DCP.
        inner = fields_of(next(iter(fields.values())))
        if any(as_weights(inner.get(key)) for key in WEIGHT_KEYS):
            return inner
    return content


def state_dicts_in(content: Any) -> dict[Any, dict[str, torch.Tensor]]:
    """Those that could be the model: no other may stand in for one that cannot be read."""
    fields = fields_of(content)
    usual = [key for key in WEIGHT_KEYS if fields_of(fields.get(key))]
    return {key: weights for key in usual or fields if (weights := as_weights(fields[key]))}


def weights_key(content: Any) -> Any:
    """The key of the model's weights in a checkpoint's dict: a usual one, or the only choice."""
    found = {} if as_weights(content) else state_dicts_in(content)
    usual = [key for key in (*WEIGHT_KEYS, "policy") if key in found]
    return next(iter(usual or found)) if usual or len(found) == 1 else None


def find_weights(content: Any, path: Path) -> dict[str, torch.Tensor]:
    fields = fields_of(content := unwrapped(content))
    key = weights_key(content)
    if weights := as_weights(content if key is None else fields[key]):
        return without_prefix(weights)
    if several := state_dicts_in(content):
        raise CheckpointError(
            f"{path} holds several modules: {listed(several)}. Make a run of it with "
            "`runmgr import`, which keeps each under its name, and name that run instead."
        )
    raise CheckpointError(
        f"{path} holds no weights: none of the keys {listed(WEIGHT_KEYS)} is a state dict. "
        f"It has: {listed(fields, 12)}."
    )


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    content = dcp.read(path, only=WEIGHT_KEYS) if path.is_dir() else read_content(path)
    return find_weights(content, path)


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    with failing_to(f"write {path}"):
        files.make_folder(path.absolute().parent)
        with files.replacing(path.absolute()) as scratch:
            yield scratch


def write_torch_file(path: Path, content: Any) -> None:
    with _writing(path) as scratch:
        with open(scratch, "wb") as file:
            torch.save(content, file)
        files.sync(scratch)


def write_weights(path: Path, weights: Mapping[str, Any], origin: str) -> None:
    """With every key, tied ones too, so that a strict `load_state_dict` takes it."""
    if path.suffix != ".safetensors":
        # Where torch keeps the versions of a state dict's layers. A key would be one too many.
        vars(state := OrderedDict(weights))["_metadata"] = {"runmgr": {"origin": origin}}
        write_torch_file(path, state)
        return
    tensors = {
        key: value.to_dense()
        for key, value in weights.items()
        if isinstance(value, torch.Tensor) and value.dtype in tensorfile.ALL_DTYPE_NAMES
    }
    if others := weights.keys() - tensors.keys():
        warn(f"Safetensors cannot hold {listed(sorted(others))}; export to .pt to keep them.")
    with _writing(path) as scratch:
        files.write_file(scratch, tensorfile.stream(tensors, {"runmgr": origin}))
