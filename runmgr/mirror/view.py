"""Reading a mirror. Its small files go into a scratch folder, which then reads like any run."""

import shlex
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from runmgr.errors import CheckpointError, ConfigError, RunError
from runmgr.messages import failing_to, warn
from runmgr.mirror import layout, shared
from runmgr.mirror.address import Address
from runmgr.mirror.layout import Head, Index, Piece
from runmgr.mirror.stores import RefusedError, Store, StoreError, Version, in_parallel
from runmgr.store import catalog, commit, files
from runmgr.store.catalog import Entry
from runmgr.store.paths import MANIFEST, RunFolder, shown
from runmgr.store.record import read_record

PATIENCE = 20.0  # Seconds for which a store may fail, and achieve nothing, before we give up.
HEARTBEAT = 60.0

T = TypeVar("T")


class MovedOnError(StoreError):
    """A writer has changed the mirror since its head was read."""


class Remote:
    """One run's place in a mirror, and when it last did anything for us."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.store: Store = address.open()
        self.last_progress = time.monotonic()

    def __str__(self) -> str:
        return str(self.address)

    def note_progress(self) -> None:
        self.last_progress = time.monotonic()

    def read_head(self) -> tuple[Head, Version | None]:
        found = self.store.head()
        return (layout.decode_head(found[0], str(self)), found[1]) if found else (Head(), None)

    def get(self, piece: Piece) -> bytes | memoryview | None:
        """None unless it is there, and sound."""
        data = self.store.get(piece.key)
        return data if data is not None and layout.hash_of(data) == piece.xxh3 else None

    def patiently(self, work: Callable[[], T], patience: float | None = None) -> T:
        """Try until the store has failed for a while."""
        patience, pause = PATIENCE if patience is None else patience, 0.05
        self.note_progress()
        overtaken = 0
        while True:
            try:
                return work()
            except StoreError as error:
                overtaken += isinstance(error, MovedOnError)
                is_late = time.monotonic() + pause - self.last_progress > patience
                if is_late or overtaken > 30 or isinstance(error, RefusedError):
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 2.0)

    @contextmanager
    def reading(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            raise RunError(f"Cannot read the mirror {self}: {error}. {advice}".rstrip()) from None


class MirrorView(RunFolder):
    """A mirrored run as one head has it: all but the weights and the logs, which it can fetch."""

    def __init__(self, path: Path, remote: Remote, head: Head) -> None:
        super().__init__(path, head.name)
        self.remote = remote
        self.head = head
        self.indexes: dict[str, Index] = {}
        self.damage: dict[str, str] = {}  # What is wrong with checkpoints, by their names.
        self.unsound: set[str] = set()  # The keys of pieces that were found damaged.
        self.has_damaged_annotations = False
        self.checkpoints.mkdir(parents=True)
        for name, text in head.texts.items():
            (self.path / name).write_bytes(text.encode(errors="surrogateescape"))
        for name, data in zip(
            head.checkpoints, in_parallel(remote.get, head.checkpoints.values()), strict=True
        ):
            if index := data and layout.decode_index(bytes(data)):
                self.indexes[name] = index
                (self.checkpoints / name).mkdir()
                (self.checkpoints / name / MANIFEST).write_text(index.manifest)
        self._fetch_annotations()
        try:
            self.known = read_record(self)
            found = catalog.scan(self, self.known.id)
            self._entries, self.annotated = found.entries, found.annotations
        except RunError as error:
            raise type(error)(self.in_own_words(error)) from None
        for name in head.checkpoints.keys() - {entry.path.name for entry in self._entries}:
            self._condemn(name, "its manifest is missing or wrong")

    def _fetch_annotations(self) -> None:
        pieces = self.head.annotations
        self.annotations.mkdir()
        for piece, data in zip(pieces, in_parallel(self.remote.get, pieces), strict=True):
            if data is not None:
                (self.annotations / f"{piece.key[:16]}.jsonl").write_bytes(data)
            elif self.remote.read_head()[0].annotations != pieces:
                raise MovedOnError("it changes faster than it can be read")
            else:
                self.has_damaged_annotations = True

    def __str__(self) -> str:
        return str(self.remote)

    def argument(self) -> str:
        return shlex.quote(self.name)

    def in_own_words(self, error: Exception) -> str:
        """The message of an error, with the mirror in place of the scratch folder."""
        return str(error).replace(shown(self.path), str(self))

    @property
    def entries(self) -> list[Entry]:
        """Oldest first, without those that have been found damaged."""
        return [entry for entry in self._entries if entry.path.name not in self.damage]

    @property
    def is_live(self) -> bool:
        """For showing only: it trusts clocks to agree."""
        is_open = bool(self.known.attempts) and not self.known.attempts[-1].ending
        return is_open and time.time() - self.head.time < 3 * HEARTBEAT

    def _require_unchanged(self) -> None:
        """If the head has changed, a missing piece may have been pruned, and is not damage."""
        if self.remote.read_head()[0].content() != self.head.content():
            raise MovedOnError("it changes faster than it can be read")

    def _condemn(self, name: str, cause: str) -> None:
        self._require_unchanged()
        self.damage[name] = f"{name} is damaged in the mirror {self}: {cause}."
        files.discard(self.checkpoints / name)

    def _sound_start(self, pieces: list[Piece]) -> Iterator[bytes | memoryview]:
        """The content of the pieces, up to the first that is damaged."""
        for piece, data in zip(pieces, in_parallel(self.remote.get, pieces), strict=True):
            if data is None:
                self._require_unchanged()
                self.unsound.add(piece.key)
                return
            if piece.size > 1 << 20:
                self.remote.note_progress()
            yield data

    def fetch_checkpoint(self, entry: Entry, target: Path, present: Collection[str] = ()) -> bool:
        """Fill a folder that has only the files `present`. Returns whether all arrived sound."""
        index, manifest, damaged = self.indexes[entry.path.name], entry.manifest, []

        def give_up(name: str) -> bool:
            self._condemn(entry.path.name, f"{name} does not match its hash")
            files.discard(target)
            return False

        for name in (name for name in manifest.files if name not in present):
            content = self._sound_start(index.files.get(name, []))
            if commit.stage(target, [(name, content)])[name] != manifest.files[name]:
                damaged.append(name)
                if not shared.can_be_rebuilt(manifest, damaged):
                    return give_up(name)
        for name in damaged:
            if not shared.rebuild(target, manifest, name):
                return give_up(name)
            warn(f"{name} is damaged in the mirror {self}. It was rebuilt, so nothing is lost.")
        files.write_file(target / MANIFEST, [index.manifest.encode()])
        files.sync(target)
        self.remote.note_progress()
        return True

    def own_files(self) -> dict[str, layout.OwnFile]:
        """Those that the user's code has put into the run's folder."""
        for data in self._sound_start(self.head.own):
            if (found := layout.decode_own_files(bytes(data))) is not None:
                return found
        if self.head.own:
            warn(f"The list of your own files in the mirror {self} is damaged.")
        return {}

    def fetch_log(self, name: str, target: Path) -> bool:
        return self.fetch_pieces(self.head.logs[name], target)

    def fetch_pieces(self, pieces: list[Piece], target: Path) -> bool:
        """Returns whether the file is whole. If not, it has what comes before the damage."""
        written = files.write_file(target, self._sound_start(pieces))
        return written.size == sum(piece.size for piece in pieces)

    def fetch_last_rows(self) -> None:
        tail: list[Piece] = []
        for piece in reversed(self.head.logs.get(self.metrics.name, [])):
            if sum(each.size for each in tail) < 1 << 14:
                tail.insert(0, piece)
        files.write_file(self.metrics, self._sound_start(tail))


@contextmanager
def viewing(remote: Remote, head: Head) -> Iterator[MirrorView]:
    with tempfile.TemporaryDirectory(prefix="runmgr-mirror-") as scratch:
        yield MirrorView(Path(scratch), remote, head)


def head_of_run(remote: Remote) -> Head:
    head = remote.read_head()[0]
    if not head.texts:
        raise ConfigError(
            f"There is no mirrored run at {remote}. `runmgr ls` on a mirror's URL lists its runs."
        )
    return head


def look_at(address: Address, read: Callable[[MirrorView], T]) -> T:
    """What `read` makes of a run. It starts again if a writer gets in its way."""
    remote = Remote(address)

    def once() -> T:
        with failing_to(f"read {remote}"), viewing(remote, head_of_run(remote)) as view:
            return read(view)

    with remote.reading():
        return remote.patiently(once, PATIENCE / 4)


def all_runs(top: Address) -> dict[str, Address]:
    """The runs at or under an address, by name."""

    def address_of(name: str) -> Address:
        return top.child(name) if name else top

    def explore(name: str) -> tuple[bool, list[str]]:
        remote = Remote(address_of(name))
        with remote.reading():
            try:
                is_run = bool(remote.patiently(remote.read_head, PATIENCE / 4)[0].texts)
            except CheckpointError:  # It is listed as unreadable.
                is_run = True
            inside = remote.patiently(remote.store.children, PATIENCE / 4)
        inside = [each for each in inside if each[:1] != "." and each != layout.PIECES]
        return is_run, [f"{name}/{each}".lstrip("/") for each in inside]

    found, pending = {}, [""]
    while pending:
        names, pending = pending, []
        for name, (is_run, inside) in zip(names, in_parallel(explore, names), strict=True):
            if is_run:
                found[name or top.url.path.rpartition("/")[2]] = address_of(name)
            pending += inside
    return dict(sorted(found.items()))
