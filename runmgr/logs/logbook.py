"""`run.log`: a queue on the training thread, and a thread that writes it out."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from runmgr import forks
from runmgr.config.hparams import Values
from runmgr.errors import ConfigError
from runmgr.logs.trackers import Trackers
from runmgr.messages import failing_to
from runmgr.ranks.lead import Role
from runmgr.store.log_writer import LogWriter
from runmgr.store.manifest import LogLengths
from runmgr.store.record import Ending

_FLUSH_SECONDS = 0.5


class CheckpointEntry:
    """A checkpoint's marker in the queue. The writer fills in what was logged before it."""

    def __init__(self, step: int | None) -> None:
        self.step = step
        self.lengths = LogLengths()
        self.metrics: dict[str, float] = {}


class _InFlight:
    """A number on its way from the accelerator. The writing thread waits for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host = torch.empty((), dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._host.copy_(tensor.detach().reshape(()), non_blocking=True)
        self._event = torch.cuda.current_stream(tensor.device).record_event()

    def arrive(self) -> Any:
        self._event.synchronize()
        return self._host.item()


def arrived(number: Any) -> Any:
    return number.arrive() if isinstance(number, _InFlight) else number


def is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    if isinstance(value, np.generic | np.ndarray):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300)


def to_number(name: str, value: Any) -> Any:
    """The value as a number, so that later changes do not affect it and no graph is kept."""
    if is_number(value):
        if isinstance(value, torch.Tensor):
            is_plain = value.is_cuda and type(value) is torch.Tensor
            return _InFlight(value) if is_plain else value.item()
        if isinstance(value, np.generic | np.ndarray):
            return float(value.item()) if value.dtype.kind == "f" else value.item()
        return value
    shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
    raise ConfigError(
        f"Cannot log {name}: it is a {type(value).__name__}{shape}, not one number. "
        "Reduce it first, or use run.tensorboard for text, images and histograms."
    )


class Logbook:
    """The queue of logged values, held back until `open`. Only rank 0 keeps any."""

    def __init__(self, role: Role, values: Values) -> None:
        self._role = role
        self._values = values
        self._queue: deque[Any] = deque()
        self._writer: LogWriter | None = None
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._names: set[str] = set()
        self._step, self._at_step = 0, dict[str, float]()
        self.trackers = Trackers(role)
        self.is_open = False
        self.latest: dict[str, float] = {}
        self.error: Exception | None = None

    def log(self, step: int, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the numbers, which may still be on their way from the accelerator."""
        if not self._names.issuperset(values):
            if not all(name.encode(errors="ignore").decode() == name for name in values):
                raise ConfigError("A metric's name must be valid text.")
            self._names.update(values)
            self.trackers.note_environment()
        numbers = {name: to_number(name, value) for name, value in values.items()}
        if self._role.keeps_logs and numbers:
            self._queue.append((step, numbers, time.time()))
        return numbers

    def add_event(self, event: Any) -> None:
        if self._role.keeps_logs:
            self._queue.append(event)

    def discard(self) -> None:
        """Drop what is held back: it comes from replayed code, which logged it the first time."""
        self._queue.clear()

    def open(self, cut: LogLengths | None, step: int, metrics: Mapping[str, float]) -> None:
        """Start writing, after a checkpoint at `step` that has these metrics."""
        self.is_open = True
        self._writer = self._role.open_logs(cut, step, self._values)
        if self._writer:
            self._step, self._at_step = step, dict(metrics)
            threading.Thread(target=self._keep_flushing, name="runmgr-logs", daemon=True).start()

    def add_checkpoint(self, step: int | None) -> CheckpointEntry:
        """Mark a checkpoint's place in the queue. It gets the metrics logged at `step`."""
        self.add_event(entry := CheckpointEntry(step))
        return entry

    def make_durable(self, entry: CheckpointEntry) -> tuple[LogLengths, dict[str, float]]:
        assert self._writer
        self.flush()
        self._writer.sync()
        return entry.lengths, entry.metrics

    def _keep_flushing(self) -> None:
        while not self._closing.wait(_FLUSH_SECONDS):
            step = self.trackers.step()
            try:
                self.flush()
            except Exception:
                return  # The training loop raises `self.error`.
            self.trackers.update(step)

    def flush(self) -> None:
        with forks.held_off(), self._lock:
            # After a failed write the files end in part of a row, so nothing more may follow.
            if self.error:
                raise self.error
            if self._writer is None:
                return
            try:
                for _ in range(len(self._queue)):
                    self._take(self._writer, self._queue.popleft())
                self._role.claim.lease.check()  # So that training stops even if it logs nothing.
                with failing_to(f"write the logs of {self._role.folder}"):
                    self._writer.flush()
            except Exception as error:
                self.error = error
                raise

    def _take(self, writer: LogWriter, item: Any) -> None:
        if isinstance(item, CheckpointEntry):
            item.lengths = writer.lengths()
            item.metrics = dict(self._at_step) if item.step == self._step else {}
        elif isinstance(item, tuple):
            step, values, wall_time = item
            values = {k: arrived(v) for k, v in values.items()}
            if step > self._step:
                self._step, self._at_step = step, {}
            self._at_step.update(values)
            self.latest = self.latest | values
            # A row from before `restore` did not know its step yet.
            writer.add_row(self._step, values, wall_time)
        else:
            writer.add_event(item)

    def close(self) -> None:
        self._closing.set()
        try:
            self.flush()
            if self._writer:
                with failing_to(f"write the logs of {self._role.folder}"):
                    self._writer.sync()
        finally:
            self._writer = None

    def end(self, ending: Ending) -> None:
        """Tell the trackers how the attempt ended. Called once the logs are closed."""
        if self.is_open:  # Before that, the file may hold steps that a resume will cut away.
            self.trackers.end(ending)
