"""timm's `CheckpointSaver`: `last.pth.tar`, `checkpoint-N.pth.tar` and the like."""

import re
from pathlib import Path
from typing import Any

from runmgr.interchange.importers.foreign import Foreign, as_hparams, count, numbers
from runmgr.interchange.weights import find_weights
from runmgr.tracked.kinds import table


def recognises(fields: dict[Any, Any]) -> bool:
    return fields.keys() >= {"arch", "version", "epoch", "state_dict"}


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    # Only its name shows that a file is from the middle of an epoch.
    is_mid_epoch = bool(re.match(r"recovery-[0-9]+-[0-9]+\.", path.name))
    # From version 2 on, `epoch` is the index of the epoch that was trained last.
    is_index = (count(fields["version"]) or 0) > 1
    foreign = Foreign(
        "timm",
        find_weights(fields, path),
        epochs_done=(count(fields["epoch"]) or 0) + (is_index and not is_mid_epoch),
        is_mid_epoch=is_mid_epoch,
        metrics=numbers(fields, "metric"),
        hparams=as_hparams({"arch": fields["arch"]}) | as_hparams(fields.get("args")),
    )
    foreign.add("scaler", table.STATEFUL, fields.get("amp_scaler"))
    taken = "state_dict", "arch", "version", "epoch", "metric", "args", "amp_scaler"
    foreign.add_rest(fields, *taken)
    return foreign
