"""What `TrainingArguments` mean for a run, and which of them it cannot honour."""

import dataclasses
import enum
from contextlib import suppress
from typing import Any

import transformers

from runmgr.config.hparams import plain
from runmgr.errors import ConfigError
from runmgr.interchange.importers.huggingface import TRAINER_HPARAMS

_OWN_TRAINER = "or use transformers.Trainer"


def best_metric_of(args: Any) -> str | None:
    metric = args.metric_for_best_model
    return f"eval_{metric.removeprefix('eval_')}" if metric else None


def hparams_of(args: Any) -> dict[str, Any]:
    """The hyperparameters for a run that the Trainer opens itself."""
    values = {name: getattr(args, name) for name in TRAINER_HPARAMS}
    values = {k: v.value if isinstance(v, enum.Enum) else v for k, v in values.items()}
    if metric := best_metric_of(args):
        values["runmgr"] = {
            "best_metric": metric,
            "best_mode": "max" if args.greater_is_better else "min",
        }
    return values


def added_by_a_subclass(args: Any) -> dict[str, Any]:
    known, found = {each.name for each in dataclasses.fields(transformers.TrainingArguments)}, {}
    for name in (each.name for each in dataclasses.fields(args) if each.name not in known):
        with suppress(ConfigError):
            found[name] = plain(getattr(args, name))
    return found


def refuse_unsupported(trainer: Any, trial: Any) -> None:
    args, use_ddp = trainer.args, "Use DDP"
    refusals = [
        (args.deepspeed or trainer.is_deepspeed_enabled, "DeepSpeed", use_ddp),
        (args.fsdp or trainer.is_fsdp_enabled, "the Trainer's FSDP", use_ddp),
        (
            getattr(trainer, "is_distributed_loading_by_transformers", False)
            or args.parallelism_config,
            "a model that is sharded across ranks",
            use_ddp,
        ),
        (args.device.type == "xla", "the Trainer on XLA", "Use another device"),
        (transformers.utils.is_sagemaker_mp_enabled(), "SageMaker's model parallelism", use_ddp),
        (
            args.auto_find_batch_size,
            "auto_find_batch_size, which starts training again after half a step",
            "Set the batch size",
        ),
        (
            "layerwise" in args.optim or "lomo" in args.optim,
            "an optimizer that steps during the backward pass",
            "Choose another optim",
        ),
        (trial is not None, "hyperparameter_search", "Use runmgr launch --sweep"),
    ]
    for applies, what, advice in refusals:
        if applies:
            raise ConfigError(f"runmgr cannot resume {what}. {advice}, {_OWN_TRAINER}.")
