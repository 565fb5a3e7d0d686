"""An optional base class for experiments. It uses only the public API of `Run`."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.optim.lr_scheduler import LRScheduler

from runmgr.errors import RunError
from runmgr.messages import notice

if TYPE_CHECKING:
    from runmgr.run import Run

_TRACKED_TYPES = (torch.nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
_TIMING_STEPS = 50


class Solver(ABC):
    """Implement `load_data`, `set_model` and `exec`, and name the class as an experiment's entry.

    After `set_model`, each attribute that is a module, an optimizer, a scheduler or a GradScaler is
    restored under its own name. Pass anything else to `self.run.restore` yourself.
    """

    grad_clip: float | None = None
    """The largest norm of the gradient. By default the hyperparameter `grad_clip`, if any."""

    def __init__(self, run: "Run", mode: Literal["train", "test"] = "train") -> None:
        self.run = run
        self.hparams = run.hparams
        self.device = run.device
        self.mode = mode
        self.seconds = {"data": 0.0, "forward": 0.0, "backward": 0.0}
        """Time spent in this attempt, in `self.steps` and `self.backward`."""
        if self.grad_clip is None:
            self.grad_clip = self.hparams.get("grad_clip")
        self._lap_began = time.perf_counter()

    @abstractmethod
    def load_data(self) -> None:
        """Build the datasets and loaders."""

    @abstractmethod
    def set_model(self) -> None:
        """Build the model and, for `backward`, `self.optimizer` and perhaps `self.scaler`."""

    @abstractmethod
    def exec(self) -> None:
        """Train, or test if `self.mode` says so."""

    def solve(self) -> None:
        self.load_data()
        self.set_model()
        # A loss function is a module too, but has nothing to store.
        found = {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, _TRACKED_TYPES)
            and (not isinstance(value, torch.nn.Module) or value.state_dict())
        }
        self.run.restore(found)
        if self.mode == "train":
            self.exec()
            return
        for value in vars(self).values():
            if isinstance(value, torch.nn.Module):
                value.eval()
        self.exec()

    def _lap(self, kind: str | None) -> None:
        began, self._lap_began = self._lap_began, time.perf_counter()
        if kind:
            self.seconds[kind] += self._lap_began - began

    def steps(self, data: Iterable[Any] | None = None, **options: Any) -> Iterator[Any]:
        """`run.steps`, timed. Seconds per step go to TensorBoard, under `time/`."""
        reported, count = dict(self.seconds), 0
        self._lap(None)
        for count, batch in enumerate(self.run.steps(data, **options), 1):
            self._lap("data")
            yield batch
            if count % _TIMING_STEPS == 0:
                reported = self._report_time(reported, _TIMING_STEPS)
            self._lap(None)
        if count % _TIMING_STEPS:
            self._report_time(reported, count % _TIMING_STEPS)

    def _report_time(self, before: dict[str, float], steps: int) -> dict[str, float]:
        # Not run.log: metrics.jsonl is the same however a run was interrupted, and times are not.
        for kind, total in self.seconds.items() if self.mode == "train" else ():
            self.run.tensorboard.add_scalar(f"time/{kind}", (total - before[kind]) / steps)
        return dict(self.seconds)

    def backward(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer | None = None) -> float:
        """Backpropagate, clip, step and clear the gradients. Returns their norm before clipping.

        If that is NaN or infinite, the step is skipped.
        """
        optimizer = optimizer or getattr(self, "optimizer", None)
        if optimizer is None or self.mode != "train":
            raise RunError(
                "backward needs train mode and an optimizer: set self.optimizer, or pass one."
            )
        scaler = getattr(self, "scaler", None) or torch.amp.GradScaler("cpu", enabled=False)
        self._lap("forward")
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        trained = [
            p for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        grads = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in trained]
        total: Any = torch.nn.utils.get_total_norm(grads)
        norm = float(total.full_tensor() if hasattr(total, "full_tensor") else total)
        if math.isfinite(norm):
            if self.grad_clip and norm > self.grad_clip:
                for parameter in trained:
                    parameter.grad.mul_(self.grad_clip / (norm + 1e-6))
            scaler.step(optimizer)
        elif not scaler.is_enabled():  # A scaler overflows on purpose, to find its scale.
            notice(f"step {self.run.step} is skipped: the gradient's norm is {norm}")
        scaler.update()
        optimizer.zero_grad()
        self._lap("backward")
        return norm

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Log each value as what it is: a number, a mapping of them, text, or an image."""
        numbers = {}
        for name, value in {**(values or {}), **named}.items():
            if isinstance(value, Mapping):
                numbers.update({f"{name}/{key}": item for key, item in value.items()})
            elif isinstance(value, str):
                self.run.tensorboard.add_text(name, value, self.run.step)
            elif getattr(value, "ndim", 0) in (2, 3, 4) and math.prod(value.shape) > 1:
                colours = "CHW" if value.ndim == 2 or value.shape[-3] in (1, 3, 4) else "HWC"
                layout = {2: "HW", 3: colours, 4: f"N{colours}"}[value.ndim]
                self.run.tensorboard.add_image(name, value, self.run.step, dataformats=layout)
            else:
                numbers[name] = value
        self.run.log(numbers)
