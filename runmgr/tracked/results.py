"""What each outermost loop has left in variables and objects, for the code after it.

A resume skips a loop that has ended, but runs that code, which fails on an empty history or a
`None`. So it first gets these results, as unnamed state from that moment. Whatever it computes from
them is undone when training goes on. So weights need not be right, and are left out, like any
result that is too large.
"""

import json
from collections.abc import Callable, Iterator, Mapping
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
    def __init__(self, unnamed: Unnamed, record: Mapping[str, Any]) -> None:
        self._unnamed = unnamed
        self._files: dict[int, Any] = dict(record.get("files", {}))  # By the loop's number.
        self._before = record.get("before", ())  # The digests of all there was as the latest began.

    def to_record(self, loops: int) -> dict[str, Any]:
        """For a checkpoint whose resume skips this many."""
        files = {number: each for number, each in self._files.items() if number <= loops}
        return {key: v for key, v in (("files", files), ("before", self._before)) if len(v)}

    def begin(self, number: int) -> None:
        if number > 1:  # Before the first, nothing differs from the baseline.
            self._before = np.array([digest for _, digest, _ in self._look(number)[0]], np.uint64)

    def end(self, number: int) -> None:
        (found, scope), room, due = self._look(number), self._room(number), []
        known = set(map(int, self._before))
        for size, digest, result in sorted(found, key=lambda each: each[0]):
            if digest not in known and (room := room - size) >= 0:
                due.append(result)
        self._files.pop(number, None)
        if due and (document := _document(due, scope)):
            self._files[number] = np.frombuffer(bytearray(_as_file(document)), np.uint8)

    def state(self, number: int, place: Callable[[torch.Tensor, str], torch.Tensor]) -> Any:
        """None if that loop has left nothing."""
        if number not in self._files:
            return None
        metadata, tensors, _ = tensorread.view(bytearray(self._files[number]), tensorread.Views())
        tree = json.loads(credentials.reveal(metadata["state"], as_json=True))
        return Decoder(tensors, place=place, shared={}).decode(tree)

    def _room(self, number: int) -> int:
        return (MOST_BYTES - sum(len(v) for k, v in self._files.items() if k < number)) // 2

    def _look(self, number: int) -> tuple[list[tuple[int, int, Result]], Scope]:
        """The size and digest of each result that there is room for."""
        unnamed, room, found = self._unnamed, self._room(number), []
        if number > MOST_LOOPS or unnamed.failure or unnamed.untracked.is_all:
            return [], Scope()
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
            return found, scope
        return [], Scope()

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
