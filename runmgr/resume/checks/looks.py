"""How to look at each type of value without calling its code: a digest, and what it holds."""

import collections
import enum
import functools
import gc
import itertools
import operator
import queue
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, dataloader

from runmgr.resume.checks import frames, natives, samples
from runmgr.resume.checks.samples import hashed
from runmgr.state import rng
from runmgr.state.compare import fingerprint
from runmgr.usercode import is_users_file

_WIDEST = 32
_MOST_ATTRIBUTES = 256

# Their objects report, log, wait or hold resources: none of that is state of the training.
_UNRELATED = tuple(
    f"{name}."
    for name in "runmgr tqdm rich progressbar alive_progress logging loguru warnings wandb mlflow "  # noqa: SIM905
    "comet_ml clearml neptune aim tensorboard tensorboardX matplotlib PIL IPython ipywidgets "
    "io _io tempfile csv pathlib socket ssl subprocess threading _thread multiprocessing "
    "concurrent asyncio contextlib datetime uuid weakref psutil pytest _pytest unittest "
    "h5py lmdb fsspec tokenizers datasets pyarrow pandas omegaconf torch.utils.tensorboard "
    "torch.profiler torch.autograd torch.cuda "
    "torch.distributed.distributed_c10d torch.distributed.device_mesh torch.utils.hooks "
    "lightning.pytorch".split()
)
# Our Trainers store their subclasses' state, and a tokenizer only notes the warnings it has given.
_UNRELATED_BASES = "runmgr.integrations.", "transformers.tokenization_utils_base"
_MODULE_PARTS = frozenset(vars(nn.Module())) - {"training"}
_NATIVE_ATTRIBUTES = types.GetSetDescriptorType, types.MemberDescriptorType
_MODAL = nn.Dropout, nn.Dropout2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_SETTINGS = frozenset({float, str, bool})
SCALARS = frozenset({type(None), bool, int, float})
MEMOIZED = type(functools.cache(len))


class Sort(enum.Enum):
    """What a leaf stands for."""

    NUMBER = enum.auto()  # Or None.
    TEXT = enum.auto()
    VALUES = enum.auto()  # A tensor, an array or a random generator.
    HOLDER = enum.auto()  # A container or an object: its class and length.
    TRACKED = enum.auto()
    CODE = enum.auto()
    SHARED = enum.auto()  # A class or a Python module, which counts as a variable of its own.


Children = Iterable[tuple[Any, Any]]
Seen = tuple[Sort, int, Children] | None
Look = Callable[[Any, bool], Seen]  # Given a value, and whether it is part of a tracked object.


def is_a(value: Any, *kinds: type) -> bool:
    """`isinstance` would ask the value for its `__class__`."""
    return issubclass(type(value), kinds)


def attributes(value: Any) -> dict[str, Any]:
    """The object's attributes, read without running a property or `__getattr__`."""
    found: dict[str, Any] = {}
    for kind in type(value).__mro__[:-1]:
        members = vars(kind)
        if type(members.get("__dict__")) in _NATIVE_ATTRIBUTES:
            own = members["__dict__"]
            found.update(itertools.islice(own.__get__(value).items(), _MOST_ATTRIBUTES))
        for name, slot in members.items() if "__slots__" in members else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:
                    continue
    return found


def is_users_class(kind: type) -> bool:
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return False
    module = sys.modules.get(kind.__module__)
    filename = vars(module).get("__file__") if module else None
    return (
        is_users_file(filename) if filename else not kind.__module__.startswith(("torch", "numpy"))
    )


def _holder(value: Any, length: int, children: Children) -> Seen:
    return Sort.HOLDER, hashed(f"{type(value).__name__} {length}"), children


def named(found: Mapping[str, Any]) -> Children:
    return [(f".{name}", item) for name, item in found.items() if name[:2] != "__"]


def way_to_look_at(kind: type) -> Look:
    ways: list[tuple[Any, Look]] = [
        ((str, bytes), _text),
        (np.generic, lambda value, _: (Sort.NUMBER, hashed(value.tobytes()), ())),
        (torch.Tensor, _tensor),
        (np.ndarray, lambda value, _: (Sort.VALUES, samples.of_array(value), ())),
        (random.SystemRandom, _nothing),
        (rng.GENERATOR_TYPES, _generator),
        (enum.Enum, lambda value, _: (Sort.NUMBER, hashed(value._name_), ())),
        (nn.Module, _module),
        (Optimizer, _optimizer),
        (dict, _dict),
        ((list, tuple), _sequence),
        (collections.deque, _deque),
        ((set, frozenset), _set),
        (range, lambda value, _: (Sort.NUMBER, hashed(repr(value)), ())),
        (types.MethodType, _method),
        (types.BuiltinMethodType, _built_in),
        (functools.partial, _partial),
        (MEMOIZED, _memoized),
        (type, _class),
        (types.ModuleType, _python_module),
        (types.GeneratorType, _running_generator),
        (DataLoader, _loader),
        (dataloader._BaseDataLoaderIter, _loader_iterator),
    ]
    if (digest := natives.way_to_digest(kind)) is not None:
        return functools.partial(_native, digest)
    if issubclass(kind, queue.Queue):
        return _queue
    is_ours = kind.__module__ == "runmgr.solver"
    if f"{kind.__module__}.".startswith(_UNRELATED) and not is_ours:
        return _nothing
    if kind.__module__.startswith("accelerate.") and not issubclass(kind, nn.Module):
        return _of_accelerate
    if any(base.__module__.startswith(_UNRELATED_BASES) for base in kind.__mro__):
        return _nothing
    for kinds, way in ways:
        if issubclass(kind, kinds):
            return way
    is_builtin = kind.__module__ in sys.stdlib_module_names
    return _iterator if is_builtin and hasattr(kind, "__next__") else _object


def _nothing(value: Any, is_tracked: bool) -> Seen:
    return None


def _text(value: Any, is_tracked: bool) -> Seen:
    base: Any = str if issubclass(type(value), str) else bytes
    return Sort.TEXT, hashed(base.__getitem__(value, slice(4096))) ^ base.__len__(value), ()


def _native(way: Callable[[Any], int | None], value: Any, is_tracked: bool) -> Seen:
    return None if (digest := way(value)) is None else (Sort.VALUES, digest, ())


def _tensor(value: Any, is_tracked: bool) -> Seen:
    with torch._C.DisableTorchFunction():
        held = [(".grad", value.grad)] if value.is_leaf and value.requires_grad else []
    return Sort.VALUES, samples.of_tensor(value) ^ _gradient_hooks([value]), held


def _queue(value: Any, is_tracked: bool) -> Seen:
    """A queue is skipped if a thread may be using it, as its content then depends on timing."""
    threads = [each for each in threading.enumerate() if each is not threading.current_thread()]
    if any(not each.name.startswith("runmgr-") and _runs_users_code(each) for each in threads):
        return None
    return _holder(value, 0, named({"queue": attributes(value)["queue"]}))


def _runs_users_code(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    while frame and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None or "_monitor" in thread.name  # As of logging's QueueListener.


def _optimizer(value: Any, is_tracked: bool) -> Seen:
    """Of a tracked optimizer from a library, only the user's hooks are not in the checkpoint."""
    if not is_tracked or is_users_class(type(value)):
        return _object(value, is_tracked)
    kinds = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    hooks = [hook for kind in kinds for hook in attributes(value).get(kind, {}).values()]
    return Sort.HOLDER, sum(map(_is_users_hook, hooks)), ()


def _generator(value: Any, is_tracked: bool) -> Seen:
    if issubclass(type(value), random.Random):
        return Sort.VALUES, hash(random.Random.getstate(value)[1]) % 2**64, ()
    return Sort.VALUES, hashed(fingerprint(rng.generator_state(value))), ()


def _key(key: Any, index: int) -> tuple[Any]:
    is_plain = type(key) in SCALARS or (type(key) is str and len(key) < 200)
    return (key if is_plain else f"item {index}",)


def _dict(value: Any, is_tracked: bool) -> Seen:
    count, items = dict.__len__(value), dict.items(value)
    taken = list(enumerate(itertools.islice(items, _WIDEST * 2)))
    if count > len(taken):
        taken += zip(range(count - 1, count - _WIDEST, -1), reversed(items), strict=False)
    return _holder(value, count, [(_key(key, index), item) for index, (key, item) in taken])


def _sequence(value: Any, is_tracked: bool) -> Seen:
    base: Any = list if issubclass(type(value), list) else tuple
    count = base.__len__(value)
    is_long = count > _WIDEST and type(value) is base
    if is_long and (digest := samples.of_numbers(value)) is not None:
        return Sort.HOLDER, digest ^ count, ()
    places = [*range(0, count - 1, count // _WIDEST + 1), count - 1] if count else []
    return _holder(value, count, [((at,), base.__getitem__(value, at)) for at in places])


def _deque(value: Any, is_tracked: bool) -> Seen:
    newest = itertools.islice(collections.deque.__reversed__(value), _WIDEST)
    children = [((-1 - index,), item) for index, item in enumerate(newest)]
    return _holder(value, collections.deque.__len__(value), children)


def _set(value: Any, is_tracked: bool) -> Seen:
    base: Any = set if issubclass(type(value), set) else frozenset
    count = base.__len__(value)
    items = base.__iter__(value) if count <= 1024 else ()
    # By a sum, as the order differs from process to process.
    total = sum(hashed(repr(item)[:200]) for item in items if _has_plain_text(item))
    return Sort.HOLDER, (total + count) % 2**64, ()


def _has_plain_text(item: Any) -> bool:
    return all(map(_has_plain_text, item)) if type(item) is tuple else type(item) in (*SCALARS, str)


def _method(value: types.MethodType, is_tracked: bool) -> Seen:
    return _holder(value, 0, named({"self": value.__self__, "function": value.__func__}))


def _built_in(value: Any, is_tracked: bool) -> Seen:
    owner = {} if type(value.__self__) is types.ModuleType else {"self": value.__self__}
    return Sort.HOLDER, hashed(value.__name__), named(owner)


def _partial(value: Any, is_tracked: bool) -> Seen:
    return _holder(value, 0, named({"func": value.func, "args": value.args, **value.keywords}))


def _memoized(value: Any, is_tracked: bool) -> Seen:
    function = value.__wrapped__
    if type(function) is types.FunctionType and is_users_file(function.__code__.co_filename):
        return Sort.HOLDER, value.cache_info().currsize, ()
    return None


def _class(kind: type, is_tracked: bool) -> Seen:
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        members |= dict(vars(base)) if is_users_class(base) else {}
    # Unlike `named`, this keeps `__getitem__` and its like, for the globals that they use.
    children = [
        (f".{name}", getattr(item, "__func__", item) if type(item) in _WRAPPED else item)
        for name, item in members.items()
        if name[:2] != "__" or type(item) in (types.FunctionType, MEMOIZED)
    ]
    return Sort.SHARED if children else Sort.CODE, hashed(kind.__name__), children


_WRAPPED = (staticmethod, classmethod)


def _python_module(module: types.ModuleType, is_tracked: bool) -> Seen:
    members = attributes(module)
    filename = members.get("__file__")
    return (Sort.SHARED, 0, named(members)) if filename and is_users_file(filename) else None


def _running_generator(value: Any, is_tracked: bool) -> Seen:
    if (frame := value.gi_frame) is None or value.gi_running:
        return None if frame else _holder(value, -1, ())
    if f"{frame.f_globals.get('__name__')}.".startswith(_UNRELATED):
        return None
    # The iterators that it is reading from are in no variable.
    inner = [each for each in gc.get_referents(value) if hasattr(type(each), "__next__")]
    found = frames.locals_of(frame) | {f"iterator{i}": each for i, each in enumerate(inner)}
    return _holder(value, value.gi_suspended, named(found))


def _iterator(value: Any, is_tracked: bool) -> Seen:
    if type(value) is itertools.count:
        return Sort.NUMBER, hashed(repr(value)), ()
    inner = [each for each in gc.get_referents(value) if not is_a(each, type)]
    is_over_builtin = all(type(each).__module__ == "builtins" for each in inner)
    left = operator.length_hint(value) if is_over_builtin else 0
    # `zip` and `enumerate` keep the tuple that they last gave out.
    inner = inner[:1] if type(value) in (zip, enumerate) else inner
    return _holder(value, left, [((index,), each) for index, each in enumerate(inner)])


def _loader(loader: Any, is_tracked: bool) -> Seen:
    found = attributes(loader)
    parts = ("dataset", "sampler", "batch_sampler", "batch_size", "generator", "collate_fn")
    return _holder(loader, 0, named({name: found[name] for name in parts if name in found}))


def _loader_iterator(value: Any, is_tracked: bool) -> Seen:
    return _holder(value, attributes(value).get("_num_yielded", 0), ())


def _of_accelerate(value: Any, is_tracked: bool) -> Seen:
    """Only what the object wraps, and an Accelerator's step. The rest is rebuilt as it runs."""
    found = attributes(value)
    wrapped = "base_dataloader", "batch_sampler", "sampler", "dataset", "optimizer", "scheduler"
    return _holder(
        value, 0, named({k: found[k] for k in (*wrapped, "step", "scaler") if k in found})
    )


def _module(module: nn.Module, is_tracked: bool) -> Seen:
    kind, found = type(module), vars(module)
    own = {name: found[name] for name in sorted(found.keys() - _MODULE_PARTS)}
    if is_users_class(kind):
        # Pruning and the older norms compute a weight anew before each forward pass.
        made = {name.rpartition("_")[0] for name in found["_parameters"]}
        own = {name: item for name, item in own.items() if name not in made}
        own = _defaults(kind) | own | {"class": kind}
    elif is_tracked or kind.__module__.startswith("torch."):
        # Such as a dropout's `p`. The rest is the library's own bookkeeping.
        own = {k: v for k, v in own.items() if _is_setting(k, v)}
        if not is_tracked and issubclass(kind, _MODAL):
            own["training"] = found["training"]
    if not is_tracked:
        own |= dict(itertools.islice(found["_parameters"].items(), _WIDEST))
        own |= dict(itertools.islice(found["_buffers"].items(), _WIDEST))
    changes = sum(map(_is_users_hook, hooks_of(module)))
    changes += _gradient_hooks(itertools.islice(found["_parameters"].values(), _WIDEST))
    changes += "forward" in found
    own |= dict(itertools.islice(found["_modules"].items(), _WIDEST * 2))
    if not (is_tracked or found["_parameters"] or found["_modules"]):
        # The class counts only for a module like a loss. Other modules may change class by
        # themselves: lazy ones do, and so do those that a wrapper adapts.
        changes += hashed(kind.__name__) >> 1
    return Sort.HOLDER, changes, named(own)


def _is_setting(name: str, value: Any) -> bool:
    is_kind = type(value) in _SETTINGS or type(value) is types.FunctionType
    return is_kind and not name.startswith("_") and name != "training"


def _gradient_hooks(tensors: Iterable[Any]) -> int:
    with torch._C.DisableTorchFunction():
        leaves = [each for each in tensors if each is not None and each.is_leaf]
        held = [h for t in leaves for h in (t._backward_hooks, t._post_accumulate_grad_hooks) if h]
    return sum(_is_users_hook(hook) for hooks in held for hook in hooks.values())


def hooks_of(module: nn.Module) -> list[Any]:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    return [hook for kind in kinds for hook in vars(module)[kind].values()]


def _is_users_hook(hook: Any) -> bool:
    """Only the user's hooks count, as libraries add and remove their own while they run."""
    function = hook.__func__ if type(hook) is types.MethodType else hook
    is_function = type(function) is types.FunctionType
    return (
        is_users_file(function.__code__.co_filename) if is_function else is_users_class(type(hook))
    )


def _defaults(kind: type) -> dict[str, Any]:
    """The class's numeric attributes, which apply until an instance gets its own."""
    bases = filter(is_users_class, reversed(kind.__mro__))
    return {k: v for base in bases for k, v in vars(base).items() if type(v) in SCALARS}


def _object(value: Any, is_tracked: bool) -> Seen:
    kind, found = type(value), attributes(value)
    if not found and not is_users_class(kind):
        return None
    found = _defaults(kind) | found
    if any("set_epoch" in vars(base) for base in kind.__mro__):  # Set for each pass.
        found = {name: item for name, item in found.items() if "epoch" not in name}
    return _holder(value, 0, named(found | {"class": kind} if is_users_class(kind) else found))
