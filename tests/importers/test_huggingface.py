"""Folders that Transformers, peft and Accelerate themselves have written."""

import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from runmgr import CheckpointError, ConfigError, Run, RunWarning
from runmgr.commands.importing import import_run
from runmgr.commands.weights import export
from tests.pretrained import TOKENS, adapted, gpt2, logits, lora, mixtral, peft, transformers
from tests.support import files_in, has_warned, in_child, same_weights, write

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error::runmgr.RunWarning")


def optimizing(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, 12)


def with_trainer(build, kind=transformers.Trainer, folder="out", **options):
    """Three epochs of four steps."""
    model = build()
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        max_grad_norm=0,
        logging_steps=2,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        **{"save_steps": 4} | options,
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = kind(model, arguments, train_dataset=data, optimizers=optimizing(model))
    trainer.model_accepts_loss_kwargs = False  # So that the loss is the plain loop's.
    trainer.train()
    trainer.save_model()
    torch.save(model.state_dict(), "final.pt")


@pytest.mark.parametrize("build", [gpt2, mixtral, adapted])
def test_training_on_from_a_trainers_checkpoint_ends_as_the_trainer_does(build):
    in_child(with_trainer, build)
    before = files_in("out")
    with import_run("out/checkpoint-8", name="old") as run:
        optimizer, scheduler = optimizing(model := build(seed=1).train())
        run.restore(model=model, optimizer=optimizer, scheduler=scheduler)
        assert (run.step, run.epoch) == (8, 2)
        for _ in run.epochs(3):
            for batch in run.steps(TOKENS.split(2)):
                model(input_ids=batch, labels=batch).loss.backward()
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert same_weights(model.state_dict(), torch.load("final.pt"))
    assert files_in("out") == before


def test_our_trainer_takes_over_an_import_and_its_run_can_be_exported():
    from runmgr.integrations.transformers import Trainer

    in_child(with_trainer, adapted)
    expected = torch.load("final.pt")
    import_run("out/checkpoint-8", name="old")
    said = in_child(with_trainer, lambda: adapted(seed=1), Trainer, "runs/old").err
    assert "resuming at step 8" in said and not has_warned(said)
    export("old", "adapter")
    again = peft.PeftModel.from_pretrained(gpt2(), "adapter")
    assert same_weights(again.state_dict(), expected)


def test_a_trainers_output_becomes_a_history_with_its_log_and_arguments(capsys):
    in_child(with_trainer, gpt2, save_steps=5, hub_token="hf_secret")
    shutil.rmtree("out/checkpoint-12")
    write("out/checkpoint-10/tokenizer.json", "{}")
    run = import_run("out", name="old")
    assert [(each.step, each.epoch) for each in run.checkpoints()] == [(5, 0), (10, 1)]
    log = json.loads(Path("out/checkpoint-10/trainer_state.json").read_text())["log_history"]
    assert [(row["step"], row["loss"]) for row in run.metrics()] == [
        (row["step"], row["loss"]) for row in log
    ]
    assert (run.hparams.max_grad_norm, run.hparams.lr_scheduler_type) == (0, "linear")
    assert not any(b"hf_secret" in content for content in files_in("runs").values())
    said = capsys.readouterr().err
    assert "tokenizer.json" in said
    assert "the final model in out" in said
    assert "Step 10 is in the middle of epoch 2" in said

    Path("out/checkpoint-10/optimizer.pt").write_bytes(b"PK\x03\x04")
    with pytest.warns(RunWarning, match="optimizer.pt is cut off"):
        assert import_run("out", name="hurt").latest().step == 5


class Counts:
    def __init__(self):
        self.seen = 0

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def accelerated(seed):
    accelerator, counts = accelerate.Accelerator(cpu=True), Counts()
    accelerator.register_for_checkpointing(counts)
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    model = nn.Sequential(nn.Embedding(19, 4), nn.Dropout(0.3), nn.Linear(4, 19, bias=False))
    model[2].weight, critic = model[0].weight, nn.Linear(19, 1)
    first, second = torch.optim.Adam(model.parameters()), torch.optim.RMSprop(critic.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(first, 2, 0.5)
    names = "model", "model1", "optimizer", "optimizer1", "scheduler"
    objects = dict(
        zip(names, accelerator.prepare(model, critic, first, second, scheduler), strict=True)
    )

    def step():
        counts.seen += 1
        loss = critic(model(TOKENS)).square().mean() * random.random() * np.random.rand()
        accelerator.backward(loss * counts.seen)
        for name in names[2:]:
            objects[name].step()
        first.zero_grad(), second.zero_grad()

    return accelerator, objects | {"custom": counts}, step


@pytest.mark.parametrize("is_safe", [True, False], ids=["safetensors", "bin"])
def test_training_on_from_accelerates_state_ends_as_it_would_have(is_safe):
    def theirs():
        accelerator, objects, step = accelerated(0)
        for number in range(1, 7):
            step()
            if number == 3:
                accelerator.save_state("states/epoch_1", safe_serialization=is_safe)
        torch.save({name: objects[name].state_dict() for name in ("model", "model1")}, "final.pt")

    def ours():
        with Run("runs/old") as run:
            accelerator, objects, step = accelerated(1)
            run.restore(accelerator=accelerator, **objects)
            assert (run.step, run.epoch) == (3, 2)
            for _ in run.steps(until=6):
                step()

    in_child(theirs)
    run = import_run("states", name="old")
    assert "Warning" not in in_child(ours).err
    for name, weights in torch.load("final.pt").items():
        assert same_weights(run.latest().load(name), weights)


def warm_started(model, source):
    with Run(tempfile.mkdtemp(dir="."), {"runmgr": {"warm_start": source}}) as run:
        run.restore(model=model)
    return model


@pytest.fixture
def shards():
    (model := gpt2()).save_pretrained("model", max_shard_size=1000)
    return model, sorted(Path("model").glob("model-*"))


def test_shards_are_one_model_whichever_file_is_named(shards):
    model, files = shards
    assert len(files) > 2
    expected = {k: v for k, v in model.state_dict().items() if k != "lm_head.weight"}

    def check(*sources):
        for source in sources:
            (imported,) = import_run(source, name="old").checkpoints()
            assert same_weights(imported.load(), expected)
            assert same_weights(
                warm_started(gpt2(seed=1), str(source)).state_dict(), model.state_dict()
            )
            shutil.rmtree("runs")

    check("model", "model/model.safetensors.index.json", files[1])
    os.remove("model/config.json")
    check("model")
    os.remove("model/model.safetensors.index.json")
    check("model")


@pytest.mark.parametrize("without", [[], ["config.json"], ["model.safetensors.index.json"]])
def test_a_missing_shard_is_named(shards, without):
    (lost := shards[1][1]).unlink()
    for name in without:
        os.remove(f"model/{name}")
    with pytest.raises(CheckpointError, match=f"lacks {lost.name}"):
        import_run("model", name="old")
    with pytest.raises(CheckpointError, match=f"lacks {lost.name}"):
        warm_started(gpt2(), "model")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda places: places | {"extra": next(iter(places.values()))}, "lists extra"),
        (lambda places: places | {"extra": "../elsewhere.safetensors"}, "not a file beside it"),
        (lambda places: [], "no weight_map"),
    ],
)
def test_a_wrong_index_is_refused(shards, change, cause):
    index = Path("model/model.safetensors.index.json")
    index.write_text(
        json.dumps({"weight_map": change(json.loads(index.read_text())["weight_map"])})
    )
    with pytest.raises(CheckpointError, match=cause):
        import_run("model", name="old")


def test_a_model_stored_twice_is_imported_once(capsys):
    (model := gpt2()).save_pretrained("model")
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    assert len(import_run("model", name="old").checkpoints()) == 1
    assert "Left out: pytorch_model.bin" in capsys.readouterr().err


@pytest.mark.parametrize("build", [gpt2, mixtral, adapted])
def test_a_warm_start_takes_what_save_pretrained_wrote(build, capsys):
    model = build()
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    model.save_pretrained("model")
    assert same_weights(warm_started(build(seed=1), "model").state_dict(), model.state_dict())
    assert capsys.readouterr().err.endswith(" tensors\n")  # Nothing is missing or unexpected.


def test_a_warm_start_finds_the_model_with_or_without_a_head_and_inside_others(capsys):
    (body := gpt2("GPT2Model")).save_pretrained("body")
    (whole := gpt2()).save_pretrained("whole")
    classifier = warm_started(gpt2("GPT2ForSequenceClassification", 1), "body")
    assert same_weights(classifier.transformer.state_dict(), body.state_dict())
    assert capsys.readouterr().err.endswith("missing: score.weight\n")
    wrapper = warm_started(nn.ModuleDict({"encoder": gpt2("GPT2Model", 1)}), "whole")
    assert same_weights(wrapper.encoder.state_dict(), whole.transformer.state_dict())
    with_lora = warm_started(peft.get_peft_model(gpt2(seed=1), lora()), "whole")
    assert torch.equal(logits(with_lora), logits(whole))


def test_a_warm_start_takes_the_files_of_older_versions(capsys):
    config = transformers.BertConfig(
        vocab_size=19,
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=4,
    )
    nn.init.normal_((model := transformers.BertModel(config)).embeddings.LayerNorm.weight)
    old = {
        f"bert.{k}".replace("Norm.weight", "Norm.gamma"): v for k, v in model.state_dict().items()
    }
    config.save_pretrained("model")
    torch.save(old | {"bert.embeddings.position_ids": torch.arange(3)}, "model/pytorch_model.bin")
    again = warm_started(transformers.BertModel(config), "model")
    assert same_weights(again.state_dict(), model.state_dict())
    assert capsys.readouterr().err.endswith("tensors\n  ignored: bert.embeddings.position_ids\n")


def test_a_folder_without_a_model_is_no_warm_start():
    write("model/config.json", "{}")
    with pytest.raises(
        ConfigError, match=r"no model\.safetensors or similar file, only config\.json"
    ):
        warm_started(gpt2(), "model")


def test_an_import_that_lacks_a_weight_is_still_refused():
    gpt2().save_pretrained("model")
    weights = safetensors.torch.load_file("model/model.safetensors")
    del weights["transformer.ln_f.bias"]
    safetensors.torch.save_file(weights, "model/model.safetensors")
    with (
        pytest.raises(CheckpointError, match=r"not stored: transformer\.ln_f\.bias\n"),
        import_run("model", name="old") as run,
    ):
        run.restore(model=gpt2())


@pytest.mark.parametrize("build", [gpt2, mixtral, adapted])
def test_an_imported_folder_can_be_exported_again(build):
    (model := build()).save_pretrained("model")
    export(import_run("model", name="old").latest(), "again")
    again = transformers.AutoModelForCausalLM.from_pretrained("again")
    assert torch.equal(logits(again), logits(model))


def test_each_part_of_a_pipeline_is_a_module_of_one_checkpoint():
    write("pipeline/model_index.json", "{}")
    parts = {"text_encoder": gpt2("GPT2Model"), "prior": gpt2("GPT2Model", 1)}
    for name, part in parts.items():
        part.save_pretrained(f"pipeline/{name}")
    (imported,) = import_run("pipeline", name="old").checkpoints()
    assert all(same_weights(imported.load(name), p.state_dict()) for name, p in parts.items())
