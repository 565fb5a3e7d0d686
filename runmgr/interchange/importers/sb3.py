"""The zip of Stable-Baselines3. The pickles in its `data` are reported as left out, not decoded."""

from pathlib import Path
from typing import Any

import torch

from runmgr.interchange.importers.foreign import Foreign, as_hparams, count
from runmgr.interchange.unpickle import fields_of
from runmgr.interchange.weights import find_weights
from runmgr.tracked.kinds import table


def read(fields: dict[Any, Any], path: Path) -> Foreign:
    data = fields_of(fields["data"])
    pickled = {key: each for key, each in data.items() if ":serialized:" in fields_of(each)}
    settings = {key: value for key, value in data.items() if key not in pickled}
    step = count(settings.pop("num_timesteps", None))
    counters = {key: settings.pop(key) for key in list(settings) if key.startswith("_")}
    settings.pop("start_time", None)
    foreign = Foreign(
        "stable-baselines3", find_weights(fields, path), step=step, hparams=as_hparams(settings)
    )
    variables = fields_of(fields.get("pytorch_variables"))
    for name, value in variables.items():
        if isinstance(value, torch.Tensor):
            foreign.keep(name, table.TENSOR, value)
    foreign.leave_out(variables, *foreign.states)
    rest = {key.removeprefix("policy.").replace(".", "_"): each for key, each in fields.items()}
    foreign.add_rest(rest, "data", "policy", "pytorch_variables")
    foreign.leave_out(pickled | counters)
    return foreign
