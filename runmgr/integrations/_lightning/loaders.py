"""Lightning builds the loaders, and `run.steps` reads those for training."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch.loops import fit_loop
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.utilities import combined_loader
from torch.utils._pytree import tree_unflatten

from runmgr.data import sources
from runmgr.data.workers import carries_random_state
from runmgr.integrations._lightning.swaps import swapped
from runmgr.objects import rng


class Handover(_DataFetcher):
    """Replaces Lightning's fetcher for training. It only hands over the batch given to `put`."""

    _batch: Any = None

    def __iter__(self) -> "Handover":
        # Lightning asks this iterator for the epoch's length. It is never started.
        loader = self.combined_loader
        kind = combined_loader._SUPPORTED_MODES[loader._mode]["iterator"]
        loader._iterator = kind(loader.flattened, loader.limits)
        self.reset()
        return self

    def __next__(self) -> tuple[Any, int, int]:
        batch, self._batch = self._batch, None
        return batch, 0, 0

    def data(self) -> Any:
        """The data for `run.steps`.

        A single loader is unwrapped, so that a resume can skip ahead.
        """
        loaders = self.combined_loader.flattened
        return loaders[0] if len(loaders) == 1 else combined(loaders, self.combined_loader._mode)

    def put(self, batch: Any, is_last: bool) -> None:
        loader = self.combined_loader
        self._batch = tree_unflatten([batch] if len(loader.flattened) == 1 else batch, loader._spec)
        self.done = is_last


def combined(loaders: list[Any], mode: Any) -> Iterator[Any]:
    for batches, _, _ in combined_loader.CombinedLoader(loaders, mode):
        yield batches


def numbers_of(holder: Any) -> dict[str, Any]:
    """Its public attributes that are numbers or flags."""
    kinds = (bool, int, float, type(None))
    return {k: v for k, v in vars(holder).items() if type(v) in kinds and not k.startswith("_")}


class Loaders:
    """When and from what each loader was built, so that a resume can build the same one.

    Those that are built before training begins need none of this: a resume runs that code again.
    """

    def __init__(self, trainer: Any, seed: int, stack: ExitStack) -> None:
        self.has_training_begun = False
        self.has_random_workers = False  # For validation, as the checkpoint has it.
        self._trainer = trainer
        self._seed = seed
        self._built: dict[str, dict[str, Any]] = {}
        train, validation = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        self._loops = {"train": train, "validation": validation}
        self._set_up_training, set_up_validation = train.setup_data, validation.setup_data

        def on_train() -> None:
            self._build("train", self._without_reading, train._should_reload_train_dl)

        def on_validation() -> None:
            self._build("validation", set_up_validation, validation._should_reload_val_dl)

        stack.enter_context(swapped(train, "setup_data", on_train))
        stack.enter_context(swapped(validation, "setup_data", on_validation))
        # Leave out the loaders' own states, which do not reflect what `run.steps` has read.
        stack.enter_context(swapped(train, "on_save_checkpoint", dict))

    def _without_reading(self) -> None:
        with swapped(fit_loop, "_select_data_fetcher", lambda *_: Handover()):
            self._set_up_training()

    def _build(self, name: str, set_up: Callable[[], None], is_stale: bool) -> None:
        if not self.has_training_begun:
            set_up()
        elif is_stale or self._loops[name]._combined_loader is None:
            epoch = self._trainer.current_epoch
            self._built[name] = {"epoch": epoch, "datamodule": self._datamodule_state()}
            # The same seed on all ranks, which must divide the same samples among them.
            with rng.Apart(rng.derive(self._seed, "loader", name, epoch)):
                set_up()

    def _datamodule_state(self) -> Any:
        data = self._trainer.datamodule
        return None if data is None else (copy.deepcopy(data.state_dict()), numbers_of(data))

    def _load_datamodule(self, state: Any) -> None:
        if state and (data := self._trainer.datamodule) is not None:
            vars(data).update(state[1])
            if state[0]:
                data.load_state_dict(copy.deepcopy(state[0]))

    def rebuild(self) -> None:
        """Build each loader as it was last built. Called once the checkpoint is loaded."""
        trainer, self.has_training_begun = self._trainer, True
        if not self._built:
            return
        count, now = trainer.fit_loop.epoch_progress.current, self._datamodule_state()
        epoch = count.completed
        for name, then in sorted(self._built.items(), key=lambda item: item[1]["epoch"]):
            count.completed = then["epoch"]
            self._load_datamodule(then["datamodule"])
            trainer.validating = name == "validation"
            self._loops[name]._combined_loader = None
            self._loops[name].setup_data()
            trainer.training = True
        count.completed = epoch
        self._load_datamodule(now)

    def of(self, name: str) -> list[Any]:
        loader = self._loops[name]._combined_loader
        return [] if loader is None else loader.flattened

    def state_dict(self) -> dict[str, Any]:
        validation = [
            {
                "generators": list(map(rng.generator_state, sources.reseeded_generators(loader))),
                "has_workers": getattr(loader, "_iterator", None) is not None,
            }
            for loader in self.of("validation")
        ]
        is_random = any(map(carries_random_state, self.of("validation")))
        return {"built": self._built, "validation": validation, "has_random_workers": is_random}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._built, self.has_random_workers = state["built"], state["has_random_workers"]
        for loader, then in zip(self.of("validation"), state["validation"], strict=False):
            # Starting persistent workers draws a seed, which the unbroken run does only once.
            if then["has_workers"] and getattr(loader, "_iterator", True) is None:
                with rng.Apart(self._seed):
                    iter(loader)
            pairs = zip(sources.reseeded_generators(loader), then["generators"], strict=False)
            for generator, saved in pairs:
                rng.set_generator_state(generator, saved)
