"""What each loop has left in variables and objects, for the code after it.

A resume skips a loop that has ended, but runs that code, which fails on an empty history or a
`None`. So it first gets these results, as unnamed state from that moment. Whatever it computes is
undone when training goes on, so it can do without the right weights. Those are left out, as is any
result that is too large.
"""

import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from torch.nn.parameter import is_lazy

from runmgr import credentials
from runmgr.objects import changes
from runmgr.objects.baseline import label
from runmgr.objects.decoder import Decoder
from runmgr.objects.encoder import Encoder
from runmgr.objects.graph import Scope
from runmgr.objects.names import description
from runmgr.objects.records import Delta, Reference, Supplied, Whole
from runmgr.tensors import tensorfile, tensorread
from runmgr.tensors.tensorfile import Document
from runmgr.tracked import optimizers
from runmgr.tracked.kinds.base import MODULE, OPTIMIZER
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.unnamed import Unnamed

# Every later checkpoint has them. Each loop may take half of the bytes that are left.
MOST_BYTES, MOST_LOOPS = 16_000_000, 64
_MOST_OF_A_WEIGHT = 10_000  # Elements. A larger tensor with a weight's shape comes back as zeros.
_FREE_SECONDS, _SHARE = 1.0, 0.01  # Of the time, for the loops in epochs.

LoopKey = tuple[int, int]
Result = tuple[str, Any] | Delta  # A variable with its value, or a change to the baseline.


def _document(results: list[Result], scope: Scope) -> Document | None:
    """None if they cannot be stored on their own."""
    variables = {each[0]: each[1] for each in results if type(each) is tuple}
    deltas = [each for each in results if type(each) is Delta]
    state, encoder = {"variables": Whole(variables), "changes": Whole(deltas)}, Encoder()
    # A library's object may raise anything. A save reports that, if the value is still needed.
    with suppress(Exception):
        node = encoder.encode(state, "unnamed", scope)
        return None if encoder.graph.put_off or encoder.offsets else encoder.document(node)
    return None


def _as_file(document: Document) -> bytes:
    pieces: Iterator[Any] = tensorfile.stream(document.tensors, document.metadata())
    return b"".join(map(bytes, pieces))  # A piece may overwrite the one before.


class Results:
    """A loop is known by the number of the outermost one, and its own in the epoch, or else 0."""

    def __init__(self, unnamed: Unnamed, record: Mapping[str, Any]) -> None:
        self._unnamed = unnamed
        self._files: dict[LoopKey, Any] = dict(record.get("files", {}))
        # The digests of all that differed as the latest loop began, by whether that is in an epoch.
        self._before: dict[bool, Any] = dict(record.get("before", {}))
        self._in_last_epoch: int | None = record.get("in_last_epoch")  # How many loops it had.
        self._began, self._spent = time.monotonic(), 0.0

    def to_record(self, running: Collection[LoopKey]) -> dict[str, Any]:
        """A resume needs nothing of the loops that it goes on from."""
        files = {key: each for key, each in self._files.items() if key not in running}
        before = {key: each for key, each in self._before.items() if len(each)}
        return {"files": files, "before": before, "in_last_epoch": self._in_last_epoch}

    def is_due(self, key: LoopKey) -> bool:
        """Epochs may be short, so in one there must be time, and another loop likely to follow."""
        inner = key[1]
        is_last = self._in_last_epoch is not None and inner >= self._in_last_epoch
        has_time = self._spent < _FREE_SECONDS + _SHARE * (time.monotonic() - self._began)
        is_off = self._unnamed.failure or self._unnamed.untracked.is_all
        return not is_off and max(key) <= MOST_LOOPS and (not inner or (has_time and not is_last))

    def begin(self, key: LoopKey) -> None:
        is_first = key[0] == 1 and (not key[1] or (key[1] == 1 and self._in_last_epoch is None))
        found = [] if is_first else self._look(key)[0]  # Nothing has trained before the first.
        self._before[bool(key[1])] = np.array([digest for _, digest, _ in found], np.uint64)

    def end(self, key: LoopKey) -> None:
        self._files.pop(key, None)
        (found, scope), room, due = self._look(key), self._room(), []
        known = set(map(int, self._before.get(bool(key[1]), ())))
        for size, digest, result in sorted(found, key=lambda each: each[0]):
            if digest not in known and (room := room - size) >= 0:
                due.append(result)
        if due and (document := _document(due, scope)):
            self._files[key] = np.frombuffer(bytearray(_as_file(document)), np.uint8)

    def end_epoch(self, loops: int | None) -> None:
        """None as another outermost loop begins."""
        self._files = {key: each for key, each in self._files.items() if not key[1]}
        self._before.pop(True, None)
        self._in_last_epoch = loops

    def state(self, key: LoopKey, place: Callable[[torch.Tensor, str], torch.Tensor]) -> Any:
        """None if that loop has left nothing."""
        if key not in self._files:
            return None
        metadata, tensors, _ = tensorread.view(bytearray(self._files[key]), tensorread.Views())
        tree = json.loads(credentials.reveal(metadata["state"], as_json=True))
        return Decoder(tensors, place=place, shared={}).decode(tree)

    def _room(self) -> int:
        return (MOST_BYTES - sum(map(len, self._files.values()))) // 2

    def _look(self, key: LoopKey) -> tuple[list[tuple[int, int, Result]], Scope]:
        """The size and digest of each result that there is room for."""
        unnamed, room, found, scope = self._unnamed, self._room(), [], Scope()
        started = time.thread_time()
        with suppress(Exception):
            variables = {
                name: value
                for name, value in unnamed.variables.read(only_live=True).items()
                if not unnamed.untracked(label([name]))
            }
            scope = self._scope(lookup := unnamed.search(variables))
            for result in self._candidates(variables, lookup):
                document = _document([result], scope)
                size = sum(each.nbytes for each in document.tensors.values()) if document else 0
                if document and (size := size + len(json.dumps(document.tree))) <= room:
                    found.append((size, xxhash.xxh3_64_intdigest(_as_file(document)), result))
        self._spent += time.thread_time() - started if key[1] else 0.0
        return found, scope

    def _candidates(self, variables: Mapping[str, Any], lookup: Lookup) -> Iterator[Result]:
        yield from (each for each in variables.items() if not lookup.baseline.is_root(*each))
        yield from changes.deltas(lookup.search, set(), lambda _: False, self._unnamed.untracked)

    def _scope(self, lookup: Lookup) -> Scope:
        """What learns is left as the code makes it. Of a copy of a model, only the form is kept."""
        objects = self._unnamed.tracker.objects
        learners = (each.value for each in objects.values() if each.kind == OPTIMIZER)
        trained = {id(weight) for each in learners for weight in optimizers.parameters(each)}
        copies = {
            name
            for name, each in objects.items()
            if each.is_found and each.kind == MODULE
            if lookup.baseline.number_of(each.value) is None
            if trained.isdisjoint(map(id, each.value.parameters()))
        }
        found = [
            each.value for name, each in objects.items() if each.is_found and name not in copies
        ]

        weights = (each for each in lookup.parameters.values() if not is_lazy(each))
        large = {(each.shape, each.dtype) for each in weights if each.numel() > _MOST_OF_A_WEIGHT}

        def owner_of(tensor: torch.Tensor) -> Reference | None:
            is_copy = not is_lazy(tensor) and (tensor.shape, tensor.dtype) in large
            return lookup.weight_of(tensor) or (Reference("") if is_copy else None)

        scope = self._unnamed.scope(lookup, {})
        stand_ins = {id(each): Supplied(description(each)) for each in found}
        return scope._replace(owner_of=owner_of, stand_ins={**scope.stand_ins, **stand_ins})
