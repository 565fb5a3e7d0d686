"""The two objects that hold Lightning's state in our checkpoints."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loops import _Loop
from lightning.pytorch.trainer import call

from runmgr.config.hparams import plain
from runmgr.errors import ConfigError
from runmgr.integrations import opening
from runmgr.integrations._lightning import averaging, logged
from runmgr.integrations._lightning.files import Files
from runmgr.integrations._lightning.loaders import Loaders, numbers_of
from runmgr.integrations._lightning.swaps import swapped

_HPARAMS = {"hyper_parameters": "lightning_module", "datamodule_hyper_parameters": "datamodule"}
# The Trainer's loops hold these.
_EPOCH_LIMITS, _STEP_LIMITS = ("min_epochs", "max_epochs"), ("min_steps", "max_steps")


def plain_hparams(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Those that YAML can hold. Lightning also keeps networks and functions there."""
    found = {}
    for name, value in hparams.items():
        with suppress(ConfigError):
            found[name] = plain(value, (name,))
    return found


def with_weights(state: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint in Lightning's form, from what `Contents` stored and the module's weights."""
    checkpoint = dict(state)
    for key, names in checkpoint.pop("weights", {"state_dict": None}).items():
        own = (
            copy.copy(weights) if names is None else {n: weights[n] for n in names if n in weights}
        )
        checkpoint[key] = {**own, **checkpoint[key]} if checkpoint.get(key) else own
    return checkpoint


def clear_restart(loop: Any) -> None:
    """Hide the resume from Lightning, which would skip hooks and scheduler steps for it."""
    loop.on_iteration_done()
    for inner in vars(loop).values():
        if isinstance(inner, _Loop):
            clear_restart(inner)


class _Part:
    """State that is taken from the Trainer only while it trains. A later fit may use it too."""

    def __init__(self, trainer: Any) -> None:
        self.is_loaded = False
        self.is_live = False
        self._trainer = trainer
        self._is_over = False
        self._kept: dict[str, Any] = {}

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return self._state() if self.is_live else self._kept

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._is_over:
            self._kept = state
        elif state:
            self.is_loaded = True
            self._load(state)

    def begin(self) -> None:
        self.is_live = True

    def end(self, is_kept: bool) -> None:
        """`is_kept`: the run stays open, and may take more checkpoints."""
        if is_kept and self.is_live:
            self._kept = _apart(self._state())
        self.is_live, self._is_over = False, True


def _apart(value: Any) -> Any:
    """A copy of the containers. Tensors and objects are not copied, as they may be large."""
    if type(value) is dict:
        return {key: _apart(item) for key, item in value.items()}
    return list(map(_apart, value)) if type(value) is list else value


class Contents(_Part):
    """What Lightning puts in a checkpoint of its own, less what is tracked under other names."""

    def __init__(self, trainer: Any, files: Files) -> None:
        super().__init__(trainer)
        self._files = files

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        connector, weights = trainer._checkpoint_connector, trainer.lightning_module.state_dict()
        with swapped(connector, "_get_lightning_module_state_dict", lambda: copy.copy(weights)):
            state = connector.dump_checkpoint(weights_only=False)
        for key in ("optimizer_states", "lr_schedulers", "hparams_type", "datamodule_hparams_type"):
            state.pop(key, None)
        state |= {key: plain_hparams(state[key]) for key in _HPARAMS if key in state}

        # A hook may move the weights to another key, drop some, or put an average in their place.
        taken: dict[str, list[str] | None] = {}
        for key, value in list(state.items()):
            items = value.items() if isinstance(value, dict) else ()
            if own := {name: 0 for name, item in items if weights.get(name, weights) is item}:
                taken[key] = None if len(own) == len(weights) else list(own)
                state[key] = {name: item for name, item in items if name not in own}
        state["weights"] = taken

        if callbacks := state.get("callbacks"):
            self._files.to_record(callbacks)
            for each in trainer.callbacks if opening.is_rehearsal() else ():
                if isinstance(each, Timer):  # Its elapsed time would count as a difference.
                    callbacks.pop(each.state_key, None)
        return state

    def _load(self, state: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        checkpoint = with_weights(state, module.state_dict())
        checkpoint |= {"optimizer_states": [], "lr_schedulers": []}
        for key, owner in _HPARAMS.items():
            if key in checkpoint:
                checkpoint[key] = dict(getattr(getattr(trainer, owner), "hparams", {}))
        self._files.from_record(checkpoint.get("callbacks", {}))
        connector = trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        try:
            call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
        finally:
            connector._loaded_checkpoint = {}


class Progress(_Part):
    """Where one rank's Trainer is within its loops, and what it has gathered on the way."""

    def __init__(self, trainer: Any, loaders: Loaders, has_changes: bool) -> None:
        super().__init__(trainer)
        # Each optimizer's number of parameter groups as the epoch began.
        self.groups: list[int] = []
        self.left_at: dict[str, Any] | None = None  # If training has ended in mid-epoch.
        self._loaders = loaders
        self._has_changes = has_changes
        limits = {name: getattr(trainer, name) for name in (*_EPOCH_LIMITS, *_STEP_LIMITS)}
        self._first = numbers_of(trainer) | limits | {"should_stop": False}
        self._changed: dict[str, Any] = {}  # The Trainer's settings that the checkpoint has.

    def begin(self) -> None:
        """Apply the stored settings. Only after `on_train_start`, where callbacks check them."""
        super().begin()
        self._apply_changes()

    def _apply_changes(self) -> None:
        loop = self._trainer.fit_loop
        owners = dict.fromkeys(_EPOCH_LIMITS, loop) | dict.fromkeys(_STEP_LIMITS, loop.epoch_loop)
        for name, value in self._changed.items():
            vars(owners.get(name, self._trainer))[name] = value

    def stay_here(self) -> None:
        self.left_at = _apart(self._state())

    def _state(self) -> dict[str, Any]:
        if self.left_at:
            return self.left_at
        trainer, validation = self._trainer, self._trainer.fit_loop.epoch_loop.val_loop
        first = dict.fromkeys(numbers_of(trainer), ...) | self._first
        now = ((name, getattr(trainer, name, None)) for name in first)
        changed = {k: v for k, v in now if type(v) is not type(first[k]) or v != first[k]}
        timers = (each.time_remaining() for each in trainer.callbacks if isinstance(each, Timer))
        if any(left is not None and left <= 0 for left in timers):
            changed.pop("should_stop", None)  # The timer decides again, perhaps with more time.
        return {
            "loops": trainer.fit_loop.state_dict(),
            "changed": changed,
            "groups": self.groups,
            "logged": logged.state_of(trainer),
            "loaders": self._loaders.state_dict(),
            "validation": (validation._has_run, dict(validation._seen_batches_per_dataloader)),
            "syncs_buffers": getattr(trainer.model, "require_forward_param_sync", None),
            "averaging": averaging.state_of(trainer),
        }

    def _load(self, state: dict[str, Any]) -> None:
        trainer, validation = self._trainer, self._trainer.fit_loop.epoch_loop.val_loop
        trainer.fit_loop.load_state_dict(state["loops"])
        clear_restart(trainer.fit_loop)
        if self._has_changes:  # As with `run.finish`, new hyperparameters lift an early stop.
            state["changed"].pop("should_stop", None)
        self._changed = state["changed"]
        if self.is_live:
            self._apply_changes()
        self.groups = state["groups"]
        logged.load(trainer, state["logged"])
        self._loaders.load_state_dict(state["loaders"])
        validation._has_run = state["validation"][0]
        validation._seen_batches_per_dataloader.update(state["validation"][1])
        if None not in (
            state["syncs_buffers"],
            vars(trainer.model).get("require_forward_param_sync"),
        ):
            trainer.model.require_forward_param_sync = state["syncs_buffers"]
        averaging.load(trainer, state["averaging"])
