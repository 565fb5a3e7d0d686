"""Before `fit` trains: what is refused, which run it works in, and how the ranks meet."""

import os
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
)
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    SingleDeviceStrategy,
    XLAStrategy,
)
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from runmgr.attempt.steering import Steering
from runmgr.cluster.retries import SUPERVISED
from runmgr.config.hparams import SETTINGS_KEY, Values
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError
from runmgr.integrations import opening
from runmgr.integrations._lightning import tables
from runmgr.integrations._lightning.fit import Fit
from runmgr.integrations._lightning.loaders import numbers_of
from runmgr.integrations._lightning.place import RunChoice
from runmgr.integrations._lightning.state import plain_hparams
from runmgr.ranks.group import local_device
from runmgr.run import Run
from runmgr.store import provenance
from runmgr.store.record import read_record
from runmgr.store.snapshot import read_snapshot

_FINDERS = (LearningRateFinder, BatchSizeFinder)


def is_training(trainer: Any) -> bool:
    """Whether this `fit` is real training, and not a trial by `fast_dev_run` or the Tuner."""
    is_tuning = any(isinstance(each, _FINDERS) and each._early_exit for each in trainer.callbacks)
    return not (trainer.fast_dev_run or is_tuning)


def refuse_unsupported(trainer: Any, place: RunChoice) -> None:
    """Raise for what cannot resume exactly. Called before Lightning starts other processes."""
    strategy, advice = trainer.strategy, 'Use strategy="ddp" or a single device'
    is_ddp = isinstance(strategy, DDPStrategy)
    if (
        not (is_ddp or isinstance(strategy, SingleDeviceStrategy))
        or isinstance(strategy, DeepSpeedStrategy | XLAStrategy)
        or type(strategy).__name__ == "SingleDeviceXLAStrategy"
    ):
        what = type(strategy).__name__
    elif is_ddp and strategy._start_method != "popen":
        what = f"DDP that starts its ranks by {strategy._start_method}"
    elif is_ddp and strategy._ddp_comm_state is not None:
        what, advice = "DDP with a ddp_comm_state", "Leave that out"
    elif finders := [each for each in trainer.callbacks if isinstance(each, _FINDERS)]:
        what, advice = f"a {type(finders[0]).__name__} callback", "Use Tuner(trainer) before fit"
    else:
        if run := place.entered():
            _require_same_ranks(trainer, run)
        return
    raise _refusal(what, advice)


def _refusal(what: str, advice: str) -> ConfigError:
    return ConfigError(
        f"runmgr cannot resume training with {what} exactly. {advice}, or use Lightning's own "
        "Trainer."
    )


def _require_same_ranks(trainer: Any, run: Run) -> None:
    wanted = trainer.num_devices * trainer.num_nodes
    if wanted != run.world_size:
        raise ConfigError(
            f"The Trainer has {wanted} devices in all, but {run.world_size} processes have entered "
            f"{run.path}. Start one process for each device, with --nproc, torchrun or srun. Or "
            "let Lightning start them: pass the run as Trainer(run=...), outside any `with run:`."
        )


def is_child_of_rank_zero(trainer: Any) -> bool:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    is_lightnings = isinstance(environment, LightningEnvironment) and trainer.local_rank > 0
    return is_lightnings and "RANK" not in os.environ  # Which every other launcher sets.


def best_settings(trainer: Any, run: Run | None = None) -> dict[str, Any]:
    """What makes a checkpoint the best: the run's setting, or else what a callback monitors."""
    if run and (settings := read_settings(read_snapshot(run._folder) or {})).best_metric:
        return {"best_metric": settings.best_metric, "best_mode": settings.best_mode}
    for kind in (ModelCheckpoint, EarlyStopping):
        for each in trainer.callbacks:
            if isinstance(each, kind) and each.monitor:
                return {"best_metric": each.monitor, "best_mode": each.mode}
    return {}


def _seed(trainer: Any, place: RunChoice) -> int | None:
    """The user's seed, if any, so that it shows among the hyperparameters."""
    if "PL_GLOBAL_SEED" in os.environ:
        return int(os.environ["PL_GLOBAL_SEED"])
    # We can only guess whether the user set torch's seed, so a resume keeps the stored one.
    if read_record(folder := place.chosen()._folder).attempts:
        return (read_snapshot(folder) or {}).get("seed")
    is_chosen = torch.initial_seed() < 2**32 and trainer.num_devices * trainer.num_nodes == 1
    return torch.initial_seed() if is_chosen else None


def _hparams(trainer: Any, module: Any, place: RunChoice) -> Values:
    values = plain_hparams({**getattr(trainer.datamodule, "hparams", {}), **module.hparams})
    values.pop("_instantiator", None)  # From LightningCLI.
    if values.get("seed") is None and (seed := _seed(trainer, place)) is not None:
        values["seed"] = seed
    settings = best_settings(trainer) | (values.get(SETTINGS_KEY) or {})
    return values | ({SETTINGS_KEY: settings} if settings else {})


def _of_the_trainer(trainer: Any, module: Any) -> Values:
    """The Trainer's arguments that change the weights, and an optimizer that LightningCLI made."""
    names = "gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches", "precision"
    values = {name: getattr(trainer, name) for name in names}
    made = getattr(getattr(module.configure_optimizers, "__func__", None), "keywords", {})
    if optimizer := made.get("optimizer"):
        values["optimizer"] = {"class": type(optimizer).__name__, **optimizer.defaults}
    if scheduler := made.get("lr_scheduler"):
        values["lr_scheduler"] = {"class": type(scheduler).__name__, **numbers_of(scheduler)}
    return plain_hparams(values)


def begin(trainer: Any, module: Any, place: RunChoice, stack: ExitStack) -> tuple[Run, Fit]:
    """Enter the run, for as long as `stack` lasts."""
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        raise _refusal("training_step(dataloader_iter)", "Have it take a batch")
    stays_open, hparams = bool(place.entered()), _hparams(trainer, module, place)
    # Ranks that another launcher has started may know no address, and meet in the run's folder.
    is_launched = provenance.launched_ranks()[1] > 1
    if not (is_launched and local_device().type == trainer.strategy.root_device.type):
        trainer.strategy.setup_environment()
    run = place.chosen(hparams)
    if not place.is_given:
        opening.with_further(run, {"trainer": _of_the_trainer(trainer, module)})
    if not stays_open:
        stack.enter_context(run)
    _require_same_ranks(trainer, run)
    steering = Steering(run._attempt, stack)
    steering.default_to(**best_settings(trainer, run))
    if opening.is_rehearsal():
        _keep_files_in(trainer, str(run.path))
    if steering.past.began:
        _expect_earlier_files(trainer, stack)
    tables.carry_on(trainer, steering)
    fit = Fit(trainer, run, steering, stack, stays_open)
    if number := _requeue_signal(trainer):
        fit.is_to_be_requeued = steering.stop_on(number)
    return run, fit


def _keep_files_in(trainer: Any, folder: str) -> None:
    trainer._default_root_dir = folder
    trainer.loggers = [CSVLogger(folder, version=0)] if trainer.loggers else []
    for each in trainer.callbacks:
        if isinstance(each, ModelCheckpoint):
            each.dirpath = None


def _expect_earlier_files(trainer: Any, stack: ExitStack) -> None:
    """Keep Lightning from treating an earlier attempt's files as another experiment's."""
    for each in trainer.callbacks:
        if isinstance(each, SaveConfigCallback):
            each.overwrite = True
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    warnings.filterwarnings("ignore", "Experiment logs directory .* exists and is not empty")


def _requeue_signal(trainer: Any) -> int | None:
    """The signal on which Lightning would requeue the job. Our batch script does that itself."""
    environment = trainer._accelerator_connector.cluster_environment
    is_due = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
    return environment.requeue_signal if is_due and SUPERVISED not in os.environ else None
