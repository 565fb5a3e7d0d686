"""Lightning's metrics into a run, and a run's checkpoints into `test`, `validate` and `predict`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import __version__
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from runmgr.checkpoint import Checkpoint
from runmgr.errors import ConfigError
from runmgr.integrations._lightning import files, starting
from runmgr.integrations._lightning.state import with_weights
from runmgr.integrations._lightning.swaps import swapped
from runmgr.run import Run
from runmgr.store.paths import MANIFEST


@contextmanager
def in_run(trainer: Any, run: Run | None) -> Iterator[None]:
    """Send what Lightning logs to the run as well, even if the Trainer has no logger."""
    connector = trainer._logger_connector
    log_metrics = connector.log_metrics

    def log_both(metrics: dict[str, Any], step: int | None = None) -> None:
        if run and metrics and step is None:  # With a step, they are for one batch of a validation.
            run.log(metrics)
        log_metrics(metrics, step)

    with swapped(connector, "log_metrics", log_both):
        yield


def _is_ours(path: Any) -> bool:
    return bool(path) and os.path.isfile(os.path.join(path, MANIFEST))


class Connector(_CheckpointConnector):
    """Lightning's reader of `ckpt_path`, which here may also stand for a checkpoint of a run."""

    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, **options: Any) -> Any:  # type: ignore[override]
        ckpt_path = ckpt_path.path if isinstance(ckpt_path, Checkpoint) else ckpt_path
        if state_fn == "fit" and _is_ours(ckpt_path):
            raise ConfigError(
                f"{ckpt_path} is a checkpoint of a run. fit resumes its own run without ckpt_path. "
                "To start a new run from this checkpoint, use `runmgr fork` or the setting "
                "runmgr.warm_start."
            )
        wanted = ckpt_path or (None if options["model_provided"] else "best")
        if state_fn != "fit" and wanted in ("best", "last") and (found := self._in_run(wanted)):
            return str(found.path)
        return super()._parse_ckpt_path(state_fn, ckpt_path, **options)

    def _in_run(self, which: str) -> Checkpoint | None:
        """The run's "best" or "last" checkpoint, or None if a ModelCheckpoint has a file for it."""
        trainer: Any = self.trainer
        attribute = "best_model_path" if which == "best" else "last_model_path"
        path = getattr(trainer.checkpoint_callback, attribute, "")
        if (path and (os.path.exists(path) or "://" in path)) or trainer.fast_dev_run:
            return None
        if (run := trainer.run or trainer._place.existing()) is None:
            return None
        if which == "last":
            return run.latest()
        settings = starting.best_settings(trainer, run)
        return run.best(settings["best_metric"], settings["best_mode"]) if settings else None

    def resume_start(self, checkpoint_path: Any = None, *more: Any, **options: Any) -> None:
        if not _is_ours(checkpoint_path):
            super().resume_start(checkpoint_path, *more, **options)
            return
        checkpoint, self._ckpt_path = Checkpoint(checkpoint_path), checkpoint_path
        has_state = "lightning" in checkpoint._manifest.objects
        state = checkpoint.load("lightning") if has_state else {}
        state = {"pytorch-lightning_version": __version__} | with_weights(state, checkpoint.load())
        folder = os.path.realpath(checkpoint.path.parent.parent)
        files.Files(self.trainer, folder).from_record(state.get("callbacks", {}))
        self._loaded_checkpoint = state
