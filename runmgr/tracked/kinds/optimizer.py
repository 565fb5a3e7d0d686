"""Tracked optimizers."""

import functools
import itertools
from collections.abc import Callable, Set
from contextlib import suppress
from operator import is_
from typing import Any

import numpy as np
from torch.optim import Optimizer

from runmgr.errors import CheckpointError, Misfit
from runmgr.messages import listed
from runmgr.objects import parts
from runmgr.objects.encoder import Encoder
from runmgr.objects.graph import Graph, Scope
from runmgr.objects.records import everything_in
from runmgr.tensors import bulk, cuda_graphs, sharded
from runmgr.tensors.bulk import Numbers
from runmgr.tracked import optimizers, own_code
from runmgr.tracked.kinds.base import OPTIMIZER, Lookup, Stored, Tracked


class TrackedOptimizer(Tracked):
    """An optimizer's state and settings, and the groups that it is given along the way."""

    kind = OPTIMIZER
    turn = 1  # After whatever holds its parameters.
    keeps_loaded_tensors = False  # It takes over the reader's memory, and needs no copies.
    shows_changes = False  # A step changes that memory too, so there is nothing to compare with.

    _hook: Any = None
    _watch: optimizers.Watch | None = None
    _is_in_graph = False  # Whether a CUDA graph may step it, unseen by hooks and version counters.
    _gives_itself = False
    _loads_when_empty = False  # Whether it has been loaded while it had no state.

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
        self._sizes = optimizers.sizes(self.value.param_groups)  # As passed to `restore`.
        self._ids = list(map(id, optimizers.parameters(self.value)))
        self._owners: list[Any] = []  # Of the state that was loaded, in the stored order.

    def watch(self, before_step: Callable[[Any], None]) -> None:
        self._before_step = before_step
        self._is_in_graph = bool(self.value.state) and cuda_graphs.exist()
        self._hook_in()

    def _hook_in(self) -> None:
        def on_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if cuda_graphs.is_capturing():
                self._is_in_graph = True
            self._before_step(optimizer)

        if optimizers.has_hooks(self.value):
            self._hook = optimizers.hook(self.value.register_step_pre_hook, on_step)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def note(self, begins_loop: bool) -> None:
        self.first += optimizers.settings(self.value.param_groups[len(self.first) :])

    def before_save(self) -> None:
        is_own = own_code.saves(self.value)
        self._gives_itself = is_own and optimizers.gives_itself(self.value)
        if not (
            self.is_twofold or (is_own == self._gives_itself and optimizers.is_tree(self.value))
        ):
            self._make_twofold()

    def notices_sharing(self, new: Numbers, changed: Set[int]) -> bool:
        own, groups = list(getattr(self.value, "state", {}).values()), self.value.param_groups
        is_shared = not changed.isdisjoint(map(id, own))
        # One that is new itself is there with all its groups.
        is_new = np.isin(bulk.ids_of(groups), new).any()
        settings = () if is_new else (each for group in groups for each in group.values())
        own += [each for each in settings if not parts.extended_base(type(each))]
        is_shared |= bool(np.isin(bulk.ids_of(own), new).any())
        return is_shared and not self.is_twofold and self._make_twofold()

    def _make_twofold(self) -> bool:
        """Unnamed state cannot give a shard to a tensor that it has yet to make."""
        self.is_twofold = not any(map(sharded.is_sharded, optimizers.parameters(self.value)))
        return self.is_twofold

    def _as_far_as_storable(self, state: Any, lookup: Lookup) -> Any:
        try:
            Encoder().encode(state, self.name, super().scope(lookup))
        except CheckpointError:
            if not optimizers.is_standard(self.value, state):
                raise
            groups = [group.items() for group in state["param_groups"]]
            groups = [{k: v for k, v in e if k == "params" or parts.is_constant(v)} for e in groups]
            return {"state": {}, "param_groups": groups}
        return state

    def stored(self, lookup: Lookup) -> Stored:
        stored = super().stored(lookup)
        if self.is_twofold:
            stored = stored._replace(state=self._as_far_as_storable(stored.state, lookup))
        if added := list(enumerate(self.value.param_groups))[len(self._sizes) :]:
            stored.extras["added"] = {i: lookup.keys_of(group["params"]) for i, group in added}
        held = optimizers.parameters(self.value)
        dtypes = [parameter.dtype for parameter in held]
        is_as_built = list(map(id, held)) == self._ids
        stored.extras.update(
            built=self._sizes,
            is_as_built=is_as_built,
            # As one text, which is far quicker to store than thousands.
            names="\0".join([key or "" for key in lookup.keys_of(held)]),
            dtypes=[[str(dtype), len(list(run))] for dtype, run in itertools.groupby(dtypes)],
        )
        if self._gives_itself:
            stored.extras["gives_itself"] = True
        if self.replaced_in:
            stored.extras["class"] = type(self.value).__name__
        return stored

    def scope(self, lookup: Lookup) -> Scope:
        # After `load_state_dict(best["optimizer"])`, it steps the very tensors in that dict.
        return super().scope(lookup)._replace(joins_containers=True)

    def stored_whole(self) -> list[Any]:
        return (
            [own["state"]] if "state" in (own := vars(self.value)) and not self.is_twofold else []
        )

    def loaded_into(self) -> list[Any]:
        if not self.is_twofold:
            return self.stored_whole()
        groups, held = self.value.param_groups, set(map(id, optimizers.parameters(self.value)))
        own = [each for each in everything_in(groups) if id(each) not in held]
        return [getattr(self.value, "state", None), *own]

    def stored_contents(self, lookup: Lookup) -> list[Any]:
        """Its state says which tensors it trains only if they all have names."""
        if None in lookup.keys_of(optimizers.parameters(self.value)):
            return []
        groups = self.value.param_groups
        return [
            groups,
            *(() if self.is_twofold else groups),
            *(group["params"] for group in groups),
        ]

    def learned(self, graph: Graph, lookup: Lookup) -> dict[str, Any]:
        return {"is_shared": True} if graph.has_joined else {}

    def can_copy_late(self) -> bool:
        return not (self._is_in_graph or self.is_twofold) and optimizers.can_copy_late(self.value)

    def waits_for_code(self, stored: Stored) -> bool:
        return optimizers.lacks_groups(self.value, stored.state)

    def catch_up(self, stored: Stored, lookup: Lookup) -> list[str]:
        """Add the groups that were added in an epoch which does not run again."""
        added, groups = [], self.value.param_groups
        for index, keys in stored.extras.get("added", {}).items():
            found = lookup.with_keys(keys)
            held = {id(parameter) for group in groups for parameter in group["params"]}
            if not keys or any(each is None or id(each) in held for each in found):
                continue
            saved = stored.state["param_groups"][index]
            self.value.add_param_group(saved | {"params": found})
            groups.insert(index, groups.pop())  # Ahead of what this epoch has added again.
            self.first.insert(index, (stored.first[index:] or optimizers.settings([saved]))[0])
            added.append(f"Group {index} of {self.name}")
        return added

    def _named(self, stored: Stored, lookup: Lookup) -> list[Any] | None:
        """The live parameter for each stored one, or None for one that has no name here."""
        if "names" not in stored.extras or not optimizers.is_standard(self.value, stored.state):
            return None
        names = stored.extras["names"].split("\0")
        is_whole = len(names) == sum(optimizers.sizes(stored.state["param_groups"]))
        return lookup.with_keys(names) if is_whole else None

    def _may_regroup(self, stored: Stored) -> bool:
        """Whether it was built as it is here, and given other parameters during training."""
        extras = stored.extras
        return (
            extras.get("built") == self._sizes
            and not extras["is_as_built"]
            and optimizers.is_standard(self.value, stored.state)
            and len(self.value.param_groups) == len(stored.state["param_groups"])
        )

    def check_fit(self, stored: Stored, source: str, lookup: Lookup) -> None:
        if self._may_regroup(stored) and lookup.is_last_load:
            return  # Only `load` can tell, as containers may yet gain the parameters.
        if misfit := optimizers.misfit(self.value, stored.state):
            is_unknown = "built" not in stored.extras and lookup.is_past_first_loop
            is_changed = stored.extras.get("built") == self._sizes
            error = Misfit if is_changed or is_unknown else CheckpointError
            raise error(f"{self.name} does not fit {source}: {misfit}")

    def _find_owners(self, stored: Stored, lookup: Lookup) -> list[Any]:
        """The live parameter for each stored state. Regroups the optimizer if training had."""
        held, named = optimizers.parameters(self.value), self._named(stored, lookup)
        if named is None:
            return held
        ids = set(map(id, held))
        strangers = [p for p in named if p is not None and id(p) not in ids]
        here, there = map(optimizers.sizes, (self.value.param_groups, stored.state["param_groups"]))
        if (strangers or here != there) and self._may_regroup(stored):
            if len(named) == len(held):  # One without a name stays as it is.
                named = [old if new is None else new for old, new in zip(held, named, strict=True)]
            if all(parameter is not None for parameter in named):
                optimizers.regroup(self.value, named, stored.state["param_groups"])
                return named
        if len(named) != len(held):
            if misfit := optimizers.misfit(self.value, stored.state):
                raise ValueError(misfit)
            return held
        if strangers and lookup.is_last_load:
            raise ValueError(
                f"it trained {listed(lookup.keys_of(strangers))}, which it is not given here. "
                "Build it over the same parameters."
            )
        if strangers:
            return held
        taken = set(map(id, named))
        rest = (parameter for parameter in held if id(parameter) not in taken)
        return [
            next(rest, old) if new is None else new for old, new in zip(held, named, strict=True)
        ]

    def has_own_code(self) -> bool:
        return self.is_twofold or own_code.saves(self.value) or own_code.loads(self.value)

    def plain_state(self, stored: Stored) -> Any:
        if self.is_twofold:  # Only room for the settings that the user has changed.
            return {"state": {}, "param_groups": [{} for _ in self.value.param_groups]}
        is_known = "gives_itself" in stored.extras or not own_code.saves(self.value)
        return stored.state if is_known else None

    def load(self, stored: Stored, lookup: Lookup) -> None:
        if not self.is_twofold:
            self._load(stored, lookup)
        elif lookup.is_plain_load:
            optimizers.load_settings(self.value, stored.state["param_groups"])
        else:
            with suppress(RuntimeError):  # Such as from a set of tensors. Unnamed state follows.
                self._load(stored, lookup)

    def _load(self, stored: Stored, lookup: Lookup) -> None:
        self._owners, extras = self._find_owners(stored, lookup), stored.extras
        dtypes = [name for name, count in extras.get("dtypes", ()) for _ in range(count)]
        revive = functools.partial(lookup.loader().revived, name=self.name)
        if extras.get("is_shared"):
            stored = stored._replace(state=revive(None, stored.state))
            if not cuda_graphs.exist():  # It must take those very tensors, and not their values.
                self.value.state.clear()
        # An import has no `dtypes`, and may need what a class does for its older versions.
        is_plain = lookup.is_plain_load or ("dtypes" in extras and not self.has_own_code())
        self._make_room()
        if self._hook and self._hook.id not in self._hook.hooks_dict_ref():
            self._hook_in()  # It has been given the hooks that it had in the checkpoint.
        optimizers.load(
            self.value,
            stored.state,
            self._owners,
            dtypes,
            extras.get("on_host", []),
            revive,
            foreign=lambda: lookup.all_parameters.values(),
            is_plain=is_plain,
        )
        self._watch = optimizers.Watch(self.value)
        # A loader of its own had the reader's memory, and may have changed it.
        self._watch.has_stepped |= not is_plain and self.has_own_code()
        self._drop_deleted(stored)

    def _drop_deleted(self, stored: Stored) -> None:
        """The keys that training has taken out of a group. One that the code has gained stays."""
        if optimizers.is_standard(self.value, stored.state):
            groups = self.value.param_groups, stored.first or (), stored.state["param_groups"]
            for live, first, saved in zip(*groups, strict=False):
                for key in first.keys() - saved.keys():
                    live.pop(key, None)

    def _make_room(self) -> None:
        """A loader of its own may copy what it is given, and the device would hold that twice."""
        optimizer = self.value
        if not optimizer.state:
            self._loads_when_empty = True
            return
        may_copy = own_code.loads(optimizer)
        if may_copy and self._loads_when_empty and not cuda_graphs.exist():
            self._watch = None  # It holds the tensors too.
            optimizer.state.clear()

    def note_step(self) -> None:
        if self._watch:
            self._watch.has_stepped = True

    def has_other_parameters(self) -> bool:
        """Than when it was loaded."""
        held = optimizers.parameters(self.value)
        return bool(self._owners) and set(map(id, held)) != set(map(id, self._owners))

    def load_lightly(self, stored: Stored, lookup: Lookup) -> bool:
        if self._watch is None or self.is_twofold or not optimizers.is_torchs_own(self.value):
            return False
        # Putting back may have given it another `state`, where a wrapper's load had replaced that.
        if stored.extras.get("is_shared") or self._watch.has_changed():
            return False
        owners = self._find_owners(stored, lookup)
        if len(owners) != len(self._owners) or not all(map(is_, owners, self._owners)):
            return False
        optimizers.load_settings(self.value, stored.state["param_groups"])
        self._drop_deleted(stored)
        return True

    def drop_if_changed(self) -> bool:
        if self._watch is None or not (self._is_in_graph or self._watch.has_changed()):
            return False
        self._watch = None
        return True

    def let_go(self) -> None:
        self._watch, self._owners = None, []
