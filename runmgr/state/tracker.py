"""The objects that the user has named, and the files that their state makes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from runmgr.errors import CheckpointError, ConfigError
from runmgr.messages import listed
from runmgr.state import containers, objects, rng, sharded
from runmgr.state.codec import Encoder, copied
from runmgr.state.kinds.base import Others, Stored, Tracked
from runmgr.state.objects import CONTAINER, GENERATOR, KINDS, MODULE, OPTIMIZER
from runmgr.state.snapshot import Documents, Late
from runmgr.store.paths import TRAINER_STATE, state_file


class Capture(NamedTuple):
    documents: Documents
    late: list[Late]
    kinds: dict[str, str]
    format: int = 1  # The oldest that can hold this state.


class Tracker:
    """The tracked objects, by name."""

    def __init__(self, rank: int = 0, before_step: Callable[[Any], None] | None = None) -> None:
        """`before_step` is called with a tracked optimizer each time that it is about to step."""
        self.objects: dict[str, Tracked] = {}
        self.carried: dict[str, Stored] = {}  # In the checkpoint, and not asked for (yet).
        self._rank = rank
        self._before_step = before_step or (lambda optimizer: None)

    def track(self, named: Mapping[str, Any], per_rank: set[str], loops: int) -> list[str]:
        """Returns the names that now stand for new objects. Tracks none if any cannot be stored."""
        if unknown := per_rank - named.keys():
            raise ConfigError(f"per_rank names {listed(unknown)}, which this call does not track.")
        new = {}
        for name, value in named.items():
            for key, tracked in _with_parts(name, value, name in per_rank):
                if key not in self.objects or self.objects[key].value is not tracked.value:
                    tracked.replaced_in = loops if key in self.objects else None
                    new[key] = tracked
        for name, tracked in new.items():
            state = tracked.state()
            Encoder().encode(state, name, tracked.parts)
            tracked.begin(state)
        for name, tracked in new.items():
            self.forget(name)
            self.objects[name] = tracked
            tracked.watch(self._before_step)
        return list(new)

    def forget(self, name: str) -> None:
        if tracked := self.objects.pop(name, None):
            tracked.close()

    def close(self) -> None:
        for name in list(self.objects):
            self.forget(name)

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {name: each.value for name, each in self.objects.items() if each.kind == kind}

    def names_of(self, values: Iterable[Any]) -> list[str]:
        wanted = set(map(id, values))
        return [name for name, each in self.objects.items() if id(each.value) in wanted]

    def opening(self, sources: Iterable[Any]) -> dict[str, Any]:
        """A copy of the state of every generator, and of the `sources` that are tracked."""
        states = self.generator_states()
        for name in self.names_of(sources):
            if (each := self.objects[name]).is_data:
                states[name] = copied(each.state(), name, each.parts)
        return states

    def load_opening(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self.objects.keys():
            each = self.objects[name]
            stored = Stored(each.kind, copied(states[name], name), {}, None, None)
            each.load(stored, self.others()._replace(weight_addresses=set))

    def note_added_groups(self) -> None:
        for tracked in self.objects.values():
            tracked.note()

    def others(self) -> Others:
        """For one save or load, during which its answers are kept."""
        return Others(
            self._rank, functools.cache(self.parameters), functools.cache(self.weight_addresses)
        )

    def weight_addresses(self) -> set[int]:
        found = self.of_kind(MODULE).values()
        return {containers.address_of(t) for m in found for t in (*m.parameters(), *m.buffers())}

    def parameters(self) -> dict[str, Any]:
        """All that an optimizer could be given, under keys that hold in the next attempt."""
        return {key: p for each in self.objects.values() for key, p in each.parameters().items()}

    def untracked_parameters(self) -> list[str]:
        """The optimizers that train something which no checkpoint would hold."""
        held = set(map(id, self.parameters().values()))
        if self.of_kind(objects.STATEFUL):  # Any of them may hold the rest.
            return []
        return [
            name
            for name, optimizer in self.of_kind(OPTIMIZER).items()
            if any(id(p) not in held for group in optimizer.param_groups for p in group["params"])
        ]

    def generator_states(self) -> dict[str, Any]:
        return {name: rng.generator_state(each) for name, each in self.of_kind(GENERATOR).items()}

    def capture(self, loop: Mapping[str, Any]) -> Capture:
        """This rank's files. Rank 0 stores all that is shared; the others, what only they have."""
        trainer, trainer_file = Encoder(), state_file(TRAINER_STATE, self._rank)
        tree: dict[str, dict[str, Any]] = {"objects": {}, "extras": {}, "origins": {}, "loop": {}}
        capture = Capture({}, [], {})
        others = self.others()
        everything = self.carried | {
            name: each.stored(others) for name, each in self.objects.items()
        }
        for name, stored in everything.items():
            tracked = self.objects.get(name)
            parts = tracked.parts if tracked else None
            is_own = not self._rank or bool(tracked and tracked.per_rank)
            has_own_file = KINDS[stored.kind].has_own_file
            encoder = Encoder() if has_own_file else trainer
            path = "" if has_own_file else name
            node, known = None, len(trainer.tensors)
            if is_own:
                node = encoder.encode(stored.state, path, parts)
            elif sharded.may_exist():
                encoder.encode_shards(stored.state, path, parts)

            if has_own_file and (is_own or encoder.tensors):
                capture.documents[state_file(name, self._rank)] = encoder.document(node)
            elif is_own:
                tree["objects"][name] = node
            if tracked and tracked.can_copy_late():
                added = list(trainer.tensors)[known:]
                names = [key for key in added if key.startswith(f"{name}/state/")]
                capture.late.append(Late(tracked.value, trainer_file, names))
            if stored.extras:
                tree["extras"][name] = trainer.encode(stored.extras, f"extras/{name}")
            if is_own:
                origin = {"first": stored.first, "replaced_in": stored.replaced_in}
                tree["origins"][name] = trainer.encode(origin, f"origins/{name}")
            capture.kinds[name] = stored.kind
        tree["loop"] = {key: trainer.encode(value, f"loop/{key}") for key, value in loop.items()}
        capture.documents[trainer_file] = trainer.document(tree)
        return capture


def _with_parts(name: str, value: Any, per_rank: bool) -> Iterator[tuple[str, Tracked]]:
    if name in (TRAINER_STATE, "") or len(state_file(name).encode()) > 200:
        raise ConfigError(f"{name!r} cannot name a tracked object. Choose another name.")
    kind = objects.kind_of(value)
    if kind is None:
        raise CheckpointError(
            f"Cannot track {name}: a {type(value).__name__} cannot be restored in place. Put it in "
            "a dict, or give its class state_dict() and load_state_dict()."
        )
    tracked = KINDS[kind](name, value, per_rank)
    if refusal := tracked.refusal():
        raise CheckpointError(f"Cannot track {name}: a {type(value).__name__} {refusal}")
    parts = dict(objects.parts(name, value)) if kind == CONTAINER else {}
    tracked.parts = {id(part): part for part in parts.values()}
    yield name, tracked
    for key, part in parts.items():
        yield from _with_parts(key, part, per_rank)
