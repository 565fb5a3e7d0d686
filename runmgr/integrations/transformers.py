"""The Trainer of Transformers, with its checkpoints, logs and place in the data kept by a run."""

import numbers
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from runmgr import compat
from runmgr.checkpoint import Checkpoint
from runmgr.errors import ConfigError
from runmgr.integrations import opening
from runmgr.patching import replaced
from runmgr.run import Run, entered_runs
from runmgr.store.paths import MANIFEST

try:
    import accelerate  # noqa: F401
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'{error}. In your clone of runmgr, run:  pip install ".[transformers]"', name=error.name
    ) from None

from runmgr.integrations._transformers.arguments import (
    added_by_a_subclass,
    hparams_of,
    refuse_unsupported,
)
from runmgr.integrations._transformers.loop import Training
from runmgr.integrations._transformers.state import repeatable

__all__ = ["RunMixin", "Trainer"]

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


def _is_metric(name: str, value: Any) -> bool:
    is_scalar = isinstance(value, torch.Tensor) and value.numel() == 1
    return name != "step" and (is_scalar or isinstance(value, numbers.Real))


class RunMixin(_Base):
    """Makes a subclass of `transformers.Trainer` work in a run. It goes first among the bases.

    `run` is by default the run that the code is inside, the launcher's, or one at `output_dir`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(RunMixin)]:
            raise ConfigError(f"RunMixin must come first among the bases of {cls.__name__}.")

    def __init__(self, *arguments: Any, run: Run | None = None, **options: Any) -> None:
        self._join_run(run, None)
        super().__init__(*arguments, **options)

    def _join_run(self, run: Run | None, folder: None) -> None:
        if refusal := compat.refusal_of("transformers", "transformers", transformers.__version__):
            raise ConfigError(refusal)
        self.run = self._given_run = run
        self._training: Training | None = None

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **options: Any,
    ) -> Any:
        """Train, from the run's newest checkpoint if it has one."""
        refuse_unsupported(self, trial)
        theirs = getattr(transformers.Trainer, "get_resumed_dataloader", None)
        if theirs and type(self).get_resumed_dataloader is not theirs:
            raise ConfigError(
                f"Remove get_resumed_dataloader from {type(self).__name__}: the run finds its own "
                "place in the data, so batches would be skipped twice."
            )
        with ExitStack() as stack:
            self.run = run = self._enter_run(stack, bool(resume_from_checkpoint))
            if opening.is_rehearsal():
                self.args.output_dir = str(run.path)  # Keeps `save_model` off the real output.
            stack.enter_context(replaced(self.args, "ignore_data_skip", False))
            self._training = training = Training(self, run, stack, ignore_keys_for_eval)
            stack.callback(setattr, self, "_training", None)  # Frees a copy of the weights.
            foreign = training.foreign_checkpoint(resume_from_checkpoint)
            return super().train(
                resume_from_checkpoint=foreign, ignore_keys_for_eval=ignore_keys_for_eval, **options
            )

    def _enter_run(self, stack: ExitStack, is_asked_to_resume: bool) -> Run:
        run = opening.chosen(
            self._given_run, opening.lasting(self.args.output_dir), hparams_of(self.args)
        )
        if run in entered_runs():
            return run
        is_own = run is not self._given_run
        if is_own:
            opening.with_further(run, added_by_a_subclass(self.args))
        run._allow_changes |= is_own and is_asked_to_resume
        try:
            stack.enter_context(run)
        except ConfigError as error:
            ways = "Run(path, hparams, allow_changes=True)", "train(resume_from_checkpoint=True)"
            raise ConfigError(str(error).replace(*ways)) if is_own else error from None
        return run

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if self._training and {"train_loss", "train_runtime"} <= logs.keys():
            logs["train_loss"] = self._training.mean_loss()
        count, inside = len(self.state.log_history), entered_runs()
        super().log(logs, *arguments, **options)
        if inside and (run := self.run or inside[-1]) in inside:
            for entry in self.state.log_history[count:]:  # A subclass may have added values.
                run.log({k: v for k, v in repeatable(entry).items() if _is_metric(k, v)})

    # The Trainer's private methods. It has no public hook around its epochs or its checkpoints.

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        super()._init_training_state(*arguments, **options)
        # Make the Trainer's own loop skip all epochs. Ours runs in `_finalize_training`.
        return self.state.num_train_epochs, 0

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> Any:
        model, loader = super()._prepare_for_training(*arguments, **options)
        assert self._training
        self._training.begin(loader)
        return model, loader

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        training = self._training
        assert training
        training.train(start_time)
        self.state.best_model_checkpoint = training.best_path() or self.state.best_model_checkpoint
        # With a limit of 1 it would delete the checkpoint-N folders of an earlier training.
        with replaced(self.args, "save_total_limit", None):
            output = super()._finalize_training(trial, num_train_samples, start_time)
        return output._replace(training_loss=training.mean_loss())

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._training:
            self.store_flos()
            self._training.save()
        else:
            super()._save_checkpoint(*arguments, **options)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Nothing to do: the run restores the random state, at the checkpoint's exact place."""

    def _load_best_model(self) -> None:
        if os.path.isfile(os.path.join(path := self.state.best_model_checkpoint, MANIFEST)):
            Checkpoint(path).load_into(self.model, "model", strict=True)
        else:
            super()._load_best_model()


class Trainer(RunMixin, transformers.Trainer):
    """`transformers.Trainer`, which saves on a signal and resumes exactly."""
