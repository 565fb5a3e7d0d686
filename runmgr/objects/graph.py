"""The part of encoding that knows identity: objects, the baseline, references and sharing.

A named object is stored whole, with the baseline's path for each thing in it that has one. In
unnamed state such a thing is stored as its path alone, and its changes are stored apart.
"""

import copy
import dataclasses
import functools
import inspect
import io
import logging
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from runmgr import patching
from runmgr.credentials import is_certain, is_withheld
from runmgr.errors import CheckpointError
from runmgr.objects import (
    authors,
    classes,
    compiling,
    copies,
    digests,
    files,
    generators,
    instances,
    leaves,
    memory,
    names,
    packing,
    parts,
    rebuilding,
    recipes,
    rng,
    services,
)
from runmgr.objects.baseline import Path, label
from runmgr.objects.instances import ABSENT
from runmgr.objects.leaves import Leaf
from runmgr.objects.masking import Masks
from runmgr.objects.parts import Treatment
from runmgr.objects.records import (
    FACTORIES,
    RECORDS,
    TAGS,
    Composed,
    Delta,
    Derived,
    Generator,
    Instance,
    Kept,
    Later,
    Members,
    Placeholder,
    Reference,
    Supplied,
    Weight,
    Whole,
    Window,
    is_supplied,
    packed_in,
)
from runmgr.objects.search import Search
from runmgr.objects.sharing import Placed, Shared
from runmgr.tensors import bulk, layouts
from runmgr.tensors.bulk import Numbers
from runmgr.tensors.snapshot import WaitingState

_BY_TYPE = frozenset({*parts.CONTENT_TYPES, Members, np.ndarray, io.BytesIO})
_SHARED_RECORDS = (Instance, Leaf, Generator, Window, Composed, Derived)
_COMPOSED = {types.MethodType: "method", weakref.ref: "weakref", functools.partial: "partial"}
_WITH_IDENTITY = (Treatment.OBJECT, Treatment.ITERATOR, Treatment.FOREIGN)
_FEWEST_BESIDE_A_PACK = 64  # For the values that a pack has left loose, which may be many.
_DEEPEST_PACK = 3
_DEEPEST = 32  # Below this, an object is stored empty and filled later, so nothing recurses far.
_MOST_BITS = 2000  # Python refuses to write very long numbers as decimals.
CREDENTIAL = "a credential"
_NO_ADDRESSES = np.zeros(0, np.int64)


class Scope(NamedTuple):
    """What surrounds the state that is being encoded."""

    names: Mapping[int, str] = {}  # Of the named objects, by id.
    members: Mapping[str, Any] = {}  # By path: the name and value of each item named on its own.
    owner_of: Callable[[torch.Tensor], Reference | None] = lambda tensor: None
    search: Search | None = None
    # Of a container's root in the baseline: the things that others hold too, which stay loose.
    held_outside: Callable[[str | None], Numbers] = lambda root: _NO_ADDRESSES
    is_container: bool = False  # If not, only plain objects in it may refer to named objects.
    is_unnamed: bool = False
    keeps_sharing: bool = False
    joins_containers: bool = False  # Whether its tensors may also be in named containers.
    left_out: tuple[type, ...] = ()  # Further types that are not stored: the code makes them.
    is_left: Callable[[str], bool] = lambda label: False  # By the setting `untracked`.
    stand_ins: Mapping[int, Any] = {}  # By id: what to store for an object that others store.
    busy: Collection[int] = ()  # By id: objects that are services while another thread uses them.
    owners: Collection[Any] = ()  # Tensors and arrays in whose memory others may lie.
    masks: Masks | None = None  # With these, it holds no credential, and only a loader can read it.


class NodeEncoder(Protocol):
    """The encoder, which knows the values that have no identity."""

    is_for_comparing: bool

    def node(self, value: Any, path: str) -> Any: ...
    def by_type(self, value: Any, path: str) -> Any: ...
    def fields(self, fields: dict[str, Any], path: str) -> Any: ...
    def of_class(self, tag: str, value: Any) -> dict[str, Any]: ...


class Graph:
    """One object's state while it is encoded."""

    def __init__(self, encoder: NodeEncoder, root: Any, scope: Scope, shared: Shared) -> None:
        self._encoder = encoder
        self._root = root
        self._scope = scope
        self._shared = shared
        self._nodes: dict[int, Any] = {}
        self._repeated: set[int] = set()
        self._depth = int(scope.is_unnamed)  # Of objects within objects.
        self._is_whole = not scope.is_unnamed
        self._level = 0  # Of anything within anything.
        self.put_off: list[Any] = []
        self._is_at_root = True
        self._packs: list[packing.Pack] = []
        # State that is only carried along keeps its nodes, as its origins refer to them by path.
        is_live = bool(scope.search or scope.is_container or encoder.is_for_comparing)
        self._may_pack = scope.keeps_sharing and is_live
        self._open_packs = 0  # Whose loose values are being encoded.
        self._loose_classes: set[str] = set()
        self.owners = memory.Owners()
        self.owners.add(scope.owners)
        self._holders: dict[int, Kept] = {}
        self.is_active = scope.keeps_sharing  # If not, it is used only for plain objects.
        self.origins: dict[str, Path] = {}  # By path in this state: the path in the baseline.
        self.has_joined = False
        self.unstored: dict[str, Supplied] = {}  # By path: what is written in C, and is new.
        self.new: list[tuple[str, Any, Any]] = []  # Of unnamed state: a path, a value, its record.
        self.sequences: dict[str, Any] = {}  # Its lists and tuples that are not packed, by path.

    def finish(self, tensors: Collection[tuple[Any, torch.Tensor]]) -> None:
        """Mark what is shared. `tensors` has a (node, tensor) pair for each encoded tensor."""
        shared = self._shared
        if self._scope.keeps_sharing or self._packs:
            shared.tensors += tensors
        if self._scope.joins_containers and shared.in_containers:
            found = shared.in_containers_among(tensors)
            shared.tensors += found
            self.has_joined = bool(found)
            for node, each in found:
                if shared.nodes.get(id(each), node) is node:
                    self._nodes[id(each)] = node
                else:  # It has attributes, so this is only the node of its values.
                    shared.mark(id(node), node)
        if self._scope.is_container:
            shared.in_containers |= self._nodes.keys()
        for key in self._nodes.keys() & shared.nodes.keys():
            shared.mark(key, shared.nodes[key])
            self._repeated.add(key)
        for key in self._repeated:
            shared.mark(key, self._nodes[key])
        shared.nodes |= self._nodes

    def encode(self, value: Any, path: str) -> Any:
        if type(value) is WaitingState:  # The user's code took `optimizer.state` during a save.
            value = value.real
        kind, key, scope = type(value), id(value), self._scope
        is_record = kind in (Later, Placeholder, *RECORDS) and kind not in _SHARED_RECORDS
        is_constant = parts.shape_of(kind).role is Treatment.CONSTANT
        if is_record or (is_constant and not parts.extended_base(kind)):
            return self._encoder.by_type(value, path)
        is_root, self._is_at_root = self._is_at_root and value is self._root, False
        if kind is Whole:
            return self._content(value.value, path)
        if not is_root and (record := self._stand_in(value, path)) is not None:
            return self._encoder.by_type(record, path)
        may_be_code = self._depth or (scope.is_container and kind is types.FunctionType)
        if self._is_whole and may_be_code and scope.search and is_supplied(kind):
            with self._by_difference():
                return self.encode(value, path)
        search = scope.search if self._is_whole and scope.is_container else None
        if search and (number := search.peek(value)) is not None:
            self.origins[path] = search.baseline.path(number)
        window = self._window(value) or self._twin(value)
        trimmings = None if is_root else self._trimmings(value)
        is_tensor = isinstance(value, torch.Tensor)
        self._shared.has_graph |= is_tensor and not value.is_leaf
        # Tensors are tied by their names.
        is_data = is_tensor and not (window or self._is_marked(value))
        if (trimmings is not None or not is_data) and (same := self._same(key)):
            return same
        has_identity = (role := parts.shape_of(kind).role) in _WITH_IDENTITY
        has_identity |= trimmings is not None or issubclass(kind, io.IOBase)
        has_identity |= bool(recipes.name_of(kind)) or self._is_new_class(value)
        has_identity |= role is Treatment.SERVICE and names.class_name(kind) in services.SPARES
        if not (has_identity or kind in (*_SHARED_RECORDS, types.FunctionType, functools.partial)):
            return self._first_time(value, path, is_root)
        self._shared.kept[key] = value
        self._nodes[key] = None
        self._level += 1
        if (
            self._scope.is_unnamed
            and self._level > _DEEPEST
            and (shell := self._shell(value)) is not None
        ):
            self.put_off.append(value)
            node = self._encoder.by_type(shell, path)
        elif trimmings is not None and not window and (bare := parts.bare(value)) is not value:
            is_array = isinstance(bare, np.ndarray)  # A masked one, whose mask is an attribute.
            node = (self._encoder.by_type if is_array else self._encoder.node)(bare, path)
        else:
            node = self.record(window, path) if window else self._first_time(value, path, is_root)
        if trimmings is not None:
            self._depth += 1
            node = {"$": TAGS[Derived], "class_name": names.class_name(kind), "data": node}
            node["attributes"] = self._encoder.fields(trimmings, path)
            node |= self._class_node(self._class_of(kind), path)
            self._depth -= 1
        self._level -= 1
        self._nodes[key] = node
        return node

    def _live_search(self) -> Search | None:
        """None at the top of a `state_dict`, which is made to be read by another process."""
        return self._scope.search if self._scope.is_container or self._depth else None

    def _class_of(self, kind: type) -> type | None:
        """None if its name is enough."""
        search = self._scope.search
        if not search or self._encoder.is_for_comparing or not classes.has_parts(kind):
            return None
        is_new = self._scope.is_unnamed and search.peek(kind) is None
        return kind if is_new or not names.is_found(kind) else None

    def _is_new_class(self, value: Any) -> bool:
        return issubclass(type(value), type) and self._class_of(value) is not None

    def _class_node(self, kind: Any, path: str) -> dict[str, Any]:
        is_wanted = kind is not None and not self._encoder.is_for_comparing
        return {"kind": self._encoder.node(kind, f"{path}/__class__")} if is_wanted else {}

    def _trimmings(self, value: Any) -> dict[str, Any] | None:
        if not (search := self._live_search()):
            return None
        if type(value) is defaultdict and self._is_whole:
            factory, number = value.default_factory, search.peek(value)
            tables = search.changed[number].tables if number in search.changed else []
            is_known = number is not None or factory in (None, *FACTORIES)
            is_due = not is_known or any(each.is_attributes for each in tables)
            return {"default_factory": factory} if is_due else None
        return parts.trimmings(value)

    def _shell(self, value: Any) -> Any:
        kind = type(value)
        if parts.is_plain(kind) and not (parts.content_type(kind) or is_supplied(kind)):
            return Instance(names.class_name(kind), kind=self._class_of(kind))
        return kind() if kind in (list, dict) else None

    def rest_of(self, value: Any) -> Composed:
        """The content of an object that was put off, for lying too deep."""
        content = Whole(copy.copy(value)) if type(value) in (list, dict) else self._instance(value)
        return Composed("rest", [value, content])

    def _same(self, key: int) -> Any:
        if key in self._nodes:
            self._repeated.add(key)
        elif self._scope.is_unnamed and key in self._shared.nodes:
            self._shared.mark(key, self._shared.nodes[key])
            self.has_joined = True
        else:
            return None
        return {"$": "same", "id": self._shared.number(key)}

    def _content(self, value: Any, path: str) -> Any:
        """The items of an object of the baseline. A `state_dict` may have given them already."""
        return self._same(id(value)) or self._encoder.by_type(parts.items(value), path)

    @contextmanager
    def _by_difference(self) -> Iterator[None]:
        self._is_whole, self._depth = False, self._depth + 1
        try:
            yield
        finally:
            self._is_whole, self._depth = True, self._depth - 1

    def _stand_in(self, value: Any, path: str) -> Any:
        """What is stored in the place of a value that is stored elsewhere, or needs no storing."""
        scope, kind = self._scope, type(value)
        if self._is_whole:
            return self._reference(value, path)
        assert scope.search
        number = scope.search.number_of(value)
        where = [] if number is None else scope.search.baseline.path(number)
        # A new list may have the address of one that is dead, and whose changes are not stored.
        if where and not (kind in (list, dict) and scope.is_left(label(where))):
            is_kept = scope.is_unnamed and parts.shape_of(kind).role not in (
                Treatment.CODE,
                Treatment.SERVICE,
            )
            return (
                Kept(where, kind.__name__) if is_kept else Supplied(names.description(value), where)
            )
        if id(value) in scope.stand_ins:
            return scope.stand_ins[id(value)]
        if name := scope.names.get(id(value)):
            return Reference(name)
        if not (isinstance(value, torch.Tensor) and (owner := scope.owner_of(value))):
            return None
        if owner.is_detached and scope.is_unnamed:
            return Composed("detached", [scope.search.exempt.weight_behind(value)])
        return None if scope.is_unnamed else owner

    def _reference(self, value: Any, path: str) -> Reference | None:
        scope = self._scope
        if not (scope.is_container or self._depth or parts.is_plain(type(value))):
            return None
        if (member := scope.members.get(path)) and member[1] is value:
            return Reference(member[0], is_part=True)
        if name := scope.names.get(id(value)):
            return Reference(name)
        return scope.owner_of(value) if isinstance(value, torch.Tensor) else None

    def keys(self, mapping: Mapping[Any, Any]) -> Iterable[Any]:
        """A key that is the `id` of an object is stored as that, since it differs next time."""
        return [self._as_id(key) if type(key) is int and key >= 1 << 20 else key for key in mapping]

    def _as_id(self, number: int) -> Any:
        search = self._live_search()
        if not search or (found := search.baseline.object_at(number)) is ABSENT:
            is_new = self._scope.is_unnamed and number in self._shared.kept
            return Composed("id", [self._shared.kept[number]]) if is_new else number
        if self._is_whole:  # It stands for the object, and holds no copy.
            path = search.baseline.path(search.baseline.numbers_at(np.array([number]))[0])
            found = self._reference(found, "") or Supplied(names.description(found), path)
        return Composed("id", [found])

    def _are_ids(self, numbers: Numbers) -> Numbers:
        search, new = self._live_search(), self._shared.kept if self._scope.is_unnamed else ()
        return bulk.among(numbers, new) | (
            search.baseline.numbers_at(numbers) >= 0 if search else False
        )

    def large(self, number: int, path: str) -> Any:
        """The node of a number that is large enough to be an `id` wherever it stands."""
        if number.bit_length() > _MOST_BITS:
            return {"$": "hex", "text": hex(number)}
        found = self._as_id(number)
        return number if found is number else self.record(found, path)

    def text(self, text: str) -> Any:
        if not self._scope.masks or (masked := self._scope.masks.masked(text)) == text:
            return text
        return {"$": TAGS[Composed], "how": "masked", "pieces": [masked]}

    def items(self, mapping: Mapping[Any, Any], prefix: str) -> Iterable[tuple[Any, Any]]:
        """A credential that has no mask is a service: the code gets its own in each attempt.

        But what training has put into a `state_dict` is state, whatever its name.
        """
        if not (self._scope.masks and self._scope.is_container):
            return mapping.items()
        return [
            (key, self._credential(item, prefix + key) if is_withheld(key, item) else item)
            for key, item in mapping.items()
        ]

    def _credential(self, value: str, path: str) -> Any:
        """One that has only its name to show for it may be data, so no resume is `exact`."""
        if self.text(value) is not value:
            return value
        if is_certain(value):
            return Supplied(CREDENTIAL)
        self.unstored[path] = record = Supplied(CREDENTIAL, None, -1)
        return record

    # Containers with many items.

    def unpacked(self, items: Any) -> Any:
        stored = packed_in(items)
        return items if stored is None else self._shared.unpacker.records(stored)[-1]

    def packed(self, container: Any, path: str) -> dict[str, Any] | None:
        """One node for all the items of a container that has many. Else None."""
        if self._scope.is_unnamed and type(container) in (list, tuple):
            self.sequences[path] = container
        if 1 < len(container) < packing.FEWEST_ROWS:
            return None
        apart: list[Collection[int]] = [self._nodes, self._scope.names, self._scope.stand_ins]
        if (stored := packed_in(container)) is not None:
            *keys, values = self._shared.unpacker.records(stored)
            if not self._encoder.is_for_comparing:
                apart.append(set(map(id, stored)))  # They may have origins.
        elif self._is_worth_packing(container, path):
            # One call reads it, between which and another a thread might change it.
            pairs = dict(container) if isinstance(container, dict) else None
            values = list(container if pairs is None else pairs.values())
            keys = [] if pairs is None else [list(pairs)]
        else:
            return None
        pack = packing.pack(
            values, keys[0] if keys else None, self._setting(container, path, apart)
        )
        if stored is None and 2 * pack.loose_items > pack.length:
            return None
        return self._node_of(pack, path)

    def _is_worth_packing(self, container: Any, path: str) -> bool:
        if not self._may_pack or self._open_packs >= _DEEPEST_PACK:
            return False
        fewest = _FEWEST_BESIDE_A_PACK if self._open_packs else packing.FEWEST
        if not packing.has_many(container, fewest):
            return False
        if isinstance(container, dict):
            if self._scope.is_unnamed and path.count("/") < 2:  # A section, which is read bare.
                return False
            # Weights keep their names in the file.
            key, item = next(iter(container.items()))
            if type(key) is str and isinstance(item, torch.Tensor):
                return False
        return not isinstance(container, dict | set) or packing.are_constants([container])

    def _setting(self, container: Any, path: str, apart: list[Collection[int]]) -> packing.Setting:
        scope, is_for_comparing = self._scope, self._encoder.is_for_comparing
        outside = _NO_ADDRESSES
        if scope.search and self._is_whole and not is_for_comparing:
            number = scope.search.peek(container)
            origin = (
                self.origins.get(path) if number is None else scope.search.baseline.path(number)
            )
            outside = scope.held_outside(origin[0] if origin else None)

        def is_apart(ids: Numbers) -> Numbers:
            found = [bulk.among(ids, each) for each in apart]
            return np.logical_or.reduce([*found, bulk.search(outside, ids)[0]])

        updates_objects = scope.search and not (scope.is_container or is_for_comparing)
        return packing.Setting(
            is_apart,
            self.are_stored if scope.is_container and not is_for_comparing else None,
            scope.owner_of,
            self._shared.twins,
            not updates_objects or isinstance(container, deque),
            self._loose_classes,
            self._are_ids,
            self._class_of,
            scope.masks,
            None if self._is_whole else self._kept,
        )

    def _kept(self, values: list[Any]) -> tuple[Numbers, list[Any], Numbers]:
        """Those that are the baseline's. One that no container holds gets a list of its own."""
        search = self._scope.search
        assert search
        at = np.flatnonzero((numbers := search.numbers_of(values)) >= 0)
        holders, places = search.baseline.holders(numbers[at])
        for number in set(holders.tolist()) - {-1} - self._holders.keys():
            self._holders[number] = Kept(search.baseline.path(number), None)
        records: list[Any] = list(map(self._holders.get, holders.tolist()))
        for index in np.flatnonzero(holders < 0).tolist():
            records[index] = Composed("only", [values[at[index]]])
        return at, records, places

    def are_stored(self, ids: Numbers) -> Numbers:
        found = [bulk.among(ids, each) for each in (self._nodes, self._scope.names)]
        if search := self._scope.search:  # A view of an array that nothing changes is only a copy.
            found.append(bulk.among(ids, {id(each.value) for each in search.changed.values()}))
        return np.logical_or.reduce(found + [pack.has(ids) for pack in self._packs])

    def _node_of(self, pack: packing.Pack, path: str) -> dict[str, Any]:
        encoder = self._encoder
        node: dict[str, Any] = {"$": "packed", "length": pack.length, "columns": pack.columns}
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

    # One object.

    def _window(self, value: Any) -> Window | None:
        """The record for a view into a tensor or array that is stored too. Else None."""
        kind, scope = type(value), self._scope
        base: Any = (
            value._base if kind is torch.Tensor else value.base if kind is np.ndarray else None
        )
        if type(base) not in (kind, torch.nn.Parameter) or self._encoder.is_for_comparing:
            return None
        is_stored = not self._is_whole or (
            scope.is_container
            and (
                id(base) in self._nodes
                or id(base) in scope.names
                or (scope.search and _was_named(scope.search, base))
                or any(pack.has(bulk.ids_of([base]))[0] for pack in self._packs)
            )
        )
        return memory.window(base, value) if is_stored else None

    def _twin(self, value: Any) -> Window | None:
        """The same for a new one that shares memory without being a view. Else it is noted."""
        scope = self._scope
        is_array = type(value) is torch.Tensor or issubclass(type(value), np.ndarray)
        if not (scope.is_unnamed and scope.search and is_array):
            return None
        if type(value) is torch.Tensor and scope.owner_of(value):
            return None
        is_borrowed = type(value) is torch.Tensor or value.base is not None
        while is_borrowed and scope.search.arrays:
            self.owners.add(scope.search.arrays.pop())
        if not (window := self.owners.window(value)):
            self.owners.add_new(value)
        return window

    def _is_marked(self, tensor: torch.Tensor) -> bool:
        """Whether it needs a record beside its values."""
        has_no_values = tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
        if not (self._scope.is_container or self._depth) or has_no_values:
            return bool(self._depth and self._scope.search)
        is_parameter = bool(self._depth) and isinstance(tensor, torch.nn.Parameter)
        if self._scope.is_unnamed and self._scope.owner_of(tensor):
            return True
        is_saved = bool(self._scope.search) and not self._encoder.is_for_comparing
        return is_parameter or (tensor.requires_grad and (tensor.is_leaf or is_saved))

    def _first_time(self, value: Any, path: str, is_root: bool) -> Any:
        kind: type = type(value)
        if kind is defaultdict and not self._is_whole:
            return self.record(
                Composed("defaultdict", [value.default_factory, Whole(dict(value))]), path
            )
        if kind in _BY_TYPE or kind in _SHARED_RECORDS:
            return self._encoder.by_type(value, path)
        if isinstance(value, torch.Tensor) and self._is_marked(value):
            return self.record(self._marked(value), path)
        if isinstance(value, rng.GENERATOR_TYPES) and not is_supplied(kind):
            search = None if is_root else self._live_search()
            if search and rng.is_global(value) and search.peek(value) is None:
                return self.record(Composed("global", [rng.family_of(value)]), path)
            return self.record(Generator(rng.family_of(value), rng.generator_state(value)), path)
        if id(value) in self._scope.busy:
            return self._anew(value, Supplied(names.description(value)), path)
        is_hook = callable(value) and parts.is_service(value)
        if self._depth and (
            isinstance(value, self._scope.left_out) or is_supplied(kind) or is_hook
        ):
            return self._anew(value, self._code_or_resource(value, path), path)
        is_object = parts.is_plain(kind) or kind is types.CellType
        if is_object and not self._is_whole and (recipe := recipes.of(value)):
            return self.record(Composed("recipe", recipe), path)
        if is_object and not self._is_only_items(value, is_root):
            return self._anew(value, self._instance(value), path)
        try:
            return self._encoder.by_type(value, path)
        except CheckpointError:
            if self._is_whole:
                raise
            return self.last_resort(value, path)

    def _anew(self, value: Any, record: Any, path: str) -> Any:
        self.new += [(path, value, record)] if self._scope.is_unnamed else []
        return self.record(record, path)

    def _marked(self, tensor: torch.Tensor) -> Any:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if torch.nn.parameter.is_lazy(tensor):
            like = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return Composed("lazy", [is_parameter, tensor.requires_grad, like])
        if tensor.is_meta and type(tensor) in layouts.PLAIN and layouts.is_strided(tensor):
            form = [[*tensor.shape], [*tensor.stride()], tensor.dtype]
            return Composed("meta", [is_parameter, tensor.requires_grad, *form])
        if self._scope.is_unnamed and self._scope.owner_of(tensor):
            place = torch.empty(0, device=tensor.device)
            return Weight([*tensor.shape], tensor.dtype, is_parameter, place, layouts.of(tensor))
        return leaves.leaf_of(tensor) if tensor.is_leaf else Composed("graph", [tensor.detach()])

    def _code_or_resource(self, value: Any, path: str) -> Any:
        kind, description = type(value), names.description(value)
        shape = parts.shape_of(kind)
        if self._is_whole:  # It is only compared or copied.
            return Supplied(description)
        if self._is_new_class(value):
            fields = Whole(classes.attributes(value))
            return Composed("class", [names.class_name(value), classes.pieces(value), fields])
        if patching.is_wrapper(value):
            return Composed("patched", [patching.without_wrappers(value)])
        if kind is types.FunctionType and (options := compiling.options_of(value)):
            return Composed("compiled", [compiling.source_of(value), options])
        if callable(value) and parts.is_service(value):
            return Supplied(description.removeprefix("code "))
        if (
            kind is types.FunctionType
            and names.by_name(description.removeprefix("code ")) is not value
        ):
            # Not its `__module__`, which a wrapper takes from the function that it wraps.
            home = f"code {value.__globals__.get('__name__')}:{value.__code__.co_qualname}"
            fields = Whole(parts.attributes(value))
            own = [Whole(parts.items(value))] if rebuilding.has_own_globals(value) else []
            return Composed("closure", [home, names.signature(value.__code__), fields, *own])
        if recipe := recipes.of(value):
            return Composed("recipe", recipe)
        if kind is types.MethodType and (name := _method_name(value)):
            return Composed("builtin", [value.__self__, name])
        if kind in _COMPOSED:
            return Composed(_COMPOSED[kind], parts.items(value))
        if issubclass(kind, parts.BUILTIN_METHODS) and _is_method(value):
            return Composed("builtin", [value.__self__, value.__name__])
        if shape.role is Treatment.ITERATOR and (recipe := parts.items(value)):
            return Composed("iterator", recipe)
        if shape.role is Treatment.OBJECT:
            return self._instance(value)
        if shape.role is Treatment.SERVICE and not recipes.name_of(kind):
            place = shape.data and shape.data.read and shape.data.read(value)
            if place is None:
                return Supplied(description, name=value.name if kind is logging.Logger else None)
            return Composed("input", [*files.origin(value), place])
        if names.is_named_code(value):
            return Supplied(description)
        if shape.role is Treatment.CODE and not services.is_fixed(kind):
            which = digests.of_pickle(value) if issubclass(kind, parts.SYMBOLS) else None
            return Supplied(f"code {description}", None, which)
        digest = parts.digest(value) if shape.data and not services.is_closed(kind) else None
        digest = digests.of_pickle(value) if services.is_fixed(kind) else digest
        if digest is not None and shape.data and shape.data.write:
            return self._instance(value)
        self.unstored[path] = record = Supplied(description, None, -1 if digest is None else digest)
        return record

    @property
    def is_in_object(self) -> bool:
        """If so, a value that cannot be stored is reported, and is no error."""
        return bool(self._depth)

    def last_resort(self, value: Any, path: str) -> Any:
        """A node for a value of a type that the encoder does not know, or None if none can be."""
        is_known = parts.is_plain(type(value)) or isinstance(value, rng.GENERATOR_TYPES)
        if is_known and not self.is_active:
            self.is_active, self._is_at_root = True, False
            try:
                return self.encode(value, path)
            finally:
                self.is_active = False
        if not self.is_in_object:
            return None
        self.unstored[path] = record = Supplied(
            names.description(value), None, digests.of_pickle(value) or -1
        )
        return self.record(record, path)

    def _is_only_items(self, value: Any, is_root: bool) -> bool:
        """Whether storing its items is enough: a resume loads it in place, and it has no more."""
        if self._depth or not issubclass(type(value), Mapping | deque):
            return False
        search, extra = self._scope.search, parts.own_attributes(value).keys()
        is_in_place = is_root or search is None or search.peek(value) is not None
        if not isinstance(value, dict | deque):  # Of a library's, such as a config, that is all.
            return is_in_place and not (search and authors.is_users(type(value)))
        return is_in_place and not (extra - value.keys() if isinstance(value, dict) else extra)

    @functools.cached_property
    def _running_cells(self) -> dict[int, str]:
        """By id, with the name in the outermost function."""
        return {id(cell): name for name, cell in reversed(rebuilding.running_cells().items())}

    def _instance(self, value: Any) -> Instance:
        kind, fields = type(value), parts.own_attributes(value)
        instance = Instance(names.class_name(kind), fields=fields, content=parts.items(value))
        if kind is types.GeneratorType:
            instance.fields = fields | {generators.ORIGIN: generators.origin(value)}
        elif kind is types.CellType and id(value) in self._running_cells:
            instance.fields = fields | {rebuilding.VARIABLE: self._running_cells[id(value)]}
        elif copies.is_copied(kind):
            instance.fields = fields | {copies.LIKENESS: copies.likeness(value)}
        elif services.is_wrapper(kind) and (options := compiling.options_of(value)):
            instance.fields = fields | {compiling.OPTIONS: options}
        instance.kind = self._class_of(kind)
        instance.is_own_dict = instances.own_dict(value) is value
        if (data := parts.shape_of(kind).data) and data.read:
            instance.data = [data.read(value)]
        if parts.is_dataclass_instance(value) and instance.content is None:
            is_bare = fields.keys() <= {field.name for field in dataclasses.fields(value)}
            instance.tag = "dataclass" if is_bare else "object"
        if (search := self._scope.search) and (number := search.peek(value)) is not None:
            instance.deleted = sorted(
                search.baseline.attribute_names(number) - {"__class__", *fields}
            )
        return instance

    def record(self, record: Any, path: str) -> Any:
        encoder = self._encoder
        if isinstance(record, Reference) and (record.is_part or encoder.is_for_comparing):
            return {"$": "tracked"} | ({} if encoder.is_for_comparing else {"name": record.name})
        if isinstance(record, Delta):
            path = f"{path}/{label(record.target.path)}"
        if not isinstance(record, Instance):
            known = len(self.new)
            fields = {k: self._field(k, v, path) for k, v in vars(record).items()}
            if isinstance(record, Delta) and record.data:
                del self.new[known:]  # Putting its data back may make them, as in a generator.
            elif isinstance(record, Composed) and record.how == "compiled":
                del self.new[known:]  # The code may compile it whenever it is None.
            return {"$": TAGS[type(record)]} | fields
        node = {"$": record.tag, "class": record.class_name}
        self._depth += 1
        try:
            node |= self._class_node(record.kind, path)
            node["fields"] = encoder.fields(record.fields, path)
            if record.content is not None:
                node["content"] = encoder.by_type(record.content, path)
            if record.data:
                node["data"] = self._field("data", record.data, path)
        finally:
            self._depth -= 1
        if record.tag == "object" or record.deleted:
            return node | {"deleted": record.deleted, "is_own_dict": record.is_own_dict}
        return node

    def _field(self, name: str, value: Any, path: str) -> Any:
        """An array that is an object's data stands for its values, and has no identity."""
        encoder = self._encoder
        if name == "data" and type(value) is list:
            return [self._field(name, each, path) for each in value]
        if name == "data" and isinstance(value, torch.Tensor | np.ndarray):
            return encoder.by_type(value, path)
        if name == "attributes":
            return encoder.fields(value, path)
        if name != "data" and type(value) in (list, dict):  # The record's own.
            return encoder.by_type(value, path if name == "items" else f"{path}/{name}")
        return encoder.node(value, path if name in ("data", "items") else f"{path}/{name}")


def _is_data(value: Any) -> bool:
    return parts.shape_of(type(value)).role in (Treatment.OBJECT, Treatment.ITERATOR)


def _is_method(method: Any) -> bool:
    """A function that is written in C may have an owner too, but is no method of its class."""
    if (owner := method.__self__) is None or issubclass(type(owner), type):
        return False
    return any(method.__name__ in vars(base) for base in type(owner).__mro__)


def _method_name(method: types.MethodType) -> str | None:
    """If it is simply a method of its object's class, which a library may have defined."""
    name = getattr(method.__func__, "__name__", "")
    if issubclass(type(owner := method.__self__), type):
        found = inspect.getattr_static(owner, name, None)
        is_own = type(found) is classmethod and found.__func__ is method.__func__
        return name if is_own and authors.is_users(owner) else None
    is_own = inspect.getattr_static(type(owner), name, None) is method.__func__
    return name if is_own and _is_data(owner) else None


def _was_named(search: Search, base: Any) -> bool:
    """Whether a named object had it at first, so that storing it whole costs nothing new."""
    number = search.baseline.number_of(base)
    return number is not None and ":" not in search.baseline.path(number)[0]
