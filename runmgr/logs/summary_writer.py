"""torch's SummaryWriter, writing through the run's own queue and event file."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import FileWriter, SummaryWriter


class _Events(FileWriter):
    def __init__(
        self, folder: Path, add_event: Callable[[Any], None], step: Callable[[], int]
    ) -> None:
        self._folder = folder
        self._add_event = add_event
        self._step = step

    def get_logdir(self) -> str:
        return str(self._folder)

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        event.wall_time = time.time() if walltime is None else walltime
        event.step = self._step() if step is None else int(step)
        self._add_event(event)

    def flush(self) -> None:
        """Nothing to do: the run's queue is written out twice a second."""

    def close(self) -> None:
        """Nothing to do: the attempt closes the file."""


class RunSummaryWriter(SummaryWriter):
    """A SummaryWriter whose `global_step` defaults to the run's step."""

    def __init__(
        self, folder: Path, add_event: Callable[[Any], None], step: Callable[[], int]
    ) -> None:
        self._events = _Events(folder, add_event, step)
        super().__init__(str(folder))

    def _get_file_writer(self) -> FileWriter:
        return self._events

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        # torch would write each tag to a folder of its own, which a resume would not cut back.
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value, global_step, walltime)
