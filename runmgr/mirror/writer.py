"""Changing a mirror: pieces first, then one swap of the head, which is the commit and the fence."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import xxhash

from runmgr.errors import DamagedCheckpointError, RunBusyError
from runmgr.messages import notice
from runmgr.mirror import layout, shared, view
from runmgr.mirror.annotations import Exchange
from runmgr.mirror.layout import Head, Index, Piece
from runmgr.mirror.offer import Offer
from runmgr.mirror.own_files import OwnFiles
from runmgr.mirror.sides import Side, in_mirror
from runmgr.mirror.stores import AT_ONCE, StoreError, Version, in_parallel
from runmgr.mirror.view import MirrorView, MovedOnError, Remote
from runmgr.store import catalog, files, manifest, retention
from runmgr.store.annotations import Annotations
from runmgr.store.catalog import Entry
from runmgr.store.files import Digest
from runmgr.store.frozen_names import is_frozen
from runmgr.store.manifest import Manifest
from runmgr.store.paths import MANIFEST, RunFolder

_SWAPS = 10


class _Sent(NamedTuple):
    """A checkpoint whose pieces are all in the mirror."""

    manifest: Manifest
    contents: Index
    piece: Piece  # Of the index.


class MirrorWriter:
    """One attempt's hold on a mirror, and what it knows to be there."""

    def __init__(self, remote: Remote, folder: RunFolder) -> None:
        self.remote = remote
        self.is_ready = False  # Whether it has taken the mirror, and learnt what is in it.
        self._folder = folder
        self._token = layout.new_key()
        self._has_taken = False
        self._has_told = False  # That a sweep has failed.
        self._head = Head()
        self._version: Version | None = None
        self._last_swap = 0.0
        self._checkpoints: dict[str, _Sent] = {}
        self._logs: dict[str, list[Piece]] = {}
        self._compared: set[str] = set()  # The logs whose pieces are known to match the disk.
        self._by_hash: dict[str, Piece] = {}
        self._keys: set[str] = set()  # All that may be there, of ours or an earlier writer's.
        self._exchange = Exchange(remote, Annotations(folder), lambda key: self._keys.add(key))
        self.own_files = OwnFiles(folder, self._put_all)

    def read_head(self) -> tuple[Head, Version | None]:
        """Raises if another writer has come after this one."""
        head, version = self.remote.read_head()
        if self._has_taken and version is not None:
            self._require_own(head)
        return head, version

    def read_head_or_clear(self) -> tuple[Head, Version | None]:
        """For a folder that has the run: a head that is damaged counts as an empty one."""
        try:
            return self.read_head()
        except DamagedCheckpointError as error:
            notice(f"{error} The run is sent again.")
            found = self.remote.store.head()
            return Head(), found and found[1]

    def _require_own(self, head: Head) -> None:
        if head.owner != self._token:
            raise RunBusyError(
                f"Another process has taken over {self._folder} in the mirror {self.remote}. "
                "This one sends nothing more; the checkpoints on its disk are kept."
            )

    def take(self, head: Head, version: Version | None) -> None:
        """From here on, no earlier writer can change the head."""
        head = head._replace(name=self._folder.name, owner=self._token, time=time.time())
        if (version := self.remote.store.swap(layout.encode_head(head), version)) is None:
            raise MovedOnError("another writer keeps changing it")
        self._head, self._version, self._has_taken = head, version, True
        self._last_swap = time.monotonic()

    def seize(self, head: Head, version: Version | None) -> None:
        """Take the mirror, even from a writer that commits more often than we can read its head."""
        latest = head
        for _ in range(20):
            with suppress(MovedOnError):
                self.take(latest, version)
                if latest.content() == head.content():
                    return
                self.remote.note_progress()
                break
            latest, version = self.read_head()
            if latest.owner != head.owner:
                break
        raise MovedOnError("another writer keeps changing it")

    def learn(self, found: MirrorView, local: Side) -> None:
        """Note what the mirror has that need not be sent again."""
        sizes = self.list_pieces()

        def is_there(piece: Piece) -> bool:
            return sizes.get(piece.key) == piece.size and piece.key not in found.unsound

        self._checkpoints = {}
        for path, known in in_mirror(found).shared_with(local):
            index = found.indexes[path.name]
            if all(map(is_there, index.pieces())):
                self._checkpoints[path.name] = _Sent(
                    known, index, found.head.checkpoints[path.name]
                )
        logs = found.head.logs
        self._logs = {name: each for name, each in logs.items() if all(map(is_there, each))}
        self._compared.clear()
        own = found.own_files().items() if found.known.id == local.id else ()
        self.own_files.sent = {name: each for name, each in own if all(map(is_there, each.pieces))}
        self.own_files.index = []
        self._by_hash = self._reusable()
        self.is_ready = True

    def list_pieces(self) -> dict[str, int]:
        """The pieces' sizes. If our next swap succeeds, none is a successor's, so any may go."""
        sizes = self.remote.store.sizes()
        self._keys |= sizes.keys()
        return sizes

    @property
    def step(self) -> int | None:
        """Of the newest checkpoint that the mirror is known to have."""
        names = sorted(self._head.checkpoints, key=catalog.sequence)
        return int(names[-1].rpartition("step")[2]) if names else None

    def has(self, entry: Entry) -> bool:
        return entry.path.name in self._checkpoints

    def look(self) -> None:
        """Find out whether the head is still ours, and whether a swap without an answer took."""
        head, version = self.read_head_or_clear()
        if not head.owner:
            self.is_ready, self._head = False, head
            raise StoreError("the run is gone from it")
        self._head, self._version = head, version

    def _swap(self, next_head: Callable[[], Head]) -> None:
        """Other processes may add annotations to the head, so each try takes those in first."""
        for _ in range(_SWAPS):
            self._keys.update(piece.key for piece in self._head.annotations)
            pieces = self._exchange.merged_with(self._head)
            head = next_head()._replace(owner=self._token, time=time.time(), annotations=pieces)
            if (
                version := self.remote.store.swap(layout.encode_head(head), self._version)
            ) is not None:
                self._head, self._version, self._last_swap = head, version, time.monotonic()
                return
            self.look()
        raise StoreError("it keeps refusing a conditional write")

    def beat(self) -> None:
        """Show that the run lives, and learn soon if it has been taken over."""
        if self.is_ready and time.monotonic() - self._last_swap >= view.HEARTBEAT:
            self.look()
            self._swap(lambda: self._head)

    def _put(self, data: bytes | memoryview, is_parity: bool = False) -> Piece:
        """Parity that equals some other piece is stored again, since it is there to be a copy."""
        # Taken now: if this request outlives its round, a sweep may delete the piece.
        known = {} if is_parity else self._by_hash
        if not (piece := known.get(digest := layout.hash_of(data))):
            piece = Piece(layout.new_key(), len(data), digest)
            self._keys.add(piece.key)
            self.remote.store.put(piece.key, data)
            known[digest] = piece
            self.remote.note_progress()
        return piece

    def _put_all(
        self, chunks: Iterable[bytes | memoryview], is_parity: bool = False
    ) -> list[Piece]:
        pieces = []
        for piece in in_parallel(functools.partial(self._put, is_parity=is_parity), chunks):
            pieces.append(piece)
            self.beat()
        return pieces

    def _already_sent(self, name: str, digest: Digest) -> list[Piece] | None:
        """The pieces of a shared file that another checkpoint has. It need not even be read."""
        others = reversed(self._checkpoints.values()) if is_frozen(name) else ()
        return next(
            (
                each.contents.files[name]
                for each in others
                if each.manifest.files.get(name) == digest and name in each.contents.files
            ),
            None,
        )

    def send_checkpoint(self, entry: Entry, open_file: Callable[[str], BinaryIO]) -> None:
        """Raises DamagedCheckpointError if the files are no longer what was saved."""

        def chunks(name: str) -> Iterator[memoryview]:
            hasher, size = xxhash.xxh3_128(), 0
            with open_file(name) as file:
                # Filling the page cache would take more CPU time than all the rest of an upload.
                for data in files.read_uncached(file.fileno(), layout.PIECE_BYTES, AT_ONCE):
                    hasher.update(data)
                    size += len(data)
                    yield data
            manifest.check_digest(
                entry.path, name, entry.manifest, Digest(size, hasher.hexdigest())
            )

        try:
            with open_file(MANIFEST) as file:
                if not manifest._is_sealed(text := file.read()):
                    raise manifest.damaged(entry.path, f"{MANIFEST} does not match its hash")
            index = Index(text.decode(), {})
            for name, digest in entry.manifest.files.items():
                known = self._already_sent(name, digest)
                index.files[name] = known or self._put_all(chunks(name), shared.is_parity(name))
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{entry.path.name} has lost a file.") from None
        piece = self._put(layout.encode_index(index))
        self._checkpoints[entry.path.name] = _Sent(entry.manifest, index, piece)

    def _send_log(self, name: str, length: int) -> None:
        pieces = list(self._logs.get(name, []))
        if name in self._compared and length == sum(piece.size for piece in pieces):
            return
        with open(self._folder.path / name, "rb") as file:
            start = 0
            for count, piece in enumerate(pieces):
                if start + piece.size > length or not (
                    name in self._compared or layout.hash_of(file.read(piece.size)) == piece.xxh3
                ):
                    del pieces[count:]  # A resume has cut the log back.
                    break
                start += piece.size
            # A short piece is sent again with what follows it, so a log has few pieces, and a byte
            # travels a few times at most.
            while pieces and pieces[-1].size <= min(
                length - start, layout.PIECE_BYTES - (length - start)
            ):
                start -= pieces.pop().size
            file.seek(start)
            starts = range(start, length, layout.PIECE_BYTES)
            pieces += self._put_all(
                file.read(min(layout.PIECE_BYTES, length - at)) for at in starts
            )
        self._logs[name] = pieces
        self._compared.add(name)

    def commit(self, offer: Offer) -> None:
        """Make the mirror show the offer, with those of its checkpoints that have been sent."""
        for name, length in offer.logs.items():
            self._send_log(name, length)
        self._logs = {name: self._logs[name] for name in offer.logs}
        unsent = [entry.manifest.step for entry in offer.entries if not self.has(entry)]
        self.own_files.update(offer.record)
        self._swap(
            lambda: Head(
                self._folder.name,
                "",
                0,
                offer.texts,
                dict(self._logs),
                self._kept(offer),
                unsent,
                own=self.own_files.index,
            )
        )
        self._checkpoints = {name: self._checkpoints[name] for name in self._head.checkpoints}
        self.remote.note_progress()
        self._sweep()

    def _kept(self, offer: Offer) -> dict[str, Piece]:
        """Until newer checkpoints have been sent, older ones stay that the disk has pruned."""
        known, names = self._exchange.local, sorted(self._checkpoints, key=catalog.sequence)
        manifests = [known.scored(self._checkpoints[name].manifest) for name in names]
        kept = {names[index] for index in retention.survivors(manifests, *offer.rules)}
        kept |= known.pins | {entry.manifest.name for entry in offer.entries}
        return {n: self._checkpoints[n].piece for n in names if n in kept or known.problems}

    def _in_use(self) -> Iterator[Piece]:
        for sent in self._checkpoints.values():
            yield sent.piece
            yield from sent.contents.pieces()
        for pieces in self._logs.values():
            yield from pieces
        yield from self.own_files.pieces()

    def _reusable(self) -> dict[str, Piece]:
        """By hash, the pieces that need not be sent again."""
        parity = {
            piece
            for sent in self._checkpoints.values()
            for name in filter(shared.is_parity, sent.contents.files)
            for piece in sent.contents.files[name]
        }
        return {piece.xxh3: piece for piece in self._in_use() if piece not in parity}

    def _sweep(self) -> None:
        """Delete unused pieces. Only straight after a swap is it sure that no head names them."""
        unused = self._keys - {piece.key for piece in (*self._in_use(), *self._head.annotations)}
        self._by_hash = self._reusable()
        try:
            if unused:
                self.remote.store.delete(sorted(unused))
            self._keys -= unused
        except StoreError as error:  # The commit stands, and the next sweep tries again.
            if not self._has_told:
                self._has_told = True
                notice(f"cannot delete what has been pruned from the mirror {self.remote}: {error}")
