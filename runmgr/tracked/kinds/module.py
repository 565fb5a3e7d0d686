"""Tracked modules."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from runmgr.errors import CheckpointError, Misfit
from runmgr.objects import changes, leaves, rng
from runmgr.objects.graph import Scope
from runmgr.objects.weak import Unseen
from runmgr.tensors import layouts, sharded
from runmgr.tracked import modules, own_code, published, retune
from runmgr.tracked.kinds.base import MODULE, Lookup, Stored, Tracked
from runmgr.tracked.modules import View


def _signature(state: Mapping[str, Any]) -> str:
    """Equal for modules with the same keys, shapes and dtypes."""
    layout = [
        (key, tuple(value.shape), value.dtype) if modules.has_shape(key, value) else key
        for key, value in state.items()
    ]
    return xxhash.xxh3_64_hexdigest(repr(layout).encode())


def _layouts(state: Mapping[str, Any]) -> set[tuple[str, layouts.Layout]]:
    return {(key, layout) for key, value in state.items() if (layout := layouts.of(value))}


class TrackedModule(Tracked):
    """A module's weights, which get a file of their own, and all else that training changes."""

    kind = MODULE
    turn = -1
    has_own_file = True
    keeps_loaded_tensors = False

    @staticmethod
    def accepts(value: Any) -> bool:
        return isinstance(value, nn.Module)

    def state(self) -> Any:
        return View(self.value).state()

    def extras(self) -> dict[str, Any]:
        return modules.extras(View(self.value))

    def begin(self, state: Any) -> None:
        view = View(self.value)
        buffers = view.tensors("_buffers")
        self.first = {}
        for key, item in state.items():
            if key in buffers or getattr(item, "ndim", 0) == 0:
                self.first |= retune.leaves(item, (key,))
        self._built = self._at_loop = _signature(state)  # When it was tracked; when the loop began.
        self._followed: dict[str, str] = {}  # For a signature that a load gave it, the stored one.
        self._rebound: set[str] = set()  # The buffers that a loop has replaced.
        self._is_retyped = False
        self._relaid: set[str] = set()  # The tensors that training has laid out in another way.
        self._layouts, self._has_looped = _layouts(state), False
        self._remember(view)

    def _remember(self, view: View) -> None:
        self._buffers = {key: (Unseen(b), b.dtype) for key, b in view.kept_buffers().items()}
        self._dtypes = self._first_dtype(view)

    @staticmethod
    def _first_dtype(view: View) -> torch.dtype | None:
        return next((p.dtype for p in view.tensors("_parameters").values()), None)

    def note(self, begins_loop: bool) -> None:
        if not begins_loop:
            return
        view = View(self.value)
        signature = _signature(state := view.state())
        if not self._has_looped:
            self._layouts, self._has_looped = _layouts(state), True
        self._at_loop = self._followed.get(signature, signature)
        self._remember(view)

    def parameters(self, lookup: Lookup) -> dict[str, Any]:
        prefix = f"{self.name}/"
        return {
            prefix + key: p for key, p in lookup.view(self.value).tensors("_parameters").items()
        }

    def weights(self, lookup: Lookup) -> dict[str, Any]:
        prefix = f"{self.name}/"
        return {prefix + key: each for key, each in lookup.view(self.value).stored_weights.items()}

    def scope(self, lookup: Lookup) -> Scope:
        return Scope(search=lookup.search)

    def stored_whole(self) -> list[Any]:
        return []

    def stored_contents(self, lookup: Lookup) -> list[Any]:
        """Its weights, and whether each layer is in training mode."""
        view = lookup.view(self.value)
        return [*view.parts.values(), *view.stored_weights.values()]

    def stored(self, lookup: Lookup) -> Stored:
        view = lookup.view(self.value)
        state, extras, buffers = view.given, modules.extras(view), view.kept_buffers()
        if view.has_own_saver:
            extras["plain"] = view.altered()
        if lookup.rank and not self.per_rank:
            # Each rank has running statistics of its own, and gradients unless DDP joined them.
            extras["buffers"] = {
                key: state[key] for key in view.tensors("_buffers") if key in state
            }
            if modules.grads_are_shared(view):
                del extras["grads"]
        self._rebound |= buffers.keys() ^ self._buffers.keys()
        for key, (was, dtype) in self._buffers.items():
            if key in buffers and was() is not buffers[key]:
                self._rebound.add(key)
                self._is_retyped |= dtype != buffers[key].dtype
        self._is_retyped |= self._dtypes != self._first_dtype(view)
        rebound = sorted(self._rebound - view.left_out())
        extras |= {"built": self._built, "at_loop": self._at_loop, "rebound": rebound}
        if not lookup.rank and (described := published.describe(view, state)):
            extras["published"] = described
        self._relaid |= {key for key, _ in self._layouts ^ _layouts(state)}
        if self._relaid:
            extras["relaid"] = sorted(self._relaid)
        if self._is_retyped:
            extras["is_retyped"] = True
        return Stored(self.kind, state, extras, self.first, self.replaced_in)

    @staticmethod
    def extras_for_rank(own: dict[str, Any], shared: Callable[[], Any], same_ranks: bool) -> Any:
        if not own or (same_ranks and "grads" in own):
            return own
        return {"grads": shared()["grads"]} | own if same_ranks else shared()

    def _is_same_code(self, stored: Stored) -> bool:
        return stored.extras.get("built") == self._built

    def _takes_shapes(self, stored: Stored, lookup: Lookup) -> bool:
        """Whether training, and not other code or a new setting, is why its shapes differ."""
        if not self._is_same_code(stored):
            return False
        at_loop = stored.extras["at_loop"]
        if at_loop == self._built:
            return True
        is_known = self._at_loop in (at_loop, self._built)
        return lookup.is_last_load and (is_known or not lookup.has_changes)

    def _rebound_in(self, stored: Stored, view: View) -> dict[str, tuple[nn.Module, str]]:
        found = {}
        for key in stored.extras["rebound"] if self._is_same_code(stored) else ():
            owner, dot, name = key.rpartition(".")
            part = view.parts.get(owner + dot)
            if part is None or name in part._parameters:
                continue
            if not sharded.is_sharded(part._buffers.get(name)):
                found[key] = part, name
        return found

    def check_fit(self, stored: Stored, source: str, lookup: Lookup) -> None:
        view = View(self.value)
        rebound, takes_shapes = self._rebound_in(stored, view), self._takes_shapes(stored, lookup)
        live, saved = (
            {key: value for key, value in state.items() if key not in rebound}
            for state in (view.state(), stored.state)
        )
        if takes_shapes:
            live = {k: v if sharded.is_sharded(v) else None for k, v in live.items()}
        if problems := modules.misfits(view, live, saved):
            is_unknown = "built" not in stored.extras and lookup.is_past_first_loop
            may_yet_fit = self._is_same_code(stored) or is_unknown
            advice = (
                "It was changed after run.restore, by code that has not run in this attempt. "
                "Change a model between two loops, or build it in its later form."
                if self._is_same_code(stored)
                else "Build it as it was, or start another run from these weights with "
                "runmgr.warm_start."
            )
            error = Misfit if may_yet_fit else CheckpointError
            raise error(f"{self.name} does not fit {source}:{problems}\n{advice}")

    def _follow(self, stored: Stored, state: Mapping[str, Any], lookup: Lookup) -> None:
        """Give its tensors the shapes and dtypes that training gave them."""
        view, changed = View(self.value), False
        kept = view.kept_buffers()
        device = next((p.device for p in view.tensors("_parameters").values()), None)
        for key, (part, name) in self._rebound_in(stored, view).items():
            live, saved = part._buffers.get(name), state.get(key)
            if isinstance(saved, torch.Tensor) and not (lookup.has_structure and live is not None):
                part._buffers[name] = torch.empty_like(
                    saved, device=getattr(live, "device", device)
                )
            elif key not in state and key in kept:
                part._buffers[name] = None
            changed = True
            self._rebound.add(key)
        takes_shapes = self._takes_shapes(stored, lookup)
        takes_dtypes = self._is_same_code(stored) and self._at_loop == stored.extras["at_loop"]
        tensors = view.tensors("_parameters") | view.tensors("_buffers")
        for key, live in tensors.items():
            if nn.parameter.is_lazy(live) and isinstance(saved := state.get(key), torch.Tensor):
                live.materialize(saved.shape, dtype=saved.dtype)
        self._relaid.update(stored.extras.get("relaid", ()))
        for key, live in tensors.items() if takes_shapes or takes_dtypes else ():
            if modules.has_shape(key, live) and isinstance(saved := state.get(key), torch.Tensor):
                shape, dtype = (
                    (saved if takes_shapes else live).shape,
                    (saved if takes_dtypes else live).dtype,
                )
                is_relaid = shape == saved.shape and (key in self._relaid or shape != live.shape)
                changed |= leaves.follow(
                    live, shape, dtype, layouts.of(saved if is_relaid else live)
                )
        if changed:
            self._followed[_signature(self.state())] = stored.extras["at_loop"]
        self._is_retyped |= bool(stored.extras.get("is_retyped"))

    def has_own_code(self) -> bool:
        return (view := View(self.value)).has_own_saver or own_code.loads(*view.parts.values())

    def plain_state(self, stored: Stored) -> Any:
        is_known = "plain" in stored.extras or not View(self.value).has_own_saver
        return stored.state if is_known else None

    def load(self, stored: Stored, lookup: Lookup) -> None:
        state, extras = stored.state | stored.extras.get("buffers", {}), stored.extras
        plain = state | extras.get("plain", {})
        if lookup.is_plain_load and self.has_own_code():
            (view := View(self.value)).load_plainly(plain)
            modules.load_extras(view, extras)
            return
        self._follow(stored, plain, lookup)
        view = View(self.value)
        rest = {k: v for k, v in state.items() if not isinstance(v, torch.Tensor | sharded.Shards)}
        view.load(state | lookup.loader().revived(None, rest, self.name))
        if not extras:
            return
        modules.load_extras(view, extras)
        for prefix, each in extras.get("attributes", {}).items():
            if (part := view.parts.get(prefix)) is not None:
                _load_attributes(part, each, lookup)


def _load_attributes(part: nn.Module, stored: Mapping[str, Any], lookup: Lookup) -> None:
    """As format 2 stored those that training had changed."""
    for name, value in stored["values"].items():
        if lookup.has_changes and name in stored["early"]:
            continue  # The set-up has given it, perhaps from a hyperparameter.
        home = part._buffers if name in stored["buffers"] else vars(part)
        if isinstance(home.get(name), rng.GENERATOR_TYPES):
            rng.set_generator_state(home[name], value)
        else:
            home[name] = lookup.loader().revived(None, value, name)
        if home is part._buffers:
            part._non_persistent_buffers_set.add(name)
        changes.keep(lookup.baseline, home if home is part._buffers else part, name)
