"""Each export is opened by the library that it is meant for."""

import itertools
import json
import os
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import AveragedModel

from runmgr import CheckpointError, ConfigError, Run, RunWarning
from runmgr.commands.importing import import_run
from runmgr.commands.weights import average, export
from tests.pretrained import adapted, gpt2, logits, lora, mixtral, peft, transformers
from tests.support import REPOSITORY, cli, in_child, refused, run_main, same_weights, write

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("error::runmgr.RunWarning")


def trained(model, steps=1):
    with Run("runs/run", {"runmgr": {"keep_last": "all"}}) as run:
        run.restore(model=model)
        for _ in run.steps(until=steps):
            for parameter in model.parameters():
                if parameter.requires_grad:
                    nn.init.normal_(parameter, std=0.3)
            run.save()
    return model


def opened(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


@pytest.mark.parametrize("build", [gpt2, mixtral, lambda: gpt2().bfloat16()])
def test_from_pretrained_opens_a_model_from_ones_own_loop(build):
    (model := build()).generation_config.max_new_tokens = 7
    trained(model)
    write("tuned-2.5/tokenizer.json", "mine")
    cli("export", "run", "-o", "tuned-2.5")
    again = opened("tuned-2.5")
    assert same_weights(again.state_dict(), model.state_dict())
    assert (again.dtype, again.generation_config.max_new_tokens) == (model.dtype, 7)
    assert Path("tuned-2.5/tokenizer.json").read_text() == "mine"
    model.save_pretrained("theirs", save_original_format=False)
    ours, theirs = (Path(folder) for folder in ("tuned-2.5", "theirs"))
    assert json.loads((ours / "config.json").read_text()) == json.loads(
        (theirs / "config.json").read_text()
    )
    assert same_weights(
        *(safetensors.torch.load_file(f / "model.safetensors") for f in (ours, theirs))
    )


@pytest.mark.parametrize(
    "config",
    [
        lambda: lora(task_type="CAUSAL_LM"),
        lambda: lora(use_dora=True, bias="lora_only", modules_to_save=["ln_f"]),
        lambda: lora(trainable_token_indices=[1, 2]),
        lambda: peft.IA3Config(task_type="CAUSAL_LM", fan_in_fan_out=True),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "dora", "tokens", "ia3", "prompt", "prefix"],
)
def test_peft_opens_an_adapter_which_is_the_one_that_it_writes(config):
    model = trained(adapted(config()))
    export("run", "ours")
    model.save_pretrained("theirs")
    assert same_weights(
        *(safetensors.torch.load_file(f"{f}/adapter_model.safetensors") for f in ("ours", "theirs"))
    )
    assert peft.PeftConfig.from_pretrained("ours") == peft.PeftConfig.from_pretrained("theirs")
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(opened("base"), "ours")), logits(model)
    )


def test_further_adapters_get_folders_of_their_own():
    (model := adapted()).add_adapter("second", lora())
    model.set_adapter("second")
    trained(model)
    export("run", "ours")
    again = peft.PeftModel.from_pretrained(opened("base"), "ours/second")
    assert torch.equal(logits(again), logits(model))


def test_an_adapter_that_transformers_added():
    gpt2().save_pretrained("base")
    (model := opened("base")).add_adapter(lora())
    trained(model)
    export("run", "ours")
    assert torch.equal(logits(opened("ours")), logits(model))


def test_an_adapter_brings_the_embedding_if_the_vocabulary_has_grown():
    gpt2().save_pretrained("base")
    first, second = opened("base"), opened("base")
    first.resize_token_embeddings(23, mean_resizing=False)
    second.resize_token_embeddings(23, mean_resizing=False)
    model = trained(peft.get_peft_model(first, lora()))
    export("run", "ours")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(second, "ours")), logits(model))


def test_trained_weights_that_an_adapter_cannot_hold_are_named():
    (model := adapted()).get_base_model().transformer.ln_f.requires_grad_()
    trained(model)
    with pytest.warns(RunWarning, match=r"ln_f\.bias were trained but are no part"):
        export("run", "ours")


def test_an_adapter_that_peft_computes_is_saved_but_not_exported():
    trained(adapted(peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    with pytest.raises(CheckpointError, match="call its save_pretrained"):
        export("run", "ours")
    assert not os.path.exists("ours")


def test_a_model_inside_another_module(capsys):
    parts = {"student": gpt2(), "teacher": AveragedModel(gpt2(n_layer=2)), "head": nn.Linear(1, 1)}
    model = trained(nn.ModuleDict(parts))
    with pytest.raises(ConfigError, match=r"--module: model\.student, model\.teacher\.module"):
        export("run", "ours")
    export("run", "ours", module="model.teacher")
    assert torch.equal(logits(opened("ours")), logits(model.teacher.module))
    assert "Left out: n_averaged" in capsys.readouterr().err
    export("run", "head.pt", module="model.head")
    assert same_weights(torch.load("head.pt"), model.head.state_dict())
    with pytest.raises(CheckpointError, match="It has: student, teacher, head"):
        export("run", "head.pt", module="model.haed")


def test_an_average_can_be_a_folder():
    trained(gpt2(), steps=2)
    mean = average("run", "mean", last=2)
    assert same_weights(opened("mean").state_dict(), mean)


def test_no_folder_is_written_that_would_open_as_something_else():
    trained(gpt2())
    adapted().save_pretrained("taken")
    assert "another model's adapter_model" in refused("export", "run", "-o", "taken")
    assert "inside a checkpoint" in refused("export", "run", "-o", Run("runs/run").latest().path)
    with Run("runs/plain") as run:
        run.restore(model=nn.Linear(1, 1))
        run.save()
    assert "no Transformers or peft config" in refused("export", "plain", "-o", "folder")


class Network(lightning.LightningModule):
    def __init__(self, sizes, limit=0.0, names=None, activation=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.layer = nn.Linear(*sizes)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Configured(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.layer = nn.Linear(config.sizes.inner, 1)


def test_load_from_checkpoint_opens_a_module_from_ones_own_loop():
    model = trained(Network((2, 3), float("-inf"), {1: ["a"]}))
    cli("export", "run", "-o", "model.ckpt")
    again = Network.load_from_checkpoint("model.ckpt", weights_only=True)
    assert again.hparams == model.hparams
    assert same_weights(again.state_dict(), model.state_dict())


def test_hyperparameters_that_are_objects_are_named():
    trained(Network((2, 3), activation=torch.relu))
    with pytest.warns(RunWarning, match="Pass activation to load_from_checkpoint"):
        export("run", "model.ckpt")
    assert Network.load_from_checkpoint("model.ckpt").hparams.sizes == (2, 3)


def test_hyperparameters_from_omegaconf_stay_so():
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"width": 5, "sizes": {"inner": "${width}"}})
    model = trained(Configured(config))
    export("run", "model.ckpt")
    again = Configured.load_from_checkpoint("model.ckpt", weights_only=False)
    assert same_weights(again.state_dict(), model.state_dict())
    assert import_run("model.ckpt", name="old").hparams.sizes.inner == 5


def test_lightnings_own_checkpoint_goes_in_and_out_with_its_average_apart():
    def fit():
        callbacks = [lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.5)]
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, **quiet)
        trainer.fit(Network((2, 3)), torch.utils.data.DataLoader(torch.randn(3, 2)))
        trainer.save_checkpoint("theirs.ckpt")

    in_child(fit)
    theirs, latest = torch.load("theirs.ckpt"), import_run("theirs.ckpt", name="old").latest()
    assert same_weights(latest.load("ema"), theirs["state_dict"])
    export(latest, "ours.ckpt")
    again = Network.load_from_checkpoint("ours.ckpt")
    assert same_weights(again.state_dict(), theirs["current_model_state"])


class WithVocabulary(Network):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["vocabulary"] = ["a", "b"]

    def on_load_checkpoint(self, checkpoint):
        self.vocabulary = checkpoint["vocabulary"]


@pytest.mark.parametrize("is_averaged", [False, True])
def test_the_export_of_our_trainers_run_opens_as_lightnings_own_file_does(is_averaged):
    from runmgr.integrations.lightning import Trainer

    def fit(kind):
        torch.manual_seed(0)
        callbacks = [lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.5)] * is_averaged
        model, data = WithVocabulary((2, 3)), torch.utils.data.DataLoader(torch.randn(3, 2))
        quiet = {"logger": False, "enable_progress_bar": False}
        folder = "runs/run" if kind is Trainer else "theirs"
        kind(max_epochs=2, callbacks=callbacks, default_root_dir=folder, **quiet).fit(model, data)

    in_child(fit, lightning.Trainer)
    in_child(fit, Trainer)
    export("run", "ours.ckpt")
    ours = WithVocabulary.load_from_checkpoint("ours.ckpt", weights_only=True)
    theirs = WithVocabulary.load_from_checkpoint(*Path("theirs").rglob("*.ckpt"))
    assert (ours.hparams, ours.vocabulary) == (theirs.hparams, theirs.vocabulary)
    assert same_weights(ours.state_dict(), theirs.state_dict())


def test_the_cartpole_example_resumes_and_exports_its_network_without_run_restore():
    experiment = REPOSITORY / "experiments/cartpole.yaml"
    assert "run.restore(" not in experiment.with_suffix(".py").read_text()

    def launch(name, stop_at=None):
        updates = itertools.count(1)

        def stop(*_):
            if next(updates) == stop_at:
                signal.raise_signal(signal.SIGTERM)

        register_optimizer_step_post_hook(stop)
        run_main("launch", str(experiment), "steps=120", "evaluate_every=1000", "--name", name)

    in_child(launch, "unbroken")
    in_child(launch, "stopped", 31, code=75)
    assert "Warning" not in in_child(launch, "stopped").err
    for name in ("unbroken", "stopped"):
        cli("export", f"{name}@latest", "--module", "model", "-o", f"{name}.safetensors")
    ours, theirs = map(safetensors.torch.load_file, ("stopped.safetensors", "unbroken.safetensors"))
    assert len(ours["4.weight"]) == 2 and same_weights(ours, theirs)
    assert Run("runs/stopped").metrics() == Run("runs/unbroken").metrics()
