"""Loading a checkpoint into tracked objects: when they are named, and again on re-entry."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from runmgr.config.hparams import Change
from runmgr.errors import CheckpointError
from runmgr.messages import failing_to, listed, notice, warn
from runmgr.ranks.group import Ranks
from runmgr.resume.changes import Retuner
from runmgr.state import sharded
from runmgr.state.compare import fingerprint
from runmgr.state.kinds.optimizer import TrackedOptimizer
from runmgr.state.objects import KINDS, MODULE, OPTIMIZER
from runmgr.state.reader import Saved
from runmgr.state.tracker import Stored, Tracker
from runmgr.store.paths import shown


class Restorer:
    """One checkpoint, from when it is read until training goes on from it."""

    def __init__(
        self,
        saved: Saved,
        tracker: Tracker,
        ranks: Ranks,
        device: torch.device,
        changes: Sequence[Change],
    ) -> None:
        self._saved: Saved | None = saved
        self._source = shown(saved.path)
        self._kinds = saved.manifest.objects
        self._same_ranks = saved.manifest.ranks == ranks.size
        self._is_imported = saved.get("loop", "imported", False)
        self._saved_device = saved.get("loop", "device")
        self._tracker = tracker
        self._ranks = ranks
        self._device = device
        self._has_changes = bool(changes)
        self._retuner = Retuner(changes)
        self._loaded: set[str] = set()

    def _place(self, tensor: torch.Tensor, saved_from: str) -> torch.Tensor:
        """A copy, on the device that corresponds to the one it was saved from."""
        device = torch.device(saved_from)
        is_here = device.type == self._device.type and self._ranks.size == 1
        exists = device.type == "cpu" or (device.type == "xla" and "torch_xla" in sys.modules)
        exists = exists or (is_here and (device.index or 0) < torch.accelerator.device_count())
        is_own = saved_from == self._saved_device and device.type != "cpu"
        return tensor.to(device if exists and not is_own else self._device, copy=True)

    def _stored(self, name: str) -> Stored:
        if self._saved is None:
            return self._tracker.carried[name]
        saved, kind = self._saved, KINDS[self._kinds[name]]
        origin = saved.get("origins", name, {})
        state = saved.state(name, self._place if kind.keeps_loaded_tensors else None)
        extras = kind.extras_for_rank(
            saved.get("extras", name, {}),
            lambda: saved.get("extras", name, shared=True),
            self._same_ranks,
        )
        return Stored(kind.kind, state, extras, origin.get("first"), origin.get("replaced_in"))

    def load(self, names: Iterable[str], loops: int) -> None:
        """Load what the checkpoint has of these, which have just been tracked."""
        names, tracker = list(names), self._tracker
        known = self._kinds if self._saved else tracker.carried
        if self._is_imported and (fresh := [name for name in names if name not in self._kinds]):
            notice(f"the imported checkpoint has no state for {listed(fresh)}: starting afresh")
        self._loaded -= set(names)
        ready = {}
        for name in (name for name in names if name in known):
            stored, live = self._stored(name), tracker.objects[name]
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
        self._load_anew(ready)

    def _load_anew(self, ready: dict[str, Stored]) -> None:
        for name, stored in ready.items():
            tracked = self._tracker.objects[name]
            if stored.kind != tracked.kind:
                raise CheckpointError(
                    f"{name} is a {tracked.kind} here, but a {stored.kind} in {self._source}."
                )
            tracked.check_fit(stored, self._source)
        self._retuner.compare(self._tracker.objects, ready)
        self._apply(ready)
        self._loaded |= ready.keys()

    def _retuned(self, name: str, stored: Stored) -> Stored:
        value = self._tracker.objects[name].value
        return stored._replace(state=self._retuner.retuned(name, value, stored.state))

    def _apply(self, ready: dict[str, Stored]) -> None:
        others, is_new_rank = self._tracker.others(), self._ranks.rank and not self._same_ranks
        for name in sorted(ready, key=lambda name: self._tracker.objects[name].turn):
            tracked = self._tracker.objects[name]
            if tracked.is_random and is_new_rank:
                continue
            try:
                tracked.load(self._retuned(name, ready[name]), others)
            except (ValueError, KeyError, TypeError, RuntimeError) as error:
                raise CheckpointError(f"Cannot load {name} from {self._source}: {error}") from error
            if self._saved is None:
                tracked.let_go()

    def before_step(self, optimizer: Any) -> None:
        for each in self._tracker.objects.values():
            if each.value is optimizer and isinstance(each, TrackedOptimizer):
                each.note_step()

    def is_unchanged(self) -> bool:
        """Whether every object is still as the checkpoint has it, generators aside."""
        for name, each in self._tracker.objects.items():
            if name not in self._kinds or self._saved is None:
                return False
            live = each.state()
            stored = sharded.fit_tree(self._stored(name).state, live)
            if each.shows_changes and fingerprint(live, each.parts) != fingerprint(stored):
                return False
        return True

    def load_for_data(self, skip: Iterable[Any]) -> None:
        """The part of `load_again` that cannot wait, as data is opened before re-entry."""
        names = self._loaded & self._tracker.objects.keys() - set(self._tracker.names_of(skip))
        self._apply({n: self._stored(n) for n in names if self._tracker.objects[n].is_data})

    def load_again(self, skip: Iterable[Any] = ()) -> None:
        """Undo whatever the code that ran again has done since the objects were loaded."""
        self._tracker.note_added_groups()
        again, waiting, skipped = {}, {}, self._tracker.names_of(skip)
        self._read_again_if_changed()
        for name, tracked in self._tracker.objects.items():
            if name not in self._kinds or name in skipped:
                continue
            stored = self._stored(name)
            if name not in self._loaded:
                waiting[name] = stored
                self._check_stand_in(name, stored)
                self._catch_up(name, stored)
            elif not tracked.load_lightly(self._retuned(name, stored)):
                again[name] = stored
        self._apply(again)
        self._load_anew(waiting)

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
        for added in self._tracker.objects[name].catch_up(stored, self._tracker.others()):
            if self._has_changes:
                warn(
                    f"{added} was added by code that does not run again, so it keeps its "
                    "settings, whatever hyperparameters have changed."
                )

    def carry_the_rest(self) -> None:
        """Keep what nobody has asked for, so that the next checkpoint does not lose it."""
        if self._saved:
            for name in self._kinds.keys() - self._tracker.objects.keys():
                stored = self._stored(name)
                self._tracker.carried[name] = stored._replace(
                    state=sharded.fit_tree(stored.state), extras=sharded.fit_tree(stored.extras)
                )

    def release(self) -> None:
        """Training goes on from here: let go of the checkpoint's memory."""
        if self._saved is None:
            return
        tracked = self._tracker.objects
        self._tracker.carried.clear()
        self.carry_the_rest()
        self._saved = None
        for each in tracked.values():
            each.let_go()
        for kind in (MODULE, OPTIMIZER):
            left = [name for name, each in self._tracker.carried.items() if each.kind == kind]
            fresh = [n for n, each in tracked.items() if each.kind == kind and n not in self._kinds]
            if left and (fresh or not tracked):
                raise CheckpointError(
                    f"{self._source} holds the {kind} {listed(left)}, which run.restore was not "
                    f"given (it was given {listed(tracked)}). Pass it under the same name."
                )
        if self._tracker.carried and not self._is_imported:
            warn(
                f"{self._source} also holds {listed(self._tracker.carried)}, which run.restore "
                "has not been given. Later checkpoints keep it unchanged."
            )
