"""fairseq's `checkpoint_last.pt` and the like."""

from pathlib import Path
from typing import Any

from runmgr.interchange.importers.foreign import Foreign, as_hparams, count, numbers, require
from runmgr.interchange.unpickle import fields_of
from runmgr.interchange.weights import find_weights

_TAKEN = ("model", "cfg", "args", "optimizer_history", "last_optimizer_state", "extra_state")


def recognises(fields: dict[Any, Any]) -> bool:
    return bool(fields.keys() & {"optimizer_history", "last_optimizer_state"})


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    require(fields, path, "fairseq", "model")
    extra = fields_of(fields.get("extra_state"))
    iterator = fields_of(extra.get("train_iterator"))
    latest = fields_of((fields.get("optimizer_history") or [None])[-1])
    foreign = Foreign(
        "fairseq",
        find_weights(fields, path),
        step=count(latest.get("num_updates")),
        # fairseq stores the epoch to continue with, counted from 1.
        epochs_done=(count(iterator.get("epoch")) or 1) - 1,
        is_mid_epoch=bool(count(iterator.get("iterations_in_epoch"))),
        metrics=numbers(extra, "val_loss"),
        hparams=as_hparams(fields.get("cfg") or fields.get("args")),
    )
    foreign.add_optimizer("optimizer", fields.get("last_optimizer_state"))
    foreign.add_rest(fields, *_TAKEN)
    foreign.add_rest(extra, "train_iterator", "val_loss", prefix="extra_state.")
    foreign.leave_out({"lr_scheduler_state": latest.get("lr_scheduler_state")})
    return foreign
