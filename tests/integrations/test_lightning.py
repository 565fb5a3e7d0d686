"""What the users of Lightning rely on, with the Trainer of runmgr."""

import pickle
import signal
import sys
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.utils.data import DataLoader

from runmgr import CheckpointError, ConfigError, Run, RunWarning
from runmgr.errors import Stopped
from runmgr.integrations.lightning import RunMixin, Trainer
from tests.integrations import lit
from tests.integrations.lit import QUIET, Data, Net, attempt, everything, fit, weights
from tests.stops import Crash, attempts
from tests.support import (
    REPOSITORY,
    Child,
    cli,
    expect,
    has_warned,
    in_child,
    run_main,
    same_weights,
    write,
)


@pytest.fixture(autouse=True)
def only_our_warnings_are_errors(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "3")  # So that what `seed_everything` sets is undone.
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", RunWarning)
        yield


def at_call(number, action):
    """A `tick` that acts once."""
    calls = iter(range(1, 1000))
    return lit.Hidden(lambda: next(calls) == number and action())


def signal_at(number, which=signal.SIGTERM):
    return at_call(number, lambda: signal.raise_signal(which))


def test_the_run_has_the_modules_hyperparameters_and_lightnings_steps_and_metrics():
    trainer = everything("run", log_every_n_steps=2)
    run = Run("run")
    values = run.hparams.to_dict()
    assert values.pop("trainer")["accumulate_grad_batches"] == 2
    assert values == {"lr": 0.05, "dropout": 0.25, "seed": 3}
    assert run.step == trainer.global_step == 6
    assert [row["step"] for row in run.metrics() if "loss_step" in row] == [2, 4, 6]
    scores = [row["val_loss"] for row in run.metrics() if "val_loss" in row]
    assert run.best().metrics["val_loss"] == min(scores) and len(scores) == 4
    assert run.latest().load("lightning")["hyper_parameters"] == {"lr": 0.05, "dropout": 0.25}
    assert "val_loss" in cli("history", "run").out


def test_another_seed_gives_other_dropout_and_another_order():
    def trained(seed):
        torch.manual_seed(0)
        net = Net()
        L.seed_everything(seed)
        Trainer(default_root_dir=f"run{seed}", max_epochs=1, **QUIET).fit(net, Data())
        return weights(net)

    assert trained(1) != trained(2)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"max_epochs": 1}, {"max_epochs": 3}),
        ({"max_epochs": -1, "max_steps": 3}, {"max_epochs": -1, "max_steps": 12}),
        ({"max_epochs": -1, "max_steps": 5}, {"max_epochs": 2}),
    ],
)
def test_a_finished_run_with_a_higher_limit_ends_as_if_it_had_always_had_it(first, then):
    options = {"enable_checkpointing": False}
    attempt(fit, "run", **first, **options)
    assert attempt(fit, "run", **then, **options)[:2] == attempt(fit, "long", **then, **options)[:2]


def test_max_time_counts_all_attempts_and_may_be_raised():
    for limit, steps in [("microseconds", 1), ("microseconds", 1), ("hours", 10)]:
        assert attempt(fit, "run", max_time={limit: 1}).result["counts"][0] == steps


def test_a_signal_raises_the_status_75_and_ctrl_c_stays_ctrl_c():
    before = signal.getsignal(signal.SIGINT)  # A shell's background job ignores it.
    with pytest.raises(Stopped) as stop:
        fit("run", signal_at(2, signal.SIGUSR1))
    assert (stop.value.code, Run("run").step) == (75, 2)
    with pytest.raises(KeyboardInterrupt):
        fit("run", signal_at(1, signal.SIGINT))
    assert Run("run").step == 3
    assert signal.getsignal(signal.SIGINT) is before


def test_a_changed_hyperparameter_is_refused_and_applied_if_allowed():
    fit("run", max_epochs=1)
    slower = lambda dropout: Net(0.001, dropout)  # noqa: E731
    with pytest.raises(ConfigError, match=r"lr: 0\.05 -> 0\.001"):
        fit("run", model=slower)
    run = Run("run", {"lr": 0.001, "dropout": 0.25, "seed": 3}, allow_changes=True)
    assert fit(None, model=slower, run=run).optimizers[0].param_groups[0]["lr"] <= 0.001


def test_test_finds_the_best_file_after_a_resume_and_the_best_checkpoint_without_files():
    expected = everything("unbroken").test(ckpt_path="best", datamodule=Data(), verbose=False)
    best = Run("unbroken").best()
    assert expected[0]["test_loss"] == best.metrics["val_loss"]

    attempt(everything, "run", stop_at=9)
    assert everything("run").test(datamodule=Data(), verbose=False) == expected
    later = Trainer(default_root_dir="run", logger=False, **QUIET)
    assert later.test(Net(), Data(), ckpt_path="best", verbose=False) == expected
    assert later.test(Net(), Data(), ckpt_path=best.path, verbose=False) == expected
    later.test(net := Net(), Data(), ckpt_path="last", verbose=False)
    assert weights(net) == lit.fingerprint(dict(Run("run").latest().load()))


@pytest.mark.parametrize("crash_at", [2, 4])
def test_a_file_from_steps_that_are_trained_again_is_replaced(crash_at):
    def training(folder, tick):
        saving = callbacks.ModelCheckpoint(every_n_train_steps=2, save_top_k=-1)
        saving.on_train_batch_end = lambda *a, save=saving.on_train_batch_end: (save(*a), tick())
        return fit(folder, callbacks=[saving], max_epochs=1)

    attempt(training, "run", stop_at=crash_at, how=Crash)
    assert Run("run").step == crash_at - 2
    files = attempt(training, "run").result["files"]
    assert files == ["epoch=0-step=2.ckpt", "epoch=0-step=4.ckpt"]


def test_inside_a_run_two_fits_and_a_test_resume_as_one_program():
    def training(folder, tick):
        with Run(folder) as run:
            net, best = Net(), callbacks.ModelCheckpoint()
            options = {"default_root_dir": run.path, "logger": False, **QUIET}
            first = Trainer(max_steps=3, callbacks=[best, lit.Ticks(tick)], **options)
            first.fit(net, Data())
            net = Net.load_from_checkpoint(best.best_model_path, lr=0.01)
            options["enable_checkpointing"] = False
            trainer = Trainer(max_epochs=1, callbacks=[lit.Ticks(tick)], **options)
            trainer.fit(net, Data())
            trainer.test(net, Data(), verbose=False)
        return trainer

    result = lit.assert_exact(training, lambda ticks: [2, 3, 6, ticks])
    assert result["metrics"][-1].keys() == {"step", "test_loss"}
    assert attempt(training, "unbroken")[:2] == (result, [])


def test_a_second_trainer_in_the_folder_of_a_finished_fit_says_what_it_has_done():
    fit("run", max_epochs=1)
    with pytest.warns(RunWarning, match="trained nothing.*another default_root_dir"):
        net = fit("run", max_epochs=1).lightning_module
    with pytest.warns(RunWarning, match="continued it"):
        trainer = fit("run", model=lambda dropout: net)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(net, Data())
    assert trainer.global_step == 15


def test_the_seed_of_torch_counts_too_but_may_differ_on_a_resume(monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED")
    for epochs in (1, 2):
        torch.manual_seed(epochs + 6)
        Trainer(default_root_dir="run", max_epochs=epochs, **QUIET).fit(Net(), Data())
    assert (Run("run").step, Run("run").hparams.seed) == (10, 7)


def test_the_first_weights_may_be_others_on_a_resume_although_a_callback_holds_the_module():
    def train(draws, tick):
        L.seed_everything(3, verbose=False)
        torch.rand(draws)
        (callback := lit.Ticks(tick)).net = (net := Net())
        Trainer(default_root_dir="run", max_epochs=2, callbacks=[callback], **QUIET).fit(
            net, Data()
        )

    with pytest.raises(Stopped):
        train(1, signal_at(3))
    train(2, lit.Hidden(lambda: None))
    assert (Run("run").step, attempts()[-1].verdict) == (10, "exact")


def test_finish_ends_the_training_for_good():
    def training(folder, tick):
        run = Run(folder)
        return fit(None, at_call(3, run.finish), run=run, enable_checkpointing=False)

    for _ in range(2):
        assert attempt(training, "run").result["counts"][0] == 3


@pytest.mark.parametrize("is_imported", [False, True])
def test_training_goes_on_from_a_file_of_lightnings_own(is_imported):
    options = {"is_random": False, "enable_checkpointing": False}
    fit("theirs", kind=L.Trainer, max_epochs=1, **options).save_checkpoint("old.ckpt")

    def training(folder, tick, kind=Trainer):
        L.seed_everything(3)
        trainer = kind(default_root_dir=folder, max_epochs=2, callbacks=[lit.Ticks(tick)], **QUIET)
        ckpt_path = None if is_imported and kind is Trainer else "old.ckpt"
        trainer.fit(Net(dropout=0.0), Data(is_random=False), ckpt_path=ckpt_path)
        return trainer

    if is_imported:
        cli("import", "old.ckpt", "--name", "run")
    assert attempt(training, "runs/run", stop_at=2)[:2] == (None, [])
    result, said, _ = attempt(training, "runs/run")
    assert (result["counts"], Run("runs/run").step, said) == ([10, 2], 10, [])
    assert result["weights"] == weights(training("own", lambda: None, L.Trainer).lightning_module)


class Forgetful(Net):
    def __init__(self, dropout):
        super().__init__(dropout=dropout)
        self.scales = iter(range(1, 100))

    def training_step(self, batch, index):
        return super().training_step(batch, index) / next(self.scales)


class Incomplete(L.Callback):
    def __init__(self):
        self.kept = self.lost = 0

    def on_train_batch_end(self, *_):
        self.kept, self.lost = self.kept + 1, self.lost + 1

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


class Augmented(Data):
    def val_dataloader(self):
        return DataLoader(lit.Points(8), 4, num_workers=1, persistent_workers=True)


@pytest.mark.parametrize(
    "options", [lambda: {"model": Forgetful}, lambda: {"callbacks": [Incomplete()]}]
)
def test_an_iterator_and_what_a_state_dict_leaves_out_come_back(options):
    def training(folder, tick):
        return fit(folder, tick, max_epochs=1, **options())

    lit.assert_exact(training, lambda ticks: [3])


def test_persistent_validation_workers_keep_their_random_state():
    lit.assert_exact(
        lambda folder, tick: fit(folder, tick, max_epochs=2, data=Augmented),
        lambda ticks: [3, ticks - 1],
    )


def schedule(trainer):
    epoch = trainer.current_epoch
    slower = torch.optim.lr_scheduler.LambdaLR(trainer.optimizers[0], lambda n: 1 / (n + epoch))
    return LRSchedulerConfig(slower)


class Shake(L.Callback):
    count = 0

    def on_train_batch_end(self, trainer, module, *_):
        self.count += 1
        next(module.parameters()).data += self.count / 100


def without_shake(trainer):
    trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, Shake)]


CHANGES = {
    "one more callback": lambda t: t.callbacks.append(Shake()),
    "one callback fewer": without_shake,
    "fewer steps": lambda t: setattr(t.fit_loop.epoch_loop, "max_steps", 7),
    "clipping": lambda t: vars(t).update(gradient_clip_val=0.01, gradient_clip_algorithm="value"),
    "all set up again": lambda t: t.strategy.setup_optimizers(t),
    "another scheduler": lambda t: t.lr_scheduler_configs.__setitem__(0, schedule(t)),
    "a second scheduler": lambda t: t.lr_scheduler_configs.append(schedule(t)),
    "no scheduler": lambda t: t.lr_scheduler_configs.clear(),
    "another frequency": lambda t: setattr(t.lr_scheduler_configs[0], "frequency", 7),
}


def changing(change):
    class Change(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                change(trainer)

    def training(folder, tick):
        return fit(folder, tick, callbacks=[Change(), Shake()], max_epochs=4, limit_train_batches=2)

    return training


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_does_to_the_trainer_is_followed(change):
    lit.assert_exact(changing(CHANGES[change]), lambda ticks: [4, 6, 7])


def test_a_callback_that_raises_max_epochs_is_refused():
    with pytest.raises(ConfigError, match="max_epochs was raised during fit"):
        lit.attempt(changing(lambda t: setattr(t.fit_loop, "max_epochs", 5)), "run")


def test_an_optimizer_of_another_class_from_an_earlier_epoch_stops_the_resume():
    def replace(trainer):
        trainer.optimizers = [torch.optim.SGD(trainer.lightning_module.parameters(), 0.3)]
        trainer.lr_scheduler_configs.clear()

    lit.attempt(changing(replace), "run", 7)
    with pytest.raises(CheckpointError, match="had been replaced with a SGD"):
        lit.attempt(changing(replace), "run")


class Sharded(strategies.ParallelStrategy):
    root_device = torch.device("cpu")
    model_to_device = barrier = broadcast = reduce = None


class FromIterator(Net):
    def training_step(self, dataloader_iter):
        pass


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (lambda: {"strategy": Sharded()}, "Sharded"),
        (lambda: {"strategy": strategies.ModelParallelStrategy()}, "ModelParallelStrategy"),
        (lambda: {"strategy": "ddp_spawn", "devices": 2}, "by spawn"),
        (lambda: {"strategy": strategies.DDPStrategy(ddp_comm_state=1)}, "ddp_comm_state"),
        (lambda: {"callbacks": [callbacks.BatchSizeFinder()]}, "Use Tuner"),
        (lambda: {"model": FromIterator}, "dataloader_iter"),
        (lambda: {"run": "run"}, r"Write run=Run\('run'\)"),
    ],
)
def test_what_cannot_resume_exactly_is_refused_before_anything_is_written(options, text):
    with pytest.raises(ConfigError, match=text):
        fit("run", **options())
    assert not Path("run").exists()


def test_deepspeed_is_refused_although_it_is_a_kind_of_ddp():
    trainer = Trainer(default_root_dir="run", strategy="ddp", **QUIET)
    trainer.strategy.__class__ = strategies.DeepSpeedStrategy  # Its package is not installed.
    with pytest.raises(ConfigError, match="DeepSpeedStrategy"):
        trainer.fit(Net(), Data())


def test_lightning_may_not_start_ranks_inside_a_run_that_one_process_has_entered():
    with pytest.raises(ConfigError, match="2 devices in all, but 1 proc"), Run("run"):
        fit(None, devices=2, strategy="ddp")


def test_trials_open_no_run_and_the_fit_after_the_tuner_resumes():
    fit("trial", fast_dev_run=True)
    assert not Path("trial/run.json").exists()

    def training(folder, tick):
        L.seed_everything(3)
        trainer, net = Trainer(default_root_dir=folder, max_epochs=3, **QUIET), Net()
        Tuner(trainer).lr_find(net, Data(), num_training=14, early_stop_threshold=None)
        trainer.callbacks.append(lit.Ticks(tick))
        trainer.fit(net, Data())
        return trainer

    assert lit.assert_exact(training, lambda ticks: [2])["counts"] == [15, 3]
    assert Run("unbroken").hparams.lr != 0.05


def test_the_mixin_goes_before_a_subclass_of_ones_own():
    class Own(L.Trainer):
        def __init__(self, factor, **options):
            super().__init__(**options | {"max_epochs": factor})

    class Both(RunMixin, Own):
        pass

    assert fit("run", kind=Both, factor=1).run.step == 5
    with pytest.raises(ConfigError, match="first among the bases"):
        type("Backwards", (Own, RunMixin), {})


def test_the_datamodule_can_be_sent_to_a_spawned_worker_during_fit():
    class Sending(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            others, trainer.callbacks = trainer.callbacks, []
            assert pickle.loads(pickle.dumps(trainer.datamodule)).size == 20
            trainer.callbacks = others

    fit("run", callbacks=[Sending()], max_epochs=1)


def test_the_progress_bar_follows_a_resume(capsys):
    bars = callbacks.TQDMProgressBar, callbacks.RichProgressBar
    for bar in bars[: 2 if L.__version__ >= "2.6" else 1]:  # Before that, it fails on today's rich.
        options = {"enable_progress_bar": True, "max_epochs": 1}
        attempt(fit, bar.__name__, stop_at=3, callbacks=[bar()], **options)
        capsys.readouterr()
        assert attempt(fit, bar.__name__, callbacks=[bar()], **options).said == []
        assert "5/5" in capsys.readouterr().out


def test_lightning_cli_resumes_although_its_config_file_is_there(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def training(folder, tick):
        arguments = ["fit", f"--trainer.default_root_dir={folder}", "--trainer.max_epochs=1"]
        arguments += ["--trainer.logger=false", "--model.lr=0.01", "--seed_everything=5"]
        defaults = {"callbacks": [lit.Ticks(tick)], **QUIET}
        return LightningCLI(
            Net, Data, trainer_class=Trainer, trainer_defaults=defaults, args=arguments
        ).trainer

    lit.assert_exact(training, lambda ticks: [3])
    values = Run("unbroken").hparams.to_dict()
    assert values.pop("trainer")["precision"] == "32-true"
    assert values == {"lr": 0.01, "dropout": 0.25, "seed": 5}
    assert "max_epochs: 1" in Path("unbroken/config.yaml").read_text()


def test_without_lightning_the_import_names_the_extra():
    def load():
        sys.modules["lightning"] = sys.modules["lightning.pytorch"] = None
        del sys.modules["runmgr.integrations.lightning"]
        import runmgr.integrations.lightning  # noqa: F401

    assert ".[lightning]" in in_child(load, code=1).err


TWO_PHASES = """
import os, signal
from tests.integrations import lit

net = lit.fit(None, max_epochs=1).lightning_module
net.backbone.requires_grad_(False)
tick = lit.Hidden(lambda: os.environ.get("STOP") and signal.raise_signal(signal.SIGTERM))
lit.fit(None, tick, model=lambda dropout: net, max_epochs=2)
"""


def test_each_trainer_of_a_script_that_names_no_folder_gets_a_run_of_its_own():
    write("train.py", TWO_PHASES)
    cli("launch", "train.py", "--name", "whole")
    first = cli("launch", "train.py", "--name", "both", env={"STOP": "1"}, code=75)
    assert [Run(each).step for each in ("runs/both", "runs/both_2")] == [5, 1]
    assert not has_warned(first.err + cli("launch", "train.py", "--name", "both").err)
    assert same_weights(*(Run(f"runs/{name}_2").latest().load() for name in ("whole", "both")))


@pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="Lightning 2.5 has none")
def test_an_exported_checkpoint_opens_with_load_from_checkpoint():
    trainer = fit("run", max_epochs=1, callbacks=[callbacks.EMAWeightAveraging(decay=0.5)])
    cli("export", "run", "-o", "net.ckpt")
    assert weights(Net.load_from_checkpoint("net.ckpt")) == weights(trainer.lightning_module)


@pytest.mark.slow
def test_a_script_is_rehearsed_and_leaves_no_file():
    write(
        "train.py", "from tests.integrations import lit\nlit.everything(None, max_time={'days': 1})"
    )
    env = {"PYTHONPATH": str(REPOSITORY)}
    expect(Child(run_main, "rehearse", "train.py", "--steps=6", env=env).wait(600))
    assert not Path("lightning_logs").exists()


def test_objects_of_the_package_pytorch_lightning_get_advice():
    other = pytest.importorskip("pytorch_lightning")
    with pytest.raises(ConfigError, match="pytorch_lightning, write"):
        Trainer(callbacks=[other.callbacks.ModelCheckpoint()])
    with pytest.raises(ConfigError, match="pytorch_lightning, write"):
        Trainer(logger=False).fit(other.LightningModule())
