"""Hugging Face's folders: a Trainer's `checkpoint-N`, Accelerate's `save_state`, and a model's."""

import json
import math
import re
from pathlib import Path
from typing import Any

from runmgr.errors import CheckpointError
from runmgr.interchange.importers.foreign import Foreign, as_hparams, count, number, numbers
from runmgr.interchange.unpickle import fields_of
from runmgr.interchange.weights import read_content, read_weights
from runmgr.messages import listed
from runmgr.tensors import model_folder
from runmgr.tensors.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GENERATION, WEIGHTS
from runmgr.tracked.kinds import table

# The `TrainingArguments` that decide the weights. Others are paths, logging and the Hub's token.
TRAINER_HPARAMS = (
    "seed data_seed num_train_epochs max_steps per_device_train_batch_size "  # noqa: SIM905
    "gradient_accumulation_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps "
    "optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm "
    "label_smoothing_factor neftune_noise_alpha bf16 fp16 train_sampling_strategy "
    "dataloader_drop_last".split()
)
_TRAINER_STATE = "trainer_state.json"
_RANDOM_STATES = ("rng_state.pth", "rng_state_0.pth", "random_states_0.pkl")
_PIPELINE = "model_index.json"
# Accelerate stores no counts. Its own examples, and those of diffusers, put them in the name.
_COUNTED = re.compile(r"(step_|checkpoint-)(?P<step>[0-9]{1,15})|epoch_(?P<epoch>[0-9]{1,15})")
# Accelerate numbers all but the first of a kind. With FSDP, each is a DCP folder.
_PART = re.compile(
    r"(?:pytorch_)?(model|optimizer|scheduler|scaler|custom_checkpoint)(?:_fsdp)?(?:_([0-9]+))?"
    r"(?:\.(?:safetensors|bin|pt|pkl))?"
)


def _has(folder: Path, *names: str) -> bool:
    return any((folder / name).is_file() for name in names)


def is_from_training(folder: Path) -> bool:
    return _has(folder, _TRAINER_STATE, *_RANDOM_STATES) and bool(_models(folder))


def recognises(folder: Path) -> bool:
    signs = CONFIG, ADAPTER_CONFIG, "optimizer.pt", "optimizer.bin", "training_args.bin"
    second_models = "model_1.safetensors", "pytorch_model_1.bin"  # As Accelerate names them.
    if _has(folder, *signs, *second_models) and model_folder.weights_in(folder):
        return True
    return is_from_training(folder) or (_has(folder, _PIPELINE) and bool(_models(folder)))


def _models(folder: Path) -> dict[str, Path]:
    """The main model's weights, or else those of each component, as diffusers stores them."""
    if weights := model_folder.weights_in(folder):
        return {"model": weights}
    found = {path.stem: path for path in sorted(folder.glob("*.safetensors"))}
    for inner in sorted(folder.iterdir()):
        is_model = inner.is_dir() and not _has(inner, _TRAINER_STATE, *_RANDOM_STATES)
        if is_model and (weights := model_folder.weights_in(inner)):
            found[inner.name] = weights
    return {"model": found.popitem()[1]} if len(found) == 1 else found


class _Files:
    """A folder's entries, and which of them have yet to be read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unread = sorted(each.name for each in folder.iterdir() if each.name[0] != ".")

    def take(self, *names: str) -> Path | None:
        """Mark the first of these files that exists as read, and return it."""
        for name in names:
            if name in self.unread:
                self.unread.remove(name)
                return self.folder / name
        return None

    def weights(self, path: Path) -> Any:
        for part in (path, *model_folder.parts_of(path)):
            self.take(part.relative_to(self.folder).parts[0])
        return read_weights(path)


def _format(folder: Path) -> str:
    if _has(folder, _TRAINER_STATE, "optimizer.pt"):
        return "Transformers Trainer"
    return "Accelerate" if _has(folder, "optimizer.bin", "random_states_0.pkl") else "model folder"


def read(folder: Path) -> Foreign:
    files, models = _Files(folder), _models(folder)
    foreign = Foreign(_format(folder), files.weights(models["model"]) if "model" in models else {})
    for name, weights in models.items():
        if name != "model":
            foreign.keep(name, table.MODULE, files.weights(weights))
        foreign.published[name] = _description(files, weights)
    _read_parts(files, foreign)
    if path := files.take(*_RANDOM_STATES):
        _read_random_states(fields_of(read_content(path)), foreign, path.name)
    if path := files.take("training_args.bin"):
        arguments = fields_of(read_content(path))
        foreign.hparams = as_hparams({k: arguments[k] for k in TRAINER_HPARAMS if k in arguments})
        foreign.left_out.append(f"{path.name}: the arguments that do not decide the weights")
    if path := files.take(_TRAINER_STATE):
        _read_trainer_state(path, foreign)
    elif named := _COUNTED.fullmatch(folder.resolve().name):
        foreign.step = int(named["step"]) if named["step"] else None
        foreign.epochs_done = int(named["epoch"]) + 1 if named["epoch"] else 0
    foreign.left_out += files.unread
    return foreign


def _description(files: _Files, weights: Path) -> str | None:
    """What `export` needs to write such a folder again, as JSON."""
    is_adapter = weights.name.startswith("adapter_model")
    names = [ADAPTER_CONFIG] if is_adapter else [CONFIG, GENERATION]
    if not _has(weights.parent, names[0]):
        return None
    texts = {}
    for name in names:
        if _has(weights.parent, name):
            texts[name] = json.dumps(model_folder.read_json(weights.parent / name), indent=2)
            if weights.parent == files.folder:
                files.take(name)
    is_diffusers = weights.name.startswith("diffusion_pytorch_")
    file = ADAPTER_WEIGHTS if is_adapter else "diffusion_pytorch_" * is_diffusers + WEIGHTS
    return json.dumps({"folders": {"": {"texts": texts, "tensors": {file: None}}}})


def _read_parts(files: _Files, foreign: Foreign) -> None:
    for match in filter(None, map(_PART.fullmatch, list(files.unread))):
        kind, index, path = match[1], int(match[2] or 0), files.folder / match[0]
        name = kind.removesuffix("_checkpoint") + str(index or "")
        if (
            name == "model"
            or name in foreign.states
            or (path.is_dir() and not model_folder.is_dcp(path))
        ):
            continue
        if kind == "model":
            foreign.keep(name, table.MODULE, read_weights(path))
        elif kind == "optimizer":
            content = read_content(path)
            foreign.add_optimizer(name, content.get("optimizer") if path.is_dir() else content)
        elif kind == "scheduler":
            foreign.add_scheduler(name, read_content(path))
        else:
            foreign.add(name, table.STATEFUL, read_content(path))
        if name in foreign.states:
            files.take(path.name)


def _read_random_states(fields: dict[Any, Any], foreign: Foreign, file: str) -> None:
    keys = {
        "python": ("python", "random_state"),
        "numpy": ("numpy", "numpy_random_seed"),
        "torch": ("cpu", "torch_manual_seed"),
    }
    taken = ["step"]  # Accelerate's count of batches towards the next accumulated step.
    for generator, names in keys.items():
        taken += [key for key in names if foreign.add_random_state(generator, fields.get(key))]
    foreign.leave_out(fields, *taken, prefix=f"{file}: ")


def _read_trainer_state(path: Path, foreign: Foreign) -> None:
    state = model_folder.read_json(path)
    if (step := count(state.get("global_step"))) is None:
        raise CheckpointError(f"{path} has no global_step. It has: {listed(state, 12)}.")
    epochs = round(number(state.get("epoch")) or 0, 9)
    foreign.step, foreign.epochs_done = step, count(epochs) or 0
    foreign.is_mid_epoch = not math.isclose(epochs, foreign.epochs_done, rel_tol=0, abs_tol=1e-9)
    for row in map(fields_of, state.get("log_history") or ()):
        if (at := count(row.get("step"))) is not None:
            values = {key: value for key, value in numbers(row).items() if key != "epoch"}
            foreign.log[at] = foreign.log.get(at, {}) | values
    foreign.metrics = foreign.log.get(step, {})
    rest = {key: state.get(key) for key in ("best_metric", "stateful_callbacks")}
    foreign.leave_out(rest, prefix=f"{path.name}: ")
