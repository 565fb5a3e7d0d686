"""Loading a checkpoint into tracked objects: when they are named, and again on re-entry."""

import functools
import itertools
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from runmgr.config.hparams import Change, same
from runmgr.errors import CheckpointError, Misfit
from runmgr.messages import failing_to, listed, notice, warn
from runmgr.objects.changes import noting_edits
from runmgr.objects.compare import fingerprint
from runmgr.objects.graph import Scope
from runmgr.objects.records import fit_tree
from runmgr.ranks.group import Ranks
from runmgr.resume import imported
from runmgr.resume.putting_back import Outcome, PuttingBack
from runmgr.resume.retuner import Retuner
from runmgr.store.paths import shown
from runmgr.tracked.kinds.base import MODULE, OPTIMIZER, SCHEDULER, STATEFUL
from runmgr.tracked.kinds.optimizer import TrackedOptimizer
from runmgr.tracked.kinds.table import KINDS
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.reader import Saved, Sharing
from runmgr.tracked.results import LoopKey, Results
from runmgr.tracked.telling import shown as shown_path
from runmgr.tracked.tracker import Stored
from runmgr.tracked.unnamed import MODELS, Unnamed


class Restorer:
    """One checkpoint, from when it is read until training goes on from it."""

    def __init__(
        self,
        saved: Saved,
        unnamed: Unnamed,
        ranks: Ranks,
        device: torch.device,
        changes: Sequence[Change],
        is_edited: bool = False,
    ) -> None:
        self.goes_on_alike = False  # See `Start`.
        self._saved: Saved | None = saved
        self._source = shown(saved.path)
        # What is known of the unnamed state. Formats 1 and 2 and imports have none.
        self._notes: dict[str, Any] | None = saved.get("unnamed", "notes", place=None)
        if self._notes:  # Each rank has found its own, such as a best model that only one keeps.
            leads = saved.get("unnamed", "notes", self._notes, shared=True) if ranks.rank else {}
            for name in leads.get("kinds", {}).keys() - self._notes["kinds"].keys():
                del saved.kinds[name]
            saved.kinds |= self._notes["kinds"]
        self._kinds = saved.kinds
        self._unnamed, tracker = unnamed, unnamed.tracker
        tracker.set_up.awaits_state, unnamed.naming.expected = True, self._kinds
        unnamed.variables.after_loops = self._notes["after_loops"] if self._notes else {}
        unnamed.were_imported = (self._notes or {}).get("imports", [])
        if self._notes and not (changes or is_edited):
            unnamed.after_restore.first_values = self._notes["derived"]
        self.outcome = Outcome()
        if failure := saved.get("unnamed", "failure"):
            self._notes, self.outcome.losses["the unnamed state"] = None, failure
        self.on_backward: Callable[[str], None] = lambda path: None
        self._changes, self._is_edited = changes, is_edited
        self._same_ranks = saved.manifest.ranks == ranks.size
        self._is_imported = saved.get("loop", "imported", False)
        self._saved_device = saved.get("loop", "device")
        self._tracker = tracker
        self._ranks = ranks
        self._device = device
        self._has_changes = bool(changes)
        position = saved.get("loop", "position", {})
        self._is_past_first_loop = position.get("loop", 0) > 1
        self._is_before_loops = not position.get("loop")
        epoch = position.get("epoch", saved.manifest.epoch)
        self._retuner = Retuner(changes, not self._is_before_loops, saved.manifest.step, epoch)
        self._misfits: set[str] = set()  # They wait for code that may yet make them fit.
        self._loaded: set[str] = set()

    def _place(self, tensor: torch.Tensor, saved_from: str, is_shared: bool = True) -> torch.Tensor:
        """A copy, on the device that corresponds to the one it was saved from.

        If it `is_shared`, rank 0 may have saved it, whose devices are not this rank's.
        """
        device = torch.device(saved_from)
        was_ours = self._same_ranks and not (is_shared and self._ranks.rank)
        is_here = device.type == self._device.type and (was_ours or self._ranks.size == 1)
        exists = device.type == "cpu" or (device.type == "xla" and "torch_xla" in sys.modules)
        exists = exists or (is_here and (device.index or 0) < torch.accelerator.device_count())
        is_own = saved_from == self._saved_device and device.type != "cpu"
        return tensor.to(device if exists and not is_own else self._device, copy=True)

    def _stored(self, name: str, shared: Sharing | None = None) -> Stored:
        if self._saved is None:
            return self._tracker.carried[name]
        saved, kind = self._saved, KINDS[self._kinds[name]]
        origin = saved.get("origins", name, {})
        state = saved.state(name, self._place if kind.keeps_loaded_tensors else None, shared)
        extras = kind.extras_for_rank(
            saved.extras(name, self._place),
            lambda: saved.extras(name, self._place, shared=True),
            self._same_ranks,
        )
        live = self._tracker.objects.get(name)
        if kind.kind == STATEFUL and live and live.kind == SCHEDULER:
            # Format 1 has Accelerate's wrapper, with the same state, in its place.
            return Stored(SCHEDULER, state, extras, None, origin.get("replaced_in"))
        return Stored(kind.kind, state, extras, origin.get("first"), origin.get("replaced_in"))

    def load(self, names: Iterable[str], loops: int) -> None:
        """Load what the checkpoint has of these, which have just been tracked."""
        names, tracker = list(names), self._tracker
        known = self._kinds if self._saved else tracker.carried
        if self._is_imported and (fresh := [name for name in names if name not in self._kinds]):
            notice(f"the imported checkpoint has no state for {listed(fresh)}: starting afresh")
        self._loaded -= set(names)
        self._misfits -= set(names)
        ready: dict[str, Stored] = {}
        shared: Sharing = {}
        for name in sorted((name for name in names if name in known), key=self._turn):
            stored, live = self._stored(name, shared), tracker.objects[name]
            if self._saved is None:
                del tracker.carried[name]
                if stored.replaced_in is not None:  # One of many that have had this name.
                    continue
                notice(
                    f"{name} is named only now, and takes its state from the checkpoint. If it is "
                    "meant to be made anew each time, name one before the loop too."
                )
            # Its successor, or its later groups, are what the checkpoint holds.
            elif loops < (stored.replaced_in or 0) or live.waits_for_code(stored):
                continue
            ready[name] = stored
        # These are noted again at the first loop, where each path must mean what it first did.
        is_early = self._notes and not (self._is_before_loops or tracker.set_up.is_over)
        early = {name: tracker.objects[name] for name in ready if is_early}
        models = {name: each.value for name, each in early.items() if each.kind in MODELS}
        with (
            noting_edits(models, tracker.set_up.loads),
            closing(self._lookup(is_last=self._saved is None)) as lookup,
        ):
            self._load(ready, lookup)
            lookup.is_last_load = self._is_before_loops
            self._change_named(ready.keys() - self._misfits, lookup, shared, decoded=names)

    def _change_named(
        self, names: Iterable[str], lookup: Lookup, shared: Sharing, decoded: Container[str] = ()
    ) -> None:
        """Before the first loop: put back what their own state leaves out, such as attributes."""
        set_up, objects = self._tracker.set_up, self._tracker.objects
        if not (self._saved and self._notes) or set_up.is_over:
            return
        roots = set(names).intersection(set_up.baseline.roots)
        is_touched = not roots.isdisjoint(self._notes["touched"])
        loads_itself = any(
            objects[name].kind == STATEFUL and id(objects[name].value) not in lookup.exempt.whole
            for name in roots
        )
        if is_touched or (loads_itself and not self._is_before_loops):
            state = self._unnamed_state(shared, decoded) if is_touched else {"changes": []}
            putting = PuttingBack(self._unnamed, self._notes, lookup, lookup.is_last_load)
            putting.has_trained = not self._is_before_loops
            putting.only(state, roots)
            set_up.loaded += lookup.loader().made
            self._unnamed.has_settled_modules |= lookup.is_last_load and is_touched

    def _unnamed_state(self, shared: Sharing, decoded: Container[str] = ()) -> Any:
        """It may refer to parts of named objects, of which `shared` has the `decoded` ones."""
        assert self._saved and self._notes
        for name, kind in self._kinds.items() if self._notes["is_joined"] else ():
            if KINDS[kind].turn == 0 and name not in decoded:
                self._stored(name, shared)
        return self._saved.unnamed(functools.partial(self._place, is_shared=False), shared)

    def _put_back(
        self, lookup: Lookup, shared: Sharing, decoded: Container[str], around: Any
    ) -> PuttingBack | None:
        if not (self._saved and self._notes and self._tracker.set_up.is_over):
            return None
        lookup.has_structure = True
        putting = PuttingBack(self._unnamed, self._notes, lookup, lookup.is_last_load)
        putting.goes_on_alike = self.goes_on_alike
        putting.takes_generators = self._ranks.rank < self._saved.manifest.ranks
        before = {name: each.value for name, each in self._tracker.objects.items()}
        self.outcome = putting.outcome
        putting.everything(self._unnamed_state(shared, decoded), around)
        self._loaded -= {
            n for n, e in self._tracker.objects.items() if before.get(n) is not e.value
        }
        lookup.has_structure = lookup.is_last_load
        return putting

    def put_back_early(self, around: Any = None) -> None:
        """Before code that runs again and may read it: the top of an epoch, or the data's own."""
        lookup, objects = self._lookup(is_last=False), self._tracker.objects
        if self._put_back(lookup, {}, (), around):
            due = [
                n
                for n, e in objects.items()
                if e.is_found and n in self._kinds and n not in self._loaded
            ]
            if regrouped := [e.name for e in self._optimizers() if e.has_other_parameters()]:
                self._read_again_if_changed()
                due += regrouped
            ready = self._all_stored(due)
            self._load_now({n: s for n, s in ready.items() if not objects[n].waits_for_code(s)})
        lookup.close()

    def put_back_results(self, results: Results, loop: LoopKey) -> None:
        """Before the code after a loop that is skipped."""
        state = results.state(loop, functools.partial(self._place, is_shared=False))
        if state and self._saved and self._notes and not self._unnamed.untracked.is_all:
            with closing(self._lookup(is_last=False)) as lookup:
                putting = PuttingBack(self._unnamed, self._notes, lookup, is_last=False)
                putting.takes_generators = self._ranks.rank < self._saved.manifest.ranks
                putting.results(state)

    def _lookup(self, is_last: bool) -> Lookup:
        self._note_twofold()
        lookup = self._unnamed.lookup()
        lookup.program = lookup.program._replace(
            on_unreadable=lambda path, kind: self.outcome.unreadable.append(shown_path(path)),
            on_backward=functools.partial(_on_backward, self.on_backward),
            is_new_setting=self._is_new_setting,
        )
        lookup.is_last_load, lookup.has_changes = is_last, self._has_changes
        lookup.is_past_first_loop = self._is_past_first_loop
        return lookup

    def _note_twofold(self) -> None:
        for name in self._tracker.objects.keys() & (self._notes or {}).get("twofold", ()):
            self._tracker.objects[name].is_twofold = True

    def _is_new_setting(self, stored: Any, live: Any) -> bool:
        """Whether code that ran again has put a changed hyperparameter where the old one was."""
        is_plain = type(live) is type(stored) and not isinstance(live, bool)
        return is_plain and any(same(c.old, stored) and same(c.new, live) for c in self._changes)

    @property
    def has_new_settings(self) -> bool:
        return self._retuner.has_applied_any

    def unloaded_names(self) -> list[str]:
        """The modules that runmgr had named, unless the code has named any itself."""
        found = (self._notes or {}).get("kinds", {}).items()
        return [] if self._loaded else [name for name, kind in found if kind == MODULE]

    def given_names(self) -> list[str]:
        """The names in the checkpoint that runmgr has not chosen."""
        return [name for name in self._kinds if name not in (self._notes or {}).get("kinds", ())]

    @property
    def knows_unnamed(self) -> bool:
        return self._notes is not None

    @contextmanager
    def _unless_misfit(self, name: str, is_last: bool) -> Iterator[None]:
        try:
            yield
        except Misfit as error:
            if is_last:
                raise CheckpointError(str(error)) from None
            self._misfits.add(name)

    def _load_now(self, ready: dict[str, Stored], is_last: bool = False) -> None:
        with closing(self._lookup(is_last)) as lookup:
            self._load(ready, lookup)

    def _load(self, ready: dict[str, Stored], lookup: Lookup, may_wait: bool = False) -> None:
        """Before the last load, what does not fit but may yet is left for later."""
        objects, is_last = self._tracker.objects, lookup.is_last_load and not may_wait
        ready = {name: imported.fitted(objects[name], stored) for name, stored in ready.items()}
        self._misfits -= ready.keys()
        self._note_twofold()  # Putting back may have made them anew.
        for name, stored in ready.items():
            if stored.kind != objects[name].kind:
                raise CheckpointError(
                    f"{name} is a {objects[name].kind} here, but a {stored.kind} in {self._source}."
                )
            with self._unless_misfit(name, is_last):
                objects[name].check_fit(stored, self._source, lookup)
            if name in self._misfits and not objects[name].is_found:
                notice(f"{name} is loaded later, once the code has changed it as it did before")
        ready = {name: stored for name, stored in ready.items() if name not in self._misfits}
        new = {name: stored for name, stored in ready.items() if name not in self._loaded}
        self._retuner.compare(objects, new, lookup)
        for _, names in itertools.groupby(sorted(ready, key=self._turn), self._turn):
            for name in list(names):
                with self._unless_misfit(name, is_last):
                    self._load_one(name, ready[name], lookup, is_again=name not in new)
            lookup.look_again()
        if not self._tracker.set_up.is_over:
            self._tracker.set_up.loaded += lookup.loader().made
        self._loaded |= ready.keys()
        self._tracker.forget_replaced_members(keep=self._kinds)

    def _turn(self, name: str) -> int:
        return self._tracker.objects[name].turn

    def _load_one(self, name: str, stored: Stored, lookup: Lookup, is_again: bool) -> None:
        tracked = self._tracker.objects[name]
        if tracked.is_random and self._ranks.rank and not self._same_ranks:
            return
        if lookup.is_plain_load and tracked.has_own_code():
            stored = stored._replace(state=tracked.plain_state(stored))
            if stored.state is None:
                return
        stored = stored._replace(state=self._retuner.retuned(name, tracked.value, stored.state))
        try:
            if not (is_again and tracked.load_lightly(stored, lookup)):
                tracked.load(stored, lookup)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise CheckpointError(f"Cannot load {name} from {self._source}: {error}") from error
        if self._saved is None:
            tracked.let_go()

    def _all_stored(self, names: Iterable[str], shared: Sharing | None = None) -> dict[str, Stored]:
        shared = {} if shared is None else shared
        return {name: self._stored(name, shared) for name in sorted(names, key=self._turn)}

    def require_fit(self, only_waiting: bool = True) -> None:
        """No more code will run before they are used: load what has waited for it, or raise."""
        if self._saved is None:
            return
        unloaded = [n for n in self._tracker.of_kind(MODULE) if n not in self._loaded]
        waiting = (self._misfits | set(unloaded)) & self._kinds.keys()
        with closing(self._lookup(is_last=True)) as lookup:
            self._change_named(waiting if only_waiting else self._tracker.objects, lookup, {})
        self._load_now(self._all_stored(n for n in self._tracker.objects if n in waiting), True)

    def before_step(self, optimizer: Any) -> None:
        for each in self._optimizers():
            if each.value is optimizer:
                each.note_step()

    def is_unchanged(self) -> bool:
        """Whether every object is still as the checkpoint has it, generators aside."""
        lookup = self._tracker.lookup()
        for name, each in self._tracker.objects.items():
            if name not in self._kinds or name in self._misfits or self._saved is None:
                return False
            live = each.state()
            stored = fit_tree(self._stored(name).state, live)
            scope = each.scope(lookup)
            as_stored = Scope(keeps_sharing=scope.keeps_sharing)
            if each.shows_changes and fingerprint(live, scope) != fingerprint(stored, as_stored):
                return False
        return True

    def load_for_data(self, skip: Iterable[Any]) -> None:
        """The part of `load_again` that cannot wait, as data is opened before re-entry."""
        names = self._loaded & self._tracker.objects.keys() - set(self._tracker.names_of(skip))
        data = [
            name for name, each in self._tracker.objects.items() if name in names and each.is_data
        ]
        self._load_now(self._all_stored(data))

    def load_again(self, skip: Iterable[Any] = (), around: Any = None) -> None:
        """Undo whatever the code that ran again has done, and put back all that is missing."""
        objects, skipped = self._tracker.objects, self._tracker.names_of(skip)
        for optimizer in self._optimizers():
            optimizer.note(begins_loop=False)
        self._read_again_if_changed()
        with closing(self._lookup(is_last=True)) as lookup:
            self._change_named(objects, lookup, {})
        putting, lookup = self._load_all(skipped, around, is_plain=False)
        if not self._is_imported and any(each.has_own_code() for each in objects.values()):
            lookup.close()
            self._read_again_if_changed()
            putting, lookup = self._load_all(skipped, around, is_plain=True)
        if putting:
            putting.compare(self._same_ranks and not self._changes, self._is_edited)
        lookup.close()

    def _load_all(
        self, skipped: list[str], around: Any, is_plain: bool
    ) -> tuple[PuttingBack | None, Lookup]:
        objects = self._tracker.objects
        for _ in range(2):  # Moving an iterator runs the user's code, whose effects are undone too.
            lookup, shared = self._lookup(is_last=True), Sharing()
            lookup.is_plain_load = is_plain
            middle = [n for n, kind in self._kinds.items() if KINDS[kind].turn == 0]
            first = {name: self._stored(name, shared) for name in middle}
            first = {n: stored for n, stored in first.items() if n in objects and n not in skipped}
            self._load(first, lookup, may_wait=True)
            putting = self._put_back(lookup, shared, middle, around)
            if not lookup.loader().has_run_code:
                break
        due = [n for n in objects if n in self._kinds and n not in skipped and n not in first]
        ready = self._all_stored(due, shared) | {n: first[n] for n in first.keys() & self._misfits}
        for name, stored in ready.items():
            if name not in self._loaded:
                self._check_stand_in(name, stored)
        # The rest first, as a group that was added may be of parameters which they gain.
        waiting = {
            name: ready.pop(name)
            for name in list(ready)
            if name not in self._loaded and objects[name].turn > 0
        }
        self._load(ready, lookup)
        for name, stored in waiting.items():
            self._catch_up(name, stored)
        self._load(waiting, lookup)
        return putting, lookup

    def _optimizers(self) -> list[TrackedOptimizer]:
        return [e for e in self._tracker.objects.values() if isinstance(e, TrackedOptimizer)]

    def _read_again_if_changed(self) -> None:
        """An optimizer shares the reader's memory, so only the disk has what it was."""
        changed = [each for each in self._tracker.objects.values() if each.drop_if_changed()]
        if changed and self._saved:
            with failing_to(f"read {self._source}"):
                self._saved.read_trainers_again()

    def _check_stand_in(self, name: str, stored: Stored) -> None:
        here = type(self._tracker.objects[name].value).__name__
        if (there := stored.extras.get("class", here)) != here:
            raise CheckpointError(
                f"{name} is a {here} here, but by the time of {self._source} it had been replaced "
                f"with a {there}, in an epoch that does not run again. Before the loop, build the "
                "one that run.epoch calls for; in new code, give each phase a loop of its own."
            )

    def _catch_up(self, name: str, stored: Stored) -> None:
        for added in self._tracker.objects[name].catch_up(stored, self._tracker.lookup()):
            if self._has_changes:
                warn(
                    f"{added} was added by code that does not run again, so it keeps its "
                    "settings, whatever hyperparameters have changed."
                )

    def carry_the_rest(self, is_replaying: bool = False) -> None:
        """Keep what nobody has asked for, so that the next checkpoint does not lose it."""
        if self._saved and self._notes and not self._is_before_loops and is_replaying:
            self._unnamed.carried = {
                "state": fit_tree(self._unnamed_state({})),
                "notes": self._notes,
            }
        if self._saved:
            for name in self._kinds.keys() - self._tracker.objects.keys():
                stored = self._stored(name)
                self._tracker.carried[name] = stored._replace(
                    state=fit_tree(stored.state), extras=fit_tree(stored.extras)
                )

    def release(self) -> None:
        """Training goes on from here: let go of the checkpoint's memory."""
        if self._saved is None:
            return
        if self._misfits:
            self.require_fit()
        tracked = self._tracker.objects
        self._tracker.carried.clear()
        self.carry_the_rest()
        saved, self._saved = self._saved, None
        for each in tracked.values():
            each.let_go()
        saved.close()
        self._unnamed.carried = None
        self._tracker.set_up.release()
        found = self._notes["kinds"] if self._notes else {}
        for name in found.keys() & self._tracker.carried.keys():
            del self._tracker.carried[name]  # Its loss has been reported.
        carried = imported.wanted(self._tracker.carried, self._kinds)
        for kind in (MODULE, OPTIMIZER):
            left = [name for name, each in carried.items() if each.kind == kind]
            fresh = [n for n, each in tracked.items() if each.kind == kind and n not in self._kinds]
            if left and (fresh or not tracked):
                raise CheckpointError(
                    f"{self._source} holds the {kind} {listed(left)}, which run.restore was not "
                    f"given (it was given {listed(tracked)}). Pass it under the same name."
                )
        if carried and not self._is_imported:
            warn(
                f"{self._source} also holds {listed(carried)}, which run.restore "
                "has not been given. Later checkpoints keep it unchanged."
            )


def _on_backward(report: Callable[[str], None], path: str) -> None:
    report(
        f"a backward pass has come to {shown_path(path)}, whose autograd graph no checkpoint can "
        "hold. Call backward in the step that builds the graph, and let the gradients add up."
    )
