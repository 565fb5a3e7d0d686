"""mmengine's `Runner`, and mmcv's before it: `epoch_N.pth` and `iter_N.pth`."""

from pathlib import Path
from typing import Any

from runmgr.interchange.importers.foreign import Foreign, count, numbers
from runmgr.interchange.unpickle import fields_of
from runmgr.interchange.weights import as_weights, find_weights
from runmgr.tracked.kinds import table


def recognises(fields: dict[Any, Any]) -> bool:
    return "state_dict" in fields and bool(fields_of(fields.get("meta")).keys() & {"epoch", "iter"})


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    meta = fields_of(fields["meta"])
    foreign = Foreign(
        "mmengine",
        find_weights(fields, path),
        step=count(meta.get("iter")),
        epochs_done=count(meta.get("epoch")) or 0,
        hparams=numbers(meta, "seed"),
    )
    foreign.leave_out(meta, "epoch", "iter", "seed", prefix="meta.")
    taken = ["state_dict", "meta", "optimizer"]
    if ema := as_weights(fields.get("ema_state_dict")):
        # EMAHook saves the average as `state_dict` and the trained weights as the EMA. Swap back.
        for key in foreign.weights.keys() & {key.removeprefix("module.") for key in ema}:
            if (other := f"module.{key}") in ema:
                foreign.weights[key], ema[other] = ema[other], foreign.weights[key]
        foreign.states["ema"] = table.MODULE, ema
        taken.append("ema_state_dict")

    saved = fields_of(fields.get("optimizer"))
    named = {"optimizer": saved} if "param_groups" in saved else {}
    for name, state in (named or {f"{key}_optimizer": each for key, each in saved.items()}).items():
        state = dict(fields_of(state))
        scaler = state.pop("loss_scaler", None)
        foreign.add(name.removesuffix("optimizer") + "scaler", table.STATEFUL, scaler)
        foreign.add_optimizer(name, state)
    if isinstance(schedulers := fields.get("param_schedulers"), list):
        # Not named `scheduler`: one of torch's would load this state without error or effect.
        for index, state in enumerate(schedulers):
            foreign.add_scheduler(f"param_scheduler{index or ''}", state)
        taken.append("param_schedulers")
    foreign.add_rest(fields, *taken)
    return foreign
