"""One call of a Transformers Trainer's `train`, with its epochs and batches drawn from a run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import transformers
from accelerate import skip_first_batches
from transformers.trainer_utils import get_last_checkpoint, has_length

from runmgr.attempt.steering import Steering
from runmgr.checkpoint import Checkpoint
from runmgr.config.hparams import SETTINGS_KEY
from runmgr.data import epochs
from runmgr.errors import ConfigError
from runmgr.integrations._transformers.arguments import best_metric_of
from runmgr.integrations._transformers.state import (
    TrainerProgress,
    callbacks,
    older_roots,
    trained_objects,
    users_objects,
)
from runmgr.messages import failing_to
from runmgr.objects.loaders.components import parts
from runmgr.patching import replaced
from runmgr.run import Run
from runmgr.store import files
from runmgr.store.paths import MANIFEST, shown


class _Pass:
    """The loader as the Trainer's epoch sees it: it gives the batches that are left."""

    def __init__(self, run: Run, loader: Any, accumulate: int) -> None:
        self.has_run_out = False
        self._loader = loader
        self._batches = self._read(run, accumulate)

    def _read(self, run: Run, accumulate: int) -> Any:
        # The Trainer asks for a step's first batch once the step before is logged and evaluated.
        for batches in run.steps(self._loader, accumulate=accumulate):
            yield from batches
            if len(batches) < accumulate:
                # The Trainer is still gathering this step's batches, so no checkpoint may be taken.
                break
        self.has_run_out = True

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def close(self) -> None:
        self._batches.close()


class Training:
    """The run's side of one training: where it starts, its loops, and which checkpoints stay."""

    def __init__(
        self, trainer: Any, run: Run, stack: ExitStack, ignore_keys: list[str] | None
    ) -> None:
        self.run = run
        self._trainer = trainer
        self._ignore_keys = ignore_keys
        self._steering = steering = Steering(run._attempt, stack)
        self._role = steering.role
        self._foreign: str | None = None  # A checkpoint of Transformers' own to start from.
        if steering.loops_begun:
            raise ConfigError(
                f"{shown(run.path)} has already had a training loop, and a Trainer needs a run to "
                "itself. Give this Trainer another run:  Trainer(..., run=runmgr.Run(PATH))"
            )
        if trainer.args.world_size != run.world_size:
            raise ConfigError(
                f"The run has {run.world_size} ranks, but the Trainer sees "
                f"{trainer.args.world_size}, so they would not train one model. On the CPU, set "
                "use_cpu=True in the TrainingArguments."
            )
        settings = steering.values.get(SETTINGS_KEY) or {}
        self._has_own_retention = "keep_last" in settings
        steering.hide_progress()
        steering.default_to(keep_last=1)  # Besides those that `save` names.
        if settings.get("best_metric") == best_metric_of(trainer.args):
            steering.default_to(keep_best=0)  # `save` names the best as well.
        if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
            self._role.say("checkpoints are not pushed to the Hub; save_model still pushes")

    # The start.

    def foreign_checkpoint(self, asked: Any) -> str | None:
        """The checkpoint that the Trainer must load itself for `resume_from_checkpoint`, if any."""
        run, own = self.run, self._steering.past.checkpoint
        if not asked:
            return None
        if asked is True:
            folder = self._trainer.args.output_dir
            if not own and os.path.isdir(folder):
                self._foreign = get_last_checkpoint(folder)
        elif Path(asked, MANIFEST).is_file():
            if Checkpoint(asked) != own:
                raise ConfigError(
                    f"resume_from_checkpoint: {shown(run.path)} can resume only from its newest "
                    "checkpoint. To start a new run from the one that you named:  "
                    f"runmgr fork {asked}"
                )
        elif own:
            self._role.say(f"the run has checkpoints of its own, so {asked} is not read")
        else:
            self._foreign = os.fspath(asked)
        return self._foreign

    def begin(self, loader: Any) -> None:
        """Restore the state. Called once the optimizer exists, and before any callback."""
        trainer = self._trainer
        sizes = trainer.set_initial_training_values(trainer.args, loader)
        self._epochs, self._steps_per_epoch, _, _, _, self._batches_per_epoch, _ = sizes
        self._loader, self._length = loader, len(loader) if has_length(loader) else None
        # Accelerate may have been imported inside the run, whose watch then misses `set_epoch`.
        epochs.watch([loader, *parts(loader)])
        trainer.state.compute_steps(trainer.args, trainer.state.max_steps)
        self.progress = progress = TrainerProgress(trainer, self._steering, self._length)
        self._steering.hold_callbacks(callbacks(trainer))
        self._steering.hold(users_objects(trainer) | {"loader": loader})
        checkpoint = self._track()
        self._keep_tokenizer()
        if self._foreign:
            self._steering.start_at(*self._take_over(trainer.state.global_step))
            self._role.say(f"starting at step {progress.first_step} from {self._foreign}")
        elif checkpoint and not progress.is_loaded:
            self._begin_after_import(checkpoint)

    def _keep_tokenizer(self) -> None:
        """For `export`. A pipeline needs it beside the weights."""
        path, tokenizer = self._role.folder.tokenizer, self._trainer.processing_class
        if self.run.rank == 0 and hasattr(tokenizer, "save_pretrained"):
            with failing_to(f"write {shown(path)}"):
                files.discard(path)
                with files.replacing(path) as scratch:
                    scratch.mkdir()
                    tokenizer.save_pretrained(scratch)

    def _track(self) -> Checkpoint | None:
        older = self._steering.of_format_2(older_roots(self._trainer)).named_parts()
        named = trained_objects(self._trainer) | older | {"trainer": self.progress}
        return self.run.restore(named, per_rank="trainer")

    def _take_over(self, step: int) -> tuple[int, int]:
        """Continue from a step that another program reached. Returns that step and its epoch."""
        progress, state = self.progress, self._trainer.state
        epoch, done = divmod(step, self._steps_per_epoch)
        progress.first_step = state.global_step = step
        progress.skipped = done * self._trainer.args.gradient_accumulation_steps
        progress.opening = (epoch, step - done, self._steps_per_epoch) if done else None
        state.epoch = step / self._steps_per_epoch
        return step, epoch

    def _begin_after_import(self, checkpoint: Checkpoint) -> None:
        if self._steering.position.loop:
            raise ConfigError(
                f"{shown(self.run.path)} was trained by a loop other than a Trainer's. Use another "
                "run, and start from these weights with the setting runmgr.warm_start."
            )
        self._steering.start_at(*self._take_over(checkpoint.step))

    # The loops.

    def train(self, start_time: float) -> None:
        run, trainer, progress = self.run, self._trainer, self.progress
        self._track()  # Again, for what the callbacks have made in `on_train_begin`.
        if self._foreign:
            transformers.Trainer._load_rng_state(trainer, self._foreign)
        trainer._globalstep_last_logged = progress.first_step  # As the first attempt had it.
        first_step, limit = trainer.state.global_step, self._epochs
        if progress.was_resized and trainer.args.max_steps > 0:
            limit = trainer.args.max_steps  # The Trainer's count is for epochs of one length.
        for epoch in run.epochs(limit if first_step < trainer.state.max_steps else 0):
            self._train_epoch(epoch, start_time)
            if progress.opening:
                break  # It stopped in mid-epoch, where a longer run would continue.
            if trainer.control.should_training_stop and epoch + 1 < limit:
                run.finish()
        if progress.opening:
            self._steering.close_loops()
            run.save()
        if trainer.state.global_step == first_step and self._steering.past.was_finished:
            self._role.say(
                f"{shown(run.path)} has finished at step {first_step}, so nothing was trained. To "
                "train from the start, use another folder. To train further, change one of the "
                "run's hyperparameters, such as max_steps"
            )

    def _train_epoch(self, epoch: int, start_time: float) -> None:
        trainer, progress = self._trainer, self.progress
        state, accumulate = trainer.state, trainer.args.gradient_accumulation_steps
        now = state.epoch, state.global_step
        progress.opening = progress.opening or (*now, self._steps_per_epoch)
        # In a resumed epoch, the callbacks see what they saw the first time.
        state.epoch, state.global_step, length = progress.opening
        done = now[1] - state.global_step
        trainer.control = trainer.callback_handler.on_epoch_begin(
            trainer.args, state, trainer.control
        )
        state.epoch, state.global_step = now
        if self._length:  # The batch size may be new.
            done = min(done * self._steps_per_epoch // length, self._steps_per_epoch - 1)

        loader = self._loader
        if progress.skipped:
            loader = skip_first_batches(loader, progress.skipped)
        # The run leaves out the batches that are done.
        unskipped = replaced(transformers.trainer, "skip_first_batches", lambda data, _: data)
        with unskipped, closing(_Pass(self.run, loader, accumulate)) as batches:
            trainer._run_epoch(
                model=trainer.model_wrapped,
                epoch=epoch,
                train_dataloader=batches,
                steps_in_epoch=self._batches_per_epoch,
                num_update_steps_per_epoch=self._steps_per_epoch,
                trial=None,
                ignore_keys_for_eval=self._ignore_keys,
                start_time=start_time,
                resume_from_checkpoint=str(self.run.path) if done else None,
                epochs_trained=epoch,
                steps_trained_in_current_epoch=done * accumulate,
            )
        is_whole = batches.has_run_out or (self._length and state.epoch >= epoch + 1)
        if is_whole or not trainer.control.should_training_stop:
            progress.opening, progress.skipped = None, 0

    # What the Trainer does in a step.

    def save(self) -> None:
        """Ask for a checkpoint, and keep those that the Trainer would have kept."""
        state, progress, steering = self._trainer.state, self.progress, self._steering
        steps = list(dict.fromkeys([*steering.kept_steps, now := steering.position.step]))
        if now != state.global_step:
            progress.run_steps[state.global_step] = now
        if (
            best := progress.run_steps.get(state.best_global_step, state.best_global_step)
        ) in steps:
            progress.best = best
        if not (limit := max(self._trainer.args.save_total_limit or 0, 0)):
            limit = 1 if self._has_own_retention else len(steps)
        protected = {step for step in steps if step in (steps[-1], progress.best)}
        others = [step for step in steps if step not in protected]
        steering.kept_steps = tuple(sorted([*protected, *others[max(len(steps) - limit, 0) :]]))
        self.run.save()

    # The end.

    def best_path(self) -> str | None:
        """The path of the run's best checkpoint, if it has one."""
        if (step := self.progress.best) is None:
            return None
        at_step = [str(each.path) for each in self.run.checkpoints() if each.step == step]
        if not (found := self._steering.on_rank_zero(lambda: at_step)):
            self._role.warn_once(f"The best checkpoint, of step {step}, is not in this run.")
        return found[-1] if found else None

    def mean_loss(self) -> float:
        """The mean loss over all attempts. The Trainer would divide by this attempt's steps."""
        steps = self._trainer.state.global_step - self.progress.first_step
        return self._trainer._total_loss_scalar / max(steps, 1)
