"""Finding the checkpoints in a file or folder, and telling their formats by content."""

import os
import re
import zipfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from runmgr.errors import CheckpointError
from runmgr.importers import ae_wavenet, blocks, lightning, plain, ppg_vc, seq2seq, snowfall
from runmgr.importers.foreign import Foreign
from runmgr.state.unpickle import fields_of
from runmgr.state.weights import is_safetensors, read_content

_SUFFIXES = (".pt", ".pth", ".ckpt", ".npz", ".safetensors", ".tar", ".model", ".bin")


def find(source: Path) -> list[Path]:
    """Each a file, or a folder where the format spreads one checkpoint over several."""
    if source.is_file():
        return [
            source.parent
            if source.name in seq2seq.FILES and seq2seq.recognises(source.parent)
            else source
        ]
    return sorted(_walk(source), key=_natural)


def _walk(top: Path) -> Iterator[Path]:
    for name, folders, names in os.walk(top):
        folders[:] = [each for each in folders if not each.startswith(".")]
        if seq2seq.recognises(folder := Path(name)):
            yield folder
        else:
            paths = (
                folder / each
                for each in names
                if each not in blocks.FILES and not each.startswith(".")
            )
            yield from filter(_may_be_checkpoint, paths)


def _may_be_checkpoint(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix in _SUFFIXES:  # Even if it is empty or a pointer: that is to be said.
        return True
    with open(path, "rb") as file:
        head = file.read(16)
    return head.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")) or is_safetensors(head)


def _natural(path: Path) -> list[tuple[int, str]]:
    """So that step_9 comes before step_10, where the content does not say."""
    return [
        (len(part), part) if part.isdigit() else (0, part)
        for part in re.split("([0-9]+)", str(path))
    ]


def saved_at(path: Path) -> datetime:
    named = seq2seq.saved_at(path)
    return named.astimezone(UTC) if named else datetime.fromtimestamp(path.stat().st_mtime, UTC)


def read(path: Path) -> Foreign:
    try:
        if path.is_dir():
            return seq2seq.read(path)
        if blocks.recognises(path):
            return blocks.read(path)
        content = read_content(path)
        fields = fields_of(content)
        for format in (lightning, ae_wavenet, snowfall, ppg_vc):
            if format.recognises(fields):
                return format.read(fields, path)
        return plain.read(content, path)
    except (TypeError, ValueError, LookupError, RuntimeError, zipfile.BadZipFile) as error:
        raise CheckpointError(
            f"{path} is not laid out as its format should be: {error!r}."
        ) from None
