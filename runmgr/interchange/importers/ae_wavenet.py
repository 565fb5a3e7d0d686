"""hrbigelow/ae-wavenet: one file per checkpoint."""

from pathlib import Path
from typing import Any

from runmgr.interchange.importers.foreign import Foreign, as_hparams, count, require
from runmgr.interchange.weights import find_weights

# Buffers of older versions, which the project's own loader drops too.
_OBSOLETE = ("_lead", "left_wing_size")


def recognises(fields: dict[Any, Any]) -> bool:
    return bool(fields.keys() & {"hps", "optim_step", "cuda_rand_states"})


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    # `step` is a position within the epoch, except in files from before there were epochs.
    step_key = "optim_step" if fields.keys() & {"epoch", "optim_step"} else "step"
    require(fields, path, "ae-wavenet", "model_state_dict", step_key)
    weights = find_weights(fields, path)
    foreign = Foreign(
        "ae-wavenet",
        {
            key: value
            for key, value in weights.items()
            if not any(part in key for part in _OBSOLETE)
        },
        step=count(fields[step_key]),
        epochs_done=count(fields.get("epoch")) or 0,
        hparams=as_hparams(fields.get("hps")),
    )
    foreign.add_optimizer("optimizer", fields.get("optim"))
    taken = ["model_state_dict", "optim", "hps", "epoch", "step", "optim_step"]
    if foreign.add_random_state("torch", fields.get("rand_state")):
        taken.append("rand_state")
    foreign.add_rest(fields, *taken)
    return foreign
