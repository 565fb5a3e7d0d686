"""The keys that are ours: `seed`, and those under `runmgr`."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from runmgr.config import urls, yaml_io
from runmgr.config.direction import direction
from runmgr.config.hparams import SETTINGS_KEY, Values, dotted, merge
from runmgr.config.yaml_io import Key, Places
from runmgr.errors import ConfigError
from runmgr.messages import suggestion

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
# What makes a job come back depends on these, so the batch script sets them itself.
_OWN_SBATCH_OPTIONS = "array chdir error no-requeue open-mode output requeue wait wrap"


class Interval(NamedTuple):
    steps: int = 0
    seconds: float = 0.0


class SlurmSettings(NamedTuple):
    options: tuple[tuple[str, str | None], ...] = ()
    setup: tuple[str, ...] = ()
    signal: str = "USR1"
    lead_time: int = 120
    max_stalls: int = 5


class Settings(NamedTuple):
    seed: int = 0
    entry: str | None = None
    name: str | None = None
    base: tuple[str, ...] = ()
    save_every: Interval | None = None  # None for `auto`.
    background_save: bool = True
    share_frozen: bool = False
    keep_last: int | None = 3  # None keeps all.
    keep_best: int = 1
    keep_every: Interval | None = None
    best_metric: str | None = None
    best_mode: str = "min"
    warm_start: str | None = None
    ignore_layers: tuple[str, ...] = ()
    skip_mismatched: bool = False
    untracked: tuple[str, ...] = ()
    on_inexact: str = "stop"
    on_nan: str = "warn"
    trackers: tuple[str, ...] = ()
    mirror: str | None = None
    hang_timeout: float | None = None  # In seconds.
    retries: int = 0
    slurm: SlurmSettings = SlurmSettings()


# Each reader returns the setting, or raises a ValueError that says what it expected.


def _whole(value: Any, least: int, expected: str = "") -> int:
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int or not least <= value < 2**64:
        raise ValueError(expected or f"a whole number, {least} or more")
    return value


def _text(value: Any) -> str:
    if type(value) not in (str, int) or value == "" or "\0" in str(value):
        raise ValueError("text")
    return str(value)


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list) else [value]))


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _choice(value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(" or ".join(choices))
    return str(value)


def _interval(value: Any, unit: str = "steps") -> Interval:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd])", str(value))
    if match and float(match[1]) > 0:
        return Interval(seconds=float(match[1]) * _SECONDS[match[2]])
    return Interval(steps=_whole(value, 1, f"a number of {unit}, or a time such as 30s, 10m or 2h"))


def _entry(value: Any) -> str:
    if not re.fullmatch(r"[^\0]+:\w+", str(value)):
        raise ValueError("file.py:name or package.module:name")
    return str(value)


def _seconds(value: Any) -> float:
    interval = _interval(value, "seconds")
    return interval.steps or interval.seconds


_READERS: dict[str, Callable[[Any], Any]] = {
    "entry": _entry,
    "name": _text,
    "base": _texts,
    "save_every": lambda value: None if value == "auto" else _interval(value),
    "background_save": _flag,
    "share_frozen": _flag,
    "keep_last": lambda value: None if value == "all" else _whole(value, 1, "1 or more, or all"),
    "keep_best": lambda value: _whole(value, 0),
    "keep_every": _interval,
    "best_metric": _text,
    "best_mode": lambda value: _choice(value, "min", "max"),
    "warm_start": lambda value: urls.without_credentials(_text(value)),
    "ignore_layers": _texts,
    "skip_mismatched": _flag,
    "untracked": _texts,
    "on_inexact": lambda value: _choice(value, "warn", "stop"),
    "on_nan": lambda value: _choice(value, "warn", "stop"),
    "trackers": lambda value: tuple(_choice(each, "wandb", "mlflow") for each in _texts(value)),
    "mirror": lambda value: "off" if value is False else urls.without_credentials(_text(value)),
    "hang_timeout": _seconds,
    "retries": lambda value: _whole(value, 0),
}
_SLURM_READERS: dict[str, Callable[[Any], Any]] = {
    "setup": _texts,
    "signal": lambda value: _choice(str(value).removeprefix("SIG"), "USR1", "USR2", "TERM"),
    "lead_time": lambda value: round(_seconds(value)),
    "max_stalls": lambda value: _whole(value, 1),
}


def _mapping(value: Any) -> Values:
    if not isinstance(value, dict | None):
        raise ValueError("a mapping")
    return {name: item for name, item in (value or {}).items() if item is not None}


def _sbatch_value(value: Any) -> str | None:
    if value is True:
        return None
    return ",".join(_texts(str(value) if isinstance(value, float) else value))


def with_nested_settings(values: Values) -> Values:
    """Messages name a setting as `runmgr.untracked`, and so it may be written like that too."""
    flat = [key for key in values if str(key).startswith(f"{SETTINGS_KEY}.")]
    if not isinstance(values.get(SETTINGS_KEY), dict | None):  # Reading it says so.
        return values
    nested = {key: value for key, value in values.items() if key not in flat}
    for key in flat:
        value = values[key]
        for name in reversed(key.split(".", 2)):
            value = {name: value}
        nested = merge(nested, value)
    return nested


def read_settings(values: Values, places: Places | None = None) -> Settings:
    def refusal(key: Key, cause: str) -> ConfigError:
        place = (places or {}).get(key)
        return ConfigError(f"{place}: {cause}" if place else cause)

    def read(reader: Callable[[Any], Any], value: Any, *key: Any) -> Any:
        try:
            return reader(value)
        except ValueError as expected:
            found = yaml_io.dump_inline(value)
            raise refusal(key, f"{dotted(key)} must be {expected}; found {found}.") from None

    def read_slurm(block: Any, *key: Any) -> SlurmSettings:
        own, options = {}, {}
        for name, value in read(_mapping, block, *key).items():
            option = str(name).replace("_", "-")
            if (field := option.replace("-", "_")) in _SLURM_READERS:
                own[field] = read(_SLURM_READERS[field], value, *key, name)
            elif option in _OWN_SBATCH_OPTIONS.split():
                raise refusal((*key, name), f"runmgr sets the sbatch option {option} itself.")
            elif not re.fullmatch("[a-z][a-z0-9-]+", option):
                raise refusal((*key, name), f"{name!r} is not the long name of an sbatch option.")
            elif value is not False:
                options[option] = read(_sbatch_value, value, *key, name)
        return SlurmSettings(tuple(options.items()), **own)

    found: dict[str, Any] = {}
    if values.get("seed") is not None:
        found["seed"] = read(
            lambda seed: _whole(seed, -(2**63), "an integer"), values["seed"], "seed"
        )
    for name, value in read(_mapping, values.get(SETTINGS_KEY), SETTINGS_KEY).items():
        key = (SETTINGS_KEY, name)
        if name == "slurm":
            found[name] = read_slurm(value, *key)
        elif name in _READERS:
            found[name] = read(_READERS[name], value, *key)
        else:
            hint = suggestion(name, [*_READERS, "slurm"])
            raise refusal(key, f"{dotted(key)} is not a setting.{hint}")
    if mode := direction(found.get("best_metric", "")):
        found.setdefault("best_mode", mode)
    return Settings(**found)


def require_best_mode(values: Values) -> None:
    """A wrong guess would keep the worst checkpoint and delete the best."""
    settings = values.get(SETTINGS_KEY) or {}
    metric = read_settings(values).best_metric
    if metric and not (settings.get("best_mode") or direction(metric)):
        raise ConfigError(
            f"runmgr.best_metric is {metric}, whose name does not say whether less or more is "
            "better. Set runmgr.best_mode to min or max."
        )
