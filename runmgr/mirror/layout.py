"""What a mirror stores. Whatever is read from one is checked here, its names above all."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from runmgr.errors import DamagedCheckpointError
from runmgr.store import catalog, own_files
from runmgr.store.manifest import newer_format

FORMAT = 1
HEAD = "mirror.json"
PIECES = "pieces"
PIECE_BYTES = 8 << 20
KEY = re.compile("[0-9a-f]{32}")

TEXTS = ("hparams.yaml", "run.json")  # In the order in which a folder gets them.
LOGS = re.compile(
    r"metrics\.jsonl|tensorboard/events\.out\.tfevents\.[0-9]{10}\.runmgr"
    r"|logs/(output|rank[0-9]{1,9})\.log|logs/(code|progress)\.jsonl"
)
_WRONG = ValueError, TypeError, KeyError, AttributeError, RecursionError


class Piece(NamedTuple):
    """Some bytes in the mirror.

    The key is random, and not their hash. Training is repeatable, so a writer and its successor
    may send the same bytes. With equal keys, a late delete by the first would hit both.
    """

    key: str
    size: int
    xxh3: str


class Index(NamedTuple):
    """A checkpoint in the mirror: the text of its manifest, and the pieces of each file."""

    manifest: str
    files: dict[str, list[Piece]]

    def pieces(self) -> Iterator[Piece]:
        return (piece for pieces in self.files.values() for piece in pieces)


class OwnFile(NamedTuple):
    """A file that the user's code has put into the run's folder."""

    modified: int  # In nanoseconds.
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


class Head(NamedTuple):
    """A run in the mirror at one moment, and the one writer that may change it."""

    name: str = ""
    owner: str = ""
    time: float = 0.0  # When the owner last showed that it lives.
    texts: dict[str, str] = {}  # noqa: RUF012
    logs: dict[str, list[Piece]] = {}  # noqa: RUF012
    checkpoints: dict[str, Piece] = {}  # noqa: RUF012  The index of each, by its name.
    unsent: list[int] = []  # noqa: RUF012  The steps of checkpoints that were still to be sent.
    annotations: list[Piece] = []  # noqa: RUF012  Each holds whole lines.
    own: list[Piece] = []  # noqa: RUF012  At most one: the index of the user's own files.

    def content(self) -> tuple[Any, ...]:
        return self.texts, self.logs, self.checkpoints, self.own


def hash_of(data: bytes | memoryview) -> str:
    hasher = xxhash.xxh3_128()
    hasher.update(data)  # Unlike the function for one call, this lets go of the GIL.
    return hasher.hexdigest()


def new_key() -> str:
    return os.urandom(16).hex()


def encode_head(head: Head) -> bytes:
    # An ETag may be a hash of the content, and two heads must never have the same.
    fields = {"nonce": new_key()} | head._asdict()
    seal = hash_of(json.dumps(fields).encode())
    return json.dumps({"format": FORMAT, "xxh3": seal} | fields).encode()


def decode_head(data: bytes, where: str) -> Head:
    try:
        fields = json.loads(data)
        if (found := fields.pop("format")) > FORMAT:
            raise newer_format(Path(HEAD), found, FORMAT)
        seal = fields.pop("xxh3")
        _require(seal == hash_of(json.dumps(fields).encode()))
        fields = {"annotations": [], "own": []} | fields
        head = Head(**{name: fields[name] for name in Head._fields})
        _require(isinstance(head.name, str) and isinstance(head.time, int | float))
        _require(all(name in TEXTS and type(text) is str for name, text in head.texts.items()))
        _require(all(map(LOGS.fullmatch, head.logs)))
        _require(all(map(catalog.is_name, head.checkpoints)))
        return head._replace(
            logs={name: list(map(_piece, each)) for name, each in head.logs.items()},
            checkpoints={name: _piece(each) for name, each in head.checkpoints.items()},
            annotations=list(map(_piece, head.annotations)),
            own=list(map(_piece, head.own)),
        )
    except _WRONG:
        raise DamagedCheckpointError(
            f"The mirror {where} is damaged: its {HEAD} cannot be understood."
        ) from None


def encode_index(index: Index) -> bytes:
    return json.dumps(index._asdict()).encode()


def decode_index(data: bytes) -> Index | None:
    """The file names are not checked here. Only those that the manifest lists too are ever used."""
    try:
        fields = json.loads(data)
        _require(fields["manifest"].isascii())
        files = {name: list(map(_piece, each)) for name, each in fields["files"].items()}
        return Index(fields["manifest"], files)
    except _WRONG:
        return None


def decode_own_files(data: bytes) -> dict[str, OwnFile] | None:
    try:
        found = json.loads(data).items()
        _require(all(own_files.is_name(name) for name, _ in found))
        return {name: OwnFile(int(at), list(map(_piece, each))) for name, (at, each) in found}
    except _WRONG:
        return None


def _piece(fields: Any) -> Piece:
    piece = Piece(*fields)
    _require(bool(KEY.fullmatch(piece.key) and KEY.fullmatch(piece.xxh3)))
    _require(type(piece.size) is int)
    return piece


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
