"""All that training changes and that has no name: finding it at each save, and storing it."""

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from runmgr.messages import listed, size
from runmgr.objects import changes, derived, openings, parts, rng
from runmgr.objects.baseline import label
from runmgr.objects.changes import Untracked
from runmgr.objects.encoder import Encoder
from runmgr.objects.graph import Graph, Scope
from runmgr.objects.headers import Headers, Slot
from runmgr.objects.names import description
from runmgr.objects.records import Composed, Delta, Later, Supplied, Whole
from runmgr.objects.search import Exempt, Search
from runmgr.objects.switches import Switches
from runmgr.objects.variables import Variables, is_manager, is_operand
from runmgr.tensors import bulk
from runmgr.tracked import imports
from runmgr.tracked.kinds.base import MODULE, OPTIMIZER, SCHEDULER
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.naming import Naming
from runmgr.tracked.tracker import Tracker

DATA = "run.steps:data"  # The root of what the running `run.steps` was given.
SWITCHES = "torch:switches"
HEADERS = "unnamed/headers/"  # Where the paths of what is in them begin.
MODELS = (MODULE, OPTIMIZER, SCHEDULER)
_WORTH_A_WORD = 10_000_000  # Bytes.


class Unnamed:
    """The program's variables, a framework's objects, and what they lead to."""

    def __init__(
        self,
        tracker: Tracker,
        untracked: Iterable[str] = (),
        warn: Callable[[str], None] = lambda text: None,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.tracker = tracker
        self.untracked = Untracked(untracked)
        self.variables = Variables()
        self.headers = Headers(self.variables)
        self.naming = Naming(tracker, self.untracked)
        self.held: dict[str, Any] = {}  # The user's objects in a framework, by the names of roots.
        self.imports = imports.LocalImports(self._on_import)
        self.modules: dict[str, Any] = {}  # As roots: those, and torch's switches.
        self.were_imported: list[str] = []  # By the checkpoint's training.
        self.self_loading: set[str] = set()  # Those of them that load a state of their own.
        self.out_of_reach: set[str] = set()  # Names of what a service holds: never made anew.
        self.data: Any = None
        self.opening: list[openings.Earlier] = []
        self.edits = openings.Edits()
        self.around: Callable[[], dict[str, Any]] = dict  # The iterators around our loops.
        self.carried: dict[str, Any] | None = None  # A checkpoint's, until it is put back.
        self.written: set[int] = set()  # The ids of the objects that a resume has written into.
        self.derived: dict[str, Any] = {}  # What the first set-up computed from loaded state.
        self.after_restore: set[str] = set()  # The variables that were assigned after a restore.
        self.moved: set[str] = set()  # The roots in which training has changed an array.
        self.has_settled_modules = False
        self.failure: str | None = None  # Why checkpoints lack the unnamed state.
        self._at_restore: dict[str, int] | None = None
        self._restored_at: dict[CodeType, int] = {}
        self._warn, self._say = warn, say
        self._imported: list[str] = []  # Since the first loop began, in order.
        self._told: set[str] = set()
        self._roots: dict[str, Any] = {}

    def read(self, only_live: bool) -> dict[str, Any]:
        if self.untracked.is_all:
            return {}
        found = self.variables.at_break if only_live else None
        found = self.variables.read(only_live) if found is None else found
        found = found | self.variables.on_stacks()
        return {k: v for k, v in found.items() if not self.untracked(label([k]))}

    def header_slots(self) -> dict[str, Slot]:
        if self.untracked.is_all or self.variables.at_break or not self.tracker.set_up.is_over:
            return {}
        return {k: v for k, v in self.headers.slots().items() if not self.untracked(label([k]))}

    def covers(self, value: Any) -> bool:
        """After a resume: whether the checkpoint has decided all that this object holds."""
        is_first = self.tracker.set_up.baseline.number_of(value) is not None
        return is_first or id(value) in self.written

    # What the code does.

    def before_restore(self) -> None:
        if self._at_restore is None:
            self._at_restore = {name: id(value) for name, value in self.read(False).items()}
            self._restored_at = {f.f_code: f.f_lasti for f in self.variables.frames().values()}

    def hold(self, roots: Mapping[str, Any]) -> None:
        """A framework's objects. Like variables, they join the baseline at the first loop."""
        self.held |= {f"Trainer:{name}": value for name, value in roots.items()}
        self.tracker.set_up.note_settings(roots.values())

    def hold_at_once(
        self, roots: Mapping[str, Any], loads_itself: Callable[[Any], bool] = lambda value: False
    ) -> None:
        """For callbacks: what their first hooks compute from loaded state must count as changed."""
        new = {f"Trainer:{name}": value for name, value in roots.items()}
        self.self_loading |= {name for name, value in new.items() if loads_itself(value)}
        with self.tracker.set_up.noting(new) as stored:
            stored.append(self.tracker.lookup().exempt.content_addresses())
        self.hold(roots)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """An object that runmgr trips over must not end the training, or its checkpoints."""
        try:
            yield
        except Warning:
            raise
        except Exception as error:
            self.failure = (
                f"runmgr failed to look at the unnamed state ({type(error).__name__}: {error})"
            )
            if self._is_news("failure"):
                self._warn(
                    f"{self.failure}. Checkpoints hold only what has a name, and a resume will "
                    "stop. Pass all that training changes to run.restore, and set "
                    "runmgr.untracked: all"
                )

    def begin_loop(self) -> None:
        """An outermost loop begins."""
        with self._guarded():
            self._begin_loop()
        self.tracker.set_up.end()

    def _begin_loop(self) -> None:
        tracker, set_up = self.tracker, self.tracker.set_up
        self.variables.begin_outermost()
        # An operand is no root, since the set-up may have computed it from loaded state.
        variables = {k: v for k, v in self.read(only_live=False).items() if not is_operand(k)}
        if set_up.is_over:
            tracker.forget_dropped()
            self.naming.name_new(variables)
            return
        named = {
            name: each for name, each in tracker.objects.items() if name in set_up.baseline.roots
        }
        # The set-up may have given a module or an optimizer hooks or settings since it was named.
        again = {
            n: e.value
            for n, e in named.items()
            if e.kind in MODELS and not self.has_settled_modules
        }
        earlier = set(set_up.baseline.roots)
        held = {name: value for name, value in self.held.items() if name not in earlier}
        states = [id(each) for name in again for each in named[name].stored_whole()]
        managers = {name: variables[name] for name in filter(is_manager, variables)}
        others = {name: value for name, value in variables.items() if name not in managers}
        self.modules = {} if self.untracked.is_all else {SWITCHES: Switches()}
        roots = again | held | others | {DATA: self.data} | self.modules
        with set_up.noting(roots, states) as stored:
            self.naming.name_all(variables, earlier)
            stored.append(weights := tracker.lookup().exempt.content_addresses())
        while roots := self._new_roots():
            with set_up.noting(roots) as stored:
                stored.append(weights)
        with set_up.noting(managers) as stored:  # Last, so that they lead only to their own.
            stored.append(weights)
        set_up.note_settings(())
        self.headers.note_set_up(self._note_late(variables))
        set_up.end()
        self.imports.repeat(name for name in self.were_imported if not self.untracked(name))

    def _new_roots(self, modules: Mapping[str, ModuleType] | None = None) -> dict[str, Any]:
        """For these modules, or else for those that the baseline has yet to take in."""
        if self.untracked.is_all:
            return {}
        running = self.variables.frames().values()
        modules = modules or self.imports.missing(self.tracker.set_up.baseline, running)
        roots = {imports.PREFIX + k: v for k, v in modules.items() if not self.untracked(k)}
        self.modules |= roots
        return roots

    def _on_import(self, modules: dict[str, ModuleType]) -> None:
        """What their own code has made is set-up, however late that has run."""
        if not (set_up := self.tracker.set_up).is_over:
            return
        with self._guarded():
            roots = self._new_roots(modules)
            self._imported += [name for name in modules if imports.PREFIX + name in roots]
            while roots:
                known = self._known(self.read(only_live=False))
                set_up.add_late(roots, known, [*imports.borrowed(modules)])
                roots = self._new_roots()

    def _note_late(self, variables: Mapping[str, Any]) -> Container[str]:
        """On a resume, code after `run.restore` sees the checkpoint's state. Returns what it
        has computed from that."""
        if (earlier := self._at_restore) is None:
            return ()
        self.after_restore = {k for k, v in variables.items() if earlier.get(k) != id(v)}
        lookup = self.tracker.lookup()
        given = [each.value for each in self.tracker.objects.values() if not each.is_found]
        loaded = [p for e in given for p in (e.modules() if isinstance(e, nn.Module) else [e])]
        loaded += [group for e in given if isinstance(e, Optimizer) for group in e.param_groups]

        def leads_to_loaded(value: Any) -> bool:
            (search := Search(lookup.baseline, Exempt(), sees_data=False)).reach([value])
            return any(map(search.has_seen, loaded))

        ids = set(map(id, loaded))
        sources = derived.Sources(lambda value: id(value) in ids, leads_to_loaded)
        found = derived.find(self.variables, self._restored_at, sources)
        # One that has noted the loaded state is stored whole.
        late = [k for k in self.after_restore if is_manager(k) and leads_to_loaded(variables[k])]
        lookup.baseline.forget(late)
        for name in late:
            self.tracker.set_up.sums.pop(name, None)
        self._take_first_values(
            [e for e in found.values() if e.owner is not None or e.name in variables]
        )
        return found

    def _take_first_values(self, targets: list[derived.Target]) -> None:
        first, set_up = self.derived, self.tracker.set_up
        targets = [each for each in targets if not self.untracked(label([each.name]))]
        self.derived = copy.deepcopy({e.name: first.get(e.name, e.value) for e in targets})
        if not (due := [each for each in targets if each.name in first]):
            return
        roots = {k: v for each in due for k, v in each.put(first[each.name]).items()}
        self.variables.assign(roots)
        with set_up.noting(roots):
            search = Search(set_up.baseline, Exempt(), sees_data=False)
            search.reach(map(set_up.baseline.root, set_up.baseline.roots))
            for changed in search.changed.values():  # Such as a closure over one of them.
                changes.accept(changed)

    def begin_pass(self, noted: list[openings.Earlier]) -> None:
        self.opening, self.edits = noted, openings.Edits()

    def rewind_pass(self, named: Mapping[str, Any]) -> None:
        """Put the samplers and streams as they were when the pass began."""
        self.edits.last = []
        openings.rewind(self.opening)
        self.tracker.load_opening(named)

    def take_up_pass(self, sources: Iterable[Any], named: Mapping[str, Any]) -> None:
        self.rewind_pass(named)
        self.opening = openings.note(sources)  # With those that had not changed by the checkpoint.

    def fetching(self, number: int) -> AbstractContextManager[None]:
        return self.edits.fetching(number, self.opening)

    def name_new(self) -> None:
        with self._guarded():
            self.naming.name_new(self.read(only_live=False))

    def on_break(self) -> None:
        self.variables.at_break = self.variables.read(only_live=True)

    def close(self) -> None:
        self.variables.at_break, self.held, self.data = None, {}, None
        self.begin_pass([])

    # A save.

    def search(self, variables: Mapping[str, Any]) -> Lookup:
        lookup = self.lookup()
        lookup.search.reach(self._known(variables), are_known=True)
        lookup.search.reach([*variables.values(), self.data, *self.held.values()])
        return lookup

    def _known(self, variables: Mapping[str, Any]) -> list[Any]:
        """The roots that still are what they were in the baseline."""
        roots = {**variables, DATA: self.data, **self.held, **self.modules}
        known = [v for name, v in roots.items() if self.tracker.set_up.baseline.is_root(name, v)]
        return known + [each.value for each in self.tracker.objects.values()]

    def lookup(self) -> Lookup:
        lookup = self.tracker.lookup()
        if self.untracked:  # Even if another variable or a closure leads to it too.
            found = self.variables.read().items()
            left = [value for name, value in found if self.untracked(label([name]))]
            lookup.left_alone = [*lookup.left_alone, *left]
        return lookup

    def look(self) -> Lookup:
        """Search the program for changes."""
        with self._guarded():
            if self.carried is None and not self.failure:
                return self._look()
        return self.tracker.lookup()

    def _look(self) -> Lookup:
        if is_over := self.tracker.set_up.is_over:
            self.name_new()
        self._roots = self.read(only_live=True) if is_over else {}
        while True:
            if not self.naming.name_changed(lookup := self.search(self._roots)):
                return lookup

    def encode(self, encoder: Encoder, lookup: Lookup) -> dict[str, Any]:
        if self.carried is not None:
            scope = Scope(keeps_sharing=True)
            return {k: encoder.encode(v, f"unnamed/{k}", scope) for k, v in self.carried.items()}
        with self._guarded():
            if not self.failure:
                return self._encode(encoder, lookup)
        return {"failure": self.failure}

    def _encode(self, encoder: Encoder, lookup: Lookup) -> dict[str, Any]:
        variables, self._roots = self._roots, {}
        baseline, named = lookup.baseline, self.tracker.objects
        is_new = {name: baseline.number_of(each.value) is None for name, each in named.items()}
        is_new |= dict.fromkeys(self.out_of_reach, False)
        models = {
            n: e.value for n, e in named.items() if e.is_found or (e.kind in MODELS and is_new[n])
        }
        in_containers = np.sort(np.concatenate(encoder.shared.in_containers_by_address()))
        touched = set[str]()

        def is_stored(value: Any) -> bool:
            return bool(bulk.search(in_containers, bulk.ids_of([value]))[0][0])

        def deltas() -> Iterator[Delta | Composed]:
            done, graph = set[int](), encoder.graph
            while True:
                for delta in changes.deltas(lookup.search, done, is_stored, self.untracked):
                    touched.add(delta.target.path[0])
                    self.moved |= {delta.target.path[0]} if delta.data else set()
                    yield delta
                if not graph.put_off:
                    return
                yield graph.rest_of(graph.put_off.pop())

        held = {k: v for k, v in self.held.items() if not baseline.is_root(k, v)}
        state: dict[str, Any] = {
            "names": models,
            "data": self.data if _can_be_stored(self.data) else None,
            "held": {
                k: Whole(parts.own_attributes(v)) if type(v) is parts.Selection else v
                for k, v in held.items()
            },
            "variables": {k: v for k, v in variables.items() if not baseline.is_root(k, v)},
            "around": {call: Whole(places) for call, places in self.around().items()},
            "opening": openings.differing(self.opening),
            "edits": [dict(self.edits.log)],
            "headers": {name: each.value for name, each in self.header_slots().items()},
            "changes": Later(deltas()),
        }
        known = set(encoder.tensors)
        wrapped = {
            k: Whole(v) if k != "data" and type(v) in (list, dict) else v for k, v in state.items()
        }
        node = encoder.encode(wrapped, "unnamed", self._scope(lookup, models))
        graph = encoder.graph
        self.note_unstored(graph)
        unreadable = {
            label(baseline.path(n)): type(v).__name__ for n, v in lookup.search.unreadable.items()
        }
        unreadable = {
            where: kind for where, kind in unreadable.items() if not self.untracked(where)
        }
        self._tell_unreadable(unreadable)
        self._tell_if_large(encoder, known, lookup)
        sums = self.tracker.set_up.sums
        notes = {
            "kinds": {name: each.kind for name, each in named.items() if each.is_found},
            "per_rank": [name for name in models if named[name].per_rank],
            "roots": baseline.roots,
            "live": list(variables),
            "touched": sorted(touched),
            "twins": lookup.twins(),
            "is_joined": graph.has_joined,
            "unreadable": list(unreadable),
            "settings": self.tracker.set_up.settings,
            "sums": {
                k: sums[k]
                for k in (*variables, DATA, *self.held)
                if k in sums and k not in self.moved
            },
            "derived": self.derived,
            "turns": {} if self.variables.at_break else self.variables.turns(),
            "after_loops": self.variables.after_loops,
            "imports": self._imported,
            "next_hook": RemovableHandle.next_id,
        }
        return {"state": node, "notes": encoder.encode(notes, "unnamed/notes")}

    def _scope(self, lookup: Lookup, models: Mapping[str, Any]) -> Scope:
        stand_ins: dict[int, Any] = {
            id(e): Supplied(description(e)) for e in lookup.left_alone if not rng.is_global(e)
        }
        for each in self.tracker.objects.values():
            for value in each.stored_whole() if each.kind == OPTIMIZER else ():
                stand_ins[id(value)] = Composed("defaultdict", [dict, {}])
        names = {key: name for key, name in lookup.names.items() if name not in models}
        return Scope(
            names,
            owner_of=lookup.weight_of,
            search=lookup.search,
            is_container=True,
            is_unnamed=True,
            keeps_sharing=True,
            stand_ins=stand_ins,
            is_left=self.untracked,
        )

    # What the user is told, once.

    def _is_news(self, what: str) -> bool:
        is_news = what not in self._told
        self._told.add(what)
        return is_news

    def note_unstored(self, graph: Graph) -> None:
        found = {shown(k): v for k, v in graph.unstored.items() if not k.startswith(HEADERS)}
        found = {where: each for where, each in found.items() if not self.untracked(where)}
        kinds = {where: each.description.rpartition(":")[2] for where, each in found.items()}
        self._tell_unreadable({w: kinds[w] for w, each in found.items() if each.content == -1})
        for where in (
            w for w, each in found.items() if each.content != -1 and self._is_news(kinds[w])
        ):
            self._warn(
                f"Training has made or changed {where} (a {kinds[where]}), which no checkpoint can "
                "hold. A resume will stop, unless the code that it runs again makes the same. Keep "
                "the values in tensors, arrays, lists or dicts, or give the object that holds it "
                "state_dict() and load_state_dict() and pass that to run.restore.\n"
                + _or_else(where)
            )

    def _tell_unreadable(self, kinds: Mapping[str, str]) -> None:
        if new := [where for where, kind in kinds.items() if self._is_news(kind)]:
            self._warn(
                f"runmgr cannot look into {listed(f'{each} (a {kinds[each]})' for each in new)}. "
                "A resume leaves that as the code makes it, and has the verdict `unchecked`. If "
                "training changes it, give the object that holds it state_dict() and "
                f"load_state_dict(), and pass that to run.restore.\n{_or_else(new[0])}"
            )

    def _tell_if_large(self, encoder: Encoder, known: set[str], lookup: Lookup) -> None:
        sizes: dict[str, int] = {}
        pieces = [
            (path, each.nbytes) for path, each in encoder.tensors.items() if path not in known
        ]
        packs = (each for each in encoder.shared.packs if each.path.startswith("unnamed/"))
        pieces += [(each.path, sum(block.nbytes for block in each.pack.blocks)) for each in packs]
        for path, count in pieces:
            where = shown("/".join(path.split("/")[:3]))
            sizes[where] = sizes.get(where, 0) + count
        if sum(sizes.values()) < _WORTH_A_WORD:
            return
        learners = [e.value for e in self.tracker.objects.values() if e.kind == OPTIMIZER]
        states = [
            v for e in learners for s in e.state.values() if type(s) is dict for v in s.values()
        ]
        rest = [*lookup.parameters.values(), *states, *(encoder.tensors[path] for path in known)]
        named = sum(getattr(each, "nbytes", 0) for each in rest)
        if sum(sizes.values()) > named and self._is_news(""):
            where = max(sizes, key=sizes.__getitem__)
            self._say(
                f"training has changed {where}, which adds {size(sizes[where])} to each "
                "checkpoint. If it is only a cache, leave it out with  "
                f"runmgr.untracked: [{_pattern(where)}]"
            )


def shown(path: str) -> str:
    """A path in the stored state, as the user would write it."""
    steps = path.split("/")
    steps = steps[2:] or steps[1:] if steps[0] == "unnamed" else steps
    return ".".join(
        [label(steps[:1]), *(s for s in steps[1:] if s not in ("attributes", "pieces"))]
    )


def _pattern(where: str) -> str:
    return where.partition("[")[0]


def _or_else(where: str) -> str:
    return f"If training does not depend on it:  runmgr.untracked: [{_pattern(where)}]"


def _can_be_stored(data: Any) -> bool:
    """An iterator is read again from the start of its pass, and a service is never stored."""
    return parts.shape_of(type(data)).role in (
        parts.Treatment.OBJECT,
        parts.Treatment.VALUE,
        parts.Treatment.CONSTANT,
    ) and not hasattr(type(data), "__next__")
