"""Lightning builds the loaders, and `run.steps` reads those for training."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch.loops import fit_loop
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.utilities import combined_loader
from torch.utils._pytree import tree_unflatten
from torch.utils.data import DataLoader

from runmgr.data import older
from runmgr.data.opening import Opening
from runmgr.integrations._lightning.swaps import swapped
from runmgr.objects import rng
from runmgr.objects.loaders import draws, memories, orders


class Handover(_DataFetcher):
    """Replaces Lightning's fetcher for training. It only hands over the batch given to `put`."""

    _batch: Any = None
    _opened: Opening | None = None

    def __iter__(self) -> "Handover":
        # Lightning asks this iterator for the epoch's length. It is never started.
        loader = self.combined_loader
        kind = combined_loader._SUPPORTED_MODES[loader._mode]["iterator"]
        loader._iterator = kind(loader.flattened, loader.limits)
        self.reset()
        self._opened = Opening(self._data()).open()  # Now, as that may draw random numbers.
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}  # A spawned worker may be sent the Trainer.

    def __next__(self) -> tuple[Any, int, int]:
        batch, self._batch = self._batch, None
        return batch, 0, 0

    def _data(self) -> Any:
        """A single loader is unwrapped, so that a resume can skip ahead."""
        loaders = self.combined_loader.flattened
        return loaders[0] if len(loaders) == 1 else Combined(loaders, self.combined_loader._mode)

    def data(self, is_opened_anew: bool) -> Any:
        """For `run.steps`. Lightning's first epoch reads the pass that its set-up has opened."""
        opened, self._opened = self._opened, None
        return self._data() if is_opened_anew or opened is None else opened

    def put(self, batch: Any, is_last: bool) -> None:
        loader = self.combined_loader
        self._batch = tree_unflatten([batch] if len(loader.flattened) == 1 else batch, loader._spec)
        self.done = is_last


class Combined:
    """Several loaders, read side by side."""

    def __init__(self, loaders: list[Any], mode: Any) -> None:
        self._loaders = loaders
        self._mode = mode

    def __iter__(self) -> Iterator[Any]:
        opened = iter(combined_loader.CombinedLoader(self._loaders, self._mode))
        return (batches for batches, _, _ in iter(opened.__next__, None))


def numbers_of(holder: Any) -> dict[str, Any]:
    """Its public attributes that are numbers or flags."""
    kinds = (bool, int, float, type(None))
    return {k: v for k, v in vars(holder).items() if type(v) in kinds and not k.startswith("_")}


class Loaders:
    """When and from what each loader was built, so that a resume can build the same one.

    Those that are built before training begins need none of this: a resume runs that code again.
    """

    def __init__(self, trainer: Any, stack: ExitStack) -> None:
        self.has_training_begun = False
        self._trainer = trainer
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
            state, numbers = self._datamodule_state(), draws.snapshot({})
            self._built[name] = {"epoch": epoch, "datamodule": state, "random": numbers}
            set_up()

    def _datamodule_state(self) -> Any:
        data = self._trainer.datamodule
        return None if data is None else (copy.deepcopy(data.state_dict()), numbers_of(data))

    def _load_datamodule(self, state: Any) -> None:
        if state and (data := self._trainer.datamodule) is not None:
            vars(data).update(state[1])
            if state[0]:
                data.load_state_dict(copy.deepcopy(state[0]))

    def rebuild(self, seed: int) -> None:
        """Build each loader as it was last built. Called once the checkpoint is loaded."""
        trainer, self.has_training_begun = self._trainer, True
        if not self._built:
            return
        count, now = trainer.fit_loop.epoch_progress.current, self._datamodule_state()
        epoch, numbers = count.completed, draws.snapshot({})
        for name, then in sorted(self._built.items(), key=lambda item: item[1]["epoch"]):
            count.completed = then["epoch"]
            self._load_datamodule(then["datamodule"])
            trainer.validating = name == "validation"
            self._loops[name]._combined_loader = None
            if "random" in then:
                draws.put(then["random"], {})
            else:  # Format 2.
                older.seed_cpu(rng.derive(seed, "loader", name, then["epoch"]))
            self._loops[name].setup_data()
            trainer.training = True
        draws.put(numbers, {})
        count.completed = epoch
        self._load_datamodule(now)

    def of(self, name: str) -> list[Any]:
        loader = self._loops[name]._combined_loader
        return [] if loader is None else loader.flattened

    def _generators(self) -> list[list[Any]]:
        """Of each validation loader. One that was built during training is in no variable."""
        loaders = [each for each in self.of("validation") if isinstance(each, DataLoader)]
        held = (orders.held_generators(each) for each in loaders)
        return [[each[k] for k in sorted(each, key=lambda k: k != "loader")] for each in held]

    def state_dict(self) -> dict[str, Any]:
        states = [{"generators": list(map(rng.generator_state, e))} for e in self._generators()]
        workers = memories.of(*self.of("validation"))
        return {"built": self._built, "validation": states, "workers": workers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._built = state["built"]
        memories.give(state.get("workers", []), *self.of("validation"))
        for generators, then in zip(self._generators(), state["validation"], strict=False):
            for generator, saved in zip(generators, then["generators"], strict=False):
                rng.set_generator_state(generator, saved)
