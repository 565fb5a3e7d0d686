"""The `.ckpt` files of a ModelCheckpoint, which stay one series however often the run resumes."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from runmgr.integrations._lightning.swaps import swapped

_RUN = "{run}"
_CLOCK_SLACK = 1.0  # Seconds by which a file's time may lag behind the clock's.


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, torch.Tensor):  # Cloned, as a load changes which scores share a tensor.
        return value.clone()
    return change(value) if isinstance(value, str) else value


class Files:
    """The paths in the states of a Trainer's ModelCheckpoints."""

    def __init__(self, trainer: Any, folder: str | Path) -> None:
        self._trainer = trainer
        self._folder = os.path.realpath(folder)

    def _callbacks(self) -> list[Any]:
        return [each for each in self._trainer.callbacks if isinstance(each, ModelCheckpoint)]

    def _relative(self, text: str) -> str:
        path = os.path.join(os.path.realpath(os.path.dirname(text)), os.path.basename(text))
        is_inside = os.sep in text and f"{path}{os.sep}".startswith(self._folder + os.sep)
        return _RUN + path.removeprefix(self._folder) if is_inside else text

    def to_record(self, states: dict[str, Any]) -> None:
        """Paths in the run's folder are made relative to it, as the run may be moved or forked."""
        for callback in self._callbacks():
            state = states[callback.state_key] = _map_texts(
                states[callback.state_key], self._relative
            )
            state["run"] = self._relative(self._folder) if _is_in_run(state) else self._folder
            state["unsaved"] = {
                name: _map_texts(getattr(callback, name), self._relative)
                for name in (
                    "current_score",
                    "_last_global_step_saved",
                    "_last_checkpoint_saved",
                    "_defer_save_until_validation",
                )
                if hasattr(callback, name)
            }

    def from_record(self, states: dict[str, Any]) -> None:
        for callback in self._callbacks():
            if callback.state_key not in states:
                continue
            state = states[callback.state_key] = _absolute(states[callback.state_key], self._folder)
            # Each attempt's logger has a new version, under which Lightning would start afresh.
            then, now = (Path(os.path.realpath(p)) for p in (state["dirpath"], callback.dirpath))
            is_sibling = (then.parent.parent, then.name) == (now.parent.parent, now.name)
            if is_sibling and state["run"] == self._folder:
                callback.dirpath = state["dirpath"]
            vars(callback).update(state["unsaved"])

    def replace_those_after(self, moment: datetime, stack: ExitStack) -> None:
        """Let steps that are trained again overwrite their old files, rather than add a `-v1`."""
        span = moment.timestamp() - _CLOCK_SLACK, time.time()
        for callback in self._callbacks():
            stack.enter_context(swapped(callback, "file_exists", _unless_within(callback, span)))


def _is_in_run(state: dict[str, Any]) -> bool:
    return str(state["dirpath"]).startswith(_RUN)


def _absolute(state: Any, folder: str) -> Any:
    return _map_texts(
        state, lambda text: folder + text.removeprefix(_RUN) if text.startswith(_RUN) else text
    )


def _unless_within(callback: Any, span: tuple[float, float]) -> Callable[[str, Any], bool]:
    exists = callback.file_exists

    def is_left_over(path: str) -> bool:
        known = (*callback.best_k_models, callback.best_model_path, callback.last_model_path)
        with suppress(OSError):
            return path not in known and span[0] < os.path.getmtime(path) < span[1]
        return False

    return lambda path, trainer: (
        exists(path, trainer) and not trainer.strategy.broadcast(is_left_over(path))
    )
