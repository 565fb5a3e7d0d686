"""One call of `fit`: Lightning's epochs and batches, inside `run.epochs` and `run.steps`."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.fabric.utilities.data import sized_len

from runmgr.attempt.steering import ENDLESS, Steering
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError
from runmgr.integrations._lightning import averaging
from runmgr.integrations._lightning.files import Files
from runmgr.integrations._lightning.loaders import Loaders
from runmgr.integrations._lightning.state import clear_restart
from runmgr.integrations._lightning.swaps import swapped
from runmgr.integrations._lightning.tracking import Tracking
from runmgr.run import Run


class Fit:
    """The loop that stands in for Lightning's. Each batch and each hook is still Lightning's."""

    def __init__(
        self, trainer: Any, run: Run, steering: Steering, stack: ExitStack, stays_open: bool
    ) -> None:
        """`stack` is closed when the fit ends. With `stays_open`, the run outlasts the fit."""
        self.has_trained = False
        self.is_to_be_requeued: Callable[[], bool] = lambda: False
        self._trainer = trainer
        self._open_run = run
        self._steering = steering
        self._stack = stack
        self._stays_open = stays_open
        self._loop = loop = trainer.fit_loop
        self._files = Files(trainer, run.path)
        self._loaders = Loaders(trainer, stack)
        self._tracking = Tracking(trainer, steering, self._files, self._loaders)
        self._takes_requests = self._has_noted = self._is_first_after_their_file = False
        self._metric_names: Any = None

        connector, validation = trainer._checkpoint_connector, loop.epoch_loop.val_loop
        self._load_theirs = connector._restore_modules_and_callbacks
        self._load_their_optimizers = connector.restore_training_state
        self._validate = validation.run
        for owner, name, function in [
            (connector, "_restore_modules_and_callbacks", self._after_setup),
            (connector, "restore_training_state", self._after_fit_start),
            (validation, "run", self._validate_and_save),
            (loop, "run", self._run),
            # Lightning's handlers would exit in mid-step with status 0, or requeue the job.
            (trainer._signal_connector, "register_signal_handlers", lambda: None),
        ]:
            stack.enter_context(swapped(owner, name, function))

    def path_to_load(self, ckpt_path: Any) -> Any:
        """The user's `ckpt_path` holds only until the run has a checkpoint of its own."""
        return None if self._tracking.resumes else ckpt_path

    def _after_setup(self, *arguments: Any) -> None:
        self._load_theirs(*arguments)
        self._tracking.track_contents()
        past = self._steering.past
        if moment := past.checkpoint.created if past.checkpoint else past.began:
            self._files.replace_those_after(moment, self._stack)
        averaging.keep_users_scheduler(self._trainer, self._stack)

    def _after_fit_start(self) -> None:
        # Track them before Lightning loads them, as a resume compares how they were built.
        if self._trainer.ckpt_path:
            self._tracking.track_learners()
        self._load_their_optimizers()

    def _ask_for_checkpoint(self) -> None:
        if self._takes_requests:
            self._steering.save()

    @contextmanager
    def writing_file(self) -> Iterator[None]:
        """Wraps the writing of a `.ckpt` file, and puts the random state back afterwards.

        Its hooks may draw random numbers, and the clock may decide when it is written.
        """
        with self._steering.same_random_state():
            yield
        # Our last checkpoint may name a `.ckpt` file that is now deleted.
        self._ask_for_checkpoint()

    def _validate_and_save(self) -> Any:
        outputs = self._validate()
        self._ask_for_checkpoint()
        if self._takes_requests and self._loop._should_accumulate() and not self._has_noted:
            self._has_noted = True
            self._steering.role.note(
                "validation falls between two optimizer steps, so its scores are stored with the "
                "checkpoint of the next step"
            )
        return outputs

    @contextmanager
    def _in_lightning(self) -> Iterator[None]:
        """Give the module its table of metrics only while Lightning's code runs.

        The table is keyed by `id`, so it must stay out of our checkpoints.
        """
        module = self._trainer.lightning_module
        module._metric_attributes = self._metric_names
        try:
            yield
        finally:
            self._metric_names, module._metric_attributes = module._metric_attributes, None

    def _run(self) -> None:
        loop, tracking = self._loop, self._tracking
        loop.setup_data()
        if loop._combined_loader is None or not loop.max_batches:
            return
        if loop._combined_loader._mode == "sequential":
            raise ConfigError('Lightning cannot train on a CombinedLoader of mode "sequential".')
        self._trainer.lightning_module._metric_attributes = None
        loop.reset()
        if self._trainer.ckpt_path:
            self._take_counts_from_lightning()
        tracking.track_the_rest()
        if tracking.resumes and not tracking.progress.is_loaded:
            self._take_counts_from_run()
        self._loaders.rebuild(read_settings(self._steering.values).seed)
        is_idle = not tracking.resumes and loop.skip
        if not is_idle:
            with self._in_lightning():
                loop.on_run_start()
        tracking.begin()
        if not is_idle:
            self._run_epochs()
        tracking.end(is_kept=self._stays_open)
        if not is_idle:
            loop.on_run_end()

    def _set_epochs_done(self, epochs: int) -> None:
        progress = self._loop.epoch_progress
        progress.reset()
        progress.increment_by(epochs)

    def _take_counts_from_lightning(self) -> None:
        """Start from a `.ckpt` file. It lacks the data's order, so an unfinished epoch restarts."""
        trainer, epochs = self._trainer, self._loop.epoch_progress.current
        batches = self._loop.epoch_loop.batch_progress
        is_inside = epochs.started > epochs.processed
        if is_inside and not batches.is_last_batch:
            self._steering.role.say(
                f"{trainer.ckpt_path} is from mid-epoch; that epoch starts over"
            )
        self._set_epochs_done(epochs.processed + (is_inside and batches.is_last_batch))
        clear_restart(self._loop)
        self._is_first_after_their_file = True
        if not self._steering.position.loop:
            self._steering.start_at(trainer.global_step, trainer.current_epoch)

    def _take_counts_from_run(self) -> None:
        """Set Lightning's counts from the run's step and epoch, all that an import records."""
        position, inner = self._steering.position, self._loop.epoch_loop
        self._set_epochs_done(position.epoch)
        inner._batches_that_stepped = position.step
        inner.automatic_optimization.optim_progress.optimizer.step.increment_by(position.step)
        inner.manual_optimization.optim_step_progress.increment_by(position.step)

    def _epochs_in_all(self) -> int:
        """The limit for `run.epochs`, which counts from the start of the run's first fit."""
        trainer = self._trainer
        if trainer.max_epochs == -1:  # Add `max_steps`, so that raising it raises the limit.
            return ENDLESS + trainer.max_steps
        position = self._steering.position
        # If an earlier fit ended in mid-epoch, that epoch is counted once this fit begins.
        is_pending = bool(position.inner) and self._steering.loops_begun >= position.loop
        return int(position.epoch + is_pending + max(0, trainer.max_epochs - trainer.current_epoch))

    def _is_over(self) -> bool:
        trainer = self._trainer
        has_all_steps = trainer.max_steps != -1 and trainer.global_step >= trainer.max_steps
        return bool(has_all_steps or (trainer.should_stop and self._loop._can_stop_early))

    def _run_epochs(self) -> None:
        loop, steering, progress = self._loop, self._steering, self._tracking.progress
        if self._trainer.progress_bar_callback:
            steering.hide_progress()
        limit = self._trainer.max_epochs
        for _ in self._open_run.epochs(self._epochs_in_all()):
            if not steering.is_replaying and loop.done:
                break
            self._takes_requests = True
            self._begin_epoch()
            if steering.is_replaying and self._is_over():
                steering.end_replay()
                is_left = True
            else:
                is_left = self._run_steps()
            if is_left:
                # Lightning ends the epoch here. A run with a higher limit goes on from before that.
                self._takes_requests = False
                progress.stay_here()
            with self._in_lightning():
                loop.on_advance_end()
            if limit != -1 and not 0 <= self._trainer.max_epochs <= limit:
                raise ConfigError(
                    "max_epochs was raised during fit, which the run cannot follow. Start with "
                    "max_epochs=-1, and have your callback set trainer.should_stop."
                )
            if is_left:
                break
            if self._is_over():
                self._ask_for_checkpoint()
        self._takes_requests = False
        steering.close_loops()

    def _begin_epoch(self) -> None:
        trainer, loop = self._trainer, self._loop
        with self._in_lightning(), ExitStack() as stack:
            # These hooks gave their warnings in an earlier attempt.
            if self._steering.is_replaying:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning\.")
            else:
                self._tracking.progress.groups = [len(o.param_groups) for o in trainer.optimizers]
            loop.on_advance_start()
        self._tracking.track_learners()
        loop.epoch_loop.reset()
        # A rehearsal shortens the epochs, and each must still end with its validation.
        longest = self._steering.longest_pass * trainer.accumulate_grad_batches
        if longest < loop.max_batches:
            loop.max_batches = longest
            trainer.val_check_batch = trainer.val_check_batch and min(
                trainer.val_check_batch, longest
            )

    def _run_steps(self) -> bool:
        """Train one epoch, an optimizer step at a time. Returns whether it ended in mid-epoch."""
        trainer, steering, inner = self._trainer, self._steering, self._loop.epoch_loop
        fetcher = self._loop._data_fetcher
        # Weight averaging adds an epoch with no optimizer step. Read that one batch at a time.
        size = 1 if self._loop._skip_backward else trainer.accumulate_grad_batches
        length = min(sized_len(fetcher.combined_loader) or math.inf, self._loop.max_batches)
        is_opened_anew = trainer.current_epoch > 0 and not self._is_first_after_their_file
        self._is_first_after_their_file = False
        for batch in self._open_run.steps(fetcher.data(is_opened_anew)):
            self.has_trained = True
            steering.expect_steps(trainer.max_steps if trainer.max_steps > 0 else None)
            # Each batch is fetched when Lightning would fetch it, as that may draw random numbers.
            feed, batches, is_over, is_last = steering.batches, [batch], False, False
            del batch
            for left in reversed(range(size)):
                is_last = inner.batch_progress.current.ready + 1 >= length
                is_last |= length == math.inf and not feed.look_ahead(1)
                fetcher.put(batches.pop(), is_last)
                is_over = not self._train_on_batch(fetcher)
                if is_over or not (left and (batches := feed.take_more())):
                    break
            self._tracking.track_learners()
            if is_over and self._is_over() and not inner._num_ready_batches_reached():
                steering.save(is_between_steps=True)
                return True
            if is_over:
                feed.end_here()
        if steering.position.is_finished:
            trainer.should_stop = True
        return False

    def _train_on_batch(self, fetcher: Any) -> bool:
        """Returns whether the epoch goes on."""
        inner = self._loop.epoch_loop
        with self._in_lightning():
            try:
                inner.advance(fetcher)
                inner.on_advance_end(fetcher)
            except StopIteration:  # `on_train_batch_start` has returned -1.
                return False
        return not inner.done
