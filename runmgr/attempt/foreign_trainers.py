"""Noticing a framework's own Trainer inside `with run:`, where nothing could save or stop it."""

import sys
import traceback
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from runmgr.ranks.lead import Role

# For the module that holds each Trainer's loop: its package, and our integration for it.
_TRAINERS = {
    "transformers.trainer": ("transformers", "transformers"),
    "lightning.pytorch.trainer.trainer": ("lightning", "lightning"),
    "pytorch_lightning.trainer.trainer": ("pytorch_lightning", "pytorch_lightning"),
}


class ForeignTrainers:
    """Warns if such a Trainer steps an optimizer. It watches until one of our loops begins."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._seen: set[int] = set()
        self.close = register_optimizer_step_pre_hook(self._before_step).remove

    def _before_step(self, optimizer: Any, *arguments: Any) -> None:
        if id(optimizer) in self._seen:
            return
        self._seen.add(id(optimizer))
        modules = [
            f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(sys._getframe())
        ]
        if any(name.startswith("runmgr.integrations.") for name in modules):
            return  # It is one of ours, in a run of its own.
        for package, ours in (_TRAINERS[name] for name in _TRAINERS if name in modules):
            self._role.warn_once(
                f"The Trainer of {package} knows nothing of this run, so it will not save "
                "checkpoints in it or stop on a signal. Change its import:\n"
                f"  from runmgr.integrations.{ours} import Trainer"
            )
