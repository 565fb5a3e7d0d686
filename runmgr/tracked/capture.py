"""The files that one save makes of the named objects and the unnamed state."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from runmgr.objects import masking
from runmgr.objects.encoder import Encoder
from runmgr.objects.graph import Graph, Scope
from runmgr.store.paths import TRAINER_STATE, state_file
from runmgr.tensors import sharded
from runmgr.tensors.snapshot import Documents, Late
from runmgr.tracked.kinds.base import OPTIMIZER, TENSOR, Stored, Tracked
from runmgr.tracked.kinds.table import KINDS
from runmgr.tracked.lookup import Lookup

_STATISTICS = "running_mean", "running_var"
_DATA = "position", "data"  # The loop's records that hold a stream's own state.


class Capture(NamedTuple):
    documents: Documents
    late: list[Late]
    kinds: dict[str, str]
    weights: dict[str, dict[str, str]]  # By file and name: what to call each that must be finite.
    frozen: dict[str, list[str]]  # By a module's file: the tensors that take no gradient.
    has_graph: bool = False  # Whether it has cut a tensor off its autograd graph.


class Rest(Protocol):
    """The unnamed state, as a capture needs it."""

    def look(self) -> Lookup: ...
    def encode(self, encoder: Encoder, lookup: Lookup) -> dict[str, Any]: ...
    def needs_another_try(self) -> bool: ...
    def note_unstored(self, graph: Graph) -> None: ...


class Capturing:
    """One try. Another follows if it has learned that an object must be stored in another way."""

    def __init__(
        self, objects: Mapping[str, Tracked], lookup: Lookup, unnamed: Rest | None
    ) -> None:
        self.current: Tracked | None = None  # The one that is being encoded.
        self._objects, self._lookup, self._unnamed = objects, lookup, unnamed
        self._trainer, self._file = Encoder(), state_file(TRAINER_STATE, lookup.rank)
        self._tree: dict[str, dict[str, Any]] = {"objects": {}, "extras": {}, "origins": {}}
        self._capture, self._masks = Capture({}, [], {}, {}, {}), masking.of(lookup.baseline)

    def everything(self, carried: Mapping[str, Stored], loop: Mapping[str, Any]) -> Capture | None:
        trainer, tree, capture = self._trainer, self._tree, self._capture
        stored = {**carried, **{name: e.stored(self._lookup) for name, e in self._objects.items()}}
        capture.kinds.update({name: each.kind for name, each in stored.items()})
        # Unnamed state comes after the containers, whose items it may share, as an optimizer may.
        turns = {name: KINDS[kind].turn for name, kind in capture.kinds.items()} | {"": 0.5}
        for name in sorted(turns, key=turns.__getitem__):
            self.current = self._objects.get(name)
            if name:
                self._add(name, stored[name], self.current)
            elif self._unnamed:
                tree["unnamed"] = self._unnamed.encode(trainer, self._lookup)
                if self._unnamed.needs_another_try():
                    return None
                new = np.concatenate(trainer.shared.in_containers_by_address())
                changed = {id(each.value) for each in self._lookup.search.changed.values()}
                if [each for each in self._objects.values() if each.notices_sharing(new, changed)]:
                    return None
        self.current = None
        tree["loop"] = {
            key: trainer.encode(value, f"loop/{key}", masks=self._masks if key in _DATA else None)
            for key, value in loop.items()
        }
        has_graph = trainer.shared.has_graph
        capture.documents[self._file] = trainer.document(tree)
        return capture._replace(has_graph=has_graph)

    def _add(self, name: str, stored: Stored, tracked: Tracked | None) -> None:
        trainer, tree, capture, lookup = self._trainer, self._tree, self._capture, self._lookup
        kind, extras = KINDS[stored.kind], stored.extras
        scope = tracked.scope(lookup) if tracked else Scope(keeps_sharing=kind.is_data)
        is_own = not lookup.rank or bool(tracked and tracked.per_rank)
        encoder, path = (Encoder(), "") if kind.has_own_file else (trainer, name)
        file = state_file(name, lookup.rank) if kind.has_own_file else self._file
        node, known = None, len(trainer.tensors)
        if is_own:
            # An optimizer's groups are read without a loader.
            masks = None if stored.kind == OPTIMIZER else self._masks
            node = encoder.encode(stored.state, path, scope, masks)
            if self._unnamed and tracked:
                self._unnamed.note_unstored(encoder.graph)
            extras = extras | (tracked.learned(encoder.graph, lookup) if tracked else {})
        elif sharded.may_exist():
            encoder.encode_shards(stored.state, path, scope)

        if kind.has_own_file and (is_own or encoder.tensors):
            capture.documents[file] = encoder.document(node)
            capture.frozen[file] = _frozen_in(name, encoder, lookup)
        elif is_own:
            tree["objects"][name] = node
        if tracked and (found := _weights_in(tracked, encoder, known, lookup)):
            capture.weights.setdefault(file, {}).update(found)
        if tracked and tracked.can_copy_late():
            added = list(trainer.tensors)[known:]
            names = [key for key in added if key.startswith(f"{name}/state/")]
            capture.late.append(Late(tracked.value, file, names))
        if extras:
            tree["extras"][name] = trainer.encode(extras, f"extras/{name}")
        if is_own:
            origin = {"first": self._masks.without(stored.first), "replaced_in": stored.replaced_in}
            tree["origins"][name] = trainer.encode(origin, f"origins/{name}")


def _weights_in(tracked: Tracked, encoder: Encoder, known: int, lookup: Lookup) -> dict[str, str]:
    """Parameters and a norm's statistics. Other buffers may be infinite by design, as masks are."""
    if tracked.kind == TENSOR and tracked.value.requires_grad:
        return dict.fromkeys(list(encoder.tensors)[known:], tracked.name)
    if not tracked.has_own_file:
        return {}
    name, parameters = tracked.name, lookup.parameters
    return {
        key: f"{name}.{key}"
        for key in encoder.tensors
        if f"{name}/{key}" in parameters or key.endswith(_STATISTICS)
    }


def _frozen_in(name: str, encoder: Encoder, lookup: Lookup) -> list[str]:
    def learns(key: str, tensor: Any) -> bool:
        # Neither a shard nor what a state_dict hook has detached says that it takes a gradient.
        return tensor.requires_grad or lookup.parameters.get(f"{name}/{key}", tensor).requires_grad

    pairs = encoder.tensors.items()
    return [key for key, tensor in pairs if not (learns(key, tensor) or key.endswith(_STATISTICS))]
