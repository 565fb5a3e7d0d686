"""The objects that have names."""

import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from torch import nn

from runmgr.errors import CheckpointError, ConfigError
from runmgr.messages import listed
from runmgr.objects import parts, rng
from runmgr.objects.encoder import Encoder, copied
from runmgr.objects.graph import Scope
from runmgr.objects.records import everything_in
from runmgr.objects.search import Search
from runmgr.store.paths import TRAINER_STATE, state_file
from runmgr.tracked import members
from runmgr.tracked.capture import Capture, Capturing, Rest
from runmgr.tracked.kinds import table
from runmgr.tracked.kinds.accelerator import TrackedAccelerator, unwrapped
from runmgr.tracked.kinds.base import CONTAINER, GENERATOR, Stored, Tracked
from runmgr.tracked.kinds.stateful import TrackedStateful
from runmgr.tracked.kinds.table import KINDS
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.set_up import SetUp

_AS_STORED = Scope(keeps_sharing=True)
_trackers: "weakref.WeakSet[Tracker]" = weakref.WeakSet()  # Of every run that is entered.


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
                    tracked.trusted = self.set_up.foreign_attributes(name, tracked.value)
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
        self.forget_replaced_members()
        for each in self.objects.values() if unnamed else ():
            each.before_save()
        while True:
            lookup = unnamed.look() if unnamed else self.lookup()
            capturing = Capturing(self.objects, lookup, unnamed)
            try:
                if capture := capturing.everything(self.carried, loop):
                    return capture
            except CheckpointError:
                if not (unnamed and capturing.current and capturing.current.is_found):
                    raise
                self.forget(capturing.current.name)  # Unnamed state takes more kinds of values.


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
