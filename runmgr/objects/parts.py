"""What the parts of an object are. The baseline, the search, the encoder and the loader ask here.

An object has up to three *facets*: attributes, items, and data that is no Python object, such as a
tensor's values. None of the user's code is called to read or write attributes and items.
"""

import array
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import inspect
import io
import itertools
import mmap
import operator
import random
import re
import threading
import types
import typing
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from runmgr import patching
from runmgr.errors import Misfit
from runmgr.objects import (
    authors,
    buffers,
    caches,
    digests,
    files,
    frames,
    generators,
    instances,
    iterators,
    leaves,
    recipes,
    rng,
    services,
    sets,
    stacks,
)
from runmgr.objects.instances import ABSENT
from runmgr.objects.switches import Assigned, Switches
from runmgr.tensors import layouts
from runmgr.usercode import is_our_file

SCALARS = frozenset({int, float, str, bool, type(None)})
# Builtin containers that a class may extend, the more special ones first.
CONTENT_TYPES = (Counter, OrderedDict, defaultdict, dict, list, deque, set)
_KNOWN_BASES = {object, types.SimpleNamespace, typing.Generic, *CONTENT_TYPES}
_EXTENDED = int, float, str, bytes, tuple
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum, PurePath, np.generic),
    *(np.dtype, torch.dtype, torch.device, decimal.Decimal, datetime.date, datetime.timedelta),
)
# Code whose class does not say which it is: `np.sin` and `np.cos` have the same.
SYMBOLS = (
    *(np.ufunc, type(np.sum), torch.memory_format, torch.layout, torch.qscheme, re.Pattern),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller, datetime.tzinfo),
)
# They hold no state. A checkpoint names them, and the program supplies them.
_CODE = (
    *SYMBOLS,
    *weakref.ProxyTypes,
    *(types.CodeType, types.GenericAlias, types.UnionType, types.EllipsisType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.ClassMethodDescriptorType),
    *(torch.finfo, torch.iinfo, torch._ops.OpOverloadPacket, torch._ops.OperatorBase),
    type(NotImplemented),
    type(vars(typing.NamedTuple("Row", [("field", int)]))["field"]),
)
# They cannot be changed, and only the collector says what they hold.
_SEALED: tuple[type, ...] = (
    *(staticmethod, classmethod, property, types.MappingProxyType),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
# Their data is no Python object. A subclass may have attributes beside it.
_DATA = (np.ndarray, bytearray, array.array, *rng.GENERATOR_TYPES)
BUILTIN_METHODS = types.BuiltinFunctionType, types.MethodWrapperType
_METHODS = types.FunctionType, caches.CachedFunction, staticmethod, classmethod, property
_COMM_HOOK = "comm_hook"  # DDP's function and its state, which are shown as one attribute.
_TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


class Treatment(enum.Enum):
    CONSTANT = enum.auto()  # A number, a text or the like.
    SERVICE = enum.auto()  # Left as the code makes it.
    CODE = enum.auto()  # Never made from a checkpoint, though its parts may be put back.
    VALUE = enum.auto()  # Made anew from its parts, as a tuple is.
    ITERATOR = enum.auto()  # A value whose parts are not the same objects from look to look.
    OBJECT = enum.auto()  # Put back in place.
    FOREIGN = enum.auto()  # Written in C, and put back only through its own `__setstate__`.


class Facet(NamedTuple):
    """Attributes are read as a dict and written one by one; items and data are written whole."""

    read: Callable[[Any], Any] | None  # None for a builtin container, which is its own items.
    write: Callable[..., None] | None = None
    values: Callable[[Any], Iterable[Any]] | None = None  # Of what is read, if that has keys.
    digest: Callable[[Any], int | None] | None = None  # Of data. By default, of what is read.
    has_places: bool = True  # Whether an item lies in the same place in every process.
    stamps: Callable[[Any], Any] | None = None  # By address, of what may differ with equal items.


class Shape(NamedTuple):
    role: Treatment
    attributes: Facet | None = None
    items: Facet | None = None
    data: Facet | None = None


@dataclasses.dataclass(eq=False)
class Selection:
    """Some attributes of a service, such as those that a subclass has given a Trainer."""

    owner: Any
    left_out: frozenset[str]

    @classmethod
    def only(cls, owner: Any, attribute: str) -> "Selection":
        return cls(owner, frozenset(vars(owner)) - {attribute})


def attributes(value: Any) -> dict[str, Any]:
    facet = shape_of(type(value)).attributes
    return facet.read(value) if facet and facet.read else {}


def own_attributes(value: Any) -> dict[str, Any]:
    return {name: item for name, item in attributes(value).items() if name != "__class__"}


def items(value: Any) -> Any:
    """A builtin container of its items, which may be the value itself; or None."""
    facet = shape_of(type(value)).items
    return facet and (facet.read(value) if facet.read else value)


def set_items(value: Any, content: Any) -> None:
    facet = shape_of(type(value)).items
    assert facet and facet.write
    facet.write(value, content)


def digest(value: Any) -> int | None:
    """Of all its data. None if that cannot be looked into."""
    facet = shape_of(type(value)).data
    assert facet and facet.read
    return facet.digest(value) if facet.digest else digests.of_pickle(facet.read(value))


def is_constant(value: Any) -> bool:
    return are_constants([value])


def are_constants(values: Iterable[Any]) -> bool:
    """Whether they are constants, or tuples of them at any depth."""
    values = values if isinstance(values, list | np.ndarray) else list(values)
    kinds = {
        kind for kind in set(map(type, values)) if shape_of(kind).role is not Treatment.CONSTANT
    }
    if not all(issubclass(kind, tuple) for kind in kinds):
        return False
    inner = (tuple.__iter__(each) for each in values if type(each) in kinds)
    return not kinds or are_constants(itertools.chain.from_iterable(inner))


@services.per_class
def is_open_constant(kind: type) -> bool:
    """Whether it is the user's own enum, number, text or tuple, which may be given attributes."""
    return (
        issubclass(kind, (*_CONSTANTS, tuple))
        and bool(kind.__dictoffset__)
        and authors.is_users(kind)
    )


def own_dicts_of(constants: list[Any]) -> Any:
    """For some of one class. Those of an enum are all its members', by name."""
    if issubclass(kind := type(constants[0]), enum.Enum):
        return {name: instances.own_dict(member) for name, member in kind.__members__.items()}
    return list(map(instances.own_dict, constants))


@services.per_class
def is_plain(kind: type) -> bool:
    """Whether it is a class written in Python, of whose instances we see every part."""
    return (
        kind not in CONTENT_TYPES and shape_of(kind).role is Treatment.OBJECT and _is_python(kind)
    )


@services.per_class
def extended_base(kind: type) -> Any:
    """The number, text or tuple that a class written in Python extends, as YAML loaders' do."""
    base = next((each for each in kind.__mro__[1:] if each in _EXTENDED), None)
    is_other = issubclass(kind, enum.Enum) or hasattr(kind, "_fields")
    return base if base and not is_other and _is_python(kind, base) else None


def _is_python(kind: type, known: type = object) -> bool:
    return not issubclass(kind, _BaseDataLoaderIter) and all(
        base in _KNOWN_BASES
        or base is known
        or (
            base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
            and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
            and not _has_c_fields(base)
        )
        for base in kind.__mro__
    )


def _has_c_fields(kind: Any) -> bool:
    """Whether it adds more to its base than slots, a dict and a list of weak references."""
    own = vars(kind)
    slots = sum(type(e) is types.MemberDescriptorType for e in own.values()) * ("__slots__" in own)
    return bool(kind.__basicsize__ > kind.__base__.__basicsize__ + (slots + 2) * stacks.WORD)


def _extends_data(kind: type) -> bool:
    """A memory map comes back as a plain array."""
    return kind not in _DATA and not issubclass(kind, np.memmap)


def trimmings(value: Any) -> dict[str, Any] | None:
    """The attributes of a value that is stored as a builtin one, or of a service. Else None."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        found = own_attributes(value)
        return found if found or (kind not in layouts.PLAIN and _is_open_tensor(value)) else None
    if shape_of(kind).role is Treatment.SERVICE:
        return attributes(value) or None
    if isinstance(value, _DATA) and _extends_data(kind):
        return own_attributes(value)
    if extended_base(kind):
        return instances.all_attributes(value)
    return (
        shape_of(kind).attributes in (_GIVEN, _OWN) and instances.given_attributes(value)
    ) or None


def bare(value: Any) -> Any:
    """A subclass's instance as the builtin value or the array in it."""
    if base := extended_base(type(value)):
        return base.__getnewargs__(value)[0]
    return np.asarray(value) if isinstance(value, np.ma.MaskedArray) else value


def content_type(kind: type) -> Any:
    return next((base for base in CONTENT_TYPES if issubclass(kind, base)), None)


def is_dataclass_instance(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def is_service(value: Any) -> bool:
    """A service's own function is one too, such as the hook that FSDP gives a module."""
    if type(value) is types.FunctionType:
        return services.is_listed(value.__globals__.get("__name__", ""))
    if type(value) is torch.nn.modules.module._WrappedHook:
        return is_service(value.hook)
    is_method = type(value) is types.MethodType
    return shape_of(type(value.__self__ if is_method else value)).role is Treatment.SERVICE


@services.per_class
def shape_of(kind: type) -> Shape:
    if issubclass(kind, _CONSTANTS) and kind is not np.void:
        return Shape(Treatment.CONSTANT)
    if issubclass(kind, random.SystemRandom):
        return Shape(Treatment.CODE)
    for kinds, shape in SHAPES:
        if issubclass(kind, kinds):
            if issubclass(kind, _DATA) and _extends_data(kind):
                return shape._replace(attributes=_attributes_of(kind))
            has_more = kind.__dictoffset__ and shape.role in (Treatment.OBJECT, Treatment.VALUE)
            has_more = has_more and not issubclass(kind, MOVING)
            return shape._replace(attributes=shape.attributes or _GIVEN) if has_more else shape
    if kind is object or kind.__module__ == "typing" or services.is_fixed(kind):
        return Shape(Treatment.CODE)
    is_module = issubclass(kind, torch.nn.Module)
    if not is_module and services.is_service(kind):
        return Shape(Treatment.SERVICE, _added_by_user(kind))
    if kind is io.StringIO:
        return Shape(Treatment.FOREIGN, data=Facet(buffers.text_of, buffers.set_text))
    if issubclass(kind, io.IOBase):
        return Shape(Treatment.SERVICE, data=Facet(files.position, files.seek))
    if buffers.holds_c_numbers(kind):
        return Shape(Treatment.FOREIGN, data=Facet(bytes, buffers.set_c_numbers))
    if services.is_closed(kind):
        return Shape(Treatment.FOREIGN, data=Facet(_nothing, digest=_nothing))
    if _is_python(kind) and not services.is_whole(kind):
        mode = _MODE if is_module and not services.is_wrapper(kind) else None
        return Shape(Treatment.OBJECT, _attributes_of(kind), _items_of(kind), mode)
    if iterators.is_builtin(kind):
        return Shape(Treatment.ITERATOR, items=Facet(iterators.recipe))
    if recipes.is_refilled(kind):
        data = Facet(recipes.of, recipes.refill, digest=digests.of_pickle)
        return Shape(Treatment.FOREIGN, data=data)
    write = (
        buffers.set_state if hasattr(kind, "__setstate__") and not services.is_whole(kind) else None
    )
    return Shape(Treatment.FOREIGN, data=Facet(buffers.state_of, write, digest=digests.of_pickle))


# Attributes.


def _attributes_of(kind: type) -> Facet | None:
    if kind in CONTENT_TYPES and kind is not defaultdict:
        return _OWN if kind.__dictoffset__ else None
    if services.is_wrapper(kind):
        return _wrappers_facet(kind)
    return _attribute_facet(frozenset(services.plumbing(kind)))


@functools.cache
def _attribute_facet(plumbing: frozenset[str]) -> Facet:
    def read(value: Any) -> dict[str, Any]:
        found = instances.all_attributes(value)
        for name in plumbing:
            if name in found and not authors.is_users_callable(found[name]):
                del found[name]
        found["__class__"] = type(value)  # It leads to the class's own attributes, and may change.
        return found

    return Facet(read, instances.set_attribute, dict.values)


def _assigned_in_libraries(kind: type) -> set[str]:
    """The attributes that the methods of its bases assign, but for the user's."""
    bases = (base for base in kind.__mro__ if not authors.is_users(base))
    return set[str]().union(*map(frames.assigned_in_class, bases))


def _wrappers_facet(kind: type) -> Facet:
    """What it wraps, and the hooks and values that others have given it."""
    libraries = _assigned_in_libraries(kind) | {"training"}

    def is_given(name: str, item: Any) -> bool:
        is_value = not (name in libraries or name.startswith("_") or callable(item))
        return is_value or name in services.WRAPPED or name.startswith(("_forward_", "_backward_"))

    def read(value: Any) -> dict[str, Any]:
        found = instances.all_attributes(value).items()
        hooks = dict(
            zip([_COMM_HOOK], instances.own_dict(value).get("_comm_hooks", ()), strict=False)
        )
        return {k: v for k, v in found if is_given(k, v)} | _scripted(value) | hooks

    def write(value: Any, name: str, item: Any) -> None:
        if name == _COMM_HOOK:
            if instances.own_dict(value)["_comm_hooks"]:
                raise Misfit("DDP has another here, and does not let it be changed")
            value.register_comm_hook(item[1], item[0])
        elif (weight := _scripted(value).get(name)) is None:
            instances.set_attribute(value, name, item)
        elif item is not ABSENT:
            weight.data = item

    return Facet(read, write, dict.values)


def _scripted(module: Any) -> dict[str, Any]:
    """The weights of a TorchScript module, which no Python object holds."""
    if not issubclass(type(module), torch.jit.ScriptModule):
        return {}
    return dict([*module.named_parameters(), *module.named_buffers()])


def _added_by_user(kind: type) -> Facet | None:
    """The attributes of a logger or the like that its library never assigns, and a bar's count."""
    if not services.may_be_extended(kind):
        return None
    libraries, counts = _assigned_in_libraries(kind), services.counts_of(kind)

    def read(value: Any) -> dict[str, Any]:
        found = instances.all_attributes(value)
        # A bar that has data counts by itself, and only now and then.
        left = libraries - counts if found.get("iterable") is None else libraries
        return {k: v for k, v in found.items() if k not in left and not is_service(v)}

    return Facet(read, instances.set_attribute, dict.values)


def _selected(selection: Selection) -> dict[str, Any]:
    found = instances.all_attributes(selection.owner) | {"__class__": type(selection.owner)}
    return {name: item for name, item in found.items() if name not in selection.left_out}


def _set_selected(selection: Selection, name: str, item: Any) -> None:
    instances.set_attribute(selection.owner, name, item)


def _namespace(code: Any) -> dict[str, Any]:
    """Of a class or a module."""
    if not authors.is_looked_into(code):
        return {}
    found = {
        name: _unpatched(item)
        for name, item in list(vars(code).items())
        if not (frames.is_dunder(name) or name.startswith(("_abc_", "@"))) or type(item) in _METHODS
    }
    # A metaclass may hold state too, as that of a singleton does.
    above = {"__bases__": code.__bases__, "__class__": type(code)} if isinstance(code, type) else {}
    return found | above


def _in_library(place: Assigned) -> dict[str, Any]:
    return {name: _unpatched(item) for name, item in place.read().items()}


def _set_in_library(place: Assigned, name: str, item: Any) -> None:
    place.delete() if item is ABSENT else place.write(name, item)


def _unpatched(item: Any) -> Any:
    item = patching.without_wrappers(item)
    return vars(item).get("__wrapped__", item) if _is_our_patch(item) else item


def _is_our_patch(item: Any) -> bool:
    return type(item) is types.FunctionType and is_our_file(item.__code__.co_filename)


def has_our_hook(value: Any) -> bool:
    return type(value) is OrderedDict and any(map(_is_our_patch, value.values()))


def without_ours(hooks: Any) -> Any:
    return type(hooks)(each for each in hooks.items() if not _is_our_patch(each[1]))


def _assign(code: Any, name: str, item: Any) -> None:
    try:
        delattr(code, name) if item is ABSENT else setattr(code, name, item)
    except (AttributeError, TypeError):
        raise Misfit("Python does not let it be assigned") from None


def _function_attributes(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    if function.__name__ != function.__code__.co_name:  # As `functools.wraps` leaves it.
        defaults["__name__"] = function.__name__
    inner = vars(function).get("__wrapped__")
    given = (
        instances.given_attributes(function)
        if inner is not None and authors.wraps_users(function)
        else {}
    )
    if is_service(function):  # A decorator such as torch.compile. Its variables are its own.
        return given if inner is None else {"__wrapped__": inner} | given
    return (vars(function) | defaults if authors.is_users(function) else given) | dict(cells)


def _set_function_attribute(function: Any, name: str, item: Any) -> None:
    if name in function.__code__.co_freevars:
        raise Misfit("it is a closure over other variables")
    _assign(function, name, item)


def globals_named_by(function: Any) -> dict[str, Any]:
    named = frames.globals_of(function.__code__) if authors.is_users(function) else ()
    return {name: function.__globals__[name] for name in named if name in function.__globals__}


def _cell(cell: types.CellType) -> dict[str, Any]:
    with suppress(ValueError):  # It is empty.
        return {"cell_contents": cell.cell_contents}
    return {}


def _is_open_tensor(tensor: torch.Tensor) -> bool:
    """The attributes of a wrapper, such as a DTensor, are its data."""
    return layouts.has_own_memory(tensor) and not services.is_service(type(tensor))


def _tensor_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    if type(tensor) not in layouts.PLAIN and not _is_open_tensor(tensor):
        return {}
    own = vars(tensor)
    found = {k: v for k, v in own.items() if not k.startswith("_dynamo")} if own else {}
    if (tensor._backward_hooks or tensor._post_accumulate_grad_hooks) and tensor.is_leaf:
        found |= {name: hooks for name in _TENSOR_HOOKS if (hooks := getattr(tensor, name))}
    is_own = (kind := type(tensor)) not in layouts.PLAIN and authors.is_users(kind)
    return found | {"__class__": kind} if is_own else found


def _set_tensor_attribute(tensor: torch.Tensor, name: str, item: Any) -> None:
    if name not in _TENSOR_HOOKS:
        instances.set_attribute(tensor, name, item)
    elif item is not ABSENT:
        setattr(tensor, name, item)
    elif hooks := getattr(tensor, name):
        hooks.clear()


# Items.


@services.per_class
def _items_of(kind: type) -> Facet | None:
    if (base := content_type(kind)) is None:
        return None
    return _item_facet(base, kind is base)


@functools.cache
def _item_facet(base: Any, is_builtin: bool) -> Facet:
    def read(value: Any) -> Any:
        if base is deque:
            return deque(deque.__iter__(value), vars(deque)["maxlen"].__get__(value))
        if not issubclass(base, dict):
            return sets.copy_of(value) if base is set else base(base.__iter__(value))
        content = base(value.default_factory) if base is defaultdict else base()
        for key, item in base.items(value):
            content[key] = item
        return content

    def write(value: Any, content: Any) -> None:
        base.clear(value)
        if type(content) is set:
            sets.fill(value, list(content), sets.slots_of(content))
        elif base in (list, deque, set):
            (base.update if base is set else base.extend)(value, content)
        else:
            deque(map(base.__setitem__, itertools.repeat(value), content, content.values()), 0)

    facet = Facet(None if is_builtin else read, write)
    if base is set:
        return facet._replace(has_places=False, stamps=sets.stamps)
    return facet._replace(values=base.values) if issubclass(base, dict) else facet


def _elements(values: np.ndarray[Any, Any]) -> list[Any]:
    return list(values.flat) if values.dtype == object else []


def _set_elements(values: np.ndarray[Any, Any], content: list[Any]) -> None:
    values[...] = np.fromiter(content, object, len(content)).reshape(values.shape)


def _cache_attributes(cached: Any) -> dict[str, Any]:
    """With its credentials, which the encoder withholds and reports like any others."""
    found = caches.credentials_in(cached).values() if _is_users_cache(cached) else ()
    named = {f"{index}.{name}": value for index, (name, value) in enumerate(found)}
    named |= instances.given_attributes(cached) if _is_users_cache(cached) else {}
    return {"__wrapped__": caches.function_of(cached), "mark": caches.MARK} | named


def _set_cache_attribute(cached: Any, name: str, item: Any) -> None:
    if name.isidentifier() and name not in ("__wrapped__", "mark"):
        instances.set_attribute(cached, name, item)


def _cached(cached: Any) -> dict[Any, Any]:
    return caches.without_credentials(cached) if _is_users_cache(cached) else {}


def _is_users_cache(cached: Any) -> bool:
    """A library's function is trusted to give the same results again."""
    function = caches.function_of(cached)
    return authors.is_users_callable(function) or authors.is_users_callable(
        inspect.unwrap(function)
    )


def _in_context(variable: ContextVar[Any]) -> dict[str, Any]:
    return {} if (value := variable.get(ABSENT)) is ABSENT else {variable.name: value}


def _set_in_context(variable: ContextVar[Any], name: str, item: Any) -> None:
    if item is ABSENT:
        raise Misfit("Python does not let it be unset")
    variable.set(item)


def _in_thread(local: threading.local) -> dict[str, Any]:
    """Of the thread that trains."""
    return threading.local.__getattribute__(local, "__dict__")


def _set_in_thread(local: threading.local, name: str, item: Any) -> None:
    _in_thread(local).pop(name, None) if item is ABSENT else _in_thread(local).update({name: item})


def _viewed(view: memoryview) -> list[Any]:
    with suppress(ValueError):  # It has been released.
        return [view.obj]
    return []


def _referred(reference: "weakref.ref[Any]") -> list[Any]:
    """With the user's callback, or that by which a weak container drops it."""
    callback = reference.__callback__
    home = getattr(callback, "__module__", None) if type(callback) is types.FunctionType else None
    is_kept = home and (home in ("weakref", "_weakrefset") or authors.is_users(callback))
    return [reference(), *([callback] if is_kept else [])]


def _owner(method: Any) -> list[Any]:
    return [] if isinstance(method.__self__, types.ModuleType) else [method.__self__]


def _nothing(value: Any) -> None:
    return None


def _array_base(values: np.ndarray[Any, Any]) -> dict[str, Any]:
    return {} if values.flags.writeable or values.base is None else {"base": values.base}


_GIVEN = Facet(instances.given_attributes, instances.set_attribute, dict.values)
_OWN = _GIVEN._replace(read=vars)  # Quicker, for the dozen OrderedDicts that each layer has.
_MODE = Facet(
    operator.attrgetter("training"), lambda m, mode: instances.set_attribute(m, "training", mode)
)
_MODE = _MODE._replace(digest=lambda module: int(vars(module).get("training", True)))
SHAPES: list[tuple[Any, Shape]] = [
    (_CODE, Shape(Treatment.CODE)),
    (
        torch.Tensor,
        Shape(
            Treatment.OBJECT,
            Facet(_tensor_attributes, _set_tensor_attribute, dict.values),
            data=Facet(leaves.leaf_of, leaves.set_leaf, digest=digests.of_tensor),
        ),
    ),
    (
        np.ndarray,
        Shape(
            Treatment.OBJECT,
            Facet(_array_base, values=dict.values),
            Facet(_elements, _set_elements),
            Facet(np.asarray, buffers.set_array, digest=buffers.array_digest),
        ),
    ),
    (
        np.void,
        Shape(Treatment.FOREIGN, data=Facet(np.array, buffers.set_row, digest=buffers.row_digest)),
    ),
    (
        rng.GENERATOR_TYPES,
        Shape(Treatment.OBJECT, data=Facet(rng.generator_state, rng.set_generator_state)),
    ),
    (tuple, Shape(Treatment.VALUE, items=Facet(lambda value: list(tuple.__iter__(value))))),
    (frozenset, Shape(Treatment.VALUE, items=Facet(None, has_places=False))),
    (
        (bytearray, array.array),
        Shape(Treatment.OBJECT, data=Facet(lambda v: v[:], buffers.set_slice)),
    ),
    (
        io.BytesIO,
        Shape(
            Treatment.OBJECT,
            data=Facet(
                lambda v: None if v.closed else (v.getvalue(), v.tell()), buffers.set_stream
            ),
        ),
    ),
    (mmap.mmap, Shape(Treatment.FOREIGN, data=Facet(_nothing, digest=digests.of_mapping))),
    (memoryview, Shape(Treatment.CODE, items=Facet(_viewed))),
    ((type, types.ModuleType), Shape(Treatment.CODE, Facet(_namespace, _assign, dict.values))),
    (
        types.FunctionType,
        Shape(
            Treatment.CODE,
            Facet(_function_attributes, _set_function_attribute, dict.values),
            Facet(globals_named_by, lambda f, content: f.__globals__.update(content), dict.values),
        ),
    ),
    (
        caches.CachedFunction,
        Shape(
            Treatment.CODE,
            Facet(_cache_attributes, _set_cache_attribute, dict.values),
            Facet(_cached, caches.refill, dict.values),
        ),
    ),
    (ContextVar, Shape(Treatment.CODE, Facet(_in_context, _set_in_context, dict.values))),
    (threading.local, Shape(Treatment.CODE, Facet(_in_thread, _set_in_thread, dict.values))),
    (BUILTIN_METHODS, Shape(Treatment.CODE, items=Facet(_owner))),
    (_SEALED, Shape(Treatment.CODE, items=Facet(gc.get_referents))),
    (types.CellType, Shape(Treatment.OBJECT, Facet(_cell, _assign, dict.values))),
    (types.MethodType, Shape(Treatment.VALUE, items=Facet(lambda m: [m.__func__, m.__self__]))),
    (weakref.ref, Shape(Treatment.VALUE, items=Facet(_referred))),
    (
        functools.partial,
        Shape(Treatment.VALUE, items=Facet(lambda p: [p.func, p.args, p.keywords])),
    ),
    (Assigned, Shape(Treatment.OBJECT, Facet(_in_library, _set_in_library, dict.values))),
    (Switches, Shape(Treatment.OBJECT, Facet(Switches.read, Switches.write, dict.values))),
    (Selection, Shape(Treatment.OBJECT, Facet(_selected, _set_selected, dict.values))),
    (
        types.GeneratorType,
        Shape(
            Treatment.OBJECT,
            Facet(generators.variables_of, generators.assign, dict.values),
            Facet(generators.loops_of, generators.set_loops, has_places=False),
            Facet(generators.offset_of, generators.advance),
        ),
    ),
]
# Putting these back runs the user's code.
MOVING = (types.GeneratorType, _BaseDataLoaderIter)
