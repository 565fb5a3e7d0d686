"""The names of the files in which checkpoints share a module's frozen tensors."""

import posixpath
import re
from collections.abc import Iterable


def _stem(file: str) -> str:
    folder, name = posixpath.split(file)
    return posixpath.join(folder, "frozen", name.removesuffix(".safetensors"))


def frozen_part(file: str, number: int) -> str:
    """`file` is the module's own, such as `rank1/model.safetensors`."""
    return f"{_stem(file)}.{number}.safetensors"


def frozen_parity(file: str) -> str:
    return f"{_stem(file)}.parity"


def frozen_files(names: Iterable[str], file: str) -> list[str]:
    """Those of `names` that belong to this module's file: its parts, and last their parity."""
    pattern = re.compile(re.escape(_stem(file)) + r"\.([0-9]+\.safetensors|parity)")
    return sorted(filter(pattern.fullmatch, names))


def is_frozen(name: str) -> bool:
    return "frozen" in name.split("/")[:-1]
