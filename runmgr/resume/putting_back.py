"""Putting a checkpoint's unnamed state back into the program.

This happens more than once in a resume. Before the last time, code that has yet to run again may
still make what is missing, and must not find its own work done. So until then nothing is reported,
no iterator is moved, and no layers, groups or hooks are touched.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from runmgr.errors import Misfit
from runmgr.objects import changes, headers, openings, parts, recipes, rng
from runmgr.objects.baseline import label
from runmgr.objects.instances import ABSENT
from runmgr.objects.loader import Loader, NoService
from runmgr.objects.records import Composed, Delta
from runmgr.objects.search import Search
from runmgr.objects.switches import Switches
from runmgr.objects.variables import is_manager, is_operand
from runmgr.resume.set_ups import Comparison
from runmgr.tracked import imports
from runmgr.tracked.kinds.base import STATEFUL
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.set_up import is_setting, setting_name
from runmgr.tracked.telling import HEADERS, shown
from runmgr.tracked.unnamed import DATA, SWITCHES, Unnamed

_LAST = (*parts.MOVING, Switches)  # A `with` block on the way would note the switches.
_LAYERS_AND_HOOKS = {k for k, v in vars(torch.nn.Module()).items() if isinstance(v, dict | set)}


def _is_structure(attribute: Any) -> bool:
    is_optimizers = attribute == "param_groups" or str(attribute).startswith("_optimizer_")
    return is_optimizers or attribute in _LAYERS_AND_HOOKS


def _turn(target: Any) -> tuple[bool, bool]:
    """A table may share an array's memory, and moving an iterator runs code that reads the rest."""
    return isinstance(target, parts.MOVING), recipes.is_refilled(type(target))


class Outcome:
    """How the program differs from the checkpoint, once all is put back."""

    def __init__(self) -> None:
        self.losses: dict[str, str] = {}  # The cause, by the value's label.
        self.differences: list[str] = []  # What today's code gives other values, or no longer has.
        self.unreadable: list[str] = []
        self.missing_services: list[str] = []


class PuttingBack:
    """One time of putting back."""

    def __init__(
        self, unnamed: Unnamed, notes: Mapping[str, Any], lookup: Lookup, is_last: bool
    ) -> None:
        self.outcome = Outcome()
        self.has_trained = True  # If not, the checkpoint says nothing of what training changes.
        self.takes_generators = True  # No two ranks may be given the same.
        self.goes_on_alike = False  # See `Start`.
        self._unnamed = unnamed
        self._notes = notes
        self._lookup = lookup
        self._baseline = lookup.baseline
        self._is_last = is_last
        self._loader: Loader = lookup.loader()
        self._assigned: set[str] = set()  # The settings that training has changed.
        self._root = ""  # The root that is being worked on.

    @contextmanager
    def _within(self, path: list[str]) -> Iterator[None]:
        self._root = path[0]
        try:
            yield
        except Misfit as misfit:
            self._lose(label(path), misfit)
        finally:
            self._root = ""

    def _lose(self, path: str, misfit: Misfit) -> None:
        where, root = shown(path), self._unnamed.tracker.objects.get(self._root)
        if path.startswith(HEADERS):
            return
        if isinstance(misfit, NoService):
            self.outcome.missing_services.append(where)
        elif not (self._unnamed.untracked(where) or (root and root.kind == STATEFUL)):
            cause = str(misfit).replace(f"{path} is", "it is", 1)
            cause = re.sub(r"^unnamed/\S+", lambda inner: shown(inner[0]), cause)
            self.outcome.losses.setdefault(where, cause)

    def _built(self, live: Any, saved: Any, path: str) -> Any:
        try:
            return self._loader.build(live, saved, path)
        except Misfit as misfit:
            self._lose(path, misfit)
            return ABSENT

    def only(self, state: Mapping[str, Any], roots: Collection[str]) -> None:
        """Before the first loop: the changes in these named objects."""
        self._loader.may_run_code, self._loader.on_misfit = False, self._lose
        self._change(
            [e for e in state["changes"] if type(e) is not Delta or e.target.path[0] in roots],
            roots,
        )
        self._loader.on_misfit = None

    def results(self, state: Mapping[str, Any]) -> None:
        """What a loop that is skipped had left. What does not fit stays as it is."""
        self._loader.may_run_code, self._loader.on_misfit = False, self._lose
        now = self._unnamed.variables.read()
        values = {
            name: self._built(now.get(name), saved, name)
            for name, saved in state["variables"].items()
            if not self._unnamed.untracked(label([name]))
        }
        self._change(state["changes"], roots=())
        self._unnamed.variables.assign({k: v for k, v in values.items() if v is not ABSENT})

    def everything(
        self, state: Mapping[str, Any], around: tuple[str, Callable[[], list[Any]]] | None
    ) -> None:
        """`around`: which of our loops is running, and the iterators that are around it."""
        unnamed, loader, notes = self._unnamed, self._loader, self._notes
        loader.may_run_code, loader.on_misfit = self._is_last, self._lose
        loader.in_use = {id(self._baseline.find(path)) for path in notes.get("in_use", ())}
        RemovableHandle.next_id = max(RemovableHandle.next_id, notes["next_hook"])
        now, named = unnamed.read(only_live=False), unnamed.tracker.objects
        for name, saved in state["names"].items():
            live, path = named[name].value if name in named else None, f"unnamed/names/{name}"
            if name in notes["kinds"]:
                with suppress(Misfit):  # If the code still needs it, what holds it fails too.
                    loader.build(live, saved, path)
            else:
                self._built(live, saved, path)
        if state["data"] is not None and unnamed.data is not None:
            data = self._built(unnamed.data, state["data"], f"unnamed/data/{DATA}")
            unnamed.data = unnamed.data if data is ABSENT else data
        self._held(state["held"])
        values = {n: self._baseline.root(n) for n in notes["live"] if n in now}
        for name, saved in state["variables"].items():
            is_over = (is_manager(name) or is_operand(name)) and name not in now
            if not (is_over or unnamed.untracked.is_all or unnamed.untracked(label([name]))):
                values[name] = self._built(now.get(name), saved, f"unnamed/variables/{name}")
                self._baseline.mark_root(name)
        pairs = zip(unnamed.stream, state.get("stream", ()), strict=False)
        for index, (live, saved) in enumerate(pairs if self._is_last else ()):
            made = self._built(live, saved, f"unnamed/stream/{DATA}")
            unnamed.stream[index] = live if made is ABSENT else made
        self._change(state["changes"], None)
        for name, value in notes.get("switches_at_break", {}).items():
            if around and self._is_last:
                with self._within([SWITCHES]):
                    unnamed.switches.write(name, value)
        values = {
            k: v for k, v in values.items() if v is not ABSENT and now.get(k, ABSENT) is not v
        }
        is_due = around and (self._is_last or around[0] == "epochs")
        stored = state["around"].get(around[0], []) if around and is_due else []
        slots = around[1]() if around and stored else []
        self._headers(state.get("headers", {}), {id(each.value) for each in slots})
        self._wind(slots, stored)
        left = unnamed.headers.left_to_the_code() if self.goes_on_alike else None
        turns = unnamed.variables.turns(left)
        for name in turns.keys() & notes["turns"].keys():
            values.pop(name, None)
            if turns[name] != notes["turns"][name] and not self._lookup.has_changes:
                self._lose(
                    label([name]), Misfit(_OTHER_TURN.format(notes["turns"][name], turns[name]))
                )
        for name in unnamed.variables.assign(values):
            if is_manager(name):
                self._lose(label([name]), Misfit("it is another object here"))
            else:
                self._lacks(name)
        if not (self._is_last and unnamed.opening):
            opening = self._built(None, state["opening"], "unnamed/opening/the sampler")
            unnamed.opening = [] if opening is ABSENT else [openings.Earlier(*e) for e in opening]
            edits = self._built(None, state["edits"][0], "unnamed/edits/the stream")
            unnamed.edits.log = {} if edits is ABSENT else edits
        unnamed.written |= loader.written()
        models = {name: loader.result_of(saved) for name, saved in state["names"].items()}
        self._adopt({name: value for name, value in models.items() if value is not ABSENT})
        loader.on_misfit = None

    def _headers(self, stored: Mapping[str, Any], apart: set[int]) -> None:
        unnamed, unreadable = self._unnamed, self.outcome.unreadable[:]
        is_due = self._is_last and self.goes_on_alike and unnamed.has_headers()
        for loop, slots in unnamed.headers.slots(apart).items() if is_due else ():
            own = [name for name in stored if f"{name} ".startswith(f"{loop} ")]
            try:
                if set(own) - set(slots) and set(slots) - set(own):
                    raise Misfit(headers.OTHER_ITEMS)
                for name in filter(slots.__contains__, own):
                    value = self._built(slots[name].value, stored[name], HEADERS + name)
                    if value is not ABSENT:
                        slots[name].put(value)
            except Misfit as misfit:
                self._lose(f"a `for` in {loop.rpartition(':')[0]}", misfit)
        self.outcome.unreadable = unreadable

    def _held(self, stored: Mapping[str, Any]) -> None:
        """A framework's objects that came after the first loop, as those of a second `fit` do."""
        for name in stored.keys() & self._unnamed.held.keys():
            live, path = self._unnamed.held[name], f"unnamed/held/{name}"
            if type(live) is parts.Selection:
                self._loader.put_attributes(live, live, stored[name], path)
            elif self._built(live, stored[name], path) not in (live, ABSENT):
                self._lose(path, Misfit("it is of another class here"))

    def _wind(self, slots: list[headers.Slot], stored: list[Any]) -> None:
        for slot, saved in zip(slots, stored, strict=False):
            try:
                value = self._loader.build(slot.value, saved, "it")
                if not (value is slot.value or type(saved) is tuple or self.goes_on_alike):
                    raise Misfit("it reads other values here")
                slot.put(value)
            except Misfit as misfit:
                self._lose(f"the {type(slot.value).__name__} around the loop", misfit)

    def _lacks(self, root: str) -> None:
        """The code has been edited. If it has gained nothing, the value is no longer needed."""
        has_gained = not set(self._baseline.roots) <= set(self._notes["roots"])
        if root.startswith(imports.PREFIX):
            self._lose(
                label([root]), Misfit("the code has not imported it; do that before the loop")
            )
        elif has_gained or ":" not in root:
            self._lose(label([root]), Misfit("this code has no such variable; it may be renamed"))
        elif not self._unnamed.untracked(label([root])):
            self.outcome.differences.append(label([root]))

    def _change(self, deltas: list[Any], roots: Collection[str] | None) -> None:
        baseline, untracked = self._baseline, self._unnamed.untracked
        search = Search(baseline, self._lookup.exempt, sees_data=False)
        starts = [baseline.root(name) for name in (baseline.roots if roots is None else roots)]
        search.reach(starts)
        followed: set[int] = set()
        while fresh := search.changed.keys() - followed:  # The replay may have let go of some.
            followed |= fresh
            search.reach([part for n in fresh for part in changes.first_parts(search.changed[n])])
        due = [found for each in deltas if type(each) is Delta and (found := self._target(each))]
        spared = set() if self._is_last else _structures(baseline, [target for _, target, _ in due])
        spared |= {
            id(target)
            for delta, target, _ in due
            if not self._is_last and (isinstance(target, _LAST) or _wraps_step(delta))
        }
        targets = {id(target) for _, target, _ in due}
        for number, changed in search.changed.items():
            path = baseline.path(number)
            if id(changed.value) not in targets and self._may_undo(changed.value, path, roots):
                with self._within(path):
                    rule = self._rule(changed.value, path, targets)
                    changes.undo(changed, label(path), untracked, rule)
        for delta, target, place in sorted(due, key=lambda each: _turn(each[1])):
            is_shared = not self.takes_generators and isinstance(target, rng.GENERATOR_TYPES)
            if (
                id(target) not in spared
                and id(target) not in self._lookup.exempt.whole
                and not is_shared
            ):
                with self._within(delta.target.path):
                    rule = self._rule(target, delta.target.path, targets)
                    changes.apply(delta, target, place, self._loader, untracked, rule)
                self._unnamed.written.add(id(target))
                self._assigned |= {setting_name(target, name) for name in delta.attributes}

        for rest in (each for each in deltas if type(each) is not Delta):
            self._built(None, rest, "the depths of the unnamed state")

    def _loads_itself(self, root: str) -> bool:
        named = self._unnamed.tracker.objects.get(root)
        return named.kind == STATEFUL if named else root in self._unnamed.self_loading

    def _rule(self, value: Any, path: list[str], targets: set[int]) -> changes.MayUndo:
        """What a `load_state_dict` has set stays, unless it is a setting or we fill the old one."""
        loaded = self._lookup.exempt.attributes.get(id(value), ())
        loads_itself = self._loads_itself(path[0])

        def may_undo(key: Any, first: Any) -> bool:
            if key in loaded or id(first) in targets:
                return key not in loaded
            if loads_itself:
                return self.has_trained and is_setting(key, first)
            # A model's own loader may have replaced what we cannot look into.
            is_foreign = parts.shape_of(type(first)).role is parts.Treatment.FOREIGN
            return not (self._lookup.is_plain_load and is_foreign)

        return may_undo

    def _may_undo(self, value: Any, path: list[str], roots: Collection[str] | None) -> bool:
        root = self._unnamed.tracker.objects.get(path[0])
        if (roots is not None and path[0] not in roots) or self._unnamed.untracked(label(path)):
            return False
        if self._loader.has_filled(value):  # It is a part of a named container.
            return False
        if (
            root
            and id(root.value) in self._lookup.exempt.whole
            and not (root.has_members and self._is_last)
        ):
            return False
        if root and roots is not None and root.kind != STATEFUL:
            return False
        is_structure = isinstance(value, torch.nn.Module | Switches) or _is_structure(path[-1][1:])
        return self._is_last or not is_structure

    def _target(self, delta: Delta) -> tuple[Delta, Any, Any] | None:
        path = delta.target.path
        is_variable = path[0] not in self._unnamed.held and ":" in path[0]
        if self._unnamed.untracked(label(path)) or (self._unnamed.untracked.is_all and is_variable):
            return None
        if path[0] not in self._baseline.roots:
            self._lacks(path[0])
            return None
        with self._within(path):
            target = self._built(None, delta.target, label(path))
        return None if target is ABSENT else (delta, target, self._baseline.row_of(target))

    def _adopt(self, models: Mapping[str, Any]) -> None:
        """The checkpoint says which object each of these names stands for."""
        tracker = self._unnamed.tracker
        for name, value in models.items():
            known = [each for each in tracker.names_of([value]) if each != name]
            if name not in tracker.objects or tracker.objects[name].value is not value:
                for other in (each for each in known if tracker.objects[each].is_found):
                    tracker.forget(other)
                tracker.adopt(name, value, name in self._notes["per_rank"]).is_rebuilt = True
        self._lookup.look_again()

    def compare(self, has_same_setup: bool, is_edited: bool) -> None:
        """At the very end: what training had not changed must be as it was."""
        unnamed, notes, outcome = self._unnamed, self._notes, self.outcome
        self._lookup.tie(notes["twins"])
        variables = {k: v for k, v in unnamed.read(only_live=False).items() if k in notes["live"]}
        search, loaded = unnamed.search(variables).search, []
        for number, changed in search.changed.items():
            path = self._baseline.path(number)
            loads_itself = self._loads_itself(path[0])
            if loads_itself or self._loader.has_filled(changed.value):
                loaded.append(number)
            is_known = changed.has_new_data and changed.row in changed.group.digests
            is_known &= not loads_itself
            if (
                is_known
                and self._may_undo(changed.value, path, None)
                and not isinstance(changed.value, parts.MOVING)
            ):
                with self._within(path):
                    changes.undo_data(changed)
        outcome.unreadable += notes["unreadable"]
        comparison = Comparison(unnamed, notes, search, loaded)
        outcome.differences += comparison.settings(apart=self._assigned)
        for where, misfit in comparison.values(has_same_setup, is_edited):
            if misfit:
                self._lose(where, misfit)
            else:
                outcome.differences.append(where)
        outcome.differences = [each for each in outcome.differences if not unnamed.untracked(each)]


_OTHER_TURN = (
    "its `for` loop was at {!r}, and is at {!r}. A plain loop around run.steps must start from its "
    "beginning in every attempt; run.epochs leaves out what is done"
)


def _wraps_step(delta: Delta) -> bool:
    """A scheduler that the code has yet to build would take that for the optimizer's own method."""
    return type(delta.attributes.get("step")) is Composed


def _structures(baseline: Any, targets: list[Any]) -> set[int]:
    """The owners of the layers, weights or hooks among these, with all their own containers."""
    changed, found = set(map(id, targets)), set[int]()
    for _, owner in baseline.of_kind((torch.nn.Module, torch.optim.Optimizer)) if changed else ():
        own = {id(item) for name, item in vars(owner).items() if _is_structure(name)}
        found |= {id(owner), *own} if own & changed else set()
    return found


def describe(outcome: Outcome) -> str:
    lines = "".join(f"\n  {where}: {cause}" for where, cause in list(outcome.losses.items())[:8])
    names = ", ".join(
        dict.fromkeys(each.partition("[")[0] for each in outcome.losses if " " not in each)
    )
    advice = f"\nIf training does not depend on it:  runmgr.untracked: [{names}]" if names else ""
    return f"this cannot be put back as it was:{lines}{advice}"
