"""The solver of liusongxiang/ppg-vc: `step_N.pth` and `best_loss_step_N.pth`."""

from pathlib import Path
from typing import Any

from runmgr.interchange.importers.foreign import Foreign, count, numbers
from runmgr.interchange.weights import find_weights


def recognises(fields: dict[Any, Any]) -> bool:
    return fields.keys() >= {"global_step", "model"} and not fields.keys() & {
        "state_dict",
        "model_state_dict",
        "epoch",
    }


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    metrics = numbers(fields)
    step = count(metrics.pop("global_step", None))
    foreign = Foreign("solver", find_weights(fields, path), step=step, metrics=metrics)
    foreign.add_optimizer("optimizer", fields.get("optimizer"))
    foreign.add_rest(fields, "model", "optimizer", "global_step", *metrics)
    return foreign
