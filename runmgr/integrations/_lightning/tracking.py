"""Which of a Trainer's objects are tracked, under which names, and when they are loaded."""

import itertools
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.utilities.model_helpers import is_overridden

from runmgr.attempt.steering import Steering
from runmgr.integrations._lightning import averaging
from runmgr.integrations._lightning.files import Files
from runmgr.integrations._lightning.loaders import Loaders, numbers_of
from runmgr.integrations._lightning.state import Contents, Progress
from runmgr.objects.loaders import components
from runmgr.objects.parts import Selection
from runmgr.objects.services import is_service
from runmgr.tracked.kinds.base import MODULE, STATEFUL

_NOT_THE_USERS = "run", "_place", "_fit", "_last_val_time", "_loggers"


def _numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}{index or ''}": value for index, value in enumerate(values)}


def has_own_state(value: Any) -> bool:
    if isinstance(value, LightningDataModule):
        return is_overridden("state_dict", value, LightningDataModule)
    hooks = ("state_dict", "on_save_checkpoint") if isinstance(value, Callback) else ()
    return any(is_overridden(hook, value, Callback) for hook in hooks)


class Tracking:
    """The names of one fit's objects. A run's second fit has names that end in `_2`."""

    def __init__(self, trainer: Any, steering: Steering, files: Files, loaders: Loaders) -> None:
        endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
        self._ending = next(e for e in endings if not steering.is_tracked(f"lightning{e}"))
        self._trainer = trainer
        self._steering = steering
        self._loaders = loaders
        self._learners: dict[str, Any] = {}
        self.contents = Contents(trainer, files)
        self.progress: Progress

    @property
    def resumes(self) -> bool:
        """Whether the attempt's checkpoint is from this fit, from a later one, or imported."""
        kinds = self._steering.past.kinds
        return kinds.get(f"lightning{self._ending}") == STATEFUL or (
            not self._ending and kinds.get("model") == MODULE
        )

    def _track(self, named: dict[str, Any], is_per_rank: bool = False) -> None:
        named = self._ended(named)
        self._steering.track(named, named if is_per_rank else (), self._trainer.optimizers)

    def track_contents(self) -> None:
        """Callbacks and DataModules count on having their state before `on_fit_start`."""
        self._steering.hold_callbacks(self._ended(self._users_objects()), has_own_state)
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
        trainer, steering = self._trainer, self._steering
        self.progress = Progress(trainer, self._loaders, steering.past.has_changes)
        self._learners = self._find_learners()  # First: a load may make a callback replace one.
        self._track({"lightning_progress": self.progress}, is_per_rank=True)
        for optimizer, count in zip(trainer.optimizers, self._groups(), strict=False):
            del optimizer.param_groups[count:]
        self._track({"model": trainer.lightning_module, **self._learners})
        loaders = {
            "loader": self._loaders.of("train"),
            "val_loader": self._loaders.of("validation"),
        }
        found = {k: v for name, each in loaders.items() for k, v in _numbered(name, each).items()}
        roots = self._users_objects() | _numbered(
            "dataset", (getattr(e, "dataset", None) for e in loaders["loader"])
        )
        # `Progress` has the Trainer's numbers, which callbacks may change.
        left_out = frozenset({*numbers_of(trainer), *_NOT_THE_USERS})
        found["trainer"] = Selection(trainer, left_out)
        found["strategy"] = Selection.only(trainer.strategy, "lr_scheduler_configs")
        steering.hold(
            self._ended(roots | found),
            stop_flag=Selection.only(trainer, "should_stop"),
            is_data_fixed=not (
                has_own_state(trainer.datamodule) or trainer.reload_dataloaders_every_n_epochs
            ),
        )
        self._older = steering.of_format_2(roots | {"model": trainer.lightning_module})
        self._track(self._older.named_parts(self._ending))
        if f"lightning_attributes{self._ending}" in steering.past.kinds:
            self._track({"lightning_attributes": self._older}, is_per_rank=True)

    def _groups(self) -> list[int]:
        """How many parameter groups each optimizer keeps before the replay.

        BaseFinetuning restores all groups, including those that the replay will add again.
        """
        has_put_back = any(isinstance(each, BaseFinetuning) for each in self._trainer.callbacks)
        return self.progress.groups if has_put_back and self._steering.position.inner else []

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
        self._track(self._older.named_parts(self._ending))
        self.contents.begin()
        self.progress.begin()

    def end(self, is_kept: bool) -> None:
        self.contents.end(is_kept)
        self.progress.end(is_kept)
