"""All that a Transformers Trainer changes as it trains, in a form that a run can track."""

import functools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_callback import ExportableState

from runmgr.integrations._holders import Holders

_COUNTS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_LEFT_OUT = (
    *(f"trainer.state.{name}" for name in (*_COUNTS, "log_history", "stateful_callbacks")),
    "trainer._holders",
    # These belong to one attempt.
    "trainer.control",
    "trainer.callback_handler",
    "trainer.gather_function",
    "trainer._memory_tracker",
    "trainer._eval_dataloaders",
    "trainer._initial_global_step",
    "trainer._initial_num_input_tokens_seen",
)
_MEASUREMENT = re.compile(r"_(runtime|per_second|preparation_time|compilation_time)$|_mem_[cg]pu")


def repeatable(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Without the Trainer's timings and memory readings, which no two attempts share."""
    return {name: value for name, value in logs.items() if not _MEASUREMENT.search(name)}


def trained_objects(trainer: Any) -> dict[str, Any]:
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    found = {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}
    return found | ({"scaler": scaler} if (scaler := trainer.accelerator.scaler) else {})


def _callbacks(trainer: Any) -> dict[str, Any]:
    """The callbacks by name, except Transformers' own reporters, which each attempt sets up."""
    found, counts = {}, Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback)
        if not kind.__module__.startswith("transformers.") or issubclass(kind, ExportableState):
            counts[kind.__name__] += 1
            number = counts[kind.__name__]
            found[kind.__name__ + (f"_{number}" if number > 1 else "")] = callback
    return found


def _roots(trainer: Any) -> dict[str, Any]:
    return {"trainer": trainer, **_callbacks(trainer)}


class TrainerProgress:
    """The Trainer's counts, and what has changed on it, on its data and on its callbacks."""

    def __init__(self, trainer: Any, batches_per_epoch: int | None) -> None:
        self._trainer = trainer
        self._lengths = {batches_per_epoch}  # The lengths that an epoch has had, over all attempts.
        self.is_loaded = False
        self.first_step = 0  # The step at which this run took over the training.
        self.skipped = 0  # How many batches of that epoch were done by then.
        # In mid-epoch: `state.epoch` and `state.global_step` as it began, and its length in steps.
        self.opening: tuple[float, int, int] | None = None
        self.best: int | None = None  # The step of the best checkpoint.
        # After Ctrl-C in a notebook, only the first call of `train` knows how things were built.
        roots = functools.partial(_roots, trainer)
        self.holders = trainer._holders or Holders(roots, trained_objects(trainer), _LEFT_OUT)
        trainer._holders = self.holders

    @property
    def was_resized(self) -> bool:
        return len(self._lengths) > 1

    def state_dict(self) -> dict[str, Any]:
        state = self._trainer.state
        callbacks = _callbacks(self._trainer)
        exportable = {k: v for k, v in callbacks.items() if isinstance(v, ExportableState)}
        return {
            **{name: getattr(state, name) for name in _COUNTS},
            "log_history": [repeatable(logs) for logs in state.log_history],
            "callbacks": {k: v.state().get("attributes", {}) for k, v in exportable.items()},
            "attributes": self.holders.state_dict(),
            "place": (self.first_step, self.skipped, self.opening, self.best),
            "lengths": self._lengths,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.is_loaded = True
        self.first_step, self.skipped, self.opening, self.best = saved["place"]
        self._lengths |= saved["lengths"]
        for name in (*_COUNTS, "log_history"):
            setattr(self._trainer.state, name, saved[name])
        self.holders.load_state_dict(saved["attributes"])
        for name, callback in _callbacks(self._trainer).items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
