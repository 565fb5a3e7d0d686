"""The private names of Lightning that the Trainer uses. A version that lacks one fails here."""

import ast
import functools
import importlib

import lightning as L
import pytest
from lightning.pytorch import callbacks, strategies

from tests.integrations import lit
from tests.support import REPOSITORY

# By the path from a Trainer that has trained.
OF_A_TRAINER = {
    "": "_run _checkpoint_connector _logger_connector _signal_connector _default_root_dir "
    "_loggers _accelerator_connector",
    "_checkpoint_connector": "_restore_modules_and_callbacks _get_lightning_module_state_dict "
    "_loaded_checkpoint _ckpt_path _parse_ckpt_path resume_start dump_checkpoint "
    "restore_training_state restore_datamodule restore_callbacks restore_precision_plugin_state",
    "_logger_connector": "_current_fx _first_loop_iter _callback_metrics _logged_metrics "
    "_progress_bar_metrics log_metrics",
    "_signal_connector": "register_signal_handlers",
    "fit_loop": "_combined_loader _data_fetcher _should_reload_train_dl _can_stop_early "
    "_skip_backward _should_accumulate setup_data on_save_checkpoint on_iteration_done max_batches "
    "on_run_start on_advance_start on_advance_end on_run_end epoch_progress",
    "fit_loop._combined_loader": "_mode _spec _iterator",
    "fit_loop.epoch_loop": "_results _batches_that_stepped _num_ready_batches_reached advance "
    "on_advance_end batch_progress",
    "fit_loop.epoch_loop.val_loop": "_combined_loader _should_reload_val_dl _has_run setup_data "
    "_seen_batches_per_dataloader",
    "lightning_module": "_metric_attributes",
    "checkpoint_callback": "_last_global_step_saved _last_checkpoint_saved file_exists",
}
if L.__version__ >= "2.6":
    OF_A_TRAINER[""] += " _last_val_time"
    OF_A_TRAINER["checkpoint_callback"] += " _defer_save_until_validation"
OF_OTHERS = [
    (lambda trainer: strategies.DDPStrategy(), "_start_method _ddp_comm_state"),
    (lambda trainer: callbacks.LearningRateFinder(), "_early_exit"),
    (lambda trainer: callbacks.BatchSizeFinder(), "_early_exit"),
    (
        lambda trainer: trainer.callbacks[0],
        "_swa_scheduler _initialized _clear_schedulers _accumulate_grad_batches "
        "_scheduler_state _latest_update_epoch",
    ),
    (lambda trainer: logged_mean(trainer), "_forward_cache _computed _update_count has_reset"),
    (lambda trainer: logged_mean(trainer), "value cumulated_batch_size"),
    (lambda trainer: logged_mean(trainer).meta, "_sync"),
    (lambda trainer: logged_mean(trainer).meta.sync, "_should"),
]
OF_MODULES = {
    "core.optimizer": "_MockOptimizer",
    "loops": "_Loop",
    "loops.fetchers": "_DataFetcher",
    "loops.fit_loop": "_select_data_fetcher",
    "trainer.call": "_call_lightning_module_hook",
    "trainer.connectors.checkpoint_connector": "_CheckpointConnector",
    "trainer.connectors.logger_connector.result": "_Metadata _Sync _ResultMetric",
    "utilities.combined_loader": "_SUPPORTED_MODES",
}
NOT_LIGHTNINGS = {
    "_attempt",
    "_folder",
    "_manifest",
    "_observer",
    "_place",
    "_instantiator",
    "_fit",
    "_opened",
}


def logged_mean(trainer):
    return trainer.fit_loop.epoch_loop._results["training_step.loss"]


def test_lightning_has_each_of_them():
    averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    trainer = lit.fit("theirs", kind=L.Trainer, max_epochs=1, callbacks=[averaging])
    owners = [
        (functools.reduce(getattr, filter(None, path.split(".")), trainer), names)
        for path, names in OF_A_TRAINER.items()
    ]
    owners += [(find(trainer), names) for find, names in OF_OTHERS]
    owners += [
        (importlib.import_module(f"lightning.pytorch.{module}"), names)
        for module, names in OF_MODULES.items()
    ]
    missing = [name for owner, names in owners for name in names.split() if name not in dir(owner)]
    assert not missing


def private_names_in(tree):
    """Those on other objects than `self`, in imports from Lightning, and in texts."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                yield name
            case ast.ImportFrom(module=str(module)) if module.startswith("lightning"):
                yield from (each.name for each in node.names)


@pytest.mark.skipif(L.__version__ < "2.6", reason="some of them are newer")
def test_none_is_used_that_is_not_listed():
    folder = REPOSITORY / "runmgr/integrations"
    files = [folder / "lightning.py", *folder.glob("_lightning/*.py")]
    used = {name for file in files for name in private_names_in(ast.parse(file.read_text()))}
    used = {name for name in used if name[:1] == "_" and name[1:2].isalpha()}
    texts = [*OF_A_TRAINER.values(), *OF_MODULES.values(), *(names for _, names in OF_OTHERS)]
    assert used - set(" ".join(texts).split()) <= NOT_LIGHTNINGS
