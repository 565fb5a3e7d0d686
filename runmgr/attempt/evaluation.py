"""Test mode: the calls of an attempt, on one checkpoint, with nothing locked or saved."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from runmgr.checkpoint import Checkpoint, list_checkpoints
from runmgr.config.hparams import Values
from runmgr.config.settings import read_settings
from runmgr.errors import CheckpointError, RunError
from runmgr.logs.logbook import to_number
from runmgr.messages import failing_to, listed
from runmgr.objects import rng
from runmgr.ranks.group import Ranks, local_device
from runmgr.resume.position import Position
from runmgr.resume.restorer import Restorer
from runmgr.store.paths import RunFolder, shown
from runmgr.tracked.kinds.base import MODULE
from runmgr.tracked.reader import Saved
from runmgr.tracked.tracker import Tracker
from runmgr.tracked.unnamed import Unnamed

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


def _no_training(call: str) -> RunError:
    return RunError(
        f"{call} is for training, and this is a test. In your Solver's `exec`, call it only "
        'if `self.mode == "train"`.'
    )


class Evaluation:
    """What `Run` does in test mode."""

    def __init__(
        self, folder: RunFolder, checkpoint: Checkpoint, values: Values, results: dict[str, float]
    ) -> None:
        self.values = values
        self.ranks = Ranks()
        self.position = Position(step=checkpoint.step, epoch=checkpoint.epoch)
        self._results = results
        self._folder = folder
        self._checkpoint = checkpoint
        self._tracker = Tracker()
        saved = Saved(checkpoint.path, checkpoint._manifest)
        with failing_to(f"read {shown(checkpoint.path)}"):
            saved.read_share(1)
        self._saved = saved
        rng.seed_all(read_settings(values).seed)

    @functools.cached_property
    def _restorer(self) -> Restorer:
        # Made late: looking for the device starts CUDA, and the experiment may yet choose its GPU.
        return Restorer(self._saved, Unnamed(self._tracker), self.ranks, local_device(), [])

    def counts(self) -> Position:
        return self.position

    def restore(self, named: Mapping[str, Any], per_rank: set[str]) -> Checkpoint:
        self._restorer.load(self._tracker.track(named, per_rank, 0), loops=0)
        self._restorer.require_fit(only_waiting=False)
        stored = self._checkpoint._modules()
        if missing := [name for name in self._tracker.of_kind(MODULE) if name not in stored]:
            raise CheckpointError(
                f"{shown(self._checkpoint.path)} has no {listed(missing)} to test, "
                f"only {listed(stored)}."
            )
        return self._checkpoint

    def epochs(self, n: int) -> Iterator[int]:
        raise _no_training("run.epochs")

    def steps(self, data: Any, until: int | None, accumulate: int | None) -> Iterator[Any]:
        """One plain pass."""
        if until is not None:
            raise _no_training("run.steps(until=...)")
        batches = iter(data)
        return (
            iter(lambda: list(itertools.islice(batches, accumulate)), []) if accumulate else batches
        )

    def log(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._results[name] = to_number(name, value.cpu() if hasattr(value, "cpu") else value)

    def save(self, metrics: dict[str, Any], wait: bool) -> None:
        self.log(metrics)

    @functools.cached_property
    def tensorboard(self) -> "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter

        with failing_to(f"write to {self._folder}"):
            return SummaryWriter(str(self._folder.tensorboard / f"test_step{self.position.step}"))

    def finish(self) -> None:
        """There is no training to end."""

    def stop(self) -> None:
        """There is no training to stop."""

    def settle(self) -> None:
        """There is no writer to wait for."""

    def checkpoints(self, as_latest: bool) -> list[Checkpoint]:
        return list_checkpoints(self._folder)

    def close(self) -> None:
        self._tracker.close()
        if "tensorboard" in vars(self):
            self.tensorboard.close()
