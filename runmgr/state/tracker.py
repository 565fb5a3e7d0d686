"""The objects that the user has named, and the files that their state makes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runmgr.errors import CheckpointError, ConfigError
from runmgr.messages import listed
from runmgr.state import containers, modules, objects, optimizers, retune, rng, sharded
from runmgr.state.codec import Encoder, copied
from runmgr.state.objects import CONTAINER, DATA_KINDS, GENERATOR, MODULE, OPTIMIZER, SCHEDULER
from runmgr.state.snapshot import Documents, Late, can_copy_late
from runmgr.store.paths import TRAINER_STATE, state_file


@dataclass
class Tracked:
    value: Any
    kind: str
    per_rank: bool
    first: Any = None  # Its settings as it was constructed.
    replaced_in: int | None = None  # Loops begun when it took the place of another of its name.
    groups: int = 0  # An optimizer's, when it was named.
    parts: dict[int, Any] = field(default_factory=dict)  # By id: items tracked on their own.


class Stored(NamedTuple):
    """An object's share of a checkpoint."""

    kind: str
    state: Any
    extras: dict[str, Any]
    first: Any
    replaced_in: int | None


class Capture(NamedTuple):
    documents: Documents
    late: list[Late]
    kinds: dict[str, str]
    format: int = 1  # The oldest that can hold this state.


class Tracker:
    def __init__(self, rank: int = 0, before_step: Callable[[Any], None] | None = None) -> None:
        """`before_step` is called with a tracked optimizer each time that it is about to step."""
        self.objects: dict[str, Tracked] = {}
        self.carried: dict[str, Stored] = {}  # In the checkpoint, and not asked for (yet).
        self._rank = rank
        self._before_step = before_step
        self._hooks: dict[str, Any] = {}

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
            state = objects.state_of(tracked.kind, tracked.value)
            Encoder().encode(state, name, tracked.parts)
            tracked.first = retune.constructed(tracked.kind, tracked.value, state)
            tracked.groups = len(tracked.first) if tracked.kind == OPTIMIZER else 0
        for name, tracked in new.items():
            self.forget(name)
            self.objects[name] = tracked
            if tracked.kind == OPTIMIZER and optimizers.has_hooks(tracked.value):
                self._hooks[name] = tracked.value.register_step_pre_hook(self._on_step)
        return list(new)

    def _on_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._before_step:
            self._before_step(optimizer)

    def forget(self, name: str) -> None:
        self.objects.pop(name, None)
        if hook := self._hooks.pop(name, None):
            hook.remove()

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
            if (each := self.objects[name]).kind in DATA_KINDS:
                states[name] = copied(objects.state_of(each.kind, each.value), name, each.parts)
        return states

    def load_opening(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self.objects.keys():
            each = self.objects[name]
            objects.load(each.kind, each.value, copied(states[name], name), {}, set())

    def note_added_groups(self) -> None:
        for tracked in self.objects.values():
            if tracked.kind == OPTIMIZER:
                tracked.first += optimizers.settings(
                    tracked.value.param_groups[len(tracked.first) :]
                )

    def weight_addresses(self) -> set[int]:
        found = self.of_kind(MODULE).values()
        return {containers.address_of(t) for m in found for t in (*m.parameters(), *m.buffers())}

    def parameters(self) -> dict[str, Any]:
        """All that an optimizer could be given, under keys that hold in the next attempt."""
        return self.of_kind(objects.TENSOR) | {
            f"{name}/{key}": parameter
            for name, module in self.of_kind(MODULE).items()
            for key, parameter in modules.View(module).tensors("_parameters").items()
        }

    def _added_groups(self, tracked: Tracked) -> dict[int, list[str | None]]:
        keys = {id(parameter): key for key, parameter in self.parameters().items()}
        groups = list(enumerate(tracked.value.param_groups))[tracked.groups :]
        return {index: [keys.get(id(p)) for p in group["params"]] for index, group in groups}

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

    def _stored(self, tracked: Tracked) -> Stored:
        if tracked.kind != MODULE:
            state = objects.state_of(tracked.kind, tracked.value)
            extras = objects.extras_of(tracked.kind, tracked.value)
            if tracked.kind == OPTIMIZER and len(tracked.value.param_groups) > tracked.groups:
                extras["added"] = self._added_groups(tracked)
            if tracked.replaced_in and tracked.kind in (OPTIMIZER, SCHEDULER):
                extras["class"] = type(tracked.value).__name__
        else:
            view = modules.View(tracked.value)
            state, extras = view.state(), modules.extras(view)
            if self._rank and not tracked.per_rank:
                # Each rank has running statistics of its own, and gradients unless DDP joined them.
                buffers = view.tensors("_buffers")
                extras["buffers"] = {key: state[key] for key in buffers if key in state}
                if modules.grads_are_shared(view):
                    del extras["grads"]
        return Stored(tracked.kind, state, extras, tracked.first, tracked.replaced_in)

    def capture(self, loop: Mapping[str, Any]) -> Capture:
        """This rank's files. Rank 0 stores all that is shared; the others, what only they have."""
        trainer, trainer_file = Encoder(), state_file(TRAINER_STATE, self._rank)
        tree: dict[str, dict[str, Any]] = {"objects": {}, "extras": {}, "origins": {}, "loop": {}}
        capture = Capture({}, [], {})
        everything = self.carried | {
            name: self._stored(each) for name, each in self.objects.items()
        }
        for name, stored in everything.items():
            tracked = self.objects.get(name)
            parts = tracked.parts if tracked else None
            is_own = not self._rank or bool(tracked and tracked.per_rank)
            encoder = Encoder() if stored.kind == MODULE else trainer
            path = "" if stored.kind == MODULE else name
            node, known = None, len(trainer.tensors)
            if is_own:
                node = encoder.encode(stored.state, path, parts)
            elif sharded.may_exist():
                encoder.encode_shards(stored.state, path, parts)

            if stored.kind == MODULE and (is_own or encoder.tensors):
                capture.documents[state_file(name, self._rank)] = encoder.document(node)
            elif is_own:
                tree["objects"][name] = node
            if tracked and stored.kind == OPTIMIZER and can_copy_late(tracked.value):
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
    if kind is None or (kind == GENERATOR and type(value).__name__ == "SystemRandom"):
        raise CheckpointError(
            f"Cannot track {name}: a {type(value).__name__} cannot be restored in place. Put it in "
            "a dict, or give its class state_dict() and load_state_dict()."
        )
    if kind == OPTIMIZER and hasattr(value, "consolidate_state_dict"):
        raise CheckpointError(
            f"Cannot track {name}: a {type(value).__name__} gives only the state that was last "
            "consolidated, so checkpoints would be stale. Shard with FSDP2 instead."
        )
    parts = dict(objects.parts(name, value)) if kind == CONTAINER else {}
    own = per_rank or kind == GENERATOR
    yield name, Tracked(value, kind, own, parts={id(part): part for part in parts.values()})
    for key, part in parts.items():
        yield from _with_parts(key, part, per_rank)
