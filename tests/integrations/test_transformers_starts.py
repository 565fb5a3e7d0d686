"""How a training with the Trainer of Transformers begins and ends, and what it refuses."""

import inspect
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from transformers import TrainerCallback

from runmgr import ConfigError, Run, RunWarning
from runmgr.commands.weights import export
from runmgr.integrations._transformers.state import _COUNTS, _NOT_THE_USERS
from runmgr.integrations.transformers import RunMixin, Trainer
from runmgr.interchange.importers.huggingface import TRAINER_HPARAMS
from tests import tuning
from tests.support import (
    REPOSITORY,
    Child,
    cli,
    expect,
    in_child,
    run_main,
    same_weights,
    write,
)
from tests.tuning import Texts, attempt, attempts, gpt, result, seen


def calm():
    return {"model": gpt(dropout=0.0), "train_dataset": Texts(is_noisy=False)}


def test_the_private_names_that_we_use_are_as_we_know_them():
    epoch = (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
        "steps_trained_in_current_epoch"
    )
    methods = {
        "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs "
        "resume_from_checkpoint trial",
        "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
        "_finalize_training": "trial num_train_samples start_time",
        "_save_checkpoint": "model trial",
        "_load_rng_state": "checkpoint",
        "_load_best_model": "",
        "_run_epoch": epoch,
    }
    for name, parameters in methods.items():
        found = inspect.signature(getattr(transformers.Trainer, name)).parameters
        assert " ".join(list(found)[1:]) == parameters, name
    overridden = {name for name in vars(RunMixin) if name[0] == "_" != name[1]}
    assert overridden - {"_enter_run", "_join_run"} == methods.keys() - {"_run_epoch"}

    source = inspect.getsource(transformers.Trainer) + inspect.getsource(RunMixin)
    newer = {"_initial_global_step"} if tuning.IS_OLDEST else set()
    for name in ("_total_loss_scalar", "_globalstep_last_logged", *_NOT_THE_USERS - newer):
        assert f"self.{name} = " in source or f"self.{name}: " in source, name
    # The loop that ours stands in for.
    assert "for epoch in range(epochs_trained, num_train_epochs):" in source
    assert set(_COUNTS) < vars(transformers.TrainerState()).keys()
    fields = transformers.TrainingArguments.__dataclass_fields__
    assert set(TRAINER_HPARAMS) < fields.keys()


def test_a_script_that_always_asks_to_resume_starts_and_resumes():
    attempt("unbroken")
    attempt("run", 3, resume=True, code=75)
    attempt("run", 5, resume=str(Run("run").latest().path), code=75)
    older = str(Run("run").checkpoints()[0].path)
    assert "runmgr fork" in attempt("run", resume=older, code=1).err
    attempt("run", resume=True)
    assert result("run") == result("unbroken")


@pytest.mark.parametrize("resume", [True, "run/checkpoint-4"])
def test_it_carries_on_from_a_checkpoint_of_their_trainer(resume):
    options = {"parts": calm, "num_train_epochs": 3, "save_steps": 4}
    attempt("run", kind=transformers.Trainer, **options)
    weights = seen("run")["weights"]
    for step in (8, 9):
        shutil.rmtree(f"run/checkpoint-{step}")
    attempt("run", 5, resume=resume, code=75, **options)
    assert Run("run").step == 5
    attempt("run", resume=resume, save_total_limit=1, metric_for_best_model="loss", **options)
    assert (seen("run")["weights"], Run("run").step) == (weights, 9)
    assert Path("run/checkpoint-4").is_dir()


def test_it_carries_on_from_an_import():
    attempt("theirs", kind=transformers.Trainer, parts=calm)
    cli("import", "theirs/checkpoint-4", "--name", "run")
    attempt("runs/run", 5, parts=calm, code=75)
    attempt("runs/run", parts=calm)
    assert seen("runs/run")["weights"] == seen("theirs")["weights"]


def test_other_arguments_are_refused_unless_it_is_asked_to_resume():
    options = {"lr_scheduler_type": "constant", "eval_strategy": "no"}
    attempt("unbroken", max_steps=7, **options)
    attempt("run", max_steps=2, **options)
    refusal = attempt("run", max_steps=7, code=1, **options).err
    assert "max_steps: 2 -> 7" in refusal and "train(resume_from_checkpoint=True)" in refusal
    attempt("run", max_steps=7, resume=True, **options)
    assert seen("run")["weights"] == seen("unbroken")["weights"]
    attempt("run", max_steps=7, learning_rate=0.5, resume=True, **options)
    assert seen("run")["weights"] == seen("unbroken")["weights"]


def test_a_new_rate_batch_size_and_number_of_ranks_take_effect():
    options = {"lr_scheduler_type": "constant", "max_steps": 8, "resume": True}
    attempt("run", 1, ranks=2, code=75, **options)
    attempt("run", learning_rate=0.5, per_device_train_batch_size=1, **options)
    rates = {row["learning_rate"] for row in Run("run").metrics() if "learning_rate" in row}
    assert (rates, seen("run")["steps"]) == ({0.5}, 8)


EXPERIMENT = """
from transformers import TrainerCallback
from runmgr.integrations.transformers import Trainer
from tests import tuning

class Mine(Trainer):
    pass

def main(run):
    trainer = tuning.trainer("elsewhere", Mine, save_total_limit=1, disable_tqdm=False)
    trainer.add_callback(tuning.Interrupt(int(open("stop").read()), 15, trainer))
    trainer.train()
    trainer.evaluate(metric_key_prefix="test")
    trainer.save_model(run.path / "final")
"""


def test_under_the_launcher_it_uses_that_run_and_saves_a_model_that_they_open():
    write("experiments/tune.py", EXPERIMENT)
    write("experiments/tune.yaml", "runmgr: {on_inexact: stop}")
    write("stop", "3")
    cli("launch", "tune", "--name", "run", code=75)
    assert "Warning" not in cli("launch", "tune", "--name", "run").err
    run = Run("runs/run")
    assert [each.step for each in run.checkpoints()] == [6]
    assert attempts(run.path)[-1].verdict == "exact" and "test_loss" in run.metrics()[-1]
    assert not list(Path("elsewhere").iterdir())

    def load():
        model = transformers.AutoModelForCausalLM.from_pretrained("runs/run/final")
        assert same_weights(model.state_dict(), run.latest().load())

    in_child(load)


SCRIPT = """
from tests import tuning

trainer = tuning.trainer("out", dataloader_num_workers=1, num_train_epochs=4)
trainer.train()
trainer.save_model()
"""


@pytest.mark.slow
def test_a_script_is_rehearsed():
    write("train.py", SCRIPT)
    command = run_main, "rehearse", "train.py", "--steps=6"
    rehearsal = expect(Child(*command, env={"PYTHONPATH": str(REPOSITORY)}).wait(900))
    assert "Warning" not in rehearsal.err and not list(Path("out").iterdir())


def test_a_launched_script_trains_in_the_launchers_run():
    write("train.py", SCRIPT)
    cli("launch", "train.py", "--name=run")
    assert Run("runs/run").best("eval_loss") and Run("runs/run").hparams.learning_rate == 0.01


def test_the_settings_of_a_given_run_limit_its_checkpoints():
    attempt("out", save_steps=1, parts=lambda: {"run": Run("run", {"runmgr": {"keep_last": 2}})})
    assert [each.step for each in Run("run").checkpoints()] == [5, 6]


SCALE = [1.0]


class Growing(TrainerCallback):
    def on_step_end(self, *_, model, **__):
        SCALE[0] *= 2
        model.lm_head.weight.data += SCALE[0] / 1000


def changing(change):
    class Change(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                change(self.trainer)

    def build(path):
        callback = Change()
        callback.trainer = tuning.trainer(path, parts=lambda: {"callbacks": [callback, Growing()]})
        return callback.trainer

    return build


def restarting(optimizer_for):
    def restart(trainer):
        trainer.optimizer = optimizer = optimizer_for(trainer)
        trainer.lr_scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 7)

    return changing(restart)


def sgd(trainer):
    return torch.optim.SGD(trainer.model.parameters(), 0.1, momentum=0.9)


def test_a_global_that_a_callback_changes_comes_back():
    tuning.assert_resumes([3], parts=lambda: {"callbacks": [Growing()]})


@pytest.mark.parametrize("optimizer_for", [lambda trainer: trainer.optimizer, sgd])
def test_a_scheduler_and_an_optimizer_that_a_callback_replaces_come_back(optimizer_for):
    tuning.assert_resumes([2, 3, 4], build=restarting(optimizer_for))


@pytest.mark.parametrize("method", ["add_callback", "remove_callback"])
def test_a_callback_that_comes_or_goes_during_training_does_so_for_good(method):
    tuning.assert_resumes([2, 4], build=changing(lambda t: getattr(t, method)(Growing)))


def test_what_the_trainer_holds_and_cannot_get_back_stops_the_resume():
    build = restarting(lambda trainer: trainer.accelerator.prepare(sgd(trainer)))
    attempt("run", 3, build=build, code=75)
    assert "trainer.optimizer: it is a accelerate" in attempt("run", build=build, code=1).err


def test_an_exception_that_is_caught_saves_nothing_of_its_step():
    class Failing(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            assert state.global_step < 4

    def script():
        with pytest.warns(RunWarning, match="not finished"), Run("run"):
            failing = tuning.trainer("out", parts=lambda: {"callbacks": [Failing()]})
            with pytest.raises(AssertionError):
                failing.train()

    in_child(script)
    assert (Run("run").step, attempts("run")[0].ending) == (4, "failed")


def test_a_plain_trainer_inside_a_run_is_told_which_import_to_change():
    def script():
        with pytest.warns(RunWarning, match="runmgr.integrations.transformers import"), Run("a"):
            tuning.trainer("out", transformers.Trainer, max_steps=1).train()
        warnings.simplefilter("error", RunWarning)
        with Run("outer"):
            tuning.trainer("out", parts=lambda: {"run": Run("inner")}, max_steps=1).train()

    in_child(script)


def test_what_cannot_be_made_right_is_refused_before_anything_is_written():
    class Skipping(Trainer):
        def get_resumed_dataloader(self, dataloader, num_batches):
            return dataloader

    def script():
        changes = {"deepspeed": "zero.json", "fsdp": True, "auto_find_batch_size": True}
        for name, value in (changes | {"optim": "galore_adamw_layerwise"}).items():
            setattr((trainer := tuning.trainer("run")).args, name, value)
            with pytest.raises(ConfigError, match=f"(?i)cannot resume.*{name}"):
                trainer.train()
        with pytest.raises(ConfigError, match="hyperparameter_search"):
            tuning.trainer("run").train(trial={})
        if not tuning.IS_OLDEST:  # That one has no such hook.
            with pytest.raises(ConfigError, match="skipped twice"):
                tuning.trainer("run", Skipping).train()
        with pytest.raises(ConfigError, match="must come first"):
            type("Wrong", (transformers.Seq2SeqTrainer, RunMixin), {})
        assert not list(Path("run").iterdir())
        with Run("twice"):
            (trainer := tuning.trainer("run", max_steps=1)).train()
            with pytest.raises(ConfigError, match="a run to itself"):
                trainer.train()

    in_child(script)


def test_ranks_that_the_trainer_does_not_see_are_refused():
    error = attempt("run", ranks=2, use_cpu=False, code=1).err
    assert "The run has 2 ranks, but the Trainer sees 1" in error


def test_without_the_library_the_extra_is_named():
    def script():
        del sys.modules["runmgr.integrations.transformers"]
        sys.modules["accelerate"] = None
        with pytest.raises(ModuleNotFoundError, match=r"\.\[transformers\]"):
            import runmgr.integrations.transformers  # noqa: F401

    in_child(script)


def test_a_version_that_cannot_be_driven_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules[Trainer.__module__].transformers, "__version__", "4.57.6")
    with pytest.raises(ConfigError, match=r"transformers 4\.57\.6.*>=5\.3,<6"):
        Trainer(torch.nn.Linear(1, 1))


def test_the_exported_folder_opens_as_a_pipeline():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(tuning.WORDS)}, "w0")
    (inner := tokenizers.Tokenizer(words)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0")
    config = transformers.GPT2Config(
        vocab_size=tuning.WORDS, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )

    def use():
        arguments = transformers.TrainingArguments("run", max_steps=1, use_cpu=True)
        model, data = transformers.GPT2LMHeadModel(config), tuning.Texts()
        Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
        export("run", "out")
        pipeline = transformers.pipeline("text-generation", "out")
        assert pipeline("w3 w4", max_new_tokens=1)[0]["generated_text"].startswith("w3 w4")

    in_child(use)
