"""Keeping credentials out of all that is written.

A credential is replaced by a placeholder such as `<hidden:hf_token>` where it enters runmgr, and
put back only for the user's code. So no name, file or comparison ever sees it.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runmgr.errors import ConfigError

VARIABLE = "RUNMGR_CREDENTIALS"  # For a process that we start: the values of the placeholders.

_TOKEN = re.compile(r"token$")
_OF_A_TOKENIZER = re.compile(
    r"(pad|cls|sep|mask|bos|eos|unk|image|stop|start|end|placeholder|initializer|special)_token$"
)
_SECRETS = "secret|password|passwd|credentials?|authorization"
_SECRET = re.compile(rf"({_SECRETS}|(api|access|secret|private|wandb)_?key)$")
_LAST_WORD = re.compile(rf"(?i)(token|{_SECRETS}|key)[\W_]*$")  # Quick, as it needs no `spelled`.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_VALUE = re.compile(r"((Bearer|Basic) )?[!-~]+")
# What is one under any name: tokens with a well-known prefix, and parts of a URL.
_ANYWHERE = re.compile(
    r"\b(?P<token>hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})"
    r"|://[^/\s:@'\"]*:(?P<password>[^/\s@'\"<{$]+)@"
    r"|(?i:[?&][\w-]*(?:token|signature|sig|secret|password|key|credential)=)(?P<key>[^&\s'\"<{$]{8,})"
)
_BEGINNINGS = "hf_", "sk-", "AKIA", "://", *(f"gh{kind}_" for kind in "pousr")
# A line of source without any of these, in lower case, holds none.
_HINTS = (
    *("token", "secret", "passw", "credential", "authoriz"),
    *map(str.lower, _BEGINNINGS),
    *(f"{end}{gap}key" for end in ("api", "ess", "ate", "ndb") for gap in ("", "_", "-")),
)
_ASSIGNED = re.compile(
    r"""([\w-]+)["'\]]*\s*(?::\s*str\s*)?[:=]\s*(["']?)((?:Bearer )?[^\s"']{8,})\2"""
)
_PLACEHOLDER = re.compile(r"<hidden:([\w.]+)>")
_SHORTEST_IN_TEXT = 8  # A shorter one is too likely to be there by chance.

_known: dict[str, str] = json.loads(os.environ.pop(VARIABLE, "{}"))


def spelled(name: str) -> str:
    return re.sub(r"[^\w.]+", "_", name.lower()).strip("_")


def is_telling(name: str) -> bool:
    """Whether a credential might have this name."""
    return bool(_LAST_WORD.search(name))


def is_credential(name: Any, value: Any, shortest: int = 16) -> bool:
    """Both must look it: a `pad_token` is short, and a checksum has another name."""
    if type(name) is not str or not issubclass(type(value), str) or len(value) < shortest:
        return False
    if _TOKEN.search(words := spelled(name)):
        is_named = len(value) >= 16 and not _OF_A_TOKENIZER.search(words)
    else:
        is_named = bool(_SECRET.search(words))
    is_marked = value[0] + value[-1] in ("<>", "[]") or value.startswith("${")
    return is_named and bool(_VALUE.fullmatch(value)) and not is_marked


def is_certain(value: str) -> bool:
    """Whether more than a name speaks for it: its form, or that the process was given it as one."""
    return scrub(value) != value or bool(_ANYWHERE.search(value))


def is_withheld(name: Any, value: Any) -> bool:
    """Whether checkpoints leave it out. In training, a `token` may be a word of the data."""
    return is_credential(name, value) and (
        is_certain(value) or not (_TOKEN.search(spelled(name)) and _WORD.fullmatch(value))
    )


def _placeholder(name: str, value: str) -> str:
    _known[key := spelled(name)] = value
    return f"<hidden:{key}>"


def _inner_parts(text: str, instead: Any) -> str:
    def replace(found: re.Match[str]) -> str:
        kind = str(found.lastgroup)
        start, end = (at - found.start() for at in found.span(kind))
        return f"{found[0][:start]}{instead(kind, found[kind])}{found[0][end:]}"

    return _ANYWHERE.sub(replace, text)


def hide(name: str, text: str) -> str:
    if is_credential(name, text, shortest=1):
        return _placeholder(name, text)
    return _inner_parts(
        text, lambda kind, part: _placeholder(name if part == text else f"{name}.{kind}", part)
    )


def hide_values(value: Any, name: str = "") -> Any:
    """In hyperparameters, at any depth."""
    if isinstance(value, dict):
        return {key: hide_values(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_values(item, f"{name}.{index}") for index, item in enumerate(value)]
    return hide(name, value) if type(value) is str else value


def hide_arguments(words: Sequence[str]) -> list[str]:
    """In `--name VALUE`, `--name=VALUE`, `name=VALUE`, or a word by itself."""
    found, uses = [], Counter[str]()
    for before, word in zip(["", *words], words, strict=False):
        named = re.match(r"([-+~\w.]+=)(.*)", word, re.DOTALL)
        is_value = before.startswith("-") and "=" not in before and not word.startswith("-")
        start, value = named.groups() if named else ("", word)
        name = start or (before if is_value else "argument")
        hidden = hide(f"{uses[name]}.{name}" if uses[name] else name, value)
        uses[name] += hidden != value
        found.append(start + hidden)
    return found


def is_hidden(value: Any) -> bool:
    """Whether it is nothing but a placeholder."""
    return type(value) is str and bool(_PLACEHOLDER.fullmatch(value))


def reveal(text: str, is_needed: bool = False, as_json: bool = False) -> str:
    """An environment variable of the same name, in capitals, serves too."""

    def value(found: re.Match[str]) -> str:
        variable = found[1].replace(".", "_").upper()
        if known := _known.get(found[1]) or os.environ.get(variable):
            return json.dumps(known)[1:-1] if as_json else known
        if is_needed:
            raise ConfigError(
                f"The run does not store the credential {found[1]}. Set the environment variable "
                f"{variable}, or repeat the command that launched the run."
            )
        return found[0]

    return _PLACEHOLDER.sub(value, text) if "<hidden:" in text else text


def reveal_values(value: Any, is_needed: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: reveal_values(item, is_needed) for key, item in value.items()}
    if isinstance(value, list):
        return [reveal_values(item, is_needed) for item in value]
    return reveal(value, is_needed) if type(value) is str else value


def note_environment() -> None:
    """The code may have loaded a `.env` since the last time."""
    for name, value in list(os.environ.items()):
        if is_credential(name, value) and not value.startswith("/"):
            _known.setdefault(spelled(name), value)
            _known[f"env.{spelled(name)}"] = value  # An argument may have the same name.


def scrub(text: str, shortest: int = _SHORTEST_IN_TEXT) -> str:
    """Any text, without the credentials that this process has met."""
    for name, value in list(_known.items()):
        if len(value) >= shortest and value in text:
            text = text.replace(value, f"<hidden:{name}>")
    return text


def occur_in(data: bytes) -> bool:
    """Whether it holds one of the credentials that this process has met."""
    values = (each for each in list(_known.values()) if len(each) >= _SHORTEST_IN_TEXT)
    return any(each.encode(errors="surrogateescape") in data for each in values)


def by_form(text: str) -> list[str]:
    """The credentials in it that need no name. This is quick for a long text that has none."""
    found = _ANYWHERE.finditer(text) if any(map(text.__contains__, _BEGINNINGS)) else ()
    return [each[str(each.lastgroup)] for each in found]


def may_occur_in(text: str) -> bool:
    return len(text) >= _SHORTEST_IN_TEXT and (scrub(text) != text or bool(by_form(text)))


def masked(text: str, names: Mapping[str, str]) -> str:
    """Without those that this process has met, nor those that `names` has a name for."""
    return _inner_parts(scrub(text), lambda _, e: f"<hidden:{names[e]}>" if e in names else e)


def unmasked(text: str, names: Iterable[tuple[str, str]]) -> str:
    values = {name: value for value, name in names}
    return reveal(_PLACEHOLDER.sub(lambda e: values.get(e[1], e[0]), text), is_needed=True)


def scrub_source(text: str) -> str:
    """Code or a configuration file, without the credentials that are written into it."""

    def replace(found: re.Match[str]) -> str:
        is_literal = found[2] or re.fullmatch(r"[\w+/=-]*\d[\w+/=-]*", found[3])
        return (
            found[0].replace(found[3], "<hidden>")
            if is_literal and is_credential(found[1], found[3], 8)
            else found[0]
        )

    def in_line(line: str) -> str:
        return _ASSIGNED.sub(replace, _inner_parts(line, lambda kind, part: "<hidden>"))

    lower = text.lower()
    if not (hints := [hint for hint in _HINTS if hint in lower]):
        return text
    is_suspect = re.compile("|".join(hints)).search
    lines = zip(text.splitlines(True), lower.splitlines(), strict=True)
    return "".join(in_line(line) if is_suspect(low) else line for line, low in lines)


def for_a_child() -> dict[str, str]:
    return {VARIABLE: json.dumps(_known)} if _known else {}


class Scrubbed:
    """A text stream that keeps them out of what is printed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(scrub(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
