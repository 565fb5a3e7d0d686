"""Which of a Trainer's objects are tracked, under which names, and when they are loaded."""

import itertools
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    ModelCheckpoint,
    ProgressBar,
    Timer,
)
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.utilities.model_helpers import is_overridden

from runmgr.attempt.attempt import Attempt
from runmgr.data import parts
from runmgr.integrations._holders import Holders
from runmgr.integrations._lightning import averaging
from runmgr.integrations._lightning.files import Files
from runmgr.integrations._lightning.loaders import Loaders
from runmgr.integrations._lightning.state import Contents, Progress
from runmgr.resume.checks.looks import is_users_class
from runmgr.state import objects, plain


def _numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}{index or ''}": value for index, value in enumerate(values)}


def _has_own_state(value: Any) -> bool:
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
        stateful = start.names_of(objects.STATEFUL)
        return f"lightning{self._ending}" in stateful or (
            not self._ending and "model" in start.names_of(objects.MODULE)
        )

    def _track(self, named: dict[str, Any], per_rank: Iterable[str] = ()) -> None:
        known = self._attempt.tracker.names_of
        new = {f"{name}{self._ending}": v for name, v in named.items() if not known([v])}
        if new:
            self._attempt.restore(new, {f"{name}{self._ending}" for name in per_rank})

    def track_contents(self) -> None:
        """Callbacks and DataModules count on having their state before `on_fit_start`."""
        self._track({"lightning": self.contents})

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
        for name, each in new.items() if self._loaders.has_training_begun else ():
            if type(each) is not type(self._learners.get(name)):
                self._attempt.role.warn_once(
                    f"Training has made a {type(each).__name__} as its {name}, and a resume in a "
                    "later epoch would not make it again. Return it from configure_optimizers, or "
                    "call fit once for each phase."
                )
        self._learners |= new
        self._track(new)

    def track_the_rest(self) -> None:
        trainer, attempt = self._trainer, self._attempt
        self.progress = Progress(trainer, self._loaders, bool(attempt.start.changes))
        self._learners = self._find_learners()  # First: a load may make a callback replace one.
        self._track({"lightning_progress": self.progress}, per_rank=["lightning_progress"])
        for optimizer, count in zip(trainer.optimizers, self._groups(), strict=False):
            del optimizer.param_groups[count:]
        named = {"model": trainer.lightning_module, **self._learners}
        self._holders = holders = Holders(self._without_own_state, attempt.checks.tracked() | named)
        self._track(holders.parts(attempt.checks.tracked() | named))
        self._track({"lightning_attributes": holders}, per_rank=["lightning_attributes"])
        attempt.checks.held = lambda: {
            name: self.contents.for_checks(each) for name, each in self._users_objects().items()
        }

    def _groups(self) -> list[int]:
        """How many parameter groups each optimizer keeps before the replay.

        BaseFinetuning restores all groups, including those that the replay will add again.
        """
        has_put_back = any(isinstance(each, BaseFinetuning) for each in self._trainer.callbacks)
        return self.progress.groups if has_put_back and self._attempt.position.inner else []

    def _users_objects(self) -> dict[str, Any]:
        trainer = self._trainer
        callbacks = (
            each
            for each in trainer.callbacks
            if not type(each).__module__.startswith("lightning.")
            and not isinstance(each, ProgressBar | Timer)
        )
        # By their classes' names, with a number only from the second of a class on.
        found = {
            name.removesuffix(" 1").replace(" ", ""): each
            for name, each in parts.named(callbacks).items()
        }
        if trainer.datamodule is not None:
            return found | {"datamodule": trainer.datamodule}
        if trainer.reload_dataloaders_every_n_epochs:
            return found
        datasets = (getattr(loader, "dataset", None) for loader in self._loaders.of("train"))
        return found | _numbered("dataset", (each for each in datasets if each is not None))

    def _without_own_state(self) -> dict[str, Any]:
        """The user's objects whose changes no checkpoint of Lightning's would hold."""
        on_module = {
            f"model.{name}": value
            for name, value in vars(self._trainer.lightning_module).items()
            if is_users_class(type(value))
            and plain.is_plain(type(value))
            and not (plain.content_type(type(value)) or objects.has_state(value))
        }
        return on_module | {
            name: value
            for name, value in self._users_objects().items()
            if not (_has_own_state(value) or isinstance(value, ModelCheckpoint))
        }

    def begin(self) -> None:
        """After `on_train_start`, in which callbacks may have made modules of their own."""
        self._track(self._holders.parts(self._attempt.checks.tracked()))
        self.contents.begin()
        self.progress.begin()

    def end(self, is_kept: bool) -> None:
        self.contents.end(is_kept)
        self.progress.end(is_kept)
        self._attempt.checks.held = dict
