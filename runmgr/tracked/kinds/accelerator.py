"""Accelerate's `Accelerator`, and what it has prepared. Accelerate is not imported here."""

from collections.abc import Iterator
from typing import Any

from runmgr.compat import is_instance
from runmgr.tracked.kinds.base import Lookup, Stored
from runmgr.tracked.kinds.stateful import TrackedStateful

_OWN_CHECKPOINTS = ("DEEPSPEED", "MEGATRON_LM")
_PREPARED = {
    "model": "_models",
    "optimizer": "_optimizers",
    "scheduler": "_schedulers",
    "custom": "_custom_objects",
}


def unwrapped(value: Any) -> Any:
    """The optimizer or scheduler inside one that is prepared, which alone has a state."""
    if is_instance(value, "accelerate.optimizer", "AcceleratedOptimizer"):
        return unwrapped(value.optimizer)
    return (
        value.scheduler
        if is_instance(value, "accelerate.scheduler", "AcceleratedScheduler")
        else value
    )


class TrackedAccelerator(TrackedStateful):
    """The count of `accelerator.accumulate`, its length if that has changed, and the loss scale."""

    is_data = False

    def __init__(self, name: str, value: Any, per_rank: bool = False) -> None:
        super().__init__(name, value, per_rank)
        self._first_length = value.gradient_accumulation_steps

    @staticmethod
    def accepts(value: Any) -> bool:
        return is_instance(value, "accelerate.accelerator", "Accelerator")

    def refusal(self) -> str | None:
        if (kind := self.value.distributed_type.value) in _OWN_CHECKPOINTS:
            return f"under {kind} keeps its state where runmgr cannot reach it. Use DDP or FSDP2."
        return None

    def state(self) -> Any:
        accelerator, scaler = self.value, self.value.scaler
        length = accelerator.gradient_accumulation_steps
        return {
            **({} if length == self._first_length else {"accumulate": length}),
            "step": accelerator.step,
            "sync_gradients": accelerator.sync_gradients,
            "scaler": scaler.state_dict() if scaler else {},
        }

    def load(self, stored: Stored, lookup: Lookup) -> None:
        accelerator, state = self.value, stored.state
        accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
        accelerator.gradient_accumulation_steps = state.get(
            "accumulate", accelerator.gradient_accumulation_steps
        )
        if accelerator.scaler and state["scaler"]:
            accelerator.scaler.load_state_dict(state["scaler"])

    def prepared(self) -> Iterator[tuple[str, Any]]:
        """All that `accelerator.save_state` would save, with a name for each."""
        for word, attribute in _PREPARED.items():
            for index, value in enumerate(getattr(self.value, attribute)):
                yield f"{self.name}.{word}{f'_{index}' if index else ''}", value
