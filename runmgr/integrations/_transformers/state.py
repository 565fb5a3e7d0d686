"""All that a Transformers Trainer changes as it trains, in a form that a run can track."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_callback import ExportableState

from runmgr.attempt.steering import Steering
from runmgr.objects.loaders import memories
from runmgr.objects.parts import Selection

_COUNTS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
# These belong to one attempt.
_NOT_THE_USERS = frozenset(
    "run _given_run _training control callback_handler gather_function _memory_tracker "  # noqa: SIM905
    "_eval_dataloaders _initial_global_step _initial_num_input_tokens_seen".split()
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


def callbacks(trainer: Any) -> dict[str, Any]:
    """The callbacks by name, except Transformers' own reporters, which each attempt sets up."""
    found, counts = {}, Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback)
        if not kind.__module__.startswith("transformers.") or issubclass(kind, ExportableState):
            counts[kind.__name__] += 1
            number = counts[kind.__name__]
            found[kind.__name__ + (f"_{number}" if number > 1 else "")] = callback
    return found


def users_objects(trainer: Any) -> dict[str, Any]:
    """All of the Trainer and its state that `TrainerProgress` does not hold."""
    state = Selection(trainer.state, frozenset({*_COUNTS, "log_history", "stateful_callbacks"}))
    handler = Selection.only(trainer.callback_handler, "callbacks")
    own = Selection(trainer, _NOT_THE_USERS)
    return {"trainer": own, "state": state, "callback_handler": handler}


def older_roots(trainer: Any) -> dict[str, Any]:
    return {"trainer": trainer, **callbacks(trainer)}


class TrainerProgress:
    """The Trainer's counts, and its place in the epoch."""

    def __init__(self, trainer: Any, steering: Steering, batches_per_epoch: int | None) -> None:
        self._trainer = trainer
        self._lengths = {batches_per_epoch}  # The lengths that an epoch has had, over all attempts.
        self.is_loaded = False
        self.first_step = 0  # The step at which this run took over the training.
        self.skipped = 0  # How many batches of that epoch were done by then.
        # In mid-epoch: `state.epoch` and `state.global_step` as it began, and its length in steps.
        self.opening: tuple[float, int, int] | None = None
        self.best: int | None = None  # The step of the best checkpoint.
        # The run's step at a save, by `global_step`, where they differ. In older versions, the last
        # few batches of a stream make no optimizer step.
        self.run_steps: dict[int, int] = {}
        self._older = steering.of_format_2(older_roots(trainer))

    @property
    def was_resized(self) -> bool:
        return len(self._lengths) > 1

    def state_dict(self) -> dict[str, Any]:
        state, kept = self._trainer.state, getattr(self._trainer, "_eval_dataloaders", {})
        return {
            **{name: getattr(state, name) for name in _COUNTS},
            "log_history": [repeatable(logs) for logs in state.log_history],
            "place": (self.first_step, self.skipped, self.opening, self.best),
            "lengths": self._lengths,
            "run_steps": self.run_steps,
            "kept_loaders": list(kept),
            "workers": memories.of(*kept.values()),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.is_loaded = True
        self.first_step, self.skipped, self.opening, self.best = saved["place"]
        self._lengths |= saved["lengths"]
        self.run_steps = saved.get("run_steps", {})
        for name in (*_COUNTS, "log_history"):
            setattr(self._trainer.state, name, saved[name])
        is_named = isinstance(self._trainer.eval_dataset, dict)
        names = [name if is_named else None for name in saved.get("kept_loaders", ())]
        memories.give(saved.get("workers", []), *map(self._trainer.get_eval_dataloader, names))
        self._older.load_state_dict(saved.get("attributes", {}))
