"""The objects that have names, and the files that their state makes."""

import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import nn

from runmgr.errors import CheckpointError, ConfigError
from runmgr.messages import listed
from runmgr.objects import parts, rng
from runmgr.objects.encoder import Encoder, copied
from runmgr.objects.graph import Graph, Scope
from runmgr.objects.records import everything_in
from runmgr.objects.search import Search
from runmgr.store.paths import TRAINER_STATE, state_file
from runmgr.tensors import sharded
from runmgr.tensors.snapshot import Documents, Late
from runmgr.tracked import members
from runmgr.tracked.kinds import table
from runmgr.tracked.kinds.accelerator import TrackedAccelerator, unwrapped
from runmgr.tracked.kinds.base import CONTAINER, GENERATOR, TENSOR, Stored, Tracked
from runmgr.tracked.kinds.stateful import TrackedStateful
from runmgr.tracked.kinds.table import KINDS
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.set_up import SetUp

_AS_STORED = Scope(keeps_sharing=True)
_trackers: "weakref.WeakSet[Tracker]" = weakref.WeakSet()  # Of every run that is entered.
_STATISTICS = "running_mean", "running_var"


class Capture(NamedTuple):
    documents: Documents
    late: list[Late]
    kinds: dict[str, str]
    weights: dict[str, dict[str, str]]  # By file and name: what to call each that must be finite.
    frozen: dict[str, list[str]]  # By a module's file: the tensors that take no gradient.


class Rest(Protocol):
    """The unnamed state, as a capture needs it."""

    def look(self) -> Lookup: ...
    def encode(self, encoder: Encoder, lookup: Lookup) -> dict[str, Any]: ...
    def note_unstored(self, graph: Graph) -> None: ...


class Tracker:
    """The named objects, and the baseline that they and all unnamed state start from."""

    def __init__(self, rank: int = 0, before_step: Callable[[Any], None] | None = None) -> None:
        """`before_step` is called with a named optimizer each time that it is about to step."""
        self.objects: dict[str, Tracked] = {}
        self.carried: dict[str, Stored] = {}  # In the checkpoint, and not asked for (yet).
        self.set_up = SetUp()
        self.left_alone: Callable[[], list[Any]] = list  # What others restore, such as a stream.
        self._rank = rank
        self._before_step = before_step or (lambda optimizer: None)
        _trackers.add(self)

    def track(self, named: Mapping[str, Any], per_rank: set[str], loops: int) -> list[str]:
        """Returns the names that now stand for new objects. Tracks none if any cannot be stored."""
        if unknown := per_rank - named.keys():
            raise ConfigError(f"per_rank names {listed(unknown)}, which this call does not track.")
        named = {name: unwrapped(value) for name, value in named.items() if value is not None}
        given = set(map(id, named.values()))
        for name, each in list(self.objects.items()):
            if each.is_found and (name in named or id(each.value) in given):
                self.forget(name)
        names = self._track(named, per_rank, loops)
        return names + (self._track(more, set(), loops) if (more := self._prepared(named)) else [])

    def adopt(self, name: str, value: Any, per_rank: bool) -> Tracked:
        """Track an object under a name that runmgr has chosen, or that a checkpoint has for it."""
        tracked, old = _tracked(name, value, per_rank), self.objects.get(name)
        tracked.is_found = old is None or old.is_found
        tracked.begin(tracked.state())
        self._put(tracked)
        return tracked

    def _put(self, tracked: Tracked) -> None:
        self.forget(tracked.name)
        self.objects[tracked.name] = tracked
        tracked.watch(self._before_step)

    def _prepared(self, names: Iterable[str]) -> dict[str, Any]:
        """What an Accelerator among these has prepared, unless it is tracked in another way."""
        found = {}
        for each in map(self.objects.get, names):
            for name, value in each.prepared() if isinstance(each, TrackedAccelerator) else ():
                if isinstance(value, nn.Module) and (own := set(map(id, value.parameters()))):
                    is_held = own <= set(map(id, self.parameters().values()))
                else:
                    is_held = self.holds(value) or self.holds(unwrapped(value))
                if not is_held:
                    found[name] = unwrapped(value)
        return found

    def _track(self, named: Mapping[str, Any], per_rank: set[str], loops: int) -> list[str]:
        new, found = {}, {}
        known = self.lookup().names.keys() | set(map(id, named.values()))
        for name, value in named.items():
            root = _tracked(name, value, name in per_rank)
            root.members = found[name] = (
                list(members.find(name, value, known)) if root.has_members else []
            )
            inner = [_tracked(each.name, each.value, name in per_rank) for each in root.members]
            for tracked in (root, *inner):
                old = self.objects.get(tracked.name)
                if old is None or old.value is not tracked.value:
                    tracked.replaced_in = None if old is None else loops
                    new[tracked.name] = tracked
        with self.set_up.noting({k: v for k, v in named.items() if k in new}) as stored_whole:
            lookup = Lookup(self.objects | new, self.set_up.baseline, self._rank)
            self.set_up.containers |= {name for name, each in new.items() if each.has_members}
            lookup.search = Search(lookup.baseline, lookup.exempt, sees_data=False)
            for name, tracked in new.items():
                state, encoder = tracked.state(), Encoder()
                encoder.encode(state, name, tracked.scope(lookup))
                stored_whole += encoder.shared.in_containers_by_address()
                encoder.document(None)
                tracked.begin(state)
                if isinstance(tracked, TrackedStateful):
                    tracked.has_foreign_parts = self.set_up.has_foreign_parts(name)
            stored_whole.append(lookup.exempt.content_addresses())
        self.set_up.note_settings(
            e.value for e in new.values() if not (e.stored_whole() or e.stored_attributes())
        )
        for tracked in new.values():
            self._put(tracked)
        for name, each in found.items():
            self.objects[name].members = each
        return list(new)

    def forget(self, name: str) -> None:
        if (tracked := self.objects.pop(name, None)) is None:
            return
        tracked.close()
        for each in self.objects.values():
            each.members = [member for member in each.members if member.name != name]

    def forget_replaced_members(self, keep: Container[str] = ()) -> None:
        """What has taken their place is stored inside its container."""
        for root in [each for each in self.objects.values() if each.members]:
            siblings = {id(member.value) for member in root.members}
            for member in root.members:
                if member.name not in keep and members.is_replaced(member, root.value, siblings):
                    self.forget(member.name)

    def forget_dropped(self) -> None:
        """Let go of what runmgr has named, if nothing else holds it any more."""
        found = {name: each for name, each in self.objects.items() if each.is_found}
        references = {name: weakref.ref(each.value) for name, each in found.items()}
        for each in found.values():
            each.value = None
        for name, each in found.items():
            each.value = references[name]()
            if each.value is None:
                self.forget(name)

    def close(self) -> None:
        for tracked in self.objects.values():
            tracked.close()
        self.objects.clear()
        self.set_up = SetUp()

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {name: each.value for name, each in self.objects.items() if each.kind == kind}

    def names_of(self, values: Iterable[Any]) -> list[str]:
        wanted = set(map(id, values))
        return [name for name, each in self.objects.items() if id(each.value) in wanted]

    def opening(self, sources: Iterable[Any]) -> dict[str, Any]:
        """A copy of the state of every generator, and of the `sources` that are tracked."""
        states, lookup = self.generator_states(), self.lookup()
        for name in self.names_of(sources):
            if (each := self.objects[name]).is_data:
                states[name] = copied(each.state(), name, each.scope(lookup))
        return states

    def load_opening(self, states: Mapping[str, Any]) -> None:
        lookup = self.lookup()
        for name in states.keys() & self.objects.keys():
            each = self.objects[name]
            state = copied(states[name], name, _AS_STORED)
            each.load(Stored(each.kind, state, {}, None, None), lookup)
        lookup.close()

    def note_shapes(self, begins_loop: bool) -> None:
        """Code that a resume runs again has ended, at an outermost loop or an epoch's steps."""
        for tracked in self.objects.values():
            tracked.note(begins_loop)

    def holds(self, value: Any) -> bool:
        """Whether it is tracked, under a name or inside a container."""
        held = (
            everything_in(e.value) if e.has_members else [e.value] for e in self.objects.values()
        )
        return any(each is value for inside in held for each in inside)

    def lookup(self) -> Lookup:
        lookup = Lookup(self.objects, self.set_up.baseline, self._rank)
        lookup.held_outside = self.set_up.held_outside
        # Another run that is open restores what the user has named there.
        others = (each for run in _trackers if run is not self for each in run.objects.values())
        lookup.left_alone = [*self.left_alone(), *(e.value for e in others if not e.is_found)]
        return lookup

    def parameters(self) -> dict[str, Any]:
        """All that an optimizer could be given, under keys that hold in the next attempt."""
        return self.lookup().all_parameters

    def generator_states(self) -> dict[str, Any]:
        return {name: rng.generator_state(each) for name, each in self.of_kind(GENERATOR).items()}

    def capture(self, loop: Mapping[str, Any], unnamed: Rest | None = None) -> Capture:
        """This rank's files. Rank 0 stores all that is shared; the others, what only they have."""
        trainer, trainer_file = Encoder(), state_file(TRAINER_STATE, self._rank)
        tree: dict[str, dict[str, Any]] = {"objects": {}, "extras": {}, "origins": {}, "loop": {}}
        self.forget_replaced_members()
        lookup = unnamed.look() if unnamed else self.lookup()
        everything: dict[str, Any] = self.carried | {
            name: each.stored(lookup) for name, each in self.objects.items()
        }
        kinds = {name: stored.kind for name, stored in everything.items()}
        capture = Capture({}, [], kinds, {}, {})
        # Unnamed state comes after the containers, whose items it may share, as an optimizer may.
        turns = {name: KINDS[kind].turn for name, kind in kinds.items()} | {"": 0.5}
        for name in sorted(turns, key=turns.__getitem__):
            if not name:
                tree |= {"unnamed": unnamed.encode(trainer, lookup)} if unnamed else {}
                continue
            stored = everything[name]
            tracked = self.objects.get(name)
            kind, extras = KINDS[stored.kind], stored.extras
            scope = tracked.scope(lookup) if tracked else Scope(keeps_sharing=kind.is_data)
            is_own = not self._rank or bool(tracked and tracked.per_rank)
            encoder = Encoder() if kind.has_own_file else trainer
            path = "" if kind.has_own_file else name
            node, known = None, len(trainer.tensors)
            if is_own:
                node = encoder.encode(stored.state, path, scope)
                if unnamed and tracked:
                    unnamed.note_unstored(encoder.graph)
                extras = extras | (tracked.learned(encoder.graph, lookup) if tracked else {})
            elif sharded.may_exist():
                encoder.encode_shards(stored.state, path, scope)

            if kind.has_own_file and (is_own or encoder.tensors):
                capture.documents[state_file(name, self._rank)] = encoder.document(node)
                capture.frozen[state_file(name, self._rank)] = _frozen_in(name, encoder, lookup)
            elif is_own:
                tree["objects"][name] = node
            if tracked and (found := _weights_in(tracked, encoder, known, lookup)):
                file = state_file(name, self._rank) if kind.has_own_file else trainer_file
                capture.weights.setdefault(file, {}).update(found)
            if tracked and tracked.can_copy_late():
                added = list(trainer.tensors)[known:]
                names = [key for key in added if key.startswith(f"{name}/state/")]
                capture.late.append(Late(tracked.value, trainer_file, names))
            if extras:
                tree["extras"][name] = trainer.encode(extras, f"extras/{name}")
            if is_own:
                origin = {"first": stored.first, "replaced_in": stored.replaced_in}
                tree["origins"][name] = trainer.encode(origin, f"origins/{name}")
        tree["loop"] = {key: trainer.encode(value, f"loop/{key}") for key, value in loop.items()}
        capture.documents[trainer_file] = trainer.document(tree)
        return capture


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


def _tracked(name: str, value: Any, per_rank: bool) -> Tracked:
    if name in (TRAINER_STATE, "") or len(state_file(name).encode()) > 200:
        raise ConfigError(f"{name!r} cannot name a tracked object. Choose another name.")
    kind = table.class_of(value) or (KINDS[CONTAINER] if parts.is_plain(type(value)) else None)
    if kind is None:
        raise CheckpointError(
            f"Cannot track {name}: a {type(value).__name__} cannot be restored in place. Put it in "
            "a dict, or give its class state_dict() and load_state_dict()."
        )
    tracked = kind(name, value, per_rank)
    if refusal := tracked.refusal():
        raise CheckpointError(f"Cannot track {name}: a {type(value).__name__} {refusal}")
    return tracked
