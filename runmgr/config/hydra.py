"""What a script's Hydra means for its run. Hydra is imported only where the script uses it."""

import copy
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from runmgr import credentials, patching

_RESOLVER = re.compile(r"\$\{\s*[\w.-]+\s*:")


class HydraJob(NamedTuple):
    """The job that Hydra is running in this process."""

    directory: str  # Where the script was started. Hydra may have changed folder since.
    overrides: list[str]
    is_one_of_many: bool  # Whether it is part of a `--multirun`.
    dated_output: Path | None  # Its output folder, if that has the time in its name.


def current_job() -> HydraJob | None:
    module = sys.modules.get("hydra.core.hydra_config")
    if not (module and module.HydraConfig.initialized()):
        return None
    from omegaconf import OmegaConf

    config = module.HydraConfig.get()
    is_one_of_many = not OmegaConf.is_missing(config.job, "num")
    output = OmegaConf.to_container(config.sweep if is_one_of_many else config.run)
    folder = OmegaConf.select(config, "runtime.output_dir", default=None)
    dated = Path(folder) if folder and "${now:" in str(output) else None
    return HydraJob(config.runtime.cwd, list(config.overrides.task), is_one_of_many, dated)


def default_output_to(folder: Path) -> None:
    """Make Hydra write to `folder`, as jobs that start together would share `outputs/DATE/TIME`.

    A `hydra.run.dir` in the user's configuration or arguments still wins.
    """
    from hydra.conf import HydraConf
    from hydra.core.config_store import ConfigStore

    if "${" in str(folder):  # Hydra would resolve it in the end, however it is escaped.
        return
    store, config = ConfigStore.instance(), HydraConf()
    node = {"run": {"dir": str(folder)}}
    store.store(group="hydra/runmgr", name="output", node=node, package="hydra")
    config.defaults.insert(config.defaults.index({"output": "default"}) + 1, {"runmgr": "output"})
    store.store(group="hydra", name="config", node=config, provider="hydra")


def saving_no_credentials() -> Any:
    """A block in which Hydra's copies of the configuration, now inside the run, hold none."""
    from hydra.core import utils
    from omegaconf import OmegaConf

    def save(original: Any, config: Any, filename: str, folder: Path) -> None:
        credentials.hide_values(OmegaConf.to_container(config))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / filename).write_text(credentials.scrub(OmegaConf.to_yaml(config)), "utf-8")

    return patching.wrapped(utils, "_save_config", save)


def is_config(value: Any) -> bool:
    module = sys.modules.get("omegaconf")
    return bool(module and module.OmegaConf.is_config(value))


def values_of(config: Any, resolved_in_full: str) -> Any:
    """A DictConfig or ListConfig as dicts and lists, with its references resolved.

    Text from a resolver stays as it is written, except under the key `resolved_in_full`: `${now:}`
    and `${hydra:}` differ at each start, and `${oc.env:}` may be a secret.
    """
    from omegaconf import OmegaConf

    config = copy.deepcopy(config)
    for holder, key, text in list(_interpolations(config, resolved_in_full)):
        if _RESOLVER.search(text) and isinstance(_read(holder, key, text), str | Path):
            OmegaConf.set_readonly(holder, False)
            holder[key] = _escaped(text)
    return _container(config)


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _written(config: Any) -> Any:
    from omegaconf import OmegaConf

    written = OmegaConf.to_container(config)
    return written.items() if isinstance(written, dict) else enumerate(written)  # type: ignore[arg-type]


def _interpolations(config: Any, skipped: str | None = None) -> Any:
    for key, written in _written(config):
        if isinstance(written, dict | list) and key != skipped:
            yield from _interpolations(config[key])
        elif isinstance(written, str) and "${" in written:
            yield config, key, written


def _read(config: Any, key: Any, written: Any) -> Any:
    """The value, or its text if it is missing (`???`) or unresolvable, as it may be unused."""
    from omegaconf.errors import OmegaConfBaseException

    try:
        return config[key]
    except OmegaConfBaseException:
        return written


def _container(config: Any) -> Any:
    from omegaconf import OmegaConf

    values = {key: _read(config, key, written) for key, written in _written(config)}
    values = {key: _container(each) if is_config(each) else each for key, each in values.items()}
    return list(values.values()) if OmegaConf.is_list(config) else values
