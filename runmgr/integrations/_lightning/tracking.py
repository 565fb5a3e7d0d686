"""Which of a Trainer's objects are tracked, under which names, and when they are loaded."""

import itertools
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import (
    BaseFinetuning,
)
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.utilities.model_helpers import is_overridden

from runmgr.attempt.attempt import Attempt
from runmgr.integrations import _format2
from runmgr.integrations._lightning import averaging
from runmgr.integrations._lightning.files import Files
from runmgr.integrations._lightning.loaders import Loaders, numbers_of
from runmgr.integrations._lightning.state import Contents, Progress
from runmgr.objects.loaders import components
from runmgr.objects.parts import Selection
from runmgr.objects.services import is_service
from runmgr.tracked.kinds.base import MODULE, STATEFUL

_NOT_THE_USERS = "run", "callbacks", "_place", "_fit", "_last_val_time", "_loggers"


def _numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}{index or ''}": value for index, value in enumerate(values)}


def has_own_state(value: Any) -> bool:
    if isinstance(value, LightningDataModule):
        return is_overridden("state_dict", value, LightningDataModule)
    hooks = ("state_dict", "on_save_checkpoint") if isinstance(value, Callback) else ()
    return any(is_overridden(hook, value, Callback) for hook in hooks)


class Tracking:
    """The names of one fit's objects. A run's second fit has names that end in `_2`."""

    def __init__(self, trainer: Any, attempt: Attempt, files: Files, loaders: Loaders) -> None:
        endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
        self._ending = next(e for e in endings if f"lightning{e}" not in attempt.tracker.objects)
        self._trainer = trainer
        self._attempt = attempt
        self._loaders = loaders
        self._learners: dict[str, Any] = {}
        self.contents = Contents(trainer, files)
        self.progress: Progress

    @property
    def resumes(self) -> bool:
        """Whether the attempt's checkpoint is from this fit, from a later one, or imported."""
        start = self._attempt.start
        stateful = start.names_of(STATEFUL)
        return f"lightning{self._ending}" in stateful or (
            not self._ending and "model" in start.names_of(MODULE)
        )

    def _track(self, named: dict[str, Any], per_rank: Iterable[str] = ()) -> None:
        known = self._attempt.tracker.names_of
        new = {f"{name}{self._ending}": v for name, v in named.items() if not known([v])}
        if new:
            learners = (name for name, each in new.items() if each in self._learners.values())
            self._attempt.unnamed.out_of_reach.update(learners)
            self._attempt.restore(new, {f"{name}{self._ending}" for name in per_rank})

    def track_contents(self) -> None:
        """Callbacks and DataModules count on having their state before `on_fit_start`."""
        self._attempt.unnamed.hold_at_once(self._ended(self._users_objects()), has_own_state)
        self._track({"lightning": self.contents})

    def _ended(self, named: dict[str, Any]) -> dict[str, Any]:
        return {f"{name}{self._ending}": value for name, value in named.items()}

    def _find_learners(self) -> dict[str, Any]:
        trainer = self._trainer
        optimizers = (each for each in trainer.optimizers if not isinstance(each, _MockOptimizer))
        schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
        schedulers = (each for each in schedulers if not averaging.owns(trainer, each))
        return _numbered("optimizer", optimizers) | _numbered("scheduler", schedulers)

    def track_learners(self) -> None:
        """The optimizers and schedulers, again whenever the user's code has replaced one."""
        found = self._find_learners()
        new = {name: each for name, each in found.items() if self._learners.get(name) is not each}
        self._learners |= new
        self._track(new)

    def track_the_rest(self) -> None:
        trainer, attempt = self._trainer, self._attempt
        self.progress = Progress(trainer, self._loaders, bool(attempt.start.changes))
        self._learners = self._find_learners()  # First: a load may make a callback replace one.
        self._track({"lightning_progress": self.progress}, per_rank=["lightning_progress"])
        for optimizer, count in zip(trainer.optimizers, self._groups(), strict=False):
            del optimizer.param_groups[count:]
        self._track({"model": trainer.lightning_module, **self._learners})
        loaders = {
            "loader": self._loaders.of("train"),
            "val_loader": self._loaders.of("validation"),
        }
        found = {k: v for name, each in loaders.items() for k, v in _numbered(name, each).items()}
        self._roots = self._users_objects() | _numbered(
            "dataset", (getattr(e, "dataset", None) for e in loaders["loader"])
        )
        # `Progress` has the Trainer's numbers, which callbacks may change.
        left_out = frozenset({*numbers_of(trainer), *_NOT_THE_USERS})
        attempt.unnamed.hold(
            self._ended(self._roots | found | {"trainer": Selection(trainer, left_out)})
        )
        attempt.handlers.also_watch(Selection(trainer, frozenset(vars(trainer)) - {"should_stop"}))
        self._roots |= {"model": trainer.lightning_module}
        self._track(_format2.named_parts(attempt, self._roots, self._ending))
        if f"lightning_attributes{self._ending}" in attempt.start.names_of(STATEFUL):
            older = {"lightning_attributes": _format2.Attributes(attempt, self._roots)}
            self._track(older, per_rank=older)

    def _groups(self) -> list[int]:
        """How many parameter groups each optimizer keeps before the replay.

        BaseFinetuning restores all groups, including those that the replay will add again.
        """
        has_put_back = any(isinstance(each, BaseFinetuning) for each in self._trainer.callbacks)
        return self.progress.groups if has_put_back and self._attempt.position.inner else []

    def _users_objects(self) -> dict[str, Any]:
        trainer = self._trainer
        callbacks = (each for each in trainer.callbacks if not is_service(type(each)))
        # By their classes' names, with a number only from the second of a class on.
        found = {
            name.removesuffix(" 1").replace(" ", ""): each
            for name, each in components.named(callbacks).items()
        }
        return found | ({} if trainer.datamodule is None else {"datamodule": trainer.datamodule})

    def begin(self) -> None:
        """After `on_train_start`, in which callbacks may have made modules of their own."""
        self._track(_format2.named_parts(self._attempt, self._roots, self._ending))
        self.contents.begin()
        self.progress.begin()

    def end(self, is_kept: bool) -> None:
        self.contents.end(is_kept)
        self.progress.end(is_kept)
