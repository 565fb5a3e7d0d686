"""A script's own arguments. They stay text: we only name a run by them, and fill in a sweep."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from runmgr import credentials
from runmgr.config import overrides as overriding
from runmgr.config.experiment import safe_label
from runmgr.config.hparams import SETTINGS_KEY
from runmgr.errors import ConfigError

_OPTION = re.compile(r"--?[^\W\d]")  # Not a negative number.
_OVERRIDE = re.compile(r"[+~]*[^\W\d][\w.@/-]*=|~\w")  # An override in Hydra's syntax.
_SETTING = re.compile(rf"{SETTINGS_KEY}\.[\w.-]+=")
# Arguments that do not affect what is trained: a launcher's rank, and Hydra's and our settings.
_NOT_TRAINING = re.compile(rf"--local[-_]rank\b|\+*(hydra[./]|{SETTINGS_KEY}\.)")


def split_settings(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split into settings of the form `runmgr.KEY=VALUE`, and the script's own arguments."""
    return [w for w in words if _SETTING.match(w)], [w for w in words if not _SETTING.match(w)]


def grouped(arguments: Sequence[str]) -> list[list[str]]:
    """Each option with its values, as far as that shows without the script's parser."""
    groups: list[list[str]] = []
    for word in arguments:
        last = groups[-1] if groups else [""]
        is_open = _OPTION.match(last[0]) and "=" not in last[0]
        if is_open and not _OPTION.match(word) and not (len(last) > 1 and _OVERRIDE.match(word)):
            last.append(word)
        else:
            groups.append([word])
    return groups


def essence(arguments: Sequence[str]) -> list[list[str]]:
    """A normal form that ignores the order of options, and `--a=1` against `--a 1`."""
    found = [
        [*group[0].split("=", 1), *group[1:]] if _is_named(group) else group
        for group in grouped(credentials.hide_arguments(arguments))
        if not _NOT_TRAINING.match(group[0])
    ]
    found = [group for group in found if not credentials.is_hidden(group[-1])]
    return sorted(found, key=lambda group: group[0] if len(group) > 1 or _is_named(group) else "")


def _is_named(group: list[str]) -> bool:
    return bool(_OPTION.match(group[0]) or _OVERRIDE.match(group[0]))


def label(arguments: Sequence[str]) -> str:
    """`--lr 3e-4 --amp` gives `_amp_lr=3e-4`."""
    parts = (
        key.lstrip("-+") + ("=" + "+".join(values) if values else "")
        for key, *values in essence(arguments)
    )
    return safe_label("".join(f"_{part}" for part in parts))


def script_name(script: str | os.PathLike[str], arguments: Sequence[str]) -> str:
    return Path(script).stem.lstrip(".") + label(arguments)


def extended(arguments: Sequence[str], more: Sequence[str]) -> list[str]:
    """The arguments with `more` after them, so that it wins.

    Hydra needs all its overrides side by side, so new overrides go right after the old ones.
    """
    groups = grouped(arguments)
    places = [index + 1 for index, group in enumerate(groups) if _OVERRIDE.match(group[0])]
    end = places[-1] if places and all(map(_OVERRIDE.match, more)) else len(groups)
    return [word for group in [*groups[:end], more, *groups[end:]] for word in group]


def without_overrides(arguments: Sequence[str]) -> list[str]:
    return [word for group in grouped(arguments) if not _OVERRIDE.match(group[0]) for word in group]


def swept(words: Sequence[str], sweeps: Sequence[str]) -> list[tuple[list[str], list[str]]]:
    """For each run of the sweep: its `key=value` pairs, and the words with `{key}` filled in."""
    keys = [sweep.partition("=")[0] for sweep in sweeps]
    runs = overriding.combinations(sweeps)
    for key in keys:
        if not any(_placeholder([key]).search(word) for word in split_settings(words)[1]):
            raise ConfigError(
                f"--sweep {key}: none of the script's arguments has {{{key}}} in it. Say where the "
                f"value goes:  -- --{key} {{{key}}}   or, with Hydra:  -- {key}={{{key}}}"
            )
    return [(pairs, _filled(words, pairs)) for pairs in runs]


def _placeholder(keys: Sequence[str]) -> re.Pattern[str]:
    # `${lr}` is Hydra's interpolation, and is left alone.
    return re.compile(rf"(?<!\$)\{{({'|'.join(map(re.escape, keys))})\}}")


def _filled(words: Sequence[str], pairs: Sequence[str]) -> list[str]:
    values = {key: _unquoted(text) for key, _, text in (pair.partition("=") for pair in pairs)}
    pattern = _placeholder(list(values))
    return [pattern.sub(lambda match: values[match[1]], w) if values else w for w in words]


def _unquoted(text: str) -> str:
    """Quotes keep a value with commas in one piece, and are no part of it."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
