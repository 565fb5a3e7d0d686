"""Hyperparameters: made plain, compared, merged, and shown read-only."""

import dataclasses
import enum
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from runmgr import credentials
from runmgr.config import hydra, yaml_io
from runmgr.config.yaml_io import Key
from runmgr.errors import ConfigError
from runmgr.messages import suggestion

Values = dict[Any, Any]
SETTINGS_KEY = "runmgr"
ABSENT: Any = object()


class Hparams(Mapping[Any, Any]):
    """A read-only mapping whose keys are attributes too."""

    __slots__ = ("_values",)
    _values: Values

    def __init__(self, values: Values) -> None:
        object.__setattr__(self, "_values", values)

    def __getitem__(self, key: Any) -> Any:
        return _view(self._values[key])

    def __getattr__(self, name: str) -> Any:
        if name in self._values:
            return self[name]
        raise AttributeError(f"There is no hyperparameter {name}.{suggestion(name, self._values)}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Hyperparameters are read-only; override with {name}=VALUE.")

    @property
    def to_dict(self) -> Any:
        """`to_dict()` gives a copy as plain dicts and lists, without the settings.

        It is a property so that a hyperparameter of the same name stays reachable.
        """
        if "to_dict" in self._values:
            return self["to_dict"]
        return lambda: plain(without_settings(self._values))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hparams, (self._values,)

    def __repr__(self) -> str:
        return f"Hparams({self._values!r})"


def _view(value: Any) -> Any:
    if isinstance(value, dict):
        return Hparams(value)
    return [_view(item) for item in value] if isinstance(value, list) else value


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def plain(value: Any, key: Key = ()) -> Any:
    """A deep copy made only of what YAML can hold."""
    if len(key) > yaml_io.MAX_DEPTH:
        raise ConfigError(
            f"{key[0]} is nested deeper than the limit of {yaml_io.MAX_DEPTH} levels."
        )
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return plain(value.value, key)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    is_torchs_name = type(value).__module__ == "torch" and type(value).__name__ in (
        "device",
        "dtype",
    )
    if isinstance(value, str) or is_torchs_name:
        return str(value)
    if isinstance(value, io.IOBase) and hasattr(value, "name"):  # From argparse.FileType.
        return plain(value.name, key)
    # Such as a subcommand's function, or `--activation` mapped to a class. A lambda has no name.
    if isinstance(value, type | FunctionType) and "<" not in value.__qualname__:
        return value.__qualname__
    if isinstance(value, set | frozenset):
        return sorted((plain(item, key) for item in value), key=repr)
    if hydra.is_config(value):
        value = hydra.values_of(value, SETTINGS_KEY)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace) or type(value).__name__ == "Namespace":
        value = vars(value)
    if isinstance(value, Mapping) and not any(isinstance(name, tuple) for name in value):
        return {plain(name, key): plain(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [plain(item, (*key, index)) for index, item in enumerate(value)]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return plain(value.tolist(), key)
    raise ConfigError(
        f"The hyperparameter {dotted(key)} is a {type(value).__name__}, which YAML cannot hold. "
        "Use numbers, text, booleans, None, lists and mappings."
    )


def merge(under: Values, over: Values) -> Values:
    merged = dict(under)
    for name, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = merge(merged[name], value) if both else value
    return merged


def flatten(values: Mapping[Any, Any], prefix: Key = ()) -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, (*prefix, name)))
        else:
            flat[dotted((*prefix, name))] = value
    return flat


def without_settings(values: Values) -> Values:
    return {name: value for name, value in values.items() if name != SETTINGS_KEY}


def same(a: Any, b: Any) -> bool:
    """Equality under which NaN is itself, and true is not 1."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    return (a == b and isinstance(a, bool) == isinstance(b, bool)) or (a != a and b != b)


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {_shown(self.old)} -> {_shown(self.new)}"

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not ABSENT}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Change":
        return cls(fields["key"], fields.get("old", ABSENT), fields.get("new", ABSENT))


def _shown(value: Any) -> str:
    return "(not set)" if value is ABSENT else yaml_io.dump_inline(value)


def diff(old: Values, new: Values) -> list[Change]:
    """How the user's own keys differ. Settings under `runmgr` change freely, and do not count."""
    before, after = flatten(without_settings(old)), flatten(without_settings(new))
    changes = (
        Change(key, before.get(key, ABSENT), after.get(key, ABSENT)) for key in before | after
    )
    return [change for change in changes if not _is_no_change(change)]


def _is_no_change(change: Change) -> bool:
    """A credential is no part of what a run is."""
    return same(change.old, change.new) or any(map(credentials.is_hidden, change[1:]))
