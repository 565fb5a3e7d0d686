"""Making what a checkpoint describes, with no import and none of the user's constructors."""

import copy
import inspect
import itertools
import operator
import random
import sys
import traceback
import types
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from runmgr.errors import Misfit
from runmgr.objects import (
    authors,
    digests,
    frames,
    instances,
    mentions,
    names,
    parts,
    rng,
    services,
    stacks,
)
from runmgr.objects.decoder import is_struct
from runmgr.objects.records import Generator, Instance
from runmgr.usercode import is_users_file

_HARMLESS = (
    *("torch.nn.functional", "torch.nn.modules.", "torch._C._nn", "torch.utils.data.", "math:"),
    *(f"builtins:{kind.__name__}." for kind in (int, float, bool, str, list, dict, set, tuple)),
    *("collections:", "torch.optim.", "torch.amp.", "transformers.optimization:", "typing:Any."),
    *("torch.nn.utils.", "torch.utils._contextlib:", "inspect:_empty."),
    "scipy._lib.array_api_compat.",
)
VARIABLE = "(variable)"  # Among the fields of a stored cell that a running function has.
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def blank(kind: Any, saved: Instance, path: str) -> Any:
    """An instance that has no attributes yet."""
    if can_be_blank(kind, bool(saved.data)):
        if parts.is_plain(kind):
            return _plain_blank(kind, saved)
        with suppress(TypeError):
            return kind.__new__(kind)
    raise Misfit(
        f"{path} is a {saved.class_name}, which only its constructor can make. Build one in that "
        "place before the loop."
    )


def _plain_blank(kind: Any, saved: Instance) -> Any:
    base = parts.content_type(kind)
    instance = (base or names.builtin_base(kind)).__new__(kind)
    if base is deque:
        deque.__init__(instance, (), saved.content.maxlen)
    elif base is defaultdict:
        instance.default_factory = saved.content.default_factory
    for attribute, value in services.plumbing(kind).items():
        if value is not ...:
            instances.set_attribute(instance, attribute, copy.copy(value))
    if saved.is_own_dict:
        object.__setattr__(instance, "__dict__", instance)
    return instance


def can_be_blank(kind: type, has_data: bool) -> bool:
    if parts.shape_of(kind).role is parts.Treatment.FOREIGN:
        return has_data and _is_pickled_blank(kind)
    if issubclass(kind, types.CellType | _BaseDataLoaderIter):
        return True
    return parts.is_plain(kind) and not (services.has_finalizer(kind) or services.is_wrapper(kind))


def _is_pickled_blank(kind: Any) -> bool:
    """Whether pickle gives `__setstate__` an empty object. Any other may crash on one."""
    is_default = kind.__reduce__ is object.__reduce__ and not hasattr(kind, "__getnewargs__")
    return is_default or kind.__reduce__.__name__ == "__reduce_cython__"


def derived(value: Any, kind: Any, path: str) -> Any:
    """A builtin value as an instance of its subclass."""
    if type(value) is kind:
        return value
    if isinstance(value, np.ndarray) and issubclass(kind, np.ndarray):
        return value.view(kind)
    if parts.extended_base(kind) is type(value):
        return type(value).__new__(kind, value)
    try:
        value.__class__ = kind
    except TypeError:
        raise Misfit(f"{path} is a {kind.__name__}, which only its constructor can make") from None
    return value


def lazy(is_parameter: bool, requires_grad: bool, like: torch.Tensor) -> Any:
    kind: Any = torch.nn.UninitializedParameter if is_parameter else torch.nn.UninitializedBuffer
    return kind(requires_grad, like.device, like.dtype)


def on_meta(is_parameter: bool, requires_grad: bool, shape: Any, strides: Any, dtype: Any) -> Any:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return (torch.nn.Parameter(tensor, False) if is_parameter else tensor).requires_grad_(
        requires_grad
    )


def tuple_like(saved: Any, items: list[Any]) -> Any:
    if is_struct(kind := type(saved)):
        return kind(items, *saved.__reduce__()[1][1:])
    return tuple.__new__(kind, items)


def blanks_like(first: Any, count: int) -> list[Any]:
    """As many as this of what `blank` has made, for a class that extends no container."""
    return list(map(names.builtin_base(type(first)).__new__, itertools.repeat(type(first), count)))


def method_of(owner: Any, name: str) -> Any:
    """Such as a list's `append`. No attribute that is of another kind is handed out."""
    is_class = issubclass(type(owner), type) and authors.is_users(owner)  # As in `Spike.apply`.
    if is_class and type(bound := inspect.getattr_static(owner, name, None)) is classmethod:
        return bound.__get__(None, owner)
    found = (vars(base).get(name) for base in type(owner).__mro__)
    kinds = {types.MethodDescriptorType, types.FunctionType, type(np.random.Generator.random)}
    is_operator = name == "__next__" or name in vars(operator)
    kinds |= {types.WrapperDescriptorType} if is_operator else set()
    method = next((each for each in found if type(each) in kinds), None)
    if method is None:
        raise Misfit(f"it is the method {name}, which a {type(owner).__name__} does not have")
    return method.__get__(owner, type(owner))  # Without the class, some crash Python.


def code(name: str, digest: int | None, holders: Iterable[type]) -> Any:
    """What a checkpoint has described so. With a digest, it is an instance of that class."""
    if digest is None:
        named = filter(names.is_named_code, mentions.values())
        mentioned = (each for each in named if names.class_name(each) == name)
        return users_code(name) or _holders_code(name, holders) or next(mentioned, None)
    known = itertools.chain([*vars(torch).values(), *vars(np).values()], mentions.values())
    alike = (each for each in known if names.class_name(type(each)) == name)
    return next((each for each in alike if digests.of_pickle(each) == digest), None)


def users_code(name: str) -> Any:
    """A function or class by its name, if it is the user's own or one of torch's operations.

    Other libraries are excluded, or a checkpoint could name something like `os.system`.
    """
    module = name.partition(":")[0]
    if module == "numpy":
        return names.find_class(name, np.generic) or names.find_class(name, np.ndarray)
    if module == "torch":
        operation = name.rpartition(".")[2]  # Such as `torch.tanh`.
        is_operation = operation.isalpha() and hasattr(torch.Tensor, operation)
        return vars(torch).get(operation) if is_operation else None
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_users = module == "__main__" or (
        module.partition(".")[0] not in (*sys.stdlib_module_names, "runmgr") and is_users_file(file)
    )
    found = names.by_name(name) if is_users or f"{name}.".startswith(_HARMLESS) else None
    is_that = names.is_named_code(found) and names.class_name(found) == name
    return found if is_that else None


def _holders_code(name: str, holders: Iterable[type]) -> Any:
    """A library's own function or class, if the module of one of these classes has it too."""
    module, _, qualified = name.partition(":")
    if (package := module.partition(".")[0]) in (*sys.stdlib_module_names, "runmgr"):
        return None
    homes = {base.__module__ for kind in holders for base in kind.__mro__}
    found = (names.by_name(f"{e}:{qualified}") for e in homes if e.partition(".")[0] == package)
    return next((e for e in found if names.is_named_code(e) and names.class_name(e) == name), None)


def closure_code(
    description: str, signature: int, live: Any, others: Iterable[Any], holders: Iterable[type]
) -> tuple[types.CodeType, dict[str, Any]]:
    """The code of a function that has no name of its own, and its globals.

    It is that of the function in the same place, or one that is defined in the user's running
    code, in one of the `others`, or in the library of one of the `holders`.
    """
    module, _, qualified = description.removeprefix("code ").partition(":")
    known = [(live.__code__, live.__globals__)] if type(live) is types.FunctionType else []
    outer = code(f"{module}:{qualified.partition('.<locals>')[0]}", None, holders)
    homes = [(outer.__code__, outer.__globals__)] if type(outer) is types.FunctionType else []
    homes += [(frame.f_code, frame.f_globals) for frame in _users_frames()]
    others = (each for each in others if each.__globals__.get("__name__") == module)
    homes += [(e.__code__, e.__globals__) for e in others if authors.is_users(e)]
    known += [(each, space) for home, space in homes for each in frames.nested(home)]
    named = {each: space for each, space in reversed(known) if each.co_qualname == qualified}
    same = [each for each in reversed(named) if names.signature(each) == signature]
    # Other code under the only such name is an edit, unless `exec` has made it.
    if not same and (len(named) != 1 or _has_no_file(*named)):
        raise Misfit(f"it is the function {qualified}, which the code has not made again")
    return (found := (same or list(named))[0]), named[found]


def _has_no_file(code: types.CodeType) -> bool:
    return code.co_filename.startswith("<")


def has_own_globals(function: types.FunctionType) -> bool:
    """As one has for which `exec` was given a dict. Each of its like has other ones."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    is_modules = getattr(module, "__dict__", None) is function.__globals__
    return _has_no_file(function.__code__) and not is_modules


def running_cells() -> dict[str, types.CellType]:
    """Those of the user's running functions, by a name that they have in the next attempt too."""
    found, counts = dict[str, types.CellType](), Counter[str]()
    for frame in reversed(_users_frames()):
        counts[scope := frame.f_code.co_qualname] += 1
        found |= {f"{scope}({counts[scope]}):{k}": v for k, v in stacks.cells(frame).items()}
    return found


def _users_frames() -> list[types.FrameType]:
    running = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [frame for frame in running if is_users_file(frame.f_code.co_filename)]


def generator(target: Any, saved: Generator) -> Any:
    if target is None:
        library, _, device = saved.family.partition(" ")
        if library == "torch":
            target = torch.Generator(device)
        elif library == "python":
            target = random.Random(0)
        elif (algorithm := saved.state["bit_generator"]) in _BIT_GENERATORS:
            kind: Any = np.random.Generator if library == "numpy" else np.random.RandomState
            target = kind(getattr(np.random, algorithm)(0))
        else:
            raise Misfit(f"NumPy has no generator {algorithm}. Build it before the loop.")
    rng.set_generator_state(target, saved.state)
    return target
