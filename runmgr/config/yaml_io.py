"""Reading and writing YAML, without touching PyYAML's shared loaders."""

import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from runmgr.config.scalars import typed
from runmgr.errors import ConfigError

MAX_BYTES = 4_000_000
MAX_DEPTH = 50
MAX_VALUES = 200_000
MAX_EXPANDED_TEXT = 2 * MAX_BYTES

Key = tuple[Any, ...]
Places = dict[Key, str]  # Where each key was written: "file:line".

_STANDARD = "tag:yaml.org,2002:"
_TAG_TYPES = {"int": int, "float": float, "bool": bool, "null": type(None)}
_MERGE = object()
_GLUED_KEY = re.compile(r"[A-Za-z_]\w*[:=](?!//)[^\s:]")
_ODD_SPACE = re.compile(r"^[\s\u200b\ufeff]|[\s\u200b\ufeff]$|:[^\S ]")


class _Loader:
    """Builds plain values from the parser's events, so no tag ever reaches a constructor."""

    def __init__(self, source: bytes | str, name: str) -> None:
        self.places: Places = {}
        self._name = name
        self._parser = yaml.CSafeLoader(source)
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = 0
        self._text = 0

    def document(self) -> Any:
        self._next()
        if isinstance(self._next(), yaml.StreamEndEvent):
            return None
        value = self._value(self._next(), ())
        self._next()
        while not isinstance(self._next(), yaml.StreamEndEvent):
            if self._value(event := self._next(), ()) is not None:
                self._refuse(event, "a second document follows `---`; keep one per file")
            self._next()
        return value

    def _next(self) -> Any:
        return self._parser.get_event()

    def _place(self, event: Any) -> str:
        return f"{self._name}:{event.start_mark.line + 1}"

    def _refuse(self, event: Any, cause: str) -> NoReturn:
        raise ConfigError(f"{self._place(event)}: {cause}.")

    def _count(self, event: Any, values: int, text: int) -> None:
        self._values += values
        self._text += text
        if self._values > MAX_VALUES or self._text > MAX_EXPANDED_TEXT:
            self._refuse(
                event,
                f"with aliases expanded, this is over the limit of {MAX_VALUES:,} values "
                f"or {MAX_EXPANDED_TEXT:,} characters",
            )

    def _value(self, event: Any, key: Key) -> Any:
        if len(key) > MAX_DEPTH:
            self._refuse(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(event, f"*{event.anchor} needs a complete &{event.anchor} above it")
            value, values, text = self._anchors[event.anchor]
            self._count(event, values, text)
            return value
        values, text = self._values, self._text
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, len(event.value))
            value = self._scalar(event)
        else:
            self._count(event, 1, 0)
            if event.tag not in (None, _STANDARD + "map", _STANDARD + "seq"):
                self._refuse_tag(event)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = self._list(key) if is_list else self._mapping(key)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values, self._text - text
        return value

    def _refuse_tag(self, event: Any) -> NoReturn:
        tag = event.tag.replace(_STANDARD, "!!")
        self._refuse(event, f"the tag {tag} is not supported, as tags can run code; write a value")

    def _scalar(self, event: Any) -> Any:
        if event.tag is None:
            if event.style:
                return event.value
            if odd := _ODD_SPACE.search(event.value):
                code = f"U+{ord(odd[0][-1]):04X}"
                self._refuse(event, f"found the invisible character {code}; use plain spaces")
            return typed(event.value)
        kind = event.tag.removeprefix(_STANDARD)
        if kind == "str":
            return event.value
        if kind not in _TAG_TYPES:
            self._refuse_tag(event)
        value = typed(event.value)
        if kind == "float" and type(value) is int:
            return float(str(value))
        if type(value) is not _TAG_TYPES[kind]:
            self._refuse(event, f"{event.value!r} is not a valid !!{kind}")
        return value

    def _list(self, key: Key) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            items.append(self._value(event, (*key, len(items))))
        return items

    def _mapping(self, key: Key) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            name = self._key(event, key)
            if name in own:
                self._refuse(event, f"duplicate key {name}, first set at {self.places[*key, name]}")
            self.places[*key, name] = self._place(event)
            value = self._value(start := self._next(), (*key, name))
            if name is _MERGE:
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        self._refuse(event, "`<<` takes a mapping, or a list of them")
                    merged = other | merged
                continue
            # YAML reads an indented `width:128` as text, although a key was meant.
            below = start.start_mark.line > event.start_mark.line
            is_plain = isinstance(start, yaml.ScalarEvent) and not start.style
            if below and is_plain and _GLUED_KEY.match(start.value):
                self._refuse(
                    start, "write `key: value` with a colon and a space, or quote the text"
                )
            own[name] = value
        return merged | own

    def _key(self, event: Any, key: Key) -> Any:
        name = self._value(event, (*key, None))
        if isinstance(name, dict | list):
            self._refuse(event, "a key must be a word or a number; quote text that starts with {")
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            if name == "<<":
                return _MERGE
            if isinstance(name, bool) and event.value.lower() not in ("true", "false"):
                return event.value
        return name


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either our loader or `yaml.safe_load` would not read back as text."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_odd = not data.isprintable() or _ODD_SPACE.search(data) or _GLUED_KEY.match(data)
        risky = is_odd or typed(data) != data
        return self.represent_scalar(_STANDARD + "str", data, style='"' if risky else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def parse(source: bytes | str, name: str) -> tuple[Any, Places]:
    """The value in `source`, and where its keys are. `name` stands for it in errors."""
    if len(source) > MAX_BYTES:
        raise ConfigError(f"{name} is over the limit of {MAX_BYTES:,} bytes for YAML.")
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    loader = _Loader(data, name)
    try:
        return loader.document(), loader.places
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{name}:{line}: {error.reason}. Save it as UTF-8 text.") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_message(error, data, name)) from None


def _syntax_message(error: yaml.MarkedYAMLError, data: bytes, name: str) -> str:
    # The parser notices an unfinished key or quote only on a later line.
    unfinished = error.context in ("while scanning a simple key", "while scanning a quoted scalar")
    mark = error.context_mark if unfinished else error.problem_mark
    index = mark.line if mark else 0
    line = b"".join(data.splitlines()[index : index + 1]).decode(errors="replace")
    if "nesting" in str(error.problem):
        advice = f"The limit is {MAX_DEPTH} levels."
    elif "\t" in line:
        advice = "Indent with spaces, not tabs."
    elif "\xa0" in line:
        advice = "The line holds a no-break space (U+00A0); use plain spaces."
    else:
        advice = "Check the indentation, the quotes, and that a space follows each colon."
    return f"{name}:{index + 1}: {error.problem}.\n  {line.strip()[:200]}\n{advice}"


def read_mapping(path: Path) -> tuple[dict[Any, Any], Places]:
    try:
        with open(path, "rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    value, places = parse(source, str(path))
    if value is not None and not isinstance(value, dict):
        raise ConfigError(f"{path}:1: expected `key: value` lines, with a space after each colon.")
    return value or {}, places


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def dump_inline(value: Any) -> str:
    """One line, as it would be typed in an override."""
    text = yaml.dump(
        [value],
        Dumper=_Dumper,
        default_flow_style=True,
        sort_keys=False,
        allow_unicode=True,
        width=MAX_BYTES,
    )
    return text.strip()[1:-1]
