"""The part of encoding that knows identity: plain objects, references and sharing."""

import dataclasses
import io
import random
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from runmgr.state import bulk, packing, plain, rng
from runmgr.state.bulk import Numbers
from runmgr.state.origins import Origin, Origins
from runmgr.state.records import (
    Generator,
    Instance,
    Leaf,
    Link,
    Members,
    Placeholder,
    Reference,
    Supplied,
    Window,
    packed_in,
)
from runmgr.state.sharing import Placed, Shared

if TYPE_CHECKING:
    from runmgr.state.codec import Encoder

_SHAREABLE = (
    *(np.ndarray, list, dict, torch.Tensor, set, deque, io.BytesIO, *rng.GENERATOR_TYPES),
    *(Instance, Leaf, Generator, Window),
)
_BY_TYPE = frozenset({*plain.CONTENT_TYPES, Members, np.ndarray})
_RECORD_TAGS = {
    Supplied: "supplied",
    Leaf: "leaf",
    Generator: "generator",
    Link: "link",
    Window: "window",
}
_FEWEST_BESIDE_A_PACK = 64  # For the values that a pack has left loose, which may be many.
_DEEPEST_PACK = 3
RECORD_TYPES = {tag: kind for kind, tag in _RECORD_TAGS.items()} | {"reference": Reference}


class Scope(NamedTuple):
    """What surrounds the state that is being encoded."""

    names: Mapping[int, str] = {}  # Of the tracked objects, by id.
    parts: Mapping[str, Any] = {}  # By path: the name and value of each item tracked on its own.
    owner_of: Callable[[torch.Tensor], Reference | None] = lambda tensor: None
    origins: Origins | None = None
    is_container: bool = False  # If not, only plain objects in it may refer to tracked objects.
    keeps_sharing: bool = False
    joins_containers: bool = False  # Whether its tensors may also be in tracked containers.
    left_out: tuple[type, ...] = ()  # Further types that are not stored: the code makes them.


class Graph:
    """One tracked object's state while it is encoded."""

    def __init__(self, encoder: "Encoder", root: Any, scope: Scope, shared: Shared) -> None:
        self._encoder = encoder
        self._root = root
        self._scope = scope
        self._shared = shared
        self._nodes: dict[int, Any] = {}
        self._repeated: set[int] = set()
        self._depth = 0  # Of objects within objects.
        self._is_at_root = True
        self._packs: list[packing.Pack] = []
        # State that is only carried along keeps its nodes, as its origins refer to them by path.
        is_live = bool(scope.origins or scope.is_container or encoder.is_for_comparing)
        self._may_pack = scope.keeps_sharing and is_live
        self._open_packs = 0  # Whose loose values are being encoded.
        self._loose_classes: set[str] = set()
        self.is_active = scope.keeps_sharing  # If not, it is used only for plain objects.
        self.origins: dict[str, Origin] = {}  # By path.
        self.has_joined = False
        self.unstored: dict[str, str] = {}  # By path: the type of state that is left out.

    def finish(self, tensors: Collection[tuple[Any, torch.Tensor]]) -> None:
        """Mark what is shared. `tensors` has a (node, tensor) pair for each encoded tensor."""
        shared = self._shared
        if self._scope.keeps_sharing or self._packs:
            shared.tensors += tensors
        if self._scope.joins_containers and shared.in_containers:
            found = [(node, each) for node, each in tensors if shared.is_in_container(each)]
            joined = {id(each): node for node, each in found}
            shared.tensors += found
            self._nodes |= joined
            self.has_joined = bool(joined)
        if self._scope.is_container:
            shared.in_containers |= self._nodes.keys()
        for key in self._nodes.keys() & shared.nodes.keys():
            self._encoder.format = 2
            shared.mark(key, shared.nodes[key])
            self._repeated.add(key)
        for key in self._repeated:
            shared.mark(key, self._nodes[key])
        shared.nodes |= self._nodes

    def encode(self, value: Any, path: str) -> Any:
        is_root, self._is_at_root = self._is_at_root and value is self._root, False
        key, scope = id(value), self._scope
        if not is_root and (reference := self._reference(value, path)):
            return self.record(reference, path)
        if scope.origins and (origin := scope.origins.of(value)):
            self.origins[path] = origin
        window = None if path in self.origins else self._window(value)
        is_data = isinstance(value, torch.Tensor) and not (window or self._is_leaf(value))
        if key in self._nodes and not is_data:  # Tensors are tied by their names.
            self._repeated.add(key)
            self._encoder.format = 2
            return {"$": "same", "id": self._shared.number(key)}
        is_shareable = isinstance(value, _SHAREABLE)
        if is_shareable or plain.is_plain(type(value)):
            self._shared.kept.append(value)
            self._nodes[key] = None
            node = self.record(window, path) if window else self._first_time(value, path, is_root)
            self._nodes[key] = node
            return node
        return self._first_time(value, path, is_root)

    def unpacked(self, items: Any) -> Any:
        stored = packed_in(items)
        return items if stored is None else self._shared.unpacker.records(stored)[-1]

    def packable(self, value: Any, path: str) -> Any:
        before, self._may_pack = self._may_pack, True
        node = self._encoder.node(value, path)
        self._may_pack = before
        return node

    def packed(self, container: Any, path: str) -> dict[str, Any] | None:
        """One node for all the items of a container that has many. Else None."""
        apart: list[Collection[int]] = [self._nodes, self._scope.names]
        if (stored := packed_in(container)) is not None:
            *keys, values = self._shared.unpacker.records(stored)
            if not self._encoder.is_for_comparing:
                apart.append(set(map(id, stored)))  # They may have origins.
        elif self._is_worth_packing(container):
            is_mapping = isinstance(container, dict)
            values = list(container.values() if is_mapping else container)
            keys = [list(container)] if is_mapping else []
        else:
            return None
        pack = packing.pack(values, keys[0] if keys else None, self._setting(container, apart))
        if stored is None and 2 * pack.loose_items > len(values):
            return None
        return self._node_of(pack, len(values), path)

    def _is_worth_packing(self, container: Any) -> bool:
        if not self._may_pack or self._open_packs >= _DEEPEST_PACK:
            return False
        fewest = _FEWEST_BESIDE_A_PACK if self._open_packs else packing.FEWEST
        if not bulk.has_many(container, fewest):
            return False
        if isinstance(container, dict):
            # Weights keep their names in the file.
            key, item = next(iter(container.items()))
            if type(key) is str and isinstance(item, torch.Tensor):
                return False
        return not isinstance(container, dict | set) or packing.are_constants([container])

    def _setting(self, container: Any, apart: list[Collection[int]]) -> packing.Setting:
        scope, is_for_comparing = self._scope, self._encoder.is_for_comparing
        if scope.origins and not is_for_comparing:
            apart = [*apart, scope.origins.ids()]
        updates_objects = scope.origins and not (scope.is_container or is_for_comparing)
        return packing.Setting(
            apart,
            self._are_stored if scope.is_container and not is_for_comparing else None,
            scope.owner_of,
            self._shared.twins,
            not updates_objects or isinstance(container, deque),
            self._loose_classes,
        )

    def _are_stored(self, ids: Numbers) -> Numbers:
        scope = self._scope
        known = self._nodes, scope.names, scope.origins.ids() if scope.origins else ()
        found = [bulk.among(ids, each) for each in known]
        return np.logical_or.reduce(found + [pack.has(ids) for pack in self._packs])

    def _node_of(self, pack: packing.Pack, length: int, path: str) -> dict[str, Any]:
        encoder = self._encoder
        encoder.format = 2
        node: dict[str, Any] = {"$": "packed", "length": length, "columns": pack.columns}
        node["classes"] = [encoder.of_class("namedtuple", each) for each in pack.tuples]
        node |= {"loose": [], "places": [each.keys for each in pack.loose], "links": []}
        self._packs.append(pack)
        self._shared.packs.append(Placed(pack, node, path, self._scope.is_container))
        self._open_packs += 1
        for value, keys, is_in_object in pack.loose:
            self._depth += is_in_object
            node["loose"].append(encoder.node(value, "/".join([path, *keys])))
            self._depth -= is_in_object
        self._open_packs -= 1
        return node

    def _reference(self, value: Any, path: str) -> Reference | None:
        scope = self._scope
        if not (scope.is_container or self._depth or plain.is_plain(type(value))):
            return None
        if (part := scope.parts.get(path)) and part[1] is value:
            return Reference(part[0], is_part=True)
        if name := scope.names.get(id(value)):
            return Reference(name)
        return scope.owner_of(value) if isinstance(value, torch.Tensor) else None

    def _window(self, value: Any) -> Window | None:
        """The record for a view into a tensor or array that is stored too. Else None."""
        kind, scope = type(value), self._scope
        base: Any = (
            value._base if kind is torch.Tensor else value.base if kind is np.ndarray else None
        )
        if type(base) is not kind or not scope.is_container or self._encoder.is_for_comparing:
            return None
        is_stored = id(base) in self._nodes or id(base) in scope.names
        is_stored = is_stored or bool(scope.origins and scope.origins.of(base))
        is_stored = is_stored or any(pack.has(bulk.ids_of([base]))[0] for pack in self._packs)
        if base.dtype != value.dtype or not is_stored:
            return None
        if kind is torch.Tensor:
            if value.requires_grad or value.is_conj() or not base.is_contiguous():
                return None
            offset = value.storage_offset() - base.storage_offset()
            return Window(base, offset, list(value.shape), list(value.stride()))
        size, offset = value.itemsize, value.ctypes.data - base.ctypes.data
        if base.dtype.kind not in "biufc" or not (base.flags.c_contiguous and value.size):
            return None
        return Window(base, offset // size, list(value.shape), [n // size for n in value.strides])

    def _is_leaf(self, tensor: torch.Tensor) -> bool:
        if not (self._scope.is_container or self._depth) or torch.nn.parameter.is_lazy(tensor):
            return False
        is_parameter = bool(self._depth) and isinstance(tensor, torch.nn.Parameter)
        return is_parameter or (tensor.requires_grad and tensor.is_leaf)

    def _first_time(self, value: Any, path: str, is_root: bool) -> Any:
        kind: type = type(value)
        if kind in _BY_TYPE:
            return self._encoder.by_type(value, path)
        if isinstance(value, torch.Tensor) and self._is_leaf(value):
            is_parameter = isinstance(value, torch.nn.Parameter)
            leaf = Leaf(value.detach(), is_parameter, value.requires_grad, value.grad)
            return self.record(leaf, path)
        if isinstance(value, rng.GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):
            return self.record(Generator(family_of(value), rng.generator_state(value)), path)
        if self._depth:
            if link := self._link(value):
                return self.record(link, path)
            if isinstance(value, self._scope.left_out) or _is_supplied(value):
                return self._supplied(value, path)
        if plain.is_plain(kind) and not self._is_only_items(value, is_root):
            return self._instance(value, path)
        return self._encoder.by_type(value, path)

    def _is_only_items(self, value: Any, is_root: bool) -> bool:
        """Whether storing its items is enough: a resume loads it in place, and it has no more."""
        if self._depth or not isinstance(value, Mapping | deque):
            return False
        if not isinstance(value, dict | deque):
            return True
        origins, extra = self._scope.origins, plain.attributes(value).keys()
        is_in_place = is_root or origins is None or bool(origins.of(value))
        return is_in_place and not (extra - value.keys() if isinstance(value, dict) else extra)

    def _link(self, value: Any) -> Link | None:
        if type(value) is weakref.ref and value() is not None:
            target, method = value(), None
        elif isinstance(value, types.MethodType):
            target, method = value.__self__, value.__name__
            if getattr(type(target), method, None) is not value.__func__:
                return None
        else:
            return None
        is_here = id(target) in self._nodes or id(target) in self._scope.names
        return Link(target, method) if is_here else None

    def _supplied(self, value: Any, path: str) -> Any:
        origins = self._scope.origins
        first_path = origins.supplied_paths.get(id(value)) if origins else None
        return self.record(Supplied(plain.description(value), first_path), path)

    def last_resort(self, value: Any, path: str) -> Any:
        """A node for a value of a type that the encoder does not know, or None if none can be."""
        if plain.is_plain(type(value)) and not self.is_active:
            self.is_active, self._is_at_root = True, False
            try:
                return self.encode(value, path)
            finally:
                self.is_active = False
        if not self._depth:
            return None
        self.unstored[path] = type(value).__name__
        return self._supplied(value, path)

    def _instance(self, value: Any, path: str) -> Any:
        kind, fields = type(value), plain.attributes(value)
        if hasattr(fields.get("step"), "_wrapped_by_lr_sched"):
            del fields["step"]  # A scheduler's wrapper, which serves only to warn.
        instance = Instance(plain.class_name(kind), fields=fields)
        if base := plain.content_type(kind):
            instance.content = _content(value, base)
            instance.is_own_dict = plain.own_dict(value) is value
        elif plain.is_dataclass_instance(value) and fields.keys() <= {
            field.name for field in dataclasses.fields(value)
        }:
            instance.tag = "dataclass"
        if origins := self._scope.origins:
            instance.deleted = sorted(
                origins.first_attributes(value) - plain.attributes(value).keys()
            )
        return self.record(instance, path)

    def record(self, record: Any, path: str) -> Any:
        encoder = self._encoder
        if isinstance(record, Reference) and (record.is_part or encoder.is_for_comparing):
            return {"$": "tracked"} | ({} if encoder.is_for_comparing else {"name": record.name})
        if not isinstance(record, Instance):
            encoder.format = 2
            tag = _RECORD_TAGS.get(type(record), "reference")
            fields = vars(record).items()
            return {"$": tag} | {
                key: self._inside(item, path if key == "data" else f"{path}/{key}", key == "data")
                for key, item in fields
            }
        node = {"$": record.tag, "class": record.class_name}
        self._depth += 1
        try:
            node["fields"] = encoder.fields(record.fields, path)
            if record.content is not None:
                node["content"] = encoder.by_type(record.content, path)
        finally:
            self._depth -= 1
        if record.tag == "object" or record.deleted:
            encoder.format = 2
            return node | {"deleted": record.deleted, "is_own_dict": record.is_own_dict}
        return node

    def _inside(self, value: Any, path: str, is_values: bool) -> Any:
        return (self._encoder.by_type if is_values else self._encoder.node)(value, path)


def _is_supplied(value: Any) -> bool:
    is_stored = isinstance(value, (io.BytesIO, Instance, Reference, *_RECORD_TAGS, Placeholder))
    return not is_stored and plain.is_supplied(type(value))


def family_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return "numpy"
    return "legacy" if isinstance(generator, np.random.RandomState) else "python"


def _content(value: Any, base: Any) -> Any:
    if base is deque:
        return deque(deque.__iter__(value), value.maxlen)
    if not issubclass(base, dict):
        return base(base.__iter__(value))
    content = base(value.default_factory) if hasattr(base, "default_factory") else base()
    for key, item in base.items(value):
        content[key] = item
    return content
