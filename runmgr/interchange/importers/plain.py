"""A bare state dict, a whole pickled module, or the dict that a hand-written script saves."""

from pathlib import Path
from typing import Any

from runmgr.interchange.importers.foreign import Foreign, as_hparams, count, numbers
from runmgr.interchange.unpickle import fields_of
from runmgr.interchange.weights import (
    as_weights,
    find_weights,
    is_module,
    state_dicts_in,
    unwrapped,
    weights_key,
)
from runmgr.tracked.kinds import table

_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")


def read(content: Any, path: Path) -> Foreign:
    if as_weights(content := unwrapped(content)):
        format = "pickled module" if is_module(content) else "state dict"
        return Foreign(format, find_weights(content, path))
    fields = fields_of(content)
    taken = [weights_key(fields), "epoch"]
    # Of several modules with names of their own, such as a GAN's, none is the model.
    has_model = taken[0] is not None or not state_dicts_in(fields)

    def first(*keys: str) -> Any:
        found = [key for key in keys if fields.get(key) is not None][:1]
        taken.extend(found)
        return fields[found[0]] if found else None

    foreign = Foreign(
        "torch",
        find_weights(fields, path) if has_model else {},
        step=count(first(*_STEP_KEYS)),
        epochs_done=count(fields.get("epoch")) or 0,
        metrics={k: v for k, v in numbers(fields).items() if k not in (*_STEP_KEYS, "epoch")},
        hparams=as_hparams(first("hparams", "args", "config")),
    )
    if (epoch := count(fields.get("epoch"))) is not None:
        foreign.notes.append(
            f"Its epoch={epoch} is taken as the number of finished epochs. If your script saved "
            "the index of the last one, that epoch will be trained again."
        )
    if foreign.step is None and "train_state" in fields:  # torchtitan.
        foreign.step = count(fields_of(fields["train_state"]).get("step"))
    foreign.add_optimizer("optimizer", first("optimizer", "optimizer_state_dict", "optim"))
    foreign.add_scheduler("scheduler", first("scheduler", "scheduler_state_dict", "lr_scheduler"))
    foreign.add("scaler", table.STATEFUL, first("scaler", "scaler_state_dict", "grad_scaler"))
    foreign.add_rest(fields, *taken, *foreign.metrics)
    return foreign
