"""mila-iqia/blocks-examples: `params.npz`, and a pickled `log` beside it."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from runmgr.interchange import unpickle
from runmgr.interchange.importers.foreign import Foreign, count, numbers
from runmgr.interchange.unpickle import fields_of
from runmgr.tensors.model_folder import cut_off

FILES = ("log", "iterations_state.pkl")


def recognises(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def _brick_path(key: str) -> str:
    """The first character stands for the leading `/`, and so shows what replaced the others."""
    return key.replace(key[0], "/") if key[0] in "-|" else key


def read(path: Path) -> Foreign:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {_brick_path(key): archive[key] for key in archive.files if key != "pkl"}
    except (EOFError, zipfile.BadZipFile, zlib.error, MemoryError):
        raise cut_off(path) from None
    foreign = Foreign("blocks", {key: torch.from_numpy(array) for key, array in arrays.items()})
    if (path.parent / "log").is_file():
        log = fields_of(unpickle.load(path.parent / "log"))
        status = fields_of(log.get("status"))
        foreign.step = count(status.get("iterations_done"))
        foreign.epochs_done = count(status.get("epochs_done")) or 0
        foreign.log = {
            step: numbers(fields_of(row)) for step, row in log.items() if type(step) is int
        }
        foreign.metrics = foreign.log.get(foreign.step or 0, {})
    foreign.left_out += [name for name in FILES[1:] if (path.parent / name).is_file()]
    return foreign
