"""All that training changes and that has no name: finding it at each save, and storing it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
from torch.utils.hooks import RemovableHandle

from runmgr.objects import authors, changes, foresight, masking, openings, parts, rng, tally
from runmgr.objects.baseline import label
from runmgr.objects.changes import Untracked
from runmgr.objects.encoder import Encoder
from runmgr.objects.graph import Graph, Scope
from runmgr.objects.headers import Headers
from runmgr.objects.iterators import is_iterator
from runmgr.objects.loaders import components
from runmgr.objects.names import description
from runmgr.objects.records import Composed, Delta, Later, Supplied, Whole
from runmgr.objects.switches import Switches, in_libraries
from runmgr.objects.variables import Variables, is_manager, is_operand
from runmgr.tensors import bulk
from runmgr.tracked import assignments, imports
from runmgr.tracked.after_restore import AfterRestore
from runmgr.tracked.fed import Fed
from runmgr.tracked.kinds.base import GENERATOR, MODULE, OPTIMIZER, SCHEDULER
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.naming import Naming
from runmgr.tracked.obstacles import Obstacles
from runmgr.tracked.telling import Telling
from runmgr.tracked.tracker import Tracker

DATA = "run.steps:data"  # The root of what the running `run.steps` was given.
SWITCHES = "torch:switches"
MODELS = (MODULE, OPTIMIZER, SCHEDULER)
_TRIES = 3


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
        self.modules: dict[str, Any] = {}  # As roots: those, and libraries' globals.
        self.were_imported: list[str] = []  # By the checkpoint's training.
        self.self_loading: set[str] = set()  # Those of them that load a state of their own.
        self.out_of_reach: set[str] = set()  # Names of what a service holds: never made anew.
        self.data: Any = None
        self.opening: list[openings.Earlier] = []
        self.edits = openings.Edits()
        self.stream: list[Any] = []  # An iterator that is not read again, and its batches ahead.
        self.around: Callable[[], dict[str, Any]] = dict  # The iterators around our loops.
        self.carried: dict[str, Any] | None = None  # A checkpoint's, until it is put back.
        self.written: set[int] = set()  # The ids of the objects that a resume has written into.
        self.after_restore = AfterRestore(tracker, self.variables, self.untracked)
        self.has_settled_modules = False
        self.failure: str | None = None  # Why checkpoints lack the unnamed state.
        self._telling = Telling(tracker, self.untracked, warn, say)
        self.obstacles = Obstacles(tracker, self._telling)
        self.switches = Switches()
        self.fed = Fed()
        self._switches_at_break: dict[str, Any] = {}
        self._imported: list[str] = []  # Since the first loop began, in order.
        self._roots: dict[str, Any] = {}
        self._owners: list[Any] = []  # Between two tries of a save.
        self._trips = 0  # Since it was last encoded.

    def read(self, only_live: bool) -> dict[str, Any]:
        if self.untracked.is_all:
            return {}
        found = self.variables.at_break if only_live else None
        found = self.variables.read(only_live) if found is None else found
        found = found | self.variables.on_stacks()
        return {k: v for k, v in found.items() if not self.untracked(label([k]))}

    def has_headers(self) -> bool:
        is_off = self.untracked.is_all or self.variables.at_break
        return self.tracker.set_up.is_over and not is_off

    def generators(self) -> dict[str, Any]:
        """The random generators in variables, and in the attributes of the user's objects there."""
        found = {} if self.untracked.is_all else self.variables.read()
        for name, value in list(found.items()):
            if parts.is_plain(type(value)) and authors.is_users(type(value)):
                found |= {f"{name}.{k}": v for k, v in parts.own_attributes(value).items()}
        named = set(map(id, [*self.tracker.of_kind(GENERATOR).values(), *rng.global_generators()]))
        return {
            f"{name} {rng.family_of(value)}": value
            for name, value in found.items()
            if issubclass(type(value), rng.GENERATOR_TYPES)
            and parts.shape_of(type(value)).data
            and not (id(value) in named or self.untracked(label([name])))
        }

    def covers(self, value: Any) -> bool:
        """After a resume: whether the checkpoint has decided all that this object holds."""
        is_first = self.tracker.set_up.baseline.number_of(value) is not None
        return is_first or id(value) in self.written

    # What the code does.

    def before_restore(self) -> None:
        self.after_restore.begin(lambda: self.read(only_live=False))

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
    def _guarded(self, is_repeated: bool = False) -> Iterator[None]:
        """An object that runmgr trips over must not end the training, or its checkpoints.

        A block that `is_repeated` gets more tries, as a thread may have changed it under our eyes.
        """
        try:
            yield
        except Warning:
            raise
        except Exception as error:
            self._trips += is_repeated
            if is_repeated and self._trips < _TRIES:
                return
            self.failure = (
                f"runmgr failed to look at the unnamed state ({type(error).__name__}: {error})"
            )
            self._telling.of_failure(self.failure)

    def begin_loop(self) -> None:
        """An outermost loop begins."""
        with self._guarded(), changes.undone(self.tracker.set_up.loads):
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
        states = [id(each) for name in again for each in named[name].loaded_into()]
        managers = {name: variables[name] for name in filter(is_manager, variables)}
        others = {name: value for name, value in variables.items() if name not in managers}
        self.modules = {} if self.untracked.is_all else {SWITCHES: self.switches} | in_libraries()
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
        self.headers.note_set_up(self.after_restore.end(variables))
        set_up.tally = tally.of(set_up.baseline)
        set_up.end()
        self.imports.note_libraries()
        self.imports.repeat(name for name in self.were_imported if not self.untracked(name))

    def _new_roots(self, modules: Mapping[str, ModuleType] | None = None) -> dict[str, Any]:
        """For these modules; or for what the code imports, or assigns where no walk looks."""
        if self.untracked.is_all:
            return {}
        baseline = self.tracker.set_up.baseline
        codes = [] if modules else imports.users_code(baseline, self.variables.frames().values())
        modules = modules or self.imports.missing(baseline, codes)
        roots: dict[str, Any]
        roots = {imports.PREFIX + k: v for k, v in modules.items() if not self.untracked(k)}
        if not roots:
            others = chain(assignments.roots(codes), baseline.attributes_of_constants().items())
            roots = {name: value for name, value in others if name not in self.modules}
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

    def begin_pass(self, noted: list[openings.Earlier], trial: openings.Trial) -> None:
        self.opening, self.edits = noted, openings.Edits()
        self.edits.trial, self.stream = trial, []

    def hold_stream(self, iterator: Any) -> None:
        self.begin_pass([], openings.Trial())
        self.stream = [iterator, []]

    def _as_the_pass_began(self) -> list[openings.Earlier]:
        return self.opening + self.edits.trial.changed

    def drop_data(self) -> None:
        self.data, self.opening, self.stream, self.edits.trial = None, [], [], openings.Trial()

    def rewind_pass(self, named: Mapping[str, Any]) -> None:
        """Put the samplers and streams as they were when the pass began."""
        self.edits.last = []
        openings.rewind(self._as_the_pass_began())
        self.tracker.load_opening(named)

    def take_up_pass(self, sources: Iterable[Any], named: Mapping[str, Any]) -> None:
        self.edits.keep(each.value for each in self.opening if each.content is not None)
        self.rewind_pass(named)
        self.opening = openings.note(sources)  # With those that had not changed by the checkpoint.

    def fetching(self, number: int) -> AbstractContextManager[None]:
        return self.edits.fetching(number, self.opening)

    def name_new(self) -> None:
        with self._guarded():
            self.naming.name_new(self.read(only_live=False))

    def on_break(self) -> None:
        self.variables.at_break = self.variables.read(only_live=True)
        self._switches_at_break = self.switches.read()

    def _thrown_since_break(self) -> dict[str, Any]:
        """With their earlier values. A loop that goes on must not find, say, gradients off."""
        then = self._switches_at_break if self.variables.at_break is not None else {}
        now = self.switches.read() if then else {}
        return {name: value for name, value in then.items() if now.get(name, value) != value}

    def close(self) -> None:
        self.variables.at_break, self.held, self.data = None, {}, None
        self.begin_pass([], openings.Trial())

    # A save.

    def search(self, variables: Mapping[str, Any]) -> Lookup:
        lookup = self.lookup()
        lookup.search.reach(self._known(variables), are_known=True)
        lookup.search.reach([*variables.values(), self.data, *self.stream, *self.held.values()])
        return lookup

    def _known(self, variables: Mapping[str, Any]) -> list[Any]:
        """The roots that still are what they were in the baseline."""
        roots = {**variables, DATA: self.data, **self.held, **self.modules}
        known = [v for name, v in roots.items() if self.tracker.set_up.baseline.is_root(name, v)]
        return known + [each.value for each in self.tracker.objects.values()]

    def lookup(self) -> Lookup:
        lookup = self.tracker.lookup()
        lookup.program = lookup.program._replace(imported=self.imports.find)
        if self.tracker.set_up.is_over:
            lookup.busy = self.fed.busy_queues(lookup.baseline)
        if self.untracked:  # Even if another variable or a closure leads to it too.
            found = self.variables.read().items()
            left = [value for name, value in found if self.untracked(label([name]))]
            lookup.left_alone = [*lookup.left_alone, *left]
        return lookup

    def look(self) -> Lookup:
        """Search the program for changes."""
        while self.carried is None and not self.failure:
            with self._guarded(is_repeated=True):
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
        with self._guarded(is_repeated=True):
            if not self.failure:
                found, self._trips = self._encode(encoder, lookup), 0
                return found
        return {"failure": self.failure}

    def _encode(self, encoder: Encoder, lookup: Lookup) -> dict[str, Any]:
        variables, self._roots = self._roots, {}
        baseline, named = lookup.baseline, self.tracker.objects
        is_new = {name: baseline.number_of(each.value) is None for name, each in named.items()}
        is_new |= dict.fromkeys(self.out_of_reach, False)
        models = {
            n: e.value
            for n, e in named.items()
            if e.is_found or (is_new[n] and e.is_looked_after())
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
                    yield delta
                if not graph.put_off:
                    break
                yield graph.rest_of(graph.put_off.pop())
            changed = [each.value for each in lookup.search.changed.values()]
            yield from lookup.placements([*encoder.shared.kept.values(), *changed])
            yield from lookup.gradients(
                lambda ids: graph.are_stored(ids) | bulk.search(in_containers, ids)[0]
            )

        held = {k: v for k, v in self.held.items() if not baseline.is_root(k, v)}
        around, left_alone = self.around(), set(map(id, lookup.left_alone))
        apart = {id(each) for places in around.values() for each in places}
        headers = self.headers.to_store(apart) if self.has_headers() else {}
        state: dict[str, Any] = {
            "names": models,
            "data": self.data if _can_be_stored(self.data) else None,
            "held": {
                k: Whole(parts.own_attributes(v)) if type(v) is parts.Selection else v
                for k, v in held.items()
            },
            "variables": {k: v for k, v in variables.items() if not baseline.is_root(k, v)},
            "stream": self.stream,
            "around": {call: Whole(places) for call, places in around.items()},
            "opening": openings.differing(self._as_the_pass_began(), self.edits.kept - left_alone),
            "edits": [dict(self.edits.log)],
            "headers": {k: v for k, v in headers.items() if not self.untracked(label([k]))},
            "changes": Later(deltas()),
        }
        known = set(encoder.tensors)
        wrapped = {
            k: Whole(v) if k != "data" and type(v) in (list, dict) else v for k, v in state.items()
        }
        scope = self.scope(lookup, models)._replace(owners=self._owners)
        node, graph = encoder.encode(wrapped, "unnamed", scope), encoder.graph
        self._owners = [] if self._owners else graph.owners.too_late
        self.note_unstored(graph)
        self.obstacles.judge(graph, lookup, self.self_loading)
        unreadable = {
            label(baseline.path(n)): type(v).__name__ for n, v in lookup.search.unreadable.items()
        }
        replayed = {*left_alone, *map(id, components.parts(self.data))}
        unreadable |= self.fed.find(lookup.search, graph, replayed)
        unreadable = {
            where: kind for where, kind in unreadable.items() if not self.untracked(where)
        }
        self._telling.of_unreadable(unreadable)
        self._telling.of_withheld(withheld := self.headers.withheld() if headers else [])
        self._telling.if_large(encoder, known, lookup)
        notes = {
            "kinds": {name: each.kind for name, each in named.items() if each.is_found},
            "twofold": [name for name, each in named.items() if each.is_twofold],
            "per_rank": [name for name in models if named[name].per_rank],
            "roots": baseline.roots,
            "live": list(variables),
            "touched": sorted(touched),
            "twins": lookup.twins(),
            "in_use": foresight.still_in_use(graph, lookup.search),
            "is_joined": graph.has_joined,
            "unreadable": [*unreadable, *withheld],
            "settings": self.tracker.set_up.settings,
            "tally": self.tracker.set_up.tally,
            "draws": self.tracker.set_up.draws,
            "derived": self.after_restore.first_values,
            "turns": {} if self.variables.at_break else self.variables.turns(),
            "switches_at_break": self._thrown_since_break(),
            "after_loops": self.variables.after_loops,
            "imports": self._imported + self.imports.late_libraries(),
            "next_hook": RemovableHandle.next_id,
        }
        return {"state": node, "notes": encoder.encode(notes, "unnamed/notes")}

    def scope(self, lookup: Lookup, models: Mapping[str, Any]) -> Scope:
        stand_ins: dict[int, Any] = self.imports.stand_ins()
        stand_ins |= {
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
            busy=set(map(id, lookup.busy)),
            is_left=self.untracked,
            masks=masking.of(lookup.baseline),
        )

    def needs_another_try(self) -> bool:
        """It has tripped, or has stored a tensor and then met the one in whose memory that lies."""
        return bool(self._owners or self._trips) and not self.failure

    def note_unstored(self, graph: Graph) -> None:
        self._telling.of_unstored(graph)


def _can_be_stored(data: Any) -> bool:
    """An iterator is read again from the start of its pass, and a service is never stored."""
    return parts.shape_of(type(data)).role in (
        parts.Treatment.OBJECT,
        parts.Treatment.VALUE,
        parts.Treatment.CONSTANT,
    ) and not is_iterator(data)
