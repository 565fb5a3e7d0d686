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
from runmgr.state import objects, optimizers, sharded
from runmgr.state.compare import fingerprint
from runmgr.state.objects import (
    CONTAINER,
    DATA_KINDS,
    GENERATOR,
    MODULE,
    OPTIMIZER,
    SCHEDULER,
    TENSOR,
)
from runmgr.state.reader import Saved
from runmgr.state.tracker import Stored, Tracker
from runmgr.store.paths import shown


class Restorer:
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
        self._watches: dict[str, optimizers.Watch] = {}  # Until re-entry.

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
        kind, origin = self._kinds[name], self._saved.get("origins", name, {})
        # These three are copied into place, or take over the reader's memory.
        place = None if kind in (MODULE, OPTIMIZER, TENSOR) else self._place
        state, extras = self._saved.state(name, place), self._saved.get("extras", name, {})
        if kind == MODULE and extras and ("grads" not in extras or not self._same_ranks):
            shared = self._saved.get("extras", name, shared=True)
            extras = {"grads": shared["grads"]} | extras if self._same_ranks else shared
        return Stored(kind, state, extras, origin.get("first"), origin.get("replaced_in"))

    def load(self, names: Iterable[str], loops: int) -> None:
        """Load what the checkpoint has of these, which have just been tracked."""
        names, tracker = list(names), self._tracker
        known = self._kinds if self._saved else tracker.carried
        if self._is_imported and (fresh := [name for name in names if name not in self._kinds]):
            notice(f"the imported checkpoint has no state for {listed(fresh)}: starting afresh")
        self._loaded -= set(names)
        ready = {}
        for name in (name for name in names if name in known):
            stored, live = self._stored(name), tracker.objects[name].value
            if self._saved is None:
                del tracker.carried[name]
                if stored.replaced_in is not None:  # One of many that have had this name.
                    continue
                notice(
                    f"{name} is named only now, and takes its state from the checkpoint. If it is "
                    "meant to be made anew each time, name one before the loop too."
                )
            # Its successor, or its later groups, are what the checkpoint holds.
            elif loops < (stored.replaced_in or 0) or (
                isinstance(live, torch.optim.Optimizer)
                and optimizers.lacks_groups(live, stored.state)
            ):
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
            objects.check_fit(name, tracked.kind, tracked.value, stored.state, self._source)
        self._retuner.compare(self._tracker.objects, ready)
        self._apply(ready)
        self._loaded |= ready.keys()

    def _apply(self, ready: dict[str, Stored]) -> None:
        has_containers = any(stored.kind == CONTAINER for stored in ready.values())
        weights = self._tracker.weight_addresses() if has_containers else set()
        # Modules before optimizers, as lazy parameters get their shapes; then schedulers.
        order = {OPTIMIZER: 1, SCHEDULER: 2}
        for name, stored in sorted(ready.items(), key=lambda item: order.get(item[1].kind, 0)):
            tracked = self._tracker.objects[name]
            state = self._retuner.retuned(name, tracked.value, stored.state)
            is_new_rank = self._ranks.rank and not self._same_ranks
            # A scaler that was switched off has no state; a new rank must not copy a generator.
            if (isinstance(tracked.value, torch.amp.GradScaler) and not state) or (
                stored.kind == GENERATOR and is_new_rank
            ):
                continue
            try:
                objects.load(stored.kind, tracked.value, state, stored.extras, weights)
            except (ValueError, KeyError, TypeError, RuntimeError) as error:
                raise CheckpointError(f"Cannot load {name} from {self._source}: {error}") from error
            if stored.kind == OPTIMIZER and self._saved:
                self._watches[name] = optimizers.Watch(tracked.value)

    def before_step(self, optimizer: Any) -> None:
        for watch in self._watches.values():
            watch.has_stepped |= watch.optimizer is optimizer

    def is_unchanged(self) -> bool:
        """Whether every object is still as the checkpoint has it, generators aside."""
        for name, each in self._tracker.objects.items():
            if name not in self._kinds or self._saved is None:
                return False
            live = objects.state_of(each.kind, each.value)
            stored = sharded.fit_tree(self._stored(name).state, live)
            # An optimizer shares the stored tensors, so its changes show in the weights alone.
            if each.kind not in (GENERATOR, OPTIMIZER) and fingerprint(
                live, each.parts
            ) != fingerprint(stored):
                return False
        return True

    def load_for_data(self, skip: Iterable[Any]) -> None:
        """The part of `load_again` that cannot wait, as data is opened before re-entry."""
        names = self._loaded & self._tracker.objects.keys() - set(self._tracker.names_of(skip))
        self._apply({name: self._stored(name) for name in names if self._kinds[name] in DATA_KINDS})

    def load_again(self, skip: Iterable[Any] = ()) -> None:
        """Undo whatever the code that ran again has done since the objects were loaded."""
        self._tracker.note_added_groups()
        again, waiting, skipped = {}, {}, self._tracker.names_of(skip)
        changed = self._drop_changed_optimizer_state()
        for name, tracked in self._tracker.objects.items():
            if name not in self._kinds or name in skipped:
                continue
            stored = self._stored(name)
            if name not in self._loaded:
                waiting[name] = stored
                self._check_stand_in(name, stored)
                self._add_groups(name, stored)
            elif (
                stored.kind == OPTIMIZER
                and optimizers.is_torchs_own(tracked.value)
                and name not in changed
            ):
                state = self._retuner.retuned(name, tracked.value, stored.state)
                optimizers.load_settings(tracked.value, state["param_groups"])
            else:
                again[name] = stored
        self._apply(again)
        self._load_anew(waiting)

    def _drop_changed_optimizer_state(self) -> list[str]:
        """An optimizer shares the reader's memory, so only the disk has what it was."""
        changed = [name for name, watch in self._watches.items() if watch.has_changed()]
        for name in changed:
            if optimizers.is_torchs_own(optimizer := self._watches.pop(name).optimizer):
                optimizer.state.clear()  # First, or the device would hold it twice.
        if changed and self._saved:
            with failing_to(f"read {self._source}"):
                self._saved.read_trainers_again()
        return changed

    def _check_stand_in(self, name: str, stored: Stored) -> None:
        here = type(self._tracker.objects[name].value).__name__
        if (there := stored.extras.get("class", here)) != here:
            raise CheckpointError(
                f"{name} is a {here} here, but by the time of {self._source} it had been replaced "
                f"with a {there}, in an epoch that does not run again. Before the loop, build the "
                "one that run.epoch calls for; in new code, give each phase a loop of its own."
            )

    def _add_groups(self, name: str, stored: Stored) -> None:
        """Give an optimizer the groups that were added in an epoch which does not run again."""
        live = self._tracker.objects[name]
        if not (live.kind == stored.kind == OPTIMIZER and "added" in stored.extras):
            return
        found, groups = self._tracker.parameters(), live.value.param_groups
        for index, keys in stored.extras["added"].items():
            held = {id(parameter) for group in groups for parameter in group["params"]}
            if not keys or any(key not in found or id(found[key]) in held for key in keys):
                continue
            saved = stored.state["param_groups"][index]
            live.value.add_param_group(saved | {"params": [found[key] for key in keys]})
            groups.insert(index, groups.pop())  # Ahead of what this epoch has added again.
            live.first.insert(index, (stored.first[index:] or optimizers.settings([saved]))[0])
            if self._has_changes:
                warn(
                    f"Group {index} of {name} was added by code that does not run again, so it "
                    "keeps its settings, whatever hyperparameters have changed."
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
        self._saved, self._watches = None, {}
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
