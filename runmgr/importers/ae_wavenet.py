"""hrbigelow/ae-wavenet: one file per checkpoint."""

from pathlib import Path
from typing import Any

import torch

from runmgr.importers.foreign import Foreign, as_hparams, count, require
from runmgr.state.weights import find_weights

# Buffers of older versions, which the project's own loader drops too.
_OBSOLETE = ("_lead", "left_wing_size")


def recognises(fields: dict[Any, Any]) -> bool:
    return bool(fields.keys() & {"hps", "optim_step", "cuda_rand_states"})


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    # `step` is a position within the epoch, except in files from before there were epochs.
    step_key = "optim_step" if fields.keys() & {"epoch", "optim_step"} else "step"
    require(fields, path, "ae-wavenet", "model_state_dict", step_key)
    weights = find_weights(fields, path)
    random_state = fields.get("rand_state")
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
        torch_rng=random_state if _is_generator_state(random_state) else None,
    )
    foreign.add_optimizer("optimizer", fields.get("optim"))
    return foreign


def _is_generator_state(value: Any) -> bool:
    try:
        torch.Generator().set_state(value)
    except (RuntimeError, TypeError):
        return False
    return True
