"""Lightning's `.ckpt` files."""

import json
from pathlib import Path
from typing import Any

from runmgr.interchange.importers.foreign import Foreign, as_hparams, count, numbers, require
from runmgr.interchange.unpickle import StandIn, fields_of
from runmgr.interchange.weights import find_weights
from runmgr.tracked import published
from runmgr.tracked.kinds import table

_SCALER_KEYS = (
    "native_amp_scaling_state",
    "NativeMixedPrecisionPlugin",
    "MixedPrecisionPlugin",
    "MixedPrecision",
)
_TAKEN = (
    "pytorch-lightning_version",
    "state_dict",
    "current_model_state",
    "global_step",
    "epoch",
    "loops",
    "optimizer_states",
    "lr_schedulers",
    "hyper_parameters",
    "hparams",
    "hparams_name",
    "hparams_type",
)


def recognises(fields: dict[Any, Any]) -> bool:
    return bool(fields.keys() & {"pytorch-lightning_version", "optimizer_states"})


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    require(fields, path, "Lightning", "state_dict")
    # With the callback WeightAveraging, `state_dict` is the average.
    trained = fields.get("current_model_state")
    epochs_done, is_mid_epoch = _epochs_done(fields)
    foreign = Foreign(
        "lightning",
        find_weights(trained or fields, path),
        step=count(fields.get("global_step")),
        epochs_done=epochs_done,
        is_mid_epoch=is_mid_epoch,
        hparams=as_hparams(fields.get("hyper_parameters") or fields.get("hparams")),
    )
    for callback in map(fields_of, fields_of(fields.get("callbacks")).values()):
        foreign.metrics |= numbers({callback.get("monitor"): callback.get("current_score")})
    if trained:
        foreign.keep("ema", table.MODULE, find_weights(fields, path))
    # A distributed checkpoint has a key for each.
    spread = [key for key in map("optimizer_{}".format, range(len(fields))) if key in fields]
    for index, state in enumerate(fields.get("optimizer_states") or map(fields.get, spread)):
        foreign.add_optimizer(f"optimizer{index or ''}", state)
    for index, state in enumerate(fields.get("lr_schedulers") or ()):
        foreign.add_scheduler(f"scheduler{index or ''}", state)
    for key in _SCALER_KEYS:
        foreign.add("scaler", table.STATEFUL, fields.get(key))
    foreign.add_rest(fields, *_TAKEN, *_SCALER_KEYS, *spread)
    foreign.published["model"] = _description(fields)
    return foreign


def _description(fields: dict[Any, Any]) -> str:
    """What `export` needs to write a `.ckpt` again, as JSON."""
    version, hparams = fields.get("pytorch-lightning_version"), fields.get("hyper_parameters")
    is_omegaconf = isinstance(hparams, StandIn) and hparams.kind == "DictConfig"
    described = published.lightning_fields(
        version if isinstance(version, str) else None,
        as_hparams(hparams) if is_omegaconf else fields_of(hparams),
        fields.get("hparams_name"),
    )
    return json.dumps({"lightning": described | {"is_omegaconf": is_omegaconf}})


def _epochs_done(fields: dict[Any, Any]) -> tuple[int, bool]:
    """The number of finished epochs, and whether another has begun.

    In files without `loops`, `epoch` is the next epoch. Files with `loops` record the epoch that
    they were saved in.
    """
    loop = fields_of(fields_of(fields.get("loops")).get("fit_loop"))
    epochs = fields_of(fields_of(loop.get("epoch_progress")).get("current"))
    if (started := count(epochs.get("started"))) is None:
        return count(fields.get("epoch")) or 0, False
    if fields_of(loop.get("epoch_loop.batch_progress")).get("is_last_batch"):
        return started, False
    return max(0, started - 1), started > 0
