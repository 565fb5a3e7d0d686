"""StochasticWeightAveraging, which keeps part of its state out of its `state_dict`.

It brings a scheduler of its own, and adds a last epoch that only measures the batch norms.
"""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging

from runmgr.integrations._lightning.swaps import swapped


def _callbacks(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, StochasticWeightAveraging)]


def keep_users_scheduler(trainer: Any, stack: ExitStack) -> None:
    """Keep the callback from dropping the user's scheduler on a resume, before it is tracked."""
    for each in _callbacks(trainer):
        stack.enter_context(swapped(each, "_clear_schedulers", lambda _: None))


def owns(trainer: Any, scheduler: Any) -> bool:
    return any(each._swa_scheduler is scheduler for each in _callbacks(trainer))


def state_of(trainer: Any) -> list[Any]:
    modules = list(trainer.lightning_module.named_modules()) if _callbacks(trainer) else []
    return [
        {
            "accumulate": vars(each).get("_accumulate_grad_batches"),
            "momenta": {name: each.momenta[part] for name, part in modules if part in each.momenta},
        }
        for each in _callbacks(trainer)
    ]


def load(trainer: Any, states: list[Any]) -> None:
    module, count = trainer.lightning_module, trainer.fit_loop.epoch_progress.current
    for each, state in zip(_callbacks(trainer), states, strict=False):
        if each._scheduler_state is not None and not each._initialized:
            # It gives the Trainer its scheduler, and does no more in an epoch that it has averaged.
            epoch, count.completed = count.completed, each._latest_update_epoch
            each.on_train_epoch_start(trainer, module)
            count.completed = epoch
        if state["accumulate"] is not None:
            each._accumulate_grad_batches = state["accumulate"]
        each.momenta = {module.get_submodule(name): was for name, was in state["momenta"].items()}
