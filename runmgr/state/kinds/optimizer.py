"""Tracked optimizers."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from runmgr.state import optimizers, snapshot
from runmgr.state.kinds.base import OPTIMIZER, Others, Stored, Tracked


class TrackedOptimizer(Tracked):
    """An optimizer's state and settings, and the groups that it is given along the way."""

    kind = OPTIMIZER
    turn = 1  # After the modules, whose lazy parameters get their shapes as they load.
    keeps_loaded_tensors = False  # It takes over the reader's memory,
    shows_changes = False  # so its changes show in the weights alone.

    _groups = 0  # When it was named.
    _hook: Any = None
    _watch: optimizers.Watch | None = None

    @staticmethod
    def accepts(value: Any) -> bool:
        return isinstance(value, Optimizer)

    def refusal(self) -> str | None:
        if hasattr(self.value, "consolidate_state_dict"):
            return (
                "gives only the state that was last consolidated, so checkpoints would be stale. "
                "Shard with FSDP2 instead."
            )
        return None

    def extras(self) -> dict[str, Any]:
        return optimizers.extras(self.value)

    def begin(self, state: Any) -> None:
        self.first = optimizers.settings(self.value.param_groups)
        self._groups = len(self.first)

    def watch(self, before_step: Callable[[Any], None]) -> None:
        def on_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            before_step(optimizer)

        if optimizers.has_hooks(self.value):
            self._hook = self.value.register_step_pre_hook(on_step)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def note(self) -> None:
        self.first += optimizers.settings(self.value.param_groups[len(self.first) :])

    def stored(self, others: Others) -> Stored:
        stored = super().stored(others)
        if added := list(enumerate(self.value.param_groups))[self._groups :]:
            keys = {id(parameter): key for key, parameter in others.parameters().items()}
            stored.extras["added"] = {
                index: [keys.get(id(p)) for p in group["params"]] for index, group in added
            }
        if self.replaced_in:
            stored.extras["class"] = type(self.value).__name__
        return stored

    def can_copy_late(self) -> bool:
        return snapshot.can_copy_late(self.value)

    def waits_for_code(self, stored: Stored) -> bool:
        return optimizers.lacks_groups(self.value, stored.state)

    def catch_up(self, stored: Stored, others: Others) -> list[str]:
        """Add the groups that were added in an epoch which does not run again."""
        added, groups = [], self.value.param_groups
        for index, keys in stored.extras.get("added", {}).items():
            found = others.parameters()
            held = {id(parameter) for group in groups for parameter in group["params"]}
            if not keys or any(key not in found or id(found[key]) in held for key in keys):
                continue
            saved = stored.state["param_groups"][index]
            self.value.add_param_group(saved | {"params": [found[key] for key in keys]})
            groups.insert(index, groups.pop())  # Ahead of what this epoch has added again.
            self.first.insert(index, (stored.first[index:] or optimizers.settings([saved]))[0])
            added.append(f"Group {index} of {self.name}")
        return added

    def check_fit(self, stored: Stored, source: str) -> None:
        optimizers.check_fit(self.name, self.value, stored.state, source)

    def load(self, stored: Stored, others: Others) -> None:
        optimizers.load(self.value, stored.state, stored.extras.get("on_host", []))
        self._watch = optimizers.Watch(self.value)

    def note_step(self) -> None:
        if self._watch:
            self._watch.has_stepped = True

    def load_lightly(self, stored: Stored) -> bool:
        if self._watch is None or not optimizers.is_torchs_own(self.value):
            return False
        optimizers.load_settings(self.value, stored.state["param_groups"])
        return True

    def drop_if_changed(self) -> bool:
        if self._watch is None or not self._watch.has_changed():
            return False
        self._watch = None
        if optimizers.is_torchs_own(self.value):
            self.value.state.clear()  # First, or the device would hold it twice.
        return True

    def let_go(self) -> None:
        self._watch = None
