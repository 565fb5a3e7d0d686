"""Looking into ordinary Python objects, without calling any of their code."""

import dataclasses
import enum
import functools
import itertools
import sys
import types
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import torch
from torch.utils.data import DataLoader

Answer = typing.TypeVar("Answer")

# Builtin containers that a class may extend, the more special ones first.
CONTENT_TYPES = (Counter, OrderedDict, defaultdict, dict, list, deque, set)
_KNOWN_BASES = {object, types.SimpleNamespace, typing.Generic, *CONTENT_TYPES}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_CODE = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.MethodWrapperType,
    types.MethodDescriptorType,
    types.ModuleType,
    types.GenericAlias,
    types.UnionType,
    functools.partial,
    type(functools.cache(len)),
    torch.memory_format,
    torch.layout,
    DataLoader,
)
# Objects from these packages belong to one process or do not affect training, so are not stored.
_PACKAGES_OF_RESOURCES = frozenset(
    "_csv _io _thread accelerate asyncio comet_ml concurrent csv ctypes h5py http inspect io "  # noqa: SIM905
    "logging loguru matplotlib mlflow mmap multiprocessing operator pygame re rich runmgr "
    "socket sqlite3 subprocess tempfile tensorboard tensorboardX threading tokenizers tqdm "
    "weakref wandb".split()
)
_MODULES_OF_RESOURCES = (
    "torch._C._distributed_c10d",
    "torch.distributed.device_mesh",
    "torch.distributed.distributed_c10d",
    "torch.cuda.streams",
    "torch.profiler",
    "torch.utils.hooks",
    "torch.utils.tensorboard",
    "transformers.tokenization",
)


def _per_class(function: Callable[[Any], Answer]) -> Callable[[Any], Answer]:
    return functools.lru_cache(maxsize=1024)(function)


@_per_class
def is_supplied(kind: type) -> bool:
    """Whether it is code, or a resource such as a file, lock or loader. Those are not stored."""
    return (
        kind is object
        or issubclass(kind, _CODE)
        or kind.__module__ == "typing"
        or kind.__name__ == "ufunc"
        or any(
            base.__module__.partition(".")[0] in _PACKAGES_OF_RESOURCES
            or base.__module__.startswith(_MODULES_OF_RESOURCES)
            for base in kind.__mro__
        )
    )


def _is_written_in_python(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not isinstance(
        vars(kind).get("__new__"), types.BuiltinFunctionType
    )


@_per_class
def is_plain(kind: type) -> bool:
    """Whether an instance's whole state is in its attributes and items, where we can see it."""
    return (
        kind not in CONTENT_TYPES
        and not is_supplied(kind)
        and not issubclass(kind, enum.Enum | PurePath)
        and not kind.__module__.endswith(("data.dataloader", ".stateful_dataloader"))
        and all(base in _KNOWN_BASES or _is_written_in_python(base) for base in kind.__mro__)
    )


def content_type(kind: type) -> Any:
    return next((base for base in CONTENT_TYPES if issubclass(kind, base)), None)


@_per_class
def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def own_dict(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def attributes(value: Any) -> dict[str, Any]:
    found = {} if (own := own_dict(value)) is value else dict(own)
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def _own_dicts(values: list[Any]) -> Iterator[dict[str, Any]]:
    return map(object.__getattribute__, values, itertools.repeat("__dict__"))


def attributes_of_each(values: list[Any]) -> list[dict[str, Any]]:
    """For many objects of one class. The results may be their own dicts, so only read them."""
    slots, has_dict = _slots(type(values[0])), type(values[0]).__dictoffset__
    if has_dict and not slots:
        return list(_own_dicts(values))
    if slots and not has_dict:
        with suppress(AttributeError):  # A slot is empty.
            rows = zip(*[list(map(slot.__get__, values)) for slot in slots.values()], strict=True)
            return list(map(dict, map(zip, itertools.repeat(list(slots)), rows)))
    return list(map(attributes, values))


def set_attributes_of_each(values: list[Any], rows: Iterable[Iterable[tuple[str, Any]]]) -> None:
    """For many objects of one class."""
    if not (slots := _slots(type(values[0]))) and type(values[0]).__dictoffset__:
        deque(map(dict.update, _own_dicts(values), rows), maxlen=0)
        return
    for value, row in zip(values, rows, strict=True):
        for name, item in row:
            if name in slots:
                slots[name].__set__(value, item)
            else:
                own_dict(value)[name] = item


def set_attribute(value: Any, name: str, item: Any) -> None:
    if slot := _slots(type(value)).get(name):
        slot.__set__(value, item)
    else:
        own_dict(value)[name] = item


def delete_attribute(value: Any, name: str) -> None:
    if slot := _slots(type(value)).get(name):
        slot.__delete__(value)
    else:
        del own_dict(value)[name]


def is_dataclass_instance(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def dataclass_fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def class_name(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_named_code(value: Any) -> bool:
    return isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)


def description(value: Any) -> str:
    """A text by which the next attempt can recognise this code or resource."""
    if isinstance(value, types.MethodType):
        value = value.__func__
    if isinstance(value, types.FunctionType) and by_name(class_name(value)) is not value:
        return f"code {value.__module__}:{value.__code__.co_qualname}"  # A wrapper's true name.
    if is_named_code(value):
        return f"code {value.__module__}:{value.__qualname__}"
    return class_name(type(value))


def by_name(name: str) -> Any:
    """Look up `module:name`, without importing anything. None if it is not there."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _descendants(base: type) -> Iterator[type]:
    kind: type
    pending, seen = [base], {id(base)}
    while pending:
        for kind in reversed(type.__subclasses__(pending.pop())):
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
                yield kind


def find_class(name: str, base: type = object) -> Any:
    """A class that the program has defined; the latest, if a function has defined it many times."""
    if isinstance(found := by_name(name), type):
        return found if issubclass(found, base) else None
    qualified = name.partition(":")[2]
    kinds = (kind for kind in _descendants(base) if kind.__qualname__ == qualified)
    return next((kind for kind in kinds if class_name(kind) == name), None)
