"""Modules: their weights under plain keys, and what `state_dict` leaves out."""

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from runmgr.messages import listed
from runmgr.objects import digests
from runmgr.objects.leaves import set_grad
from runmgr.objects.records import Placeholder, fit_tree
from runmgr.tensors import layouts, sharded
from runmgr.tracked import own_code

_SYNCED = "require_forward_param_sync"
# Looked up only if imported: some of these take seconds to import.
_WRAPPERS = [
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
]


class View:
    """A module seen without its wrappers, at any depth. They are recognised by type alone."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parts: dict[str, nn.Module] = {}  # By plain prefix: "", "encoder.", ...
        self.wrappers: list[tuple[str, nn.Module]] = []
        self._prefixes: dict[str, str] = {}  # The plain prefix for each one in a real key.
        self._tensors: dict[str, dict[str, Any]] = {}
        self._kinds = [
            (kind, inner)
            for source, name, inner in _WRAPPERS
            if (kind := getattr(sys.modules.get(source), name, None))
        ]
        self._wrapper_types = tuple(kind for kind, _ in self._kinds)
        self._walk(module, "", "")

    def _walk(self, module: nn.Module, real: str, plain: str) -> None:
        for kind, inner in self._kinds if isinstance(module, self._wrapper_types) else ():
            if isinstance(module, kind):
                self.wrappers.append((plain, module))
                child = getattr(module, inner)
                self._walk(child, f"{real}{inner}.", plain)
                return
        self._prefixes[real] = plain
        self.parts[plain] = module
        for name, child in module._modules.items():
            if child is not None:
                self._walk(child, f"{real}{name}.", f"{plain}{name}.")

    def plain_key(self, key: str) -> str:
        if not self.wrappers:
            return key
        # Extra state, and hooks that rename, can put more than one part after the prefix.
        end = len(key)
        while (end := key.rfind(".", 0, end)) >= 0:
            if (prefix := self._prefixes.get(key[: end + 1])) is not None:
                return prefix + key[end + 1 :]
        return key

    def real_state(self) -> Mapping[str, Any]:
        # keep_vars saves a detach per tensor, and shows which shards and lazy tensors are tied.
        accepted = inspect.signature(self.module.state_dict).parameters
        if "keep_vars" in accepted or "kwargs" in accepted:
            return self.module.state_dict(keep_vars=True)
        return self.module.state_dict()

    def state(self) -> dict[str, Any]:
        if not self.wrappers:
            return dict(self.real_state())
        return {self.plain_key(key): value for key, value in self.real_state().items()}

    def tensors(self, kind: str) -> dict[str, Any]:
        """The `_parameters` or `_buffers`, a tied one under its first name only."""
        if kind in self._tensors:
            return self._tensors[kind]
        found, seen = self._tensors.setdefault(kind, {}), {id(None)}
        for prefix, part in self.parts.items():
            for name, tensor in getattr(part, kind).items():
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    found[prefix + name] = tensor
        return found

    def kept_buffers(self) -> dict[str, Any]:
        """The persistent buffers, a tied one under each of its names."""
        return {
            prefix + name: tensor
            for prefix, part in self.parts.items()
            if part._buffers
            for name, tensor in part._buffers.items()
            if tensor is not None and name not in vars(part).get("_non_persistent_buffers_set", ())
        }

    def weights(self) -> dict[str, Any]:
        return self.tensors("_parameters") | self.kept_buffers()

    @functools.cached_property
    def given(self) -> dict[str, Any]:
        """Its state, for a save that asks more than once."""
        return self.state()

    @functools.cached_property
    def has_own_saver(self) -> bool:
        return own_code.saves(*self.parts.values())

    def left_out(self) -> set[str]:
        """The weights that its `state_dict` lacks. They are unnamed state."""
        return self.weights().keys() - self.given.keys() if self.has_own_saver else set()

    @functools.cached_property
    def stored_weights(self) -> dict[str, Any]:
        weights = self.weights()
        for key in self.left_out():
            del weights[key]
        return weights

    def altered(self) -> dict[str, Any]:
        """The weights under whose keys its `state_dict` has something else."""
        pairs = ((key, each, self.given.get(key, each)) for key, each in self.weights().items())
        return {key: each for key, each, given in pairs if not _is_copy(given, each)}

    def load_plainly(self, state: Mapping[str, Any]) -> None:
        for key, live in self.weights().items():
            if isinstance(state.get(key), torch.Tensor | sharded.Shards) and has_shape(key, live):
                layouts.copy(live.detach(), sharded.fit(state[key], live))

    def other_shapes(self, live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
        """Quantization's observers are left out: they resize their buffers as they load."""
        if not (found := other_shapes(live, saved)):
            return found
        resizable = {
            prefix + name
            for prefix, part in self.parts.items()
            if _is_for_quantization(part)
            for name in part._buffers
        }
        return {key: text for key, text in found.items() if key not in resizable}

    def load(self, state: Mapping[str, Any]) -> None:
        """Load the keys given, which must fit."""
        live = self.real_state()
        real = {self.plain_key(key): key for key in live}
        tensors = self.tensors("_parameters") | self.tensors("_buffers")
        # torch refuses to copy into one that is expanded.
        expanded = [key for key in state if 0 in (layouts.of(tensors.get(key)) or ())]
        for key in expanded:
            layouts.copy(tensors[key].detach(), state[key])
        state = {key: value for key, value in state.items() if key not in expanded}
        if self._loads_plainly() and all(_is_plain(tensors.get(k), v) for k, v in state.items()):
            # load_state_dict takes time quadratic in the number of sibling modules.
            if state:
                with torch.no_grad():
                    torch._foreach_copy_([tensors[key] for key in state], list(state.values()))
            return
        fitted: Any = OrderedDict(
            (real[key], fit_tree(value, live[real[key]]))
            for key, value in state.items()
            if value is not Placeholder.LAZY
        )
        fitted._metadata = getattr(live, "_metadata", None)
        self.module.load_state_dict(fitted, strict=False)

    def _loads_plainly(self) -> bool:
        return all(
            type(part)._load_from_state_dict is nn.Module._load_from_state_dict
            and type(part).load_state_dict is nn.Module.load_state_dict
            and not (part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks)
            for part in self.parts.values()
        )


def _is_for_quantization(part: nn.Module) -> bool:
    return any(kind.__module__.startswith("torch.ao.quantization.") for kind in type(part).mro())


def _is_copy(given: Any, weight: torch.Tensor) -> bool:
    if given is weight or not isinstance(given, torch.Tensor):
        return given is weight
    given, weight = sharded.local(given), sharded.local(weight)
    if not (layouts.has_own_memory(weight) and layouts.is_strided(weight)):
        return type(given) is type(weight)
    if (given.shape, given.dtype, given.layout) != (weight.shape, weight.dtype, weight.layout):
        return False
    return given.data_ptr() == weight.data_ptr() or given.equal(weight.to(given.device))


def _is_plain(live: Any, saved: Any) -> bool:
    is_dense = type(saved) is torch.Tensor and saved.layout is torch.strided
    return (
        is_dense
        and type(live) in (torch.Tensor, nn.Parameter)
        and live.is_cpu
        and not live.is_conj()
    )


def other_shapes(live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: f"{key} ({list(value.shape)} stored, {list(live[key].shape)} here)"
        for key, value in saved.items()
        if isinstance(value, torch.Tensor | sharded.Shards)
        and isinstance(live.get(key), torch.Tensor)
        and not torch.nn.parameter.is_lazy(live[key])
        and not key.endswith("_extra_state")
        and live[key].shape != value.shape
    }


def has_shape(key: str, value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    return is_tensor and not key.endswith("_extra_state")


def misfits(view: View, live: Mapping[str, Any], saved: Mapping[str, Any]) -> str:
    """One indented line for each way in which the two states differ."""
    problems: dict[str, Iterable[str]] = {
        "not stored": [key for key in live if key not in saved],
        "not in the module": [key for key in saved if key not in live],
        "of another shape": list(view.other_shapes(live, saved).values()),
    }
    return "".join(f"\n  {kind}: {listed(keys)}" for kind, keys in problems.items() if keys)


def extras(view: View) -> dict[str, Any]:
    """Modes, frozen parameters and live gradients."""
    parameters = view.tensors("_parameters")
    learning = {name: each for name, each in _leaf_buffers(view).items() if each.requires_grad}
    # After a forward pass under `no_sync` or `no_grad`, DDP's next one broadcasts no buffers.
    synced = {
        prefix: vars(each)[_SYNCED] for prefix, each in view.wrappers if _SYNCED in vars(each)
    }
    return ({"synced": synced} if synced else {}) | {
        "eval": [prefix for prefix, part in view.parts.items() if not part.training],
        "frozen": [name for name, p in parameters.items() if not p.requires_grad],
        "learning": list(learning),
        "grads": {k: p.grad for k, p in (parameters | learning).items() if p.grad is not None},
    }


def _leaf_buffers(view: View) -> dict[str, Any]:
    """A buffer may take a gradient too."""
    found = view.kept_buffers().items()
    return {name: each for name, each in found if has_shape(name, each) and each.is_leaf}


def grads_are_shared(view: View) -> bool:
    """Whether DDP has given every rank the same gradients: its last forward was not `no_sync`."""
    return any(
        prefix == "" and getattr(wrapper, _SYNCED, False) for prefix, wrapper in view.wrappers
    )


def load_extras(view: View, saved: Mapping[str, Any]) -> None:
    in_eval, frozen = set(saved["eval"]), set(saved["frozen"])
    for prefix, part in [*view.parts.items(), *view.wrappers]:
        if part.training != (prefix not in in_eval):
            part.training = prefix not in in_eval
    for prefix, wrapper in view.wrappers:
        if _SYNCED in vars(wrapper) and prefix in saved.get("synced", ()):
            setattr(wrapper, _SYNCED, saved["synced"][prefix])
    for name, parameter in view.tensors("_parameters").items():
        if not torch.nn.parameter.is_lazy(parameter):
            parameter.requires_grad = name not in frozen
            set_grad(parameter, saved["grads"].get(name))
    for name, buffer in _leaf_buffers(view).items() if "learning" in saved else ():
        if buffer.requires_grad or name in saved["learning"]:
            buffer.requires_grad = name in saved["learning"]
            set_grad(buffer, saved["grads"].get(name))


def stamps(named: Mapping[str, nn.Module]) -> dict[str, Any]:
    """For each module, something that a step or a swap of its weights changes. It is cheap."""
    found = {}
    for name, module in named.items():
        ready = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
        trained = [p for p in ready if p.requires_grad] or ready
        found[name] = [digests.of_tensor(p.detach()) for p in sorted(trained, key=torch.numel)[:4]]
    return found
