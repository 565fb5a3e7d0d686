"""Lightning's `.ckpt` files."""

from pathlib import Path
from typing import Any

from runmgr.importers.foreign import Foreign, as_hparams, count, numbers, require
from runmgr.state import objects
from runmgr.state.unpickle import fields_of
from runmgr.state.weights import find_weights

_SCALER_KEYS = (
    "native_amp_scaling_state",
    "NativeMixedPrecisionPlugin",
    "MixedPrecisionPlugin",
    "MixedPrecision",
)


def recognises(fields: dict[Any, Any]) -> bool:
    return bool(fields.keys() & {"pytorch-lightning_version", "optimizer_states"})


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    require(fields, path, "Lightning", "state_dict")
    foreign = Foreign(
        "lightning",
        find_weights(fields, path),
        step=count(fields.get("global_step")),
        epochs_done=_epochs_done(fields),
        hparams=as_hparams(fields.get("hyper_parameters") or fields.get("hparams")),
    )
    for callback in map(fields_of, fields_of(fields.get("callbacks")).values()):
        foreign.metrics |= numbers({callback.get("monitor"): callback.get("current_score")})
    for index, state in enumerate(fields.get("optimizer_states") or ()):
        foreign.add_optimizer(f"optimizer{index or ''}", state)
    for index, state in enumerate(fields.get("lr_schedulers") or ()):
        foreign.add_scheduler(f"scheduler{index or ''}", state)
    for key in _SCALER_KEYS:
        foreign.add("scaler", objects.STATEFUL, fields.get(key))
    return foreign


def _epochs_done(fields: dict[Any, Any]) -> int:
    """Files without `loops` hold the next epoch; those with, the one that they were saved in."""
    loop = fields_of(fields_of(fields.get("loops")).get("fit_loop"))
    epochs = fields_of(fields_of(loop.get("epoch_progress")).get("current"))
    if (started := count(epochs.get("started"))) is None:
        return count(fields.get("epoch")) or 0
    if fields_of(loop.get("epoch_loop.batch_progress")).get("is_last_batch"):
        return started
    return max(0, started - 1)
