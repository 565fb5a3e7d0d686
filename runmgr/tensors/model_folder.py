"""Finding the files of a model folder. `submit` uses this too, so it imports no torch."""

import json
import re
from pathlib import Path
from typing import Any

from runmgr.errors import CheckpointError
from runmgr.messages import failing_to, listed

CONFIG = "config.json"
GENERATION = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
DCP_METADATA = ".metadata"

_NAMES = (
    WEIGHTS,
    "pytorch_model.bin",
    ADAPTER_WEIGHTS,
    "adapter_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0",
)
_INDEX = re.compile(r".+\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json")
_SHARD = re.compile(r"(.+)-([0-9]{3,6})-of-([0-9]{3,6})((\.\w+)+)")  # Not fold-1-of-5.pt.


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def is_dcp(path: Path) -> bool:
    """Whether it is a DCP folder. Missing metadata is reported later, when it is read."""
    return path.is_dir() and any(path.glob("__*.distcp"))


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def cut_off(path: Path | str) -> CheckpointError:
    return CheckpointError(f"{path} is cut off or damaged. Copy or download it again.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        with failing_to(f"read {path}"):
            found = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise cut_off(path)
    return found


def weight_map(index: Path) -> dict[str, str]:
    """For each key, the name of its shard."""
    places = read_json(index).get("weight_map")
    if not (places and isinstance(places, dict)):
        raise CheckpointError(f"{index} has no weight_map, so it is not the index of a model.")
    for name in places.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise CheckpointError(f"{index} names {name}, which is not a file beside it.")
    return places


def _numbered(path: Path) -> list[Path]:
    """All the files that a name such as `model-00001-of-00003.safetensors` says there are."""
    if not (match := _SHARD.fullmatch(path.name)):
        return [path]
    stem, digits, total, suffix, _ = match.groups()

    def shard(number: int) -> Path:
        return path.with_name(f"{stem}-{number:0{len(digits)}}-of-{total}{suffix}")

    # Some tools count from 0, and their last number may be the total or one less.
    numbers = [0] * shard(0).exists() + list(range(1, int(total) + 1))
    if numbers[:1] == [0] and not shard(numbers[-1]).exists():
        numbers.pop()
    return [shard(number) for number in numbers] or [path]


def parts_of(path: Path) -> list[Path]:
    """The shards of the model that this index or shard belongs to; else the file alone."""
    if not is_index(path):
        return _numbered(path)
    return [path.with_name(name) for name in dict.fromkeys(weight_map(path).values())]


def require_all(path: Path) -> list[Path]:
    parts = parts_of(path)
    if missing := [part.name for part in parts if not part.exists()]:
        raise CheckpointError(
            f"{path} belongs to a model in {len(parts)} shards, which lacks {listed(missing)}. "
            "Copy or download the whole folder again."
        )
    return parts


def weights_in(folder: Path) -> Path | None:
    """The file, index, first shard or DCP folder that holds the folder's model."""
    if is_dcp(folder):
        return folder
    for name in _NAMES:
        stem, _, suffix = name.partition(".")
        # After the usual names, those of a variant such as fp16, and shards without an index.
        patterns = name, f"{name}.index*.json", f"{stem}[.-]*.{suffix}"
        for pattern in patterns if suffix else patterns[:1]:
            found = sorted(folder.glob(pattern))
            if found and (len(found) == 1 or set(found) <= set(_numbered(found[0]))):
                return found[0]
    indexes = [path for path in folder.glob("*.json") if is_index(path)]
    return indexes[0] if len(indexes) == 1 else None
