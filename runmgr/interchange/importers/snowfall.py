"""k2-fsa/snowfall: `epoch-N.pt` and `best_model.pt`, each saved at the end of epoch N."""

from pathlib import Path
from typing import Any

from runmgr.interchange.importers.foreign import Foreign, as_hparams, count, numbers, require
from runmgr.interchange.weights import find_weights
from runmgr.tracked.kinds import table

_HPARAMS = ("num_features", "num_classes", "subsampling_factor")


def recognises(fields: dict[Any, Any]) -> bool:
    return bool(fields.keys() & {"objf", "subsampling_factor", "global_batch_idx_train"})


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    require(fields, path, "snowfall", "state_dict", "epoch")
    foreign = Foreign(
        "snowfall",
        find_weights(fields, path),
        step=count(fields.get("global_batch_idx_train")),
        epochs_done=(count(fields["epoch"]) or 0) + 1,
        metrics=numbers(fields, "objf", "valid_objf", "learning_rate"),
        hparams=as_hparams({key: fields[key] for key in _HPARAMS if key in fields}),
    )
    foreign.add_optimizer("optimizer", fields.get("optimizer"))
    foreign.add_scheduler("scheduler", fields.get("scheduler"))
    foreign.add("scaler", table.STATEFUL, fields.get("grad_scaler"))
    taken = "state_dict", "epoch", "global_batch_idx_train", "optimizer", "scheduler", "grad_scaler"
    foreign.add_rest(fields, *taken, *foreign.metrics, *_HPARAMS)
    return foreign
