"""`export` and `average`: weights that need no runmgr."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runmgr.checkpoint import (
    Checkpoint,
    find_checkpoint,
    list_checkpoints,
    names_checkpoint,
    rank_checkpoints,
)
from runmgr.commands.listing import listing
from runmgr.commands.selection import is_pattern
from runmgr.errors import CheckpointError, ConfigError
from runmgr.interchange.average import Average
from runmgr.interchange.exporting import lightning_content, write_folder
from runmgr.interchange.weights import write_torch_file, write_weights
from runmgr.messages import failing_to, listed, notice, number, warn
from runmgr.store.paths import MANIFEST, PathLike, RunFolder, find_run, shown, split_reference
from runmgr.store.record import read_record
from runmgr.tracked.published import within
from runmgr.tracked.reader import Saved

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_SUFFIX = r"\.[A-Za-z][A-Za-z0-9]*"


def export(
    checkpoint: PathLike,
    output: PathLike,
    *,
    module: str | None = None,
    trainable: bool = False,
    allow_nan: bool = False,
    root: PathLike | None = None,
) -> None:
    """Write a module's weights, or a dict of tensors, in the form that `output` is named for.

    That is `.safetensors`, a plain `.pt`, Lightning's `.ckpt`, or else a Hugging Face folder.
    `trainable` leaves out the parameters that were frozen at this checkpoint.
    """
    _check_output(Path(output))
    if trainable and Path(output).suffix not in _WEIGHTS_SUFFIXES:
        raise ConfigError(
            f"--trainable writes a .safetensors or .pt file, which {output} is not. To get a peft "
            "adapter's folder, leave out --trainable."
        )
    source = _best_of_many(checkpoint, root) or find_checkpoint(checkpoint, root)
    _require_finite(source, allow_nan)
    name, prefix = _place(source, module)
    weights = source._weights(name)
    if trainable:
        weights = _without_frozen(weights, source, name)
    if Path(output).suffix == ".ckpt" and not prefix:
        # A callback may have put an average in their place, as in Lightning's own files.
        weights |= _lightnings_state(source, name).get("state_dict", {})
    _write(Path(output), weights, source, name, prefix, _origin(source))


def _best_of_many(reference: PathLike, root: PathLike | None) -> Checkpoint | None:
    """For `PATTERN@best`: the best checkpoint of all the runs that it matches."""
    pattern, which = split_reference(reference)
    if which != "best" or not is_pattern(pattern, root):
        return None
    runs = listing([pattern], (), "run", (), None, False, root).fields.runs
    judged = [run for run in runs if run.get("best")]
    if len(scales := {(run["best"]["metric"], run["best"]["mode"]) for run in judged}) != 1:
        found = listed(f"{metric} ({mode})" for metric, mode in sorted(scales))
        raise ConfigError(
            f"The runs of {pattern} need one best_metric to compare. They have: {found}."
        )
    if others := [run["name"] for run in runs if not run.get("best")]:
        warn(f"Left out, as they have no best checkpoint: {listed(others)}")
    ((metric, mode),) = scales
    winner = (max if mode == "max" else min)(judged, key=lambda run: run["best"]["value"])
    step, value = winner["best"]["step"], number(winner["best"]["value"])
    notice(f"the best of {len(judged)} is {winner['name']} at step {step}, with {metric}={value}")
    return find_checkpoint(f"{winner['path']}@best")


def _origin(*sources: Checkpoint) -> str:
    """As JSON, for the file to say where it has come from. An average has a list."""
    if len(sources) > 1:
        return f"[{', '.join(map(_origin, sources))}]"
    (source,) = sources
    folder, manifest = RunFolder(source.path.parent.parent), source._manifest
    record = read_record(folder)
    is_inside = record.id == manifest.run  # Else it has been copied out of its run.
    saver = record.attempts[manifest.attempt - 1 : manifest.attempt] if is_inside else []
    found: dict[str, Any] = {
        "run": folder.name if is_inside else None,
        "id": manifest.run,
        "step": source.step,
    }
    found |= {"epoch": source.epoch, "metrics": source.metrics, "hparams": source.hparams.to_dict()}
    for key in ("code", "git_commit", "git_dirty"):
        found[key] = getattr(saver[0], key) if saver else None
    return json.dumps(found, default=str)


def _require_finite(source: Checkpoint, allow_nan: bool) -> None:
    if (found := source._manifest.not_finite) and not allow_nan:
        raise CheckpointError(
            f"The weights in {shown(source.path)} are not finite ({found.tensor}). Name a "
            f"checkpoint from before step {found.since}, or pass --allow-nan."
        )


def _without_frozen(weights: dict[str, Any], source: Checkpoint, name: str) -> dict[str, Any]:
    """Buffers stay: training changes some, such as the statistics of a frozen BatchNorm."""
    with failing_to(f"read {shown(source.path)}"):
        saved = Saved(source.path, source._manifest)
        frozen = saved.frozen_keys(name) if name in source._modules() else set()
    if not frozen:
        notice(f"{shown(source.path)} records no frozen parameter of {name}, so all are written")
    if not (kept := {key: value for key, value in weights.items() if key not in frozen}):
        raise CheckpointError(f"Every parameter of {name} is frozen. Leave out --trainable.")
    return kept


def _check_output(path: Path) -> None:
    is_file = path.suffix in (*_WEIGHTS_SUFFIXES, ".ckpt")
    # A folder may well be called qwen2.5-tuned; model.onnx is meant as a file.
    if not (is_file or path.is_dir()) and (path.exists() or re.fullmatch(_SUFFIX, path.suffix)):
        raise ConfigError(
            f"{path} must end in .safetensors, in .pt for a torch state dict or in .ckpt for "
            "Lightning, or else be a folder for Transformers or peft."
        )
    if any(os.path.exists(each / MANIFEST) for each in (path, path.parent)):
        raise ConfigError(f"{path} is inside a checkpoint, which must not change.")


def _place(source: Checkpoint, module: str | None) -> tuple[str, str]:
    """The tracked name, and for a layer such as `model.encoder`, the prefix of its keys."""
    if module and module not in source._manifest.objects:
        for name in sorted(source._modules(), key=len, reverse=True):
            if module.startswith(f"{name}."):
                return name, f"{module[len(name) + 1 :]}."
    return source._module_name(module), ""


def _write(
    path: Path, weights: Mapping[str, Any], source: Checkpoint, name: str, prefix: str, origin: str
) -> None:
    if prefix:
        layers = listed(dict.fromkeys(key.partition(".")[0] for key in weights))
        if not (weights := within(weights, prefix)):
            raise CheckpointError(f"{name} has no weights under {prefix[:-1]}. It has: {layers}.")
    if path.suffix in _WEIGHTS_SUFFIXES:
        write_weights(path, weights, origin)
        return
    described = source._description(name)
    if path.suffix != ".ckpt":
        folders = within(described.get("folders", {}), prefix)
        write_folder(path, weights, folders, f"{name}.{prefix}"[:-1], origin)
        if (tokenizer := RunFolder(source.path.parent.parent).tokenizer).is_dir():
            with failing_to(f"write {path}"):
                shutil.copytree(tokenizer, path, dirs_exist_ok=True)
        return
    content = {"epoch": source.epoch, "global_step": source.step, "runmgr": origin}
    content |= {} if prefix else _lightnings_state(source, name)
    fields = None if prefix else described.get("lightning")
    write_torch_file(path, content | lightning_content(weights, fields))


def _lightnings_state(source: Checkpoint, name: str) -> dict[str, Any]:
    """From our Trainer: what `on_save_checkpoint` added, and `on_load_checkpoint` will ask for."""
    is_there = name == "model" and source._manifest.objects.get("lightning") == "stateful"
    state = source.load("lightning") if is_there else {}
    return {key: state[key] for key in state if key not in ("weights", "current_model_state")}


def average(
    sources: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    last: int | None = None,
    best: int | None = None,
    module: str | None = None,
    allow_nan: bool = False,
    root: PathLike | None = None,
) -> dict[str, Any]:
    """The mean weights of a run's `last` or `best` N checkpoints, or of the checkpoints named.

    Integer and bool buffers are those of the checkpoint with the highest step.
    """
    if output is not None:
        _check_output(Path(output))
    named = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    chosen = sorted(_chosen(named, last, best, root), key=lambda each: each.step)
    notice(f"averaging steps {listed((each.step for each in chosen), 20)}")
    total = Average()
    for checkpoint in chosen:
        _require_finite(checkpoint, allow_nan)
        name = checkpoint._module_name(module)
        total.add(checkpoint.load(name), shown(checkpoint.path))
    weights = total.result()
    if output is not None:
        _write(Path(output), weights, chosen[-1], name, "", _origin(*chosen))
    return weights


def _chosen(
    named: list[PathLike], last: int | None, best: int | None, root: PathLike | None
) -> list[Checkpoint]:
    count = best if last is None else last
    if count is None and (len(named) > 1 or (named and names_checkpoint(named[0], root))):
        return [find_checkpoint(each, root) for each in named]
    if count is None or count < 1 or len(named) != 1 or None not in (last, best):
        raise ConfigError("Name one run with --last N or --best N, or else several checkpoints.")
    folder = find_run(named[0], root)
    # One per step, or a moment that was saved twice would count double.
    found = list({each.step: each for each in list_checkpoints(folder)}.values())
    found = rank_checkpoints(folder, found, None, None) if best else found[::-1]
    if len(found) < count:
        setting = "keep_best" if best else "keep_last"
        raise ConfigError(
            f"{folder} has {len(found)} such checkpoints, not {count}. runmgr.{setting} keeps more."
        )
    return found[:count]
