"""The epochs that the samplers have at the start of a pass."""

from typing import Any

from runmgr.data import epochs, libraries, sources
from runmgr.data.passes import Pass, Plan
from runmgr.objects.loaders import orders
from runmgr.objects.loaders.components import named, parts


class PassEpochs:
    """The parts of one piece of data that take an epoch."""

    def __init__(self, data: Any, sets_epochs: bool) -> None:
        """With `sets_epochs`, a loader gets the number of the pass if the user gives it none."""
        self._prepared = sources.prepared_in(data)
        self._loaders = sources.loaders_of(data)
        self._sets_epochs = sets_epochs and self._prepared is None
        samplers = [each for loader in self._loaders for each in orders.samplers(loader)]
        found = parts(sources.unwrapped(data), *self._loaders, *samplers)
        self.settable = named(filter(epochs.has_set_epoch, found))
        self.stages = named(filter(libraries.counts_epochs, found))
        epochs.watch(self.settable.values())
        libraries.replace_clock_seeds(found)

    def users_calls(self) -> dict[str, epochs.Calls]:
        calls = {name: epochs.calls_of(part) for name, part in self.settable.items()}
        return {name: each for name, each in calls.items() if each.is_users}

    def stage_epochs(self) -> dict[str, int]:
        return {name: stage.epoch for name, stage in self.stages.items()}

    def set_stage_epochs(self, values: dict[str, int]) -> None:
        for name in values.keys() & self.stages.keys():
            self.stages[name].epoch = values[name]

    def plan(self, plan: Plan) -> None:
        """Record in `plan` the epochs that the parts have at the start of a new pass."""
        plan.stages = self.stage_epochs()
        if self._prepared is not None:
            plan.iteration = self._prepared.iteration
        plan.epochs = {name: calls.latest for name, calls in self.users_calls().items()}

    def give(self, current: Pass, plan: Plan, again: bool = False) -> bool:
        """Give the parts the epochs in `plan`, or our own. Returns whether any got one of ours.

        With `again`, also repeat the user's calls since the resume, which a loaded state has
        undone.
        """
        for name, epoch in plan.epochs.items():
            if epoch is not None and (part := self.settable.get(name)) is not None:
                calls = epochs.calls_of(part)
                if calls.given != epoch or (again and calls.is_live):
                    epochs.give(part, epoch)
        self.set_stage_epochs(plan.stages)
        if self._prepared is not None and plan.iteration is not None:
            self._prepared.iteration = plan.iteration
            if again:
                self._prepared.set_epoch(plan.iteration)
        users, ours = {id(self.settable.get(name)) for name in plan.epochs}, list[Any]()
        for loader in self._loaders if self._sets_epochs else ():
            samplers = orders.samplers(loader)
            # The loader too, or it would pass its own count on to the samplers.
            ours += [] if id(loader) in users else [loader]
            ours += samplers if users.isdisjoint(map(id, (loader, *samplers))) else []
        for part in (ours := [each for each in ours if hasattr(each, "set_epoch")]):
            epochs.give(part, current.number)
        return bool(ours)
