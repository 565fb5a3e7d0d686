"""First weights for a run that has no checkpoint yet."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runmgr.checkpoint import Checkpoint, find_checkpoint, main_module
from runmgr.config.settings import Settings
from runmgr.errors import ConfigError
from runmgr.interchange import mirrored
from runmgr.messages import listed, notice, suggestion
from runmgr.store.paths import MANIFEST, RunFolder, all_runs, runs_root, shown, split_reference
from runmgr.tensors import model_folder

if TYPE_CHECKING:
    from torch import nn

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".zip")


def find_source(folder: RunFolder, reference: str) -> Path | Checkpoint:
    """The weights or the checkpoint that `runmgr.warm_start` means for the run in `folder`.

    It takes no `--root`, because a job or a script knows only the run's folder.
    """
    if mirrored.is_mirrored(reference):
        return mirrored.look_up(reference)
    reference = os.path.expanduser(reference)
    if os.path.isfile(reference):
        return Path(reference)
    if os.path.isfile(Path(reference, MANIFEST)):
        return find_checkpoint(reference)
    name, which = split_reference(reference)
    for place in _places(folder):
        # A run's own name may hold an @.
        for run, suffix in [(reference, ""), *([(name, f"@{which}")] if which else [])]:
            found = RunFolder(place / run)
            if found.exists() and found.path != folder.path:
                return find_checkpoint(f"{found.path}{suffix}")
    if os.path.isdir(reference) and not RunFolder(reference).exists():
        if weights := model_folder.weights_in(Path(reference)):
            model_folder.require_all(weights)
            return weights
        raise ConfigError(
            f"runmgr.warm_start: No run or model is in the folder {reference}: it has no "
            f"{model_folder.WEIGHTS} or similar file, only {listed(sorted(os.listdir(reference)))}."
        )
    if Path(reference).suffix in _WEIGHTS_SUFFIXES:
        raise ConfigError(f"runmgr.warm_start: there is no file {reference}.")
    name = name or reference
    others = [each for each, run in all_runs(None).items() if run.path != folder.path]
    raise ConfigError(
        f"runmgr.warm_start: No run {name} was found. It is not beside {folder}, in a folder above "
        f"that or under {runs_root(None)}, and it is not a path.{suggestion(name, others)}"
    )


def _places(folder: RunFolder) -> list[Path]:
    """Where a run's name is looked up, in order. One of the folders above the run is its root."""
    root = Path(os.path.abspath(runs_root(None)))
    group, *above = folder.path.parents
    if group.is_relative_to(root):
        above = [each for each in above if each.is_relative_to(root)]
    return [group, Path(), *above, root]


def warm_start(folder: RunFolder, settings: Settings, modules: Mapping[str, "nn.Module"]) -> None:
    """Load the weights that `runmgr.warm_start` names into the modules."""
    assert settings.warm_start
    with mirrored.source(folder, settings.warm_start) as fetched:
        found = fetched[0] if fetched else find_source(folder, settings.warm_start)
        _load(found, fetched[1] if fetched else shown(Path(found)), settings, modules)


def _load(
    found: Path | Checkpoint, source: str, settings: Settings, modules: Mapping[str, "nn.Module"]
) -> None:
    """A checkpoint fills each module whose name it has. Other sources fill only the main module."""
    # Imported late: `submit` checks the source without torch.
    from runmgr.interchange.weights import read_weights
    from runmgr.tracked.transfer import load_weights

    main = main_module(list(modules))
    weights: Mapping[Any, Any]
    if isinstance(found, Checkpoint):
        shared = [name for name in modules if name in found._modules()]
        weights = {name: found.load(name) for name in shared} or {main: found.load()}
    else:
        weights = {main: read_weights(found)}
    for name, values in weights.items():
        if name is None:
            raise ConfigError(
                f"runmgr.warm_start: {source} could be meant for any of {listed(modules)}. Pass "
                "the module that should get these weights to run.restore under the name `model`."
            )
        report = load_weights(
            modules[name], values, source, settings.ignore_layers, settings.skip_mismatched
        )
        notice(f"warm start of {name} from {source}: {report}")
