"""Finding the checkpoints in a file or folder, and telling their formats by content."""

import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from runmgr.errors import CheckpointError
from runmgr.interchange.importers import (
    ae_wavenet,
    blocks,
    distributed,
    fairseq,
    huggingface,
    lightning,
    mmengine,
    plain,
    ppg_vc,
    sb3,
    seq2seq,
    snowfall,
    timm,
)
from runmgr.interchange.importers.foreign import Foreign
from runmgr.interchange.unpickle import fields_of
from runmgr.interchange.weights import is_agent, read_content
from runmgr.messages import notice
from runmgr.tensors import model_folder

_SUFFIXES = (".pt", ".pth", ".ckpt", ".npz", ".safetensors", ".tar", ".model", ".bin")
_MISREADINGS = TypeError, ValueError, LookupError, AttributeError, RuntimeError, zipfile.BadZipFile


def find(source: Path) -> list[Path]:
    """The checkpoints in `source`: files, or folders where one checkpoint has several files."""
    if source.is_file():
        return [
            source.parent
            if source.name in seq2seq.FILES and seq2seq.recognises(source.parent)
            else source
        ]
    return sorted(_walk(source), key=_natural)


def _folder_format(folder: Path) -> Callable[[Path], Foreign] | None:
    if seq2seq.recognises(folder):
        return seq2seq.read
    if model_folder.is_dcp(folder):
        return distributed.read
    return huggingface.read if huggingface.recognises(folder) else None


def _walk(top: Path) -> Iterator[Path]:
    for name, folders, names in os.walk(top):
        folder = Path(name)
        folders[:] = [each for each in folders if not each.startswith(".")]
        if not (format := _folder_format(folder)):
            yield from _files(folder, names)
        elif format is huggingface.read and (
            inner := [each for each in folders if huggingface.is_from_training(folder / each)]
        ):
            # The final model may be the best checkpoint rather than the last, and has no optimizer.
            weights = model_folder.weights_in(folder) or "one of its parts"
            notice(
                f"Left out: the final model in {folder}, because the checkpoints there are "
                f"imported instead. To get the final model, import {weights}"
            )
            folders[:] = inner
        else:
            yield folder
            if format is not seq2seq.read:
                folders.clear()


def _files(folder: Path, names: list[str]) -> Iterator[Path]:
    """A model's shards count once: as their index, or else as the first of them."""
    paths = [folder / each for each in sorted(names) if each not in blocks.FILES and each[0] != "."]
    seen: set[Path] = set()
    for path in sorted(paths, key=lambda path: not model_folder.is_index(path)):
        if path not in seen and (model_folder.is_index(path) or _may_be_checkpoint(path)):
            yield path
            with suppress(CheckpointError):  # Reading it says what is wrong.
                seen.update(model_folder.parts_of(path))


def _may_be_checkpoint(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix in _SUFFIXES:  # Even an empty file or an LFS pointer, so that it is reported.
        return True
    with open(path, "rb") as file:
        head = file.read(16)
    return head.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")) or model_folder.is_safetensors(
        head
    )


def _natural(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts step_9 before step_10, for files that do not record their step."""
    return [
        (len(part), part) if part.isdigit() else (0, part)
        for part in re.split("([0-9]+)", str(path))
    ]


def saved_at(path: Path) -> datetime:
    named = seq2seq.saved_at(path)
    return named.astimezone(UTC) if named else datetime.fromtimestamp(path.stat().st_mtime, UTC)


def read(path: Path) -> Foreign:
    try:
        if path.is_dir() and (read_folder := _folder_format(path)):
            return read_folder(path)
        if is_agent(path):
            return sb3.read(read_content(path), path)
        if blocks.recognises(path):
            return blocks.read(path)
        content = read_content(path)
        fields = fields_of(content)
        for format in (lightning, fairseq, mmengine, timm, ae_wavenet, snowfall, ppg_vc):
            if format.recognises(fields):
                return format.read(fields, path)
        return plain.read(content, path)
    except _MISREADINGS as error:
        raise CheckpointError(
            f"{path} is not laid out as its format should be: {error!r}."
        ) from None
