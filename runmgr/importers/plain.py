"""A bare state dict, a whole pickled module, or the dict that a hand-written script saves."""

from pathlib import Path
from typing import Any

from runmgr.importers.foreign import Foreign, as_hparams, count, numbers
from runmgr.state import objects
from runmgr.state.unpickle import fields_of
from runmgr.state.weights import as_weights, find_weights, is_module

_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")


def read(content: Any, path: Path) -> Foreign:
    weights = find_weights(content, path)
    if as_weights(content):
        return Foreign("pickled module" if is_module(content) else "state dict", weights)
    fields = fields_of(content)

    def first(*keys: str) -> Any:
        return next((fields[key] for key in keys if fields.get(key) is not None), None)

    foreign = Foreign(
        "torch",
        weights,
        step=count(first(*_STEP_KEYS)),
        epochs_done=count(fields.get("epoch")) or 0,
        metrics={k: v for k, v in numbers(fields).items() if k not in (*_STEP_KEYS, "epoch")},
        hparams=as_hparams(first("hparams", "args", "config")),
    )
    foreign.add_optimizer("optimizer", first("optimizer", "optimizer_state_dict", "optim"))
    foreign.add_scheduler("scheduler", first("scheduler", "scheduler_state_dict", "lr_scheduler"))
    foreign.add("scaler", objects.STATEFUL, first("scaler", "scaler_state_dict", "grad_scaler"))
    return foreign
