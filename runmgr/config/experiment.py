"""Finding an experiment, resolving its YAML, and naming its run."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from runmgr import credentials
from runmgr.config import overrides as overriding
from runmgr.config import yaml_io
from runmgr.config.hparams import SETTINGS_KEY, Values, merge, plain
from runmgr.config.settings import read_settings, with_nested_settings
from runmgr.config.yaml_io import Places
from runmgr.errors import ConfigError
from runmgr.messages import listed, notice, suggestion

FOLDER = Path("experiments")
SUFFIXES = (".yaml", ".yml")
MAX_BASE_FILES = 100
_LONGEST_LABEL = 80
_noticed: set[Path] = set()  # A sweep loads its experiment once for each run.


class Experiment(NamedTuple):
    path: Path
    values: Values
    entry: str  # If it names a file, the path is absolute.


def available() -> dict[str, Path]:
    paths = sorted(path for path in FOLDER.rglob("[!.]*") if path.suffix.lower() in SUFFIXES)
    return {str(path.relative_to(FOLDER).with_suffix("")): path for path in paths}


def is_script(name: str | os.PathLike[str]) -> bool:
    """Whether a command's NAME is a script that has its own command line."""
    return os.fspath(name).endswith(".py") and os.fspath(name) not in available()


def find(name: str | os.PathLike[str]) -> Path:
    for stem in (FOLDER / name, Path(name)):
        for path in (Path(f"{stem}{suffix}") for suffix in ("", *SUFFIXES)):
            if path.suffix.lower() in SUFFIXES and os.path.isfile(path):
                return path
    if names := available():
        advice = suggestion(name, names) or f" There are: {listed(names, 20)}."
    else:
        advice = " Write a first one with: runmgr init"
    raise ConfigError(f"No experiment {name}, in ./{FOLDER} or as the path of a YAML file.{advice}")


def load(path: Path, overrides: Sequence[str] = ()) -> Experiment:
    """Merge the base files, the file itself and the overrides, and check the settings."""
    values: Values = {}
    places: Places = {}
    declared = beside = None
    layers = _layers(path, (), [])
    _note_foreign_includes(path, layers)
    for file, layer, layer_places in layers:
        settings = read_settings(layer, layer_places)
        if settings.entry:
            declared = absolute_entry(settings.entry, file.parent)
        if file.with_suffix(".py").is_file():
            beside = file.with_suffix(".py")
        # An inherited name would send two experiments to one run.
        for key in ("base", "name") if file != path else ("base",):
            (layer.get(SETTINGS_KEY) or {}).pop(key, None)
        values, places = merge(values, layer), places | layer_places
    inherited = read_settings(values, places)
    values = overriding.apply(values, overrides)
    settings = read_settings(values)
    if settings.base:
        raise ConfigError("runmgr.base can be set only in a YAML file.")
    if settings.entry and settings.entry != inherited.entry:
        declared = absolute_entry(settings.entry, Path())
    default = f"{os.path.abspath(beside or path.with_suffix('.py'))}:main"
    return Experiment(path, values, declared or default)


def _layers(
    path: Path, above: tuple[Path, ...], seen: list[Path]
) -> list[tuple[Path, Values, Places]]:
    if path.resolve() in above:
        raise ConfigError(f"{path} is its own base: these files name each other: {listed(above)}.")
    seen.append(path)
    if len(seen) > MAX_BASE_FILES:
        raise ConfigError(f"{seen[0]} has more than the limit of {MAX_BASE_FILES} base files.")
    values, places = yaml_io.read_mapping(path)
    values = with_nested_settings(plain(values))
    layers = []
    for base in read_settings(values, places).base:
        candidates = [path.parent / f"{base}{suffix}" for suffix in ("", *SUFFIXES)]
        found = next(filter(os.path.isfile, candidates), None)
        if found is None:
            place = places.get((SETTINGS_KEY, "base"), path)
            raise ConfigError(f"{place}: the base {candidates[0]} does not exist.")
        layers += _layers(found, (*above, path.resolve()), seen)
    return [*layers, (path, values, places)]


def _note_foreign_includes(path: Path, layers: list[tuple[Path, Values, Places]]) -> None:
    """Other tools merge the files that these keys name. Here, their values would be missing."""
    found = [
        (key, places.get((key,), file))
        for file, values, places in layers
        for key, value in values.items()
        # A mapping called `defaults` is the user's own, often an anchor. Hydra's is a list.
        if value and (key in ("_BASE_", "_base_") or (key == "defaults" and _names_files(value)))
        if not read_settings(values).base
    ]
    if not found or path.resolve() in _noticed or os.environ.get("RANK", "0") != "0":
        return
    _noticed.add(path.resolve())
    key, place = found[0]
    lines = [
        f"{place}: `{key}` is kept as a plain value. The files that it names are not read.",
        "  To build on other YAML files, list them:  runmgr.base: [FILE.yaml]",
    ]
    if key == "defaults":
        lines.append("  To let Hydra compose them, launch its script:  runmgr launch SCRIPT.py")
    notice("\n".join(lines))


def _names_files(value: object) -> bool:
    is_list = isinstance(value, list) and all(isinstance(item, str | dict) for item in value)
    return is_list and value != ["_self_"]


def entry_file(entry: str) -> Path | None:
    """The file of `file.py:name`; None for `package.module:name`."""
    target = entry.rpartition(":")[0]
    return Path(target) if target.endswith(".py") else None


def script_entry(target: str | Path) -> str:
    """The entry of a file or a module that is run as a program, and opens its run itself."""
    return f"{target}:__main__"


def is_script_entry(entry: str | None) -> bool:
    return (entry or "").endswith(script_entry(""))


def with_entry_file(entry: str, file: str | Path) -> str:
    return f"{file}:{entry.rpartition(':')[2]}"


def absolute_entry(entry: str, folder: Path) -> str:
    file = entry_file(entry)
    return with_entry_file(entry, os.path.abspath(folder / file)) if file else entry


def run_name(
    experiment: Experiment, overrides: Sequence[str], sweep: Sequence[str], name: str | None
) -> str:
    """The same command gives the same name, however its overrides are ordered or spelled."""
    settings = read_settings(experiment.values)
    if (given := settings.name if name is None else name) is not None:
        return given + _label(sweep, skip_seed=False)
    label = _label([*overrides, *sweep], skip_seed=True)
    return f"{experiment.path.stem}{label}_seed{settings.seed}"


def _label(overrides: Sequence[str], skip_seed: bool) -> str:
    values = {
        key: yaml_io.dump_inline(value)
        for key, value, _ in map(overriding.parse, credentials.hide_arguments(overrides))
        if key.split(".")[0] != SETTINGS_KEY
        and not (skip_seed and key == "seed")
        and not credentials.is_hidden(value)
    }
    return safe_label("".join(f"_{key}={values[key]}" for key in sorted(values)))


def safe_label(label: str) -> str:
    """Text that can be part of a folder's name. A long or unsafe label ends in a hash."""
    safe = re.sub(r"[^A-Za-z0-9_.=+-]+", "-", label)
    if safe == label and len(label) <= _LONGEST_LABEL:
        return label
    digest = xxhash.xxh3_64_hexdigest(label.encode(errors="surrogatepass"))[:10]
    return f"{safe[: _LONGEST_LABEL - 11].rstrip('-')}_{digest}"
