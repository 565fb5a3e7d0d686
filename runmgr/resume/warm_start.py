"""First weights for a run that has no checkpoint yet."""

import os
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from runmgr.checkpoint import find_checkpoint, main_module
from runmgr.config.settings import Settings
from runmgr.errors import ConfigError
from runmgr.messages import listed, notice
from runmgr.state.transfer import load_weights
from runmgr.state.weights import read_weights
from runmgr.store.paths import RunFolder, existing_run, shown


def warm_start(folder: RunFolder, settings: Settings, modules: Mapping[str, nn.Module]) -> None:
    """From a checkpoint, each module that it has by name; else the main module alone."""
    assert settings.warm_start
    source = os.path.expanduser(settings.warm_start)
    main = main_module(list(modules))
    if os.path.isfile(source):
        weights = {main: read_weights(Path(source))}
    elif Path(source).suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors"):
        raise ConfigError(f"runmgr.warm_start: there is no file {source}.")
    else:
        is_sibling = existing_run(source.rpartition("@")[0] or source, folder.path.parent)
        checkpoint = find_checkpoint(source, folder.path.parent if is_sibling else None)
        source = shown(checkpoint.path)
        shared = [name for name in modules if name in checkpoint._modules()]
        weights = {name: checkpoint.load(name) for name in shared} or {main: checkpoint.load()}
    for name, values in weights.items():
        if name is None:
            raise ConfigError(
                f"runmgr.warm_start: {source} could be meant for any of {listed(modules)}. "
                "Track the one that it is for as `model`."
            )
        report = load_weights(
            modules[name], values, source, settings.ignore_layers, settings.skip_mismatched
        )
        notice(f"warm start of {name} from {source}: {report}")
