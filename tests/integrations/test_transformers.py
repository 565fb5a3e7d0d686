"""The Trainer of Transformers: it trains as the original does, and resumes exactly."""

import copy
import importlib
import multiprocessing
import random
import signal
import time
import warnings
from pathlib import Path

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback

from runmgr import Run, RunWarning
from runmgr.integrations.transformers import RunMixin, Trainer
from tests import tuning
from tests.support import in_child
from tests.tuning import Stream, Texts, assert_as_transformers, assert_resumes, attempt, gpt, seen

BY_EPOCH = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")
EVERY_STEP = range(1, 7)


def test_a_signal_at_every_step_and_kills_change_nothing():
    assert_resumes(EVERY_STEP, EVERY_STEP, dataloader_num_workers=2)
    names = {name for row in Run("unbroken").metrics() for name in row}
    assert {"loss", "grad_norm", "learning_rate", "eval_loss", "train_loss"} < names


@pytest.mark.slow
@pytest.mark.parametrize("step", EVERY_STEP)
def test_a_single_signal_or_kill_changes_nothing(step):
    assert_resumes([step], [step], dataloader_num_workers=2)


def test_two_ranks_resume_after_a_signal_to_one_of_them():
    def parts():
        return {"train_dataset": Texts(19)}

    assert_resumes(EVERY_STEP, EVERY_STEP, ranks=2, parts=parts)


def lora():
    config = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return {"model": peft.get_peft_model(gpt(), config)}


def ragged():
    return {"train_dataset": Texts(is_ragged=True), "data_collator": tuning.padded}


def table():
    tokens = Texts().tokens.tolist()
    return datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens, "unused": tokens})


def shuffled_stream():
    return {"train_dataset": table().to_iterable_dataset(2).shuffle(seed=1, buffer_size=4)}


class Impatient(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2


SHAPES = {
    "an epoch cut short": {"parts": lambda: {"callbacks": [Impatient()]}, "num_train_epochs": 3},
    "by epoch": BY_EPOCH,
    "max_steps in mid-epoch": {"max_steps": 5, "eval_on_start": True, "ignore_data_skip": True},
    "group_by_length": {"parts": ragged, "train_sampling_strategy": "group_by_length"},
    "batch_rebalance": {"parts": ragged, "train_sampling_strategy": "batch_rebalance"},
    "peft": {"parts": lora, "load_best_model_at_end": True, "save_total_limit": 1},
    "plateau": {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        "metric_for_best_model": "loss",
        "eval_steps": 1,
    },
    "persistent workers for two evaluations that are alike": {
        "parts": lambda: {"eval_dataset": {"one": Texts(4), "other": Texts(4)}},
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
    },
    "model_init": {"parts": lambda: {"model": None, "model_init": lambda: gpt()}},
    "extras": {
        "bf16": True,
        "neftune_noise_alpha": 5,
        "gradient_checkpointing" if tuning.IS_OLDEST else "activation_checkpointing": True,
        "include_num_input_tokens_seen": "all",
        "dataloader_num_workers": 1,
        "disable_tqdm": False,
    },
    "datasets": {"parts": lambda: {"train_dataset": table()}, "save_strategy": "no"},
    "stream": {"parts": lambda: {"train_dataset": Stream()}, "max_steps": 7},
    "stream of whole steps": {"parts": lambda: {"train_dataset": Stream(12)}, "max_steps": 6},
    "datasets stream": {"parts": shuffled_stream, "max_steps": 7, "dataloader_num_workers": 2},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_it_resumes_exactly(shape):
    assert_resumes(range(1, 6), range(1, 6), **SHAPES[shape])


def test_the_best_model_of_a_stream_that_ends_in_a_short_step_is_their_trainers():
    def parts():
        return {"model": gpt(dropout=0.0), "train_dataset": Stream(is_noisy=False)}

    options = {"parts": parts, "max_steps": 7, "load_best_model_at_end": True}
    options |= {"save_total_limit": 1, "save_steps": 3, "eval_steps": 3}
    attempt("theirs", kind=transformers.Trainer, **options)
    attempt("run", 4, code=75, **options)
    attempt("run", **options)
    assert seen("run")["weights"] == seen("theirs")["weights"]


def test_the_order_holds_if_accelerate_is_imported_inside_the_run():
    def launched(path, stop_at=None):
        with Run(path):
            importlib.reload(accelerate.data_loader)
            tuning.train(path, stop_at, num_train_epochs=3)

    in_child(launched, "unbroken")
    for step in (3, 6):
        in_child(launched, "run", step, code=75)
    in_child(launched, "run")
    assert seen("run") == seen("unbroken")


def test_a_stream_resumes_on_two_ranks():
    assert_resumes([4], ranks=2, parts=lambda: {"train_dataset": Stream(20)}, max_steps=6)


def test_a_subclass_such_as_seq2seq_takes_the_mixin():
    class Seq2SeqTrainer(RunMixin, transformers.Seq2SeqTrainer):
        pass

    def build(path):
        torch.manual_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=tuning.WORDS, decoder_start_token_id=0, **sizes)
        generation = {"predict_with_generate": True, "generation_max_length": 4}
        return Seq2SeqTrainer(
            transformers.T5ForConditionalGeneration(config),
            transformers.Seq2SeqTrainingArguments(path, **tuning.ARGUMENTS, **generation),
            train_dataset=Texts(),
            eval_dataset=Texts(4),
            compute_metrics=lambda result: {"sum": result.predictions.sum(), "text": "no number"},
        )

    assert_resumes([4], build=build)
    assert "eval_sum" in Run("stopped").latest().metrics


AS_THEIRS = {
    "unshuffled": {"train_sampling_strategy": "sequential"},
    "in their shuffled order": {"data_seed": 3, "num_train_epochs": 1.5, **BY_EPOCH},
    "on two ranks": {"ranks": 2, "per_device_train_batch_size": 1},
    "a stream": {"parts": lambda: {"train_dataset": Stream(is_noisy=False)}, "max_steps": 7},
}


@pytest.mark.parametrize("shape", AS_THEIRS)
def test_an_unbroken_run_has_the_weights_and_logs_of_their_trainer(shape):
    assert_as_transformers(**AS_THEIRS[shape])


class Scored:
    """A `compute_metrics` that counts its calls, and is best at the third."""

    def __init__(self):
        self.calls = 0

    def __call__(self, prediction):
        self.calls += 1
        return {"score": [1, 2, 5, 3, 4, 0, 1, 2, 3][self.calls - 1]}


BEST = {"load_best_model_at_end": True, "metric_for_best_model": "score", "eval_steps": 1}


def scored():
    return {"compute_metrics": Scored()}


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ({"save_steps": 1, "save_total_limit": 3}, [3, 5, 6]),
        ({"save_steps": 2}, [2, 4, 6]),  # Their best is then that of step 2.
        ({"save_strategy": "best", "save_total_limit": 2}, [2, 3, 6]),
    ],
)
def test_the_same_checkpoints_are_kept_and_the_same_best_is_loaded(arguments, kept):
    assert_as_transformers(scored, **BEST | arguments)
    theirs = {int(path.name.split("-")[1]) for path in Path("theirs").glob("checkpoint-*")}
    assert [each.step for each in Run("ours").checkpoints()] == sorted(theirs | {6}) == kept


def test_a_checkpoint_that_a_stop_caused_is_not_loaded_as_the_best():
    options = {"parts": scored, "save_total_limit": 1, **BEST}
    attempt("unbroken", **options)
    attempt("stopped", 3, code=75, **options)
    attempt("stopped", **options)
    assert tuning.result("stopped") == tuning.result("unbroken")


@pytest.mark.parametrize(("patience", "last"), [(2, 5), (3, 6)], ids=["mid-epoch", "epoch's end"])
def test_early_stopping_keeps_its_count_and_stays_stopped(patience, last):
    def parts():
        return scored() | {"callbacks": [EarlyStoppingCallback(patience)]}

    options = {"parts": parts, "num_train_epochs": 3, "save_steps": 1, **BEST}
    assert_resumes([4, last], **options)
    assert seen("stopped")["steps"] == last
    assert "nothing was trained" in attempt("stopped", **options).err
    assert tuning.result("stopped") == tuning.result("unbroken")


class Average(TrainerCallback):
    """It makes a copy of the model as training begins, and ends with that."""

    def on_train_begin(self, args, state, control, model, **_):
        self.average, self.count = copy.deepcopy(model), 0
        self.anchor = [p.detach().clone() for p in model.parameters()]

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **_):
        self.count += 1
        both = zip(self.average.parameters(), model.parameters(), self.anchor, strict=True)
        for mean, weight, anchor in both:
            mean.data.lerp_(weight.lerp_(anchor, 0.1), 1 / self.count)

    def on_train_end(self, args, state, control, model, **_):
        model.load_state_dict(self.average.state_dict())


class Curriculum(TrainerCallback):
    """It changes the dataset, and holds things that are no state."""

    def __init__(self, texts):
        self.texts, self.table, self.epochs = texts, table(), 0
        self.file, self.is_open = None, False

    def on_train_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1
        self.texts.shift += state.global_step
        if self.epochs == 2:
            self.texts.is_noisy = False

    def on_step_end(self, *_, **__):
        if not self.is_open:
            self.file, self.is_open = open("steps.txt", "a"), True  # noqa: SIM115
        print(time.perf_counter() - self.began, file=self.file)


class Shifted(Texts):
    def __init__(self):
        super().__init__()
        self.shift, self.random, self.cache = 0, random.Random(0), {}

    def __getitem__(self, index):
        self.cache[index] = tokens = super().__getitem__(index)["input_ids"]
        tokens = (tokens + self.shift + self.random.randrange(3)) % tuning.WORDS
        return {"input_ids": tokens, "labels": tokens}


class Weighted(Trainer):
    """It weighs each loss by those before, which it keeps in a list that the script holds too."""

    def __init__(self, losses, **options):
        super().__init__(**options)
        self.losses = losses

    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, True, **options)
        self.losses.append(loss.item())
        self.latest = outputs
        loss = loss * sum(self.losses) / len(self.losses)
        return (loss, outputs) if return_outputs else loss


def changing():
    texts, losses = Shifted(), []
    return {
        "train_dataset": texts,
        "callbacks": [Average(), Curriculum(texts)],
        "losses": losses,
        "compute_metrics": lambda _: {"count": len(losses)},
    }


def test_train_can_be_called_again_after_ctrl_c():
    def notebook():
        warnings.simplefilter("error", RunWarning)
        trainer = tuning.trainer("run", Weighted, changing)
        for step in (4, 5):
            trainer.add_callback(tuning.Interrupt(step, signal.SIGINT, trainer))
            with pytest.raises(KeyboardInterrupt):
                trainer.train()

    in_child(notebook)
    for path in ("run", "unbroken"):
        attempt(path, kind=Weighted, parts=changing)
    assert seen("run") == seen("unbroken")


class Distilling(Trainer):
    """It has a teacher from the start, a copy from step 2 on, and a loader of its own."""

    def __init__(self, **options):
        super().__init__(**options)
        self.teacher, self.copy = gpt().eval(), None

    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 2, shuffle=True)

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        if self.state.global_step == 1:
            self.copy = copy.deepcopy(model).requires_grad_(False)
        outputs = model(**inputs)
        others = self.teacher(**inputs).logits + (self.copy or self.teacher)(**inputs).logits
        loss = outputs.loss + (outputs.logits - others.detach()).square().mean()
        return (loss, outputs) if return_outputs else loss


def test_modules_that_a_subclass_holds_come_back():
    assert_resumes([3, 4], kind=Distilling, optim="adafactor")


def test_what_training_changes_on_callbacks_data_and_a_subclass_comes_back():
    assert_resumes(EVERY_STEP, EVERY_STEP, kind=Weighted, parts=changing)


def test_a_collator_keeps_its_own_generator():
    def parts():
        multiprocessing.current_process().name = "MainProcess"  # Or it is taken for a worker.
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqr"]
        tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
        collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm_probability=0.6, seed=1
        )
        return {"data_collator": collator, "processing_class": tokenizer}

    assert_resumes([2, 4], parts=parts)
