"""Small trainings with the Trainer of Transformers, and ways to interrupt them."""

import gc
import json
import os
import random
import signal
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

from runmgr import Run, RunWarning
from runmgr.integrations.transformers import Trainer
from runmgr.objects.compare import fingerprint
from runmgr.store.record import read_record
from tests.support import in_child, on_ranks

WORDS = 23
IS_OLDEST = transformers.__version__.startswith("5.3.")
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    "warmup_steps": 1,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "use_cpu": True,
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
}


class Texts(torch.utils.data.Dataset):
    """Ten texts make an epoch of three steps, the last of them short."""

    def __init__(self, count=10, is_noisy=True, is_ragged=False):
        self.tokens = torch.randint(
            1, WORDS, (count, 8), generator=torch.Generator().manual_seed(count)
        )
        self.is_noisy, self.is_ragged = is_noisy, is_ragged

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index, : 3 + index % 6 if self.is_ragged else None].clone()
        if self.is_noisy:
            tokens[random.randrange(len(tokens))] = torch.randint(1, WORDS, ())
        return {"input_ids": tokens, "labels": tokens}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count=10, is_noisy=True):
        self.texts, self.epoch = Texts(count, is_noisy), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(len(self.texts)), len(self.texts))
        return (self.texts[index] for index in order)


def padded(samples):
    tokens = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], batch_first=True)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}


def gpt(dropout=0.1):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes, **rates)
    )


def trainer(path, kind=Trainer, parts=None, **arguments):
    """`parts()` gives arguments for the Trainer, and `arguments` are for `TrainingArguments`."""
    torch.manual_seed(0)
    defaults = {"model": gpt(), "train_dataset": Texts(), "eval_dataset": Texts(4)}
    defaults["args"] = TrainingArguments(str(path), **ARGUMENTS | arguments)
    return kind(**defaults | (parts() if parts else {}))


class Interrupt(TrainerCallback):
    """Sends a signal in the middle of a step. Before a kill, it lets the last save finish."""

    def __init__(self, step, number, trainer):
        self._step, self._number, self.trainer = step, number, trainer  # They are no settings.

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self._step:
            if self._number == signal.SIGKILL:
                self.trainer.run.checkpoints()
                os.killpg(0, self._number)
            if args.process_index == args.world_size - 1:
                signal.raise_signal(self._number)


def train(path, stop_at=None, how=signal.SIGTERM, resume=None, build=trainer, **options):
    """Leaves what the script would see afterwards in a file beside the run."""
    gc.freeze()  # The Trainer collects garbage, which would copy all of a forked process.
    warnings.simplefilter("error", RunWarning)
    if "RUNMGR_STORE" in os.environ and not dist.is_initialized():  # As torchrun's would be.
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = dist.FileStore(os.environ["RUNMGR_STORE"], size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    built = build(path, **options)
    built.add_callback(Interrupt(stop_at, how, built))
    output = built.train(resume)
    if built.is_world_process_zero():
        history = [
            {k: v for k, v in logs.items() if not k.endswith(("runtime", "second"))}
            for logs in built.state.log_history
        ]
        seen = {"weights": fingerprint(dict(built.model.state_dict())), "history": history}
        seen |= {"steps": output.global_step, "loss": output.training_loss}
        Path(f"{path}.json").write_text(json.dumps(seen))


def seen(path):
    return json.loads(Path(f"{path}.json").read_text())


def result(path):
    """All that must be the same, however the training was interrupted."""
    run = Run(path)
    latest = run.latest()
    states = {name: fingerprint(latest.load(name), {}) for name in latest._manifest.objects}
    steps = [each.step for each in run.checkpoints()]
    return seen(path) | states | {"metrics": run.metrics(), "kept": steps}


def attempts(path):
    return read_record(Run(path)._folder).attempts


def attempt(path, *arguments, ranks=1, code=0, **options):
    if ranks > 1:
        return on_ranks(ranks, train, path, *arguments, code=code, **options)[0]
    return in_child(train, path, *arguments, code=code, **options)


def assert_resumes(stops=(), kills=(), **options):
    """One run takes all of the stops, and another all of the kills."""
    attempt("unbroken", **options)
    for path, steps, how in (("stopped", stops, signal.SIGTERM), ("killed", kills, signal.SIGKILL)):
        for step in steps:
            attempt(path, step, how, code=75 if how == signal.SIGTERM else -how, **options)
            if how == signal.SIGTERM:
                assert Run(path).latest().load("trainer")["global_step"] == step
        if steps:
            attempt(path, **options)
            ours, unbroken = result(path), result("unbroken")
            assert ours == unbroken, [(k, v, ours[k]) for k, v in unbroken.items() if v != ours[k]]
            assert {each.verdict for each in attempts(path)} <= {None, "exact"}


def assert_as_transformers(parts=dict, ranks=1, **arguments):
    """With nothing random but the order of the data."""

    def plain():
        data = {"train_dataset": Texts(is_noisy=False), "eval_dataset": Texts(4, is_noisy=False)}
        return {"model": gpt(dropout=0.0), **data, **parts()}

    attempt("ours", parts=plain, ranks=ranks, **arguments)
    attempt("theirs", kind=transformers.Trainer, parts=plain, ranks=ranks, **arguments)
    assert seen("ours") == seen("theirs")
