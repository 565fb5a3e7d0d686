"""`key=value` from the command line, and sweeps over them."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from runmgr.config import yaml_io
from runmgr.config.hparams import SETTINGS_KEY, Values, flatten, plain, without_settings
from runmgr.config.scalars import typed
from runmgr.config.settings import Settings
from runmgr.errors import ConfigError
from runmgr.messages import suggestion

MAX_SWEEP = 1000

_SWEEP_TOKEN = re.compile(r"""(?<![^,\[{ ])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)


class Override(NamedTuple):
    key: str
    value: Any
    adds: bool


def parse(text: str) -> Override:
    key, equals, value = text.partition("=")
    key = key.strip()
    if not equals or not all(key.removeprefix("+").split(".")):
        raise ConfigError(f"Expected key=value, such as lr=3e-4 or model.width=64; found {text!r}.")
    return Override(key.removeprefix("+"), value_of(value, text), key.startswith("+"))


def value_of(text: str, override: str) -> Any:
    """The value that `text` spells. Errors quote `override`, the whole argument."""
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if quoted or text.startswith(("[", "{")):
        try:
            return yaml_io.parse(text, override)[0]
        except ConfigError as error:
            advice = "To pass it as text, quote it twice, for the shell and for YAML"
            raise ConfigError(f"{error}\n{advice}: key='\"[text\"'") from None
    # Not parsed as YAML, which would take `#` for a comment and `: ` for a mapping.
    value = typed(text.strip())
    return text if isinstance(value, str) else value


def apply(values: Values, overrides: Sequence[str]) -> Values:
    changed = plain(values)
    for override in map(parse, overrides):
        _set(changed, override)
    return plain(changed)


def _set(values: Values, override: Override) -> None:
    parts = override.key.split(".")
    # `seed` and the settings have defaults, so they exist even where the file leaves them out.
    adds = override.adds or override.key == "seed" or parts[0] == SETTINGS_KEY
    holder: Any = values
    while True:
        name, rest = _child(holder, parts)
        if name is None:
            if not adds or not isinstance(holder, dict):
                raise _unknown(values, override.key, holder)
            name, rest = parts[0], parts[1:]
            holder[name] = None
        if not rest:
            break
        if holder[name] is None and adds:
            holder[name] = {}
        holder, parts = holder[name], rest
    old, new = holder[name], override.value
    is_number = type(old) in (int, float)
    if is_number and isinstance(new, str) and re.fullmatch(r"[-+.\deE]+(,[-+.\deE]+)+", new):
        raise ConfigError(
            f"{override.key} is a number, and {new} is not. Write decimals with a point; "
            f"for several values use --sweep {override.key}={new}"
        )
    holder[name] = new


def _child(holder: Any, parts: list[str]) -> tuple[Any, list[str]]:
    """The key or index that `parts` starts with, and the parts left. Keys may hold dots."""
    if isinstance(holder, dict | list):
        keys = holder if isinstance(holder, dict) else range(len(holder))
        names = {str(name): name for name in keys}
        for count in range(min(len(parts), yaml_io.MAX_DEPTH), 0, -1):
            if (name := ".".join(parts[:count])) in names:
                return names[name], parts[count:]
    return None, parts


def _unknown(values: Values, key: str, holder: Any) -> ConfigError:
    if not isinstance(holder, dict | None):
        parent = yaml_io.dump_inline(holder)
        return ConfigError(f"Unknown key {key}: it leads into {parent}, which has no such part.")
    keys = [*flatten(without_settings(values)), "seed"]
    settings = [name for name in Settings._fields if name != "seed"]
    nested = [known for known in keys if known.endswith(f".{key}")]
    if key.partition(".")[0] in settings and key.partition(".")[0] not in values:
        nested.append(f"{SETTINGS_KEY}.{key}")
    hint = f" Did you mean {' or '.join(nested[:3])}?" if nested else _nearest(key, keys, settings)
    return ConfigError(f"Unknown key {key}.{hint} To add it, write +{key}=VALUE.")


def _nearest(key: str, keys: list[str], settings: list[str]) -> str:
    """A setting is suggested only for a near miss: most unknown keys are the user's own."""
    import difflib

    prefixed = [f"{SETTINGS_KEY}.{name}" for name in settings]
    spellings = dict(zip([*settings, *prefixed], 2 * prefixed, strict=True))
    spellings |= {known: known for known in keys}
    close = difflib.get_close_matches(key, spellings, 1, 0.8)
    return f" Did you mean {spellings[close[0]]}?" if close else suggestion(key, keys)


def combinations(sweeps: Sequence[str]) -> list[list[str]]:
    """`["a=1,2", "b=3"]` gives `[["a=1", "b=3"], ["a=2", "b=3"]]`."""
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, _, text = sweep.partition("=")
        choices = split(text)
        if not all(choices):
            raise ConfigError(f"Expected --sweep key=a,b,c; found {sweep!r}.")
        if key in axes:
            raise ConfigError(f"--sweep names {key} twice; list its values once.")
        axes[key] = [f"{key}={choice}" for choice in choices]
    if (count := math.prod(map(len, axes.values()))) > MAX_SWEEP:
        raise ConfigError(f"This sweep has {count:,} runs; the limit is {MAX_SWEEP:,}. Split it.")
    return [list(combination) for combination in itertools.product(*axes.values())]


def split(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    choices, depth = [""], 0
    for token in _SWEEP_TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            choices.append("")
        else:
            choices[-1] += token
    return [choice.strip() for choice in choices]
