"""What `self.log` has gathered in this epoch, which Lightning's own checkpoints leave out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.trainer.connectors.logger_connector import result

from runmgr.messages import warn

_OF_A_RESULT = ("has_reset", "_forward_cache", "_computed", "_update_count")
_SUMS = ("value", "cumulated_batch_size")
_OF_THE_CONNECTOR = ("_current_fx", "_first_loop_iter")
_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def state_of(trainer: Any) -> dict[str, Any]:
    connector, results = trainer._logger_connector, trainer.fit_loop.epoch_loop._results
    names = {id(part): name for name, part in trainer.lightning_module.named_modules()}
    records = {key: _record(each, names) for key, each in results.items()}
    return {
        "results": {key: record for key, record in records.items() if record},
        **{name: getattr(connector, name) for name in _OF_THE_CONNECTOR + _LATEST},
    }


def _record(metric: Any, names: Mapping[int, str]) -> dict[str, Any] | None:
    meta, own = metric.meta, vars(metric)
    if meta.sync.group is not None or not (metric.is_tensor or id(metric.value) in names):
        warn(
            f"After a resume, the epoch's value of {meta.name} will cover only the later steps. "
            "Log it without sync_dist_group, or as a metric that is an attribute of the module."
        )
        return None
    options = {field.name: getattr(meta, field.name) for field in dataclasses.fields(meta)}
    return {
        "options": options | {"reduce_fx": meta.reduce_fx.__name__, "_sync": None},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        # A torchmetrics metric keeps its sums itself, and they are stored with the module.
        "module": None if metric.is_tensor else names[id(metric.value)],
        "values": {
            name: own[name] for name in _OF_A_RESULT + _SUMS * metric.is_tensor if name in own
        },
    }


def load(trainer: Any, state: Mapping[str, Any]) -> None:
    results, module = trainer.fit_loop.epoch_loop._results, trainer.lightning_module
    results.clear()
    for key, record in state["results"].items():
        meta = result._Metadata(**record["options"])
        meta.sync = result._Sync(trainer.strategy.reduce, **record["sync"])
        results[key] = metric = result._ResultMetric(meta, is_tensor=record["module"] is None)
        metric.to(module.device)
        vars(metric).update(record["values"])
        if not metric.is_tensor:
            # One that training adds to the module is set when it is next logged.
            metric.value = dict(module.named_modules()).get(record["module"])
            if metric.value is None:
                del results[key]
    for name in _OF_THE_CONNECTOR + _LATEST:
        setattr(trainer._logger_connector, name, state[name])
