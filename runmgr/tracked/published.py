"""What Transformers, peft and Lightning need beside a module's weights, to open them again.

None of them is imported here: a module can be theirs only if they have been imported already.
"""

import copy
import json
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from runmgr import credentials
from runmgr.tensors.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GENERATION, WEIGHTS
from runmgr.tracked.modules import View

Keys = dict[str, str]  # For each key of a file, the module's own.

_PEFT_PREFIX = "base_model.model."
_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_adapter_keys: "weakref.WeakKeyDictionary[nn.Module, tuple[Any, dict[str, Keys]]]"
_adapter_keys = weakref.WeakKeyDictionary()


def _classes(*names: str) -> tuple[type, ...]:
    places = (name.rpartition(".") for name in names)
    found = (getattr(sys.modules.get(source), name, None) for source, _, name in places)
    return tuple(kind for kind in found if isinstance(kind, type))


def _outermost(view: View, accepts: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for prefix, part in view.parts.items():
        if accepts(part) and not prefix.startswith(tuple(found)):
            found[prefix] = part
    return found


def transformers_in(view: View) -> dict[str, Any]:
    """By prefix, the outermost parts that are models of Transformers."""
    kinds = _classes("transformers.modeling_utils.PreTrainedModel")
    return _outermost(view, lambda part: isinstance(part, kinds)) if kinds else {}


def adapted_in(view: View) -> dict[str, Any]:
    """By prefix, the outermost parts that peft has given adapters."""
    if not (kinds := _classes("peft.peft_model.PeftModel")):
        return {}
    return _outermost(view, lambda part: isinstance(part, kinds) or "peft_config" in vars(part))


def within(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}


def describe(view: View, state: Mapping[str, Any]) -> str | None:
    """As JSON: under `folders`, by prefix, the files of a model folder; and under `lightning`."""
    adapted = adapted_in(view)
    whole = {p: m for p, m in transformers_in(view).items() if not p.startswith(tuple(adapted))}
    folders = {}
    for prefix, part in (whole | adapted).items():
        try:
            folder = _adapter_folder if prefix in adapted else _model_folder
            folders[prefix] = folder(part, within(state, prefix))
        except Exception as error:  # Whatever their code raises, the checkpoint must be saved.
            folders[prefix] = {"refusal": str(error) or repr(error)}
    found = {"folders": folders, "lightning": _lightning(view.parts[""])}
    return credentials.scrub(json.dumps(found), 16) if any(found.values()) else None


def _model_folder(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    texts = {CONFIG: config.to_json_string()}
    if generation := getattr(model, "generation_config", None):
        texts[GENERATION] = generation.to_json_string()
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    tied = [key for key, source in ties if key in state and state[key] is state.get(source)]
    return {"texts": texts, "tensors": {WEIGHTS: None}, "tied": tied}


def _adapter_folder(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    texts, tensors = {}, {}
    for name, keys in adapter_keys(model, state).items():
        config = model.peft_config[name].to_dict() | {"inference_mode": True}
        if not config.get("base_model_name_or_path"):
            config["base_model_name_or_path"] = vars(base).get("name_or_path") or None
        if not config.get("task_type"):
            kind = type(base)
            origin = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
            config["auto_mapping"] = origin
        place = "" if name == "default" else f"{name}/"
        texts[place + ADAPTER_CONFIG] = json.dumps(config, indent=2, default=sorted)
        tensors[place + ADAPTER_WEIGHTS] = keys
    held = {id(state[key]) for keys in tensors.values() for key in keys.values()}
    trained = [k for k, v in state.items() if getattr(v, "requires_grad", 0) and id(v) not in held]
    return {"texts": texts, "tensors": tensors, "trained": trained}


def adapter_keys(model: Any, state: Mapping[str, Any]) -> dict[str, Keys]:
    """For each adapter, the keys of its file.

    Raises ValueError if peft computes the file's tensors, rather than picking them from `state`.
    """
    layout = [(key, getattr(value, "shape", None)) for key, value in state.items()]
    if _adapter_keys.get(model, (None,))[0] != layout:
        found = {name: _keys_of(model, name, state) for name in model.peft_config}
        _adapter_keys[model] = layout, found
    return _adapter_keys[model][1]


def _keys_of(model: Any, name: str, state: Mapping[str, Any]) -> Keys:
    config = model.peft_config[name]
    computed = ValueError(
        f"peft needs the live model to write the adapter file of a {type(config).__name__}"
    )
    if config.is_prompt_learning:
        # Asking peft would run the encoder, and its dropout would draw random numbers.
        encoder = f"prompt_encoder.{name}."
        if list(within(state, encoder)) != ["embedding.weight"] or config.modules_to_save:
            raise computed
        return {"prompt_embeddings": f"{encoder}embedding.weight"}
    # Empty stand-ins: peft would gather real shards, for which the other ranks are not here.
    blanks = {k: torch.empty(getattr(v, "shape", ()), device="meta") for k, v in state.items()}
    own = {id(blank): key for key, blank in blanks.items()}
    chosen = sys.modules["peft"].get_peft_model_state_dict(
        model, blanks, name, save_embedding_layers=_is_resized(model, config)
    )
    if not all(id(value) in own for value in chosen.values()):
        raise computed
    prefix = _PEFT_PREFIX if "peft_config" in vars(model) else ""
    return {prefix + key: own[id(value)] for key, value in chosen.items()}


def _is_resized(model: Any, config: Any) -> bool:
    """Whether the vocabulary is not the base model's. peft would ask the Hub; we ask the disk."""
    with suppress(OSError, AttributeError, ValueError):
        if base := config.base_model_name_or_path:
            first = type(model.config).from_pretrained(base, local_files_only=True)
            return first.vocab_size != model.config.vocab_size
    return False


def _lightning(module: Any) -> dict[str, Any] | None:
    for name in _LIGHTNINGS:
        if issubclass(type(module), _classes(f"{name}.LightningModule")):
            version = sys.modules[name].__version__
            return lightning_fields(version, module.hparams, getattr(module, "_hparams_name", None))
    return None


def lightning_fields(version: str | None, hparams: Mapping[Any, Any], name: Any) -> dict[str, Any]:
    """Each hyperparameter as a Python literal, which unlike JSON keeps tuples and keys' types."""
    omegaconf = _classes("omegaconf.DictConfig", "omegaconf.ListConfig")
    texts: dict[str, str | None] = {}
    configs = []
    for key in map(str, hparams):
        texts[key] = None
        with suppress(Exception):  # OmegaConf resolves a value as it is read, which may fail.
            if isinstance(value := hparams[key], omegaconf):
                value = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
                configs.append(key)
            texts[key] = _literal(value)
    return {
        "version": version,
        "hparams": texts,
        "name": name if isinstance(name, str) else None,
        "is_omegaconf": isinstance(hparams, omegaconf),
        "omegaconf": configs,
    }


def _literal(value: Any) -> str:
    """The value as a Python literal. Raises TypeError if it has none."""
    if type(value) in (str, int, bool, type(None)):
        return repr(value)
    if isinstance(value, float) and value == value:
        return repr(float(value)).replace("inf", "1e999")
    if isinstance(value, dict):
        return "{" + ",".join(f"{_literal(k)}:{_literal(v)}" for k, v in value.items()) + "}"
    if type(value) in (list, tuple):
        items = "".join(f"{_literal(item)}," for item in value)
        return f"[{items}]" if type(value) is list else f"({items})"
    raise TypeError(type(value))
