"""The objects that the user has named, and the files that their state makes."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from runmgr.errors import CheckpointError, ConfigError
from runmgr.messages import listed, warn
from runmgr.state import objects, parts, plain, rng, sharded
from runmgr.state.codec import Encoder, copied
from runmgr.state.graph import Scope
from runmgr.state.kinds.accelerator import TrackedAccelerator, unwrapped
from runmgr.state.kinds.base import Stored, Tracked
from runmgr.state.objects import CONTAINER, GENERATOR, KINDS, OPTIMIZER
from runmgr.state.origins import Origins, walk
from runmgr.state.others import Others
from runmgr.state.snapshot import Documents, Late
from runmgr.store.paths import TRAINER_STATE, state_file

_AS_STORED = Scope(keeps_sharing=True)
_WIDEST = 4096
_STATISTICS = "running_mean", "running_var"


class Capture(NamedTuple):
    documents: Documents
    late: list[Late]
    kinds: dict[str, str]
    weights: dict[str, dict[str, str]]  # By file and name: what to call each that must be finite.
    frozen: dict[str, list[str]]  # By a module's file: the tensors that take no gradient.
    format: int = 1  # The oldest that can hold this state.


class Tracker:
    """The tracked objects, by name."""

    def __init__(self, rank: int = 0, before_step: Callable[[Any], None] | None = None) -> None:
        """`before_step` is called with a tracked optimizer each time that it is about to step."""
        self.objects: dict[str, Tracked] = {}
        self.carried: dict[str, Stored] = {}  # In the checkpoint, and not asked for (yet).
        self._rank = rank
        self._before_step = before_step or (lambda optimizer: None)
        self._names: dict[int, str] = {}  # By id.
        self._origins = Origins()
        self._reported: set[str] = set()

    def track(self, named: Mapping[str, Any], per_rank: set[str], loops: int) -> list[str]:
        """Returns the names that now stand for new objects. Tracks none if any cannot be stored."""
        if unknown := per_rank - named.keys():
            raise ConfigError(f"per_rank names {listed(unknown)}, which this call does not track.")
        names = self._track({k: unwrapped(v) for k, v in named.items()}, per_rank, loops)
        return names + (self._track(more, set(), loops) if (more := self._prepared(named)) else [])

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
        known = self._names.keys() | set(map(id, named.values()))
        for name, value in named.items():
            root = _tracked(name, value, name in per_rank)
            found[name] = list(parts.find(name, value, known)) if root.has_parts else []
            inner = [_tracked(part.name, part.value, name in per_rank) for part in found[name]]
            root.found_parts = found[name]
            for tracked in (root, *inner):
                if (
                    old := self.objects.get(tracked.name)
                ) is None or old.value is not tracked.value:
                    tracked.replaced_in = None if old is None else loops
                    new[tracked.name] = tracked
        together = self.objects | new
        others = Others(together, _names_by_id(together), self._origins, self._rank)
        for name, tracked in new.items():
            state, encoder = tracked.state(), Encoder()
            encoder.encode(state, name, tracked.scope(others))
            self._report_unstored(encoder)
            encoder.document(None)
            tracked.begin(state)
        for name, tracked in new.items():
            self.forget(name)
            self.objects[name], tracked.parts = tracked, self._names
            tracked.watch(self._before_step)
        for name, each in found.items():
            self.objects[name].found_parts = each
        self._names |= _names_by_id(self.objects)
        for name, tracked in new.items():
            if tracked.has_parts:
                self._origins.begin(name, tracked.value, self._names)
            for path, code in tracked.code().items():
                self._origins.add_supplied(path, code)
        return list(new)

    def _report_unstored(self, encoder: Encoder) -> None:
        unstored = encoder.graph.unstored
        if new := [path for path, kind in unstored.items() if kind not in self._reported]:
            self._reported |= set(unstored.values())
            warn(
                f"No checkpoint can hold {listed(f'{path} (a {unstored[path]})' for path in new)}, "
                "so a resume leaves that as the code builds it. If training changes it, give the "
                "object that holds it state_dict() and load_state_dict()."
            )

    def forget(self, name: str) -> None:
        if (tracked := self.objects.pop(name, None)) is None:
            return
        tracked.close()
        self._names.pop(id(tracked.value), None)
        for each in self.objects.values():
            if each.value is tracked.value:
                self._names[id(each.value)] = each.name
            if each.found_parts:
                each.found_parts = [part for part in each.found_parts if part.name != name]

    def forget_replaced_parts(self, keep: Container[str] = ()) -> None:
        """What has taken their place is stored inside its container."""
        for root in [each for each in self.objects.values() if each.found_parts]:
            siblings = {id(part.value) for part in root.found_parts}
            for part in root.found_parts:
                if part.name not in keep and parts.is_replaced(part, root.value, siblings):
                    self.forget(part.name)

    def close(self) -> None:
        for tracked in self.objects.values():
            tracked.close()
        self.objects.clear()
        self._names.clear()
        self._origins = Origins()

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {name: each.value for name, each in self.objects.items() if each.kind == kind}

    def names_of(self, values: Iterable[Any]) -> list[str]:
        wanted = set(map(id, values))
        return [name for name, each in self.objects.items() if id(each.value) in wanted]

    def opening(self, sources: Iterable[Any]) -> dict[str, Any]:
        """A copy of the state of every generator, and of the `sources` that are tracked."""
        states, others = self.generator_states(), self.others()
        for name in self.names_of(sources):
            if (each := self.objects[name]).is_data:
                states[name] = copied(each.state(), name, each.scope(others))
        return states

    def load_opening(self, states: Mapping[str, Any]) -> None:
        others = self.others()
        for name in states.keys() & self.objects.keys():
            each = self.objects[name]
            state = copied(states[name], name, _AS_STORED)
            each.load(Stored(each.kind, state, {}, None, None), others)
        others.close()

    def _containers(self) -> dict[str, Any]:
        return {name: each.value for name, each in self.objects.items() if each.has_parts}

    def note_shapes(self, loop: int, inner: int = 0) -> None:
        """Code that a resume runs again has ended, in an attempt that is replaying or not.

        That is where outermost loop number `loop` begins, and with `inner`, where that loop's
        epoch begins its `run.steps` of this number.
        """
        self._origins.note(f"{loop}.{inner}", self._containers(), self._names)
        for tracked in self.objects.values():
            tracked.note(begins_loop=not inner)

    def reshaped(self, in_steps: bool = False) -> list[str]:
        """The modules that a resume from here could not rebuild, each with what has changed.

        `in_steps`: the code from this epoch's start to its `run.steps` would run again.
        """
        found = {name: each.reshaped(in_steps) for name, each in self.objects.items()}
        return [f"{name} ({listed(changes)})" for name, changes in found.items() if changes]

    def holds(self, value: Any) -> bool:
        """Whether it is tracked, under a name or inside a container."""
        inside = walk(self._containers(), self._names, _WIDEST)
        return id(value) in self._names or any(each is value for _, each in inside)

    def others(self) -> Others:
        return Others(self.objects, self._names, self._origins, self._rank)

    def parameters(self) -> dict[str, Any]:
        """All that an optimizer could be given, under keys that hold in the next attempt."""
        return self.others().all_parameters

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
        self.forget_replaced_parts()
        others, format = self.others(), 1
        everything = self.carried | {
            name: each.stored(others) for name, each in self.objects.items()
        }
        kinds = {name: stored.kind for name, stored in everything.items()}
        capture = Capture({}, [], kinds, {}, {})
        for name, stored in sorted(everything.items(), key=lambda item: KINDS[item[1].kind].turn):
            tracked = self.objects.get(name)
            kind, extras = KINDS[stored.kind], stored.extras
            scope = tracked.scope(others) if tracked else Scope(keeps_sharing=kind.is_data)
            is_own = not self._rank or bool(tracked and tracked.per_rank)
            encoder = Encoder() if kind.has_own_file else trainer
            path = "" if kind.has_own_file else name
            node, known = None, len(trainer.tensors)
            if is_own:
                node = encoder.encode(stored.state, path, scope)
                self._report_unstored(encoder)
                extras = extras | (tracked.learned(encoder.graph, others) if tracked else {})
            elif sharded.may_exist():
                encoder.encode_shards(stored.state, path, scope)

            if kind.has_own_file and (is_own or encoder.tensors):
                capture.documents[state_file(name, self._rank)] = encoder.document(node)
                capture.frozen[state_file(name, self._rank)] = _frozen_in(name, encoder, others)
            elif is_own:
                tree["objects"][name] = node
            if tracked and (found := _weights_in(tracked, encoder, known, others)):
                file = state_file(name, self._rank) if kind.has_own_file else trainer_file
                capture.weights.setdefault(file, {}).update(found)
            if tracked and tracked.can_copy_late():
                added = list(trainer.tensors)[known:]
                names = [key for key in added if key.startswith(f"{name}/state/")]
                capture.late.append(Late(tracked.value, trainer_file, names))
            format = max(format, encoder.format, kind.format_of(extras))
            if extras:
                tree["extras"][name] = trainer.encode(extras, f"extras/{name}")
            if is_own:
                origin = {"first": stored.first, "replaced_in": stored.replaced_in}
                tree["origins"][name] = trainer.encode(origin, f"origins/{name}")
        tree["loop"] = {key: trainer.encode(value, f"loop/{key}") for key, value in loop.items()}
        capture.documents[trainer_file] = trainer.document(tree)
        return capture._replace(format=max(format, trainer.format))


def _weights_in(tracked: Tracked, encoder: Encoder, known: int, others: Others) -> dict[str, str]:
    """Parameters and a norm's statistics. Other buffers may be infinite by design, as masks are."""
    if tracked.kind == objects.TENSOR and tracked.value.requires_grad:
        return dict.fromkeys(list(encoder.tensors)[known:], tracked.name)
    if not tracked.has_own_file:
        return {}
    name, parameters = tracked.name, others.parameters
    return {
        key: f"{name}.{key}"
        for key in encoder.tensors
        if f"{name}/{key}" in parameters or key.endswith(_STATISTICS)
    }


def _frozen_in(name: str, encoder: Encoder, others: Others) -> list[str]:
    def learns(key: str, tensor: Any) -> bool:
        # Neither a shard nor what a state_dict hook has detached says that it takes a gradient.
        return tensor.requires_grad or others.parameters.get(f"{name}/{key}", tensor).requires_grad

    pairs = encoder.tensors.items()
    return [key for key, tensor in pairs if not (learns(key, tensor) or key.endswith(_STATISTICS))]


def _names_by_id(tracked: Mapping[str, Tracked]) -> dict[int, str]:
    """The shortest name of each: one that the user gave, and not that of a part."""
    longest_first = sorted(tracked, key=lambda name: (name.count("."), name), reverse=True)
    return {id(tracked[name].value): name for name in longest_first}


def _tracked(name: str, value: Any, per_rank: bool) -> Tracked:
    if name in (TRAINER_STATE, "") or len(state_file(name).encode()) > 200:
        raise ConfigError(f"{name!r} cannot name a tracked object. Choose another name.")
    kind = objects.class_of(value) or (KINDS[CONTAINER] if plain.is_plain(type(value)) else None)
    if kind is None:
        raise CheckpointError(
            f"Cannot track {name}: a {type(value).__name__} cannot be restored in place. Put it in "
            "a dict, or give its class state_dict() and load_state_dict()."
        )
    tracked = kind(name, value, per_rank)
    if refusal := tracked.refusal():
        raise CheckpointError(f"Cannot track {name}: a {type(value).__name__} {refusal}")
    return tracked
