"""One small language model, trained by Lightning or Transformers, with each way to checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import runmgr
from runmgr.integrations.lightning import Trainer as OurLightningTrainer
from runmgr.integrations.transformers import Trainer as OurTransformersTrainer

OURS, ON_SIGNAL, AT_INTERVALS = "runmgr", "its own, also on SIGTERM", "its own, at intervals only"
_VOCABULARY, _LENGTH, _BATCH, _BATCHES = 8192, 32, 4, 32
_KEPT = 2
_JIT_WAIT = 0.3  # Seconds that Transformers trains on after SIGTERM. Its 3 would span many points.


class Job(NamedTuple):
    """What one start of a job is given."""

    way: str
    folder: Path
    steps: int
    interval: int
    width: int
    report: Callable[[str, int], None]  # Is told "begin" and "end", with the number of the step.


def _model_and_texts(width: int) -> tuple[Any, list[dict[str, torch.Tensor]]]:
    """With dropout. Under AdamW, a width of 256 gives 64 MB of state, and 640 gives 300 MB."""
    torch.manual_seed(0)
    rows = torch.randint(_VOCABULARY, (_BATCH * _BATCHES, _LENGTH))
    config = GPT2Config(
        vocab_size=_VOCABULARY, n_positions=_LENGTH, n_embd=width, n_layer=4, n_head=4
    )
    return GPT2LMHeadModel(config), [{"input_ids": row, "labels": row} for row in rows]


class _Module(lightning.LightningModule):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


class _LightningReporter(lightning.Callback):
    def __init__(self, job: Job) -> None:
        self._report = job.report

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._report("begin", trainer.global_step + 1)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._report("end", trainer.global_step)


def with_lightning(job: Job) -> Any:
    """Returns the model. Lightning resumes in mid-epoch only with a loader that has a state."""
    model, texts = _model_and_texts(job.width)
    loader = StatefulDataLoader(texts, _BATCH, shuffle=True)
    callbacks: list[Any] = [_LightningReporter(job)]
    options: dict[str, Any] = {"max_steps": job.steps, "callbacks": callbacks, "logger": False}
    options |= {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    if job.way == OURS:
        run = runmgr.Run(job.folder, {"runmgr": {"save_every": job.interval, "keep_last": _KEPT}})
        trainer = OurLightningTrainer(run=run, enable_checkpointing=False, **options)
        trainer.fit(_Module(model), loader)
        return model
    on_signal = job.way == ON_SIGNAL
    callbacks.append(
        ModelCheckpoint(job.folder, every_n_train_steps=job.interval, save_on_exception=on_signal)
    )
    # Not `save_last`, which would write each checkpoint twice.
    newest = max(job.folder.glob("*.ckpt"), key=lambda path: path.stat().st_mtime, default=None)
    lightning.Trainer(**options).fit(_Module(model), loader, ckpt_path=newest)
    return model


class _TransformersReporter(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self._report = job.report

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report("begin", state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report("end", state.global_step)


def with_transformers(job: Job) -> Any:
    """Returns the model."""
    model, texts = _model_and_texts(job.width)
    arguments = TrainingArguments(
        str(job.folder),
        max_steps=job.steps,
        per_device_train_batch_size=_BATCH,
        save_steps=job.interval,
        save_total_limit=_KEPT,
        enable_jit_checkpoint=job.way == ON_SIGNAL,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    kind = OurTransformersTrainer if job.way == OURS else transformers.Trainer
    trainer = kind(model, arguments, train_dataset=texts, callbacks=[_TransformersReporter(job)])
    for callback in trainer.callback_handler.callbacks:
        if manager := getattr(callback, "jit_manager", None):
            manager.kill_wait = _JIT_WAIT
    newest = None if job.way == OURS else get_last_checkpoint(job.folder)
    trainer.train(resume_from_checkpoint=newest)
    return model


FRAMEWORKS = {"Lightning": with_lightning, "Transformers": with_transformers}
WAYS = OURS, ON_SIGNAL, AT_INTERVALS
