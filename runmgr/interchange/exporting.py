"""Writing what `from_pretrained`, peft and `load_from_checkpoint` open."""

import ast
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runmgr.errors import CheckpointError, ConfigError
from runmgr.interchange.weights import write_weights
from runmgr.messages import failing_to, listed, notice, warn
from runmgr.store import files
from runmgr.tensors import model_folder
from runmgr.tracked.published import within

# Lightning upgrades a checkpoint by its version, and has changed nothing in them since this one.
_SOME_LIGHTNING = "2.0.0"


def write_folder(
    path: Path, weights: Mapping[str, Any], folders: Mapping[str, Any], name: str, origin: str
) -> None:
    """Other files that are there, such as a tokenizer's, stay."""
    prefix, folder = _the_model(folders, name)
    if rest := [key for key in weights if not key.startswith(prefix)]:
        notice(f"{path} holds {name}.{prefix[:-1]} alone. Left out: {listed(rest)}")
    if folder.get("trained"):
        warn(
            f"{listed(folder['trained'])} were trained but are no part of the adapter, so {path} "
            "lacks them. Export to a .safetensors file to get all weights."
        )
    weights = within(weights, prefix)
    weights = {key: value for key, value in weights.items() if key not in folder.get("tied", ())}
    names = [*folder["tensors"], *folder["texts"]]
    if odd := [each for each in names if Path(each).is_absolute() or ".." in Path(each).parts]:
        raise CheckpointError(f"The checkpoint names {listed(odd)}, which is outside {path}.")
    with failing_to(f"write {path}"):
        _require_no_other_model(path, names)
        for file, keys in folder["tensors"].items():
            write_weights(
                path / file, {k: weights[v] for k, v in keys.items()} if keys else weights, origin
            )
        for file, text in folder["texts"].items():
            files.replace_text((path / file).absolute(), text)


def _the_model(folders: Mapping[str, Any], name: str) -> tuple[str, Any]:
    if not folders:
        raise ConfigError(
            f"The checkpoint has no Transformers or peft config for {name}, so it cannot be "
            "written as a folder. End the output in .safetensors, .pt or .ckpt."
        )
    if len(folders) > 1:
        choices = listed(f"{name}.{prefix[:-1]}" for prefix in folders)
        raise ConfigError(f"{name} holds several models. Choose one with --module: {choices}.")
    ((prefix, folder),) = folders.items()
    if "refusal" in folder:
        raise CheckpointError(
            f"{name} cannot be written as a folder: {folder['refusal']}. Build the model, fill it "
            "with Checkpoint.load_into, and call its save_pretrained."
        )
    return prefix, folder


def _require_no_other_model(path: Path, names: list[str]) -> None:
    """`from_pretrained` might open what is there already, or combine it with ours."""
    there = [model_folder.weights_in(path), *path.glob(model_folder.ADAPTER_CONFIG)]
    if others := [each.name for each in there if each and each.name not in names]:
        raise ConfigError(f"{path} holds another model's {listed(others)}. Name another folder.")


def lightning_content(weights: Mapping[str, Any], fields: Mapping[str, Any] | None) -> Any:
    """A checkpoint of Lightning's with weights and hyperparameters only."""
    content: dict[str, Any] = {
        "state_dict": dict(weights),
        "pytorch-lightning_version": _SOME_LIGHTNING,
    }
    if not fields:
        notice("the checkpoint has no hyperparameters of a LightningModule, so pass its arguments")
        return content
    texts = fields["hparams"]
    values = {key: ast.literal_eval(text) for key, text in texts.items() if text is not None}
    if lost := [key for key in texts if key not in values]:
        warn(f"Pass {listed(lost)} to load_from_checkpoint yourself: only plain values are kept.")
    if (fields["is_omegaconf"] or fields["omegaconf"]) and importlib.util.find_spec("omegaconf"):
        from omegaconf import DictConfig, OmegaConf

        values |= {
            key: OmegaConf.create(values[key]) for key in values.keys() & fields["omegaconf"]
        }
        if fields["is_omegaconf"]:
            content["hparams_type"] = DictConfig
    content |= {
        "pytorch-lightning_version": fields["version"] or _SOME_LIGHTNING,
        "hyper_parameters": values,
    }
    return content | ({"hparams_name": fields["name"]} if fields["name"] else {})
