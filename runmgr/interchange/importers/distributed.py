"""A folder of `torch.distributed.checkpoint`, as a script or Lightning saves it."""

from pathlib import Path

from runmgr.interchange import dcp, unpickle
from runmgr.interchange.importers import lightning, plain
from runmgr.interchange.importers.foreign import Foreign
from runmgr.tensors.model_folder import DCP_METADATA

_LIGHTNINGS_REST = "meta.pt"


def read(folder: Path) -> Foreign:
    content = dcp.read(folder)
    if (folder / _LIGHTNINGS_REST).is_file():
        content = unpickle.fields_of(unpickle.load(folder / _LIGHTNINGS_REST)) | content
    foreign = (lightning if lightning.recognises(content) else plain).read(content, folder)
    foreign.format = "torch.distributed.checkpoint"
    names = sorted(each.name for each in folder.iterdir())
    foreign.left_out += [
        name for name in names if not name.endswith((".distcp", DCP_METADATA, _LIGHTNINGS_REST))
    ]
    return foreign
