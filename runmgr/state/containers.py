"""Loading stored state: in place where the live object still exists, and into new ones if not."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from runmgr.state import modules, plain, rebuilding, records, rng, sharded
from runmgr.state.graph import family_of
from runmgr.state.origins import WHOLE, Origin, Origins
from runmgr.state.rebuilding import Misfit
from runmgr.state.records import (
    SCALARS,
    Generator,
    Instance,
    Leaf,
    Link,
    Members,
    Packed,
    Placeholder,
    Reference,
    Supplied,
    Window,
    key_name,
    packed_in,
)
from runmgr.state.unpacking import Unpacker

_ABSENT: Any = object()


def is_container(value: Any) -> bool:
    mutable = MutableMapping | list | set | deque | np.ndarray
    return isinstance(value, mutable) or plain.is_dataclass_instance(value)


def address_of(tensor: torch.Tensor) -> int:
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided:
        return tensor.data_ptr() or id(tensor)
    has_none = tensor.is_sparse or tensor.device.type == "xla" or torch.nn.parameter.is_lazy(tensor)
    return id(tensor) if has_none else sharded.local(tensor).data_ptr() or id(tensor)


class Updater:
    """Loads several objects together, so that what they shared at the save is shared again."""

    def __init__(
        self, origins: Origins, find: Callable[[str], Any], is_tracked: Callable[[Any, bool], bool]
    ) -> None:
        """`find` gives the tracked object or weight of a name, or None."""
        self._origins = origins
        self._find = find
        self._is_tracked = is_tracked
        # Both by the id of a stored thing.
        self._targets: dict[int, Any] = {}  # The live object that it is to be written into.
        self._results: dict[int, Any] = {}  # The live object that it has become.
        self._found_at: dict[int, Origin] = {}
        self._taken: set[Any] = set()
        self._visited: dict[int, Any] = {}
        self._classes: dict[str, Any] = {}
        self._unpacker = Unpacker()
        self._by_place: dict[int, Any] = {}  # By id of a pack: its items, to be loaded one by one.
        self._record_unpacker = Unpacker()  # Makes those.

    @staticmethod
    def can_update(live: Any, saved: Any) -> bool:
        return _can_take(live, saved)

    def update(
        self, live: Any, saved: Any, name: str, origins: Mapping[str, Origin] | None
    ) -> None:
        """Without `origins`, everything is written into whatever lies in its place."""
        if plain.is_dataclass_instance(live) and type(saved) is dict:
            saved = Instance("", "dataclass", saved)
        if not _can_take(live, saved, is_root=True):
            stored = saved.class_name if isinstance(saved, Instance) else type(saved).__name__
            raise ValueError(f"a {type(live).__name__} cannot take the stored {stored}")
        self._results.pop(id(saved), None)
        self._targets[id(saved)] = live
        self._match(live, saved, name, origins, origins is None)
        self._build(live, saved, name)

    def revived(self, like: Any, saved: Any, name: str) -> Any:
        """A state dict that is ready to load. Objects that `like` has too are reused."""
        self._match(like, saved, name, None, False)
        return self._build(like, saved, name)

    def _match(
        self, live: Any, saved: Any, path: str, origins: Mapping[str, Origin] | None, by_place: bool
    ) -> None:
        """Choose the live object that each stored thing is written into.

        This is a pass of its own, because only one of a shared thing's places may show its origin.
        """
        key = id(saved)
        if origins and (origin := origins.get(path)):
            self._found_at[key] = origin
            self._take(self._origins.find(origin), saved)
        if by_place or _cannot_be_built(live, saved, origins is None):
            self._take(live, saved, by_place)
        if key in self._visited:
            return
        self._visited[key] = saved
        live = self._targets.get(key, live)
        by_place = by_place or (key in self._targets and isinstance(live, WHOLE))
        self._match_items(live, saved, path, origins, by_place)

    def _match_items(
        self, live: Any, saved: Any, path: str, origins: Mapping[str, Origin] | None, by_place: bool
    ) -> None:
        content = saved.content if isinstance(saved, Instance) else saved
        items = records.children(saved)
        if not isinstance(content, np.ndarray) and (packed := packed_in(content)) is not None:
            items = saved.fields.items() if isinstance(saved, Instance) else ()
            if by_place and not isinstance(saved, deque | set):
                *keys, values = self._by_place[id(packed)] = self._record_unpacker.records(packed)
                unpacked = zip(keys[0], values, strict=True) if keys else enumerate(values)
                items = itertools.chain(unpacked, items)
            else:
                places = _Places(None if isinstance(saved, deque) else live)
                for item, way in zip(packed, packed.places, strict=True):
                    self._match(places.at(way), item, "/".join([path, *way]), origins, by_place)
        counterparts = None
        for index, (name, item) in enumerate(items):
            if type(item) not in SCALARS:
                if counterparts is None:
                    counterparts = {} if isinstance(saved, deque) else _counterparts(live)
                name = key_name(name, index)
                self._match(counterparts.get(name), item, f"{path}/{name}", origins, by_place)

    def _take(self, live: Any, saved: Any, is_by_place: bool = False) -> None:
        if id(saved) in self._targets or not _can_take(live, saved):
            return
        # Never write into a tracked object: `{"best": model}` must not overwrite the model.
        if self._is_tracked(live, is_by_place):
            return
        identity: Any = id(live)
        if isinstance(live, torch.Tensor):
            identity = address_of(live), live.shape, live.stride()
        if identity not in self._taken:
            self._taken.add(identity)
            self._targets[id(saved)] = live

    def _build(self, live: Any, saved: Any, path: str) -> Any:
        """The live value for `saved`. Code and resources come from `live`, now at that path."""
        if type(saved) in SCALARS:
            return saved
        if id(saved) in self._results:
            return self._results[id(saved)]
        target = self._targets.get(id(saved))
        live = live if target is None else target
        match saved:
            case torch.Tensor() | sharded.Shards():
                return self._made(saved, _tensor(target, sharded.fit(saved, live)))
            case Leaf():
                return self._made(saved, _leaf(target, live, saved))
            case Generator():
                return self._made(saved, rebuilding.generator(target, saved))
            case np.ndarray():
                return self._array(target, saved, path)
            case Instance():
                return self._instance(target, live, saved, path)
            case Reference():
                return self._referred(live, saved, path)
            case Supplied():
                return self._supplied(live, saved, path)
            case Window():
                return self._made(saved, saved.onto(self._build(None, saved.base, path)))
            case Link():
                return self._link(saved, path)
            case Placeholder.TRACKED:
                return live
            case tuple() if not isinstance(saved, torch.Size):
                return tuple.__new__(type(saved), self._items(live, saved, path))
            case frozenset():
                return frozenset(self._items(None, saved, path))
            case dict() | list() | deque() | set():
                result = self._made(saved, _empty_like(saved, live) if target is None else target)
                self._fill(result, type(result), live, saved, path)
                return result
        return saved

    def _made(self, saved: Any, result: Any) -> Any:
        self._visited[id(saved)], self._results[id(saved)] = saved, result
        if origin := self._found_at.get(id(saved)):
            self._origins.give(origin, result)
        return result

    def _unpacked(self, live: Any, packed: Packed, path: str) -> list[list[Any]]:
        """A mapping's keys if it is one, and then the items, all of them built."""
        if columns := self._by_place.get(id(packed)):
            if len(columns) == 1:
                return [self._items(live, columns[0], path)]
            return self._entries(live, dict(zip(*columns, strict=True)), path)
        places = _Places(live)

        def finish(saved: Any, keys: list[str] | None) -> Any:
            return self._build(keys and places.at(keys), saved, "/".join([path, *(keys or ())]))

        def blanks(name: str, tag: str, count: int) -> list[Any]:
            first = self._blank(places.at(["0"]), Instance(name, tag), f"An item of {path}")
            return rebuilding.blanks_like(first, count)

        return self._unpacker.columns(packed, finish, blanks)

    def _entries(self, live: Any, saved: dict[Any, Any], path: str) -> list[list[Any]]:
        if (packed := packed_in(saved)) is not None:
            return self._unpacked(live, packed, path)
        likes = _counterparts(live)
        keys = self._items(None, list(saved), path)
        values = [
            self._build(likes.get(key_name(key, index)), item, f"{path}/{key_name(key, index)}")
            for index, (key, item) in enumerate(saved.items())
        ]
        return [keys, values]

    def _items(self, live: Any, saved: Any, path: str) -> list[Any]:
        if (packed := packed_in(saved)) is not None:
            return self._unpacked(live, packed, path)[0]
        likes = live if isinstance(live, list | tuple | deque) else ()
        pairs = zip(saved, itertools.chain(likes, itertools.repeat(None)), strict=False)
        return [
            item if type(item) in SCALARS else self._build(like, item, f"{path}/{index}")
            for index, (item, like) in enumerate(pairs)
        ]

    def _fill(self, result: Any, methods: Any, live: Any, saved: Any, path: str) -> None:
        """Replace the items of `result`, through the methods of the class `methods`."""
        if isinstance(saved, dict):
            keys, values = self._entries(live, saved, path)
            methods.clear(result)
            for key, value in zip(keys, values, strict=True):
                methods.__setitem__(result, key, value)
        elif isinstance(saved, Members):
            rebuilding.fill_in_order(result, self._items(None, saved.order, path), saved.size)
        else:
            items = self._items(live, saved, path)
            methods.clear(result)
            (methods.update if isinstance(saved, set) else methods.extend)(result, items)

    def _array(self, target: Any, saved: np.ndarray[Any, Any], path: str) -> Any:
        result = self._made(saved, saved if target is None else target)
        if saved.dtype.hasobject:
            items = self._items(None, saved.ravel(), path)
            result[...] = np.fromiter(items, object, len(items)).reshape(saved.shape)
        elif target is not None:
            target[...] = saved
        return result

    def _instance(self, target: Any, live: Any, saved: Instance, path: str) -> Any:
        likes = plain.attributes(live) if plain.is_plain(type(live)) else {}
        result = self._made(saved, self._blank(live, saved, path) if target is None else target)
        if plain.content_type(type(result)) and saved.content is not None:
            self._fill(result, plain.content_type(type(result)), live, saved.content, path)
        elif isinstance(result, MutableMapping) and saved.tag == "dataclass":
            self._fill(result, type(result), live, saved.fields, path)
            return result
        for name, item in saved.fields.items():
            like = likes.get(name, _ABSENT)
            if isinstance(item, Supplied):
                # A missing resource is no error: the code that opened it later will do so again.
                is_optional = target is not None and not item.description.startswith("code ")
                value = self._supplied(like, item, f"{path}/{name}", is_optional)
            else:
                value = self._build(None if like is _ABSENT else like, item, f"{path}/{name}")
            if value is not _ABSENT:
                plain.set_attribute(result, name, value)
        if target is not None:
            # An attribute that the code has gained since the checkpoint stays.
            first = self._origins.first_attributes(target) if self._origins.of(target) else likes
            for name in likes.keys() - saved.fields.keys():
                if name not in first or name in saved.deleted:
                    plain.delete_attribute(target, name)
        return result

    def _blank(self, live: Any, saved: Instance, path: str) -> Any:
        name = saved.class_name
        kind: Any
        if plain.class_name(type(live)) == name:
            kind = type(live)
        elif (kind := self._classes.get(name)) is None:
            kind = self._classes[name] = plain.find_class(name)
        return rebuilding.blank(kind, saved, path)

    def _referred(self, live: Any, saved: Reference, path: str) -> Any:
        if (found := self._find(saved.name)) is None:
            if live is None:
                raise Misfit(f"{path} refers to {saved.name}. Pass that to run.restore too.")
            return live
        if not saved.is_detached:
            return found
        is_view = isinstance(live, torch.Tensor) and address_of(live) == address_of(found)
        return live if is_view and live is not found else found.detach()

    def _link(self, saved: Link, path: str) -> Any:
        target = self._build(None, saved.target, path)
        return getattr(target, saved.method) if saved.method else weakref.ref(target)

    def _supplied(self, live: Any, saved: Supplied, path: str, is_optional: bool = False) -> Any:
        known = self._origins.supplied
        for found in (known.get(saved.path or "", _ABSENT), live):
            if found is not _ABSENT and plain.description(found) == saved.description:
                return found
        if is_optional:
            return live
        name = saved.description.removeprefix("code ")
        if name != saved.description and (found := rebuilding.users_code(name)):
            return found
        raise Misfit(
            f"{path} is {name}, which no checkpoint can hold, and the program has not set it again "
            "by the time that training resumes. Set it before the loop, or give the object that "
            "holds it state_dict() and load_state_dict()."
        )


class _Places:
    """Finds what lies in a live container at the keys of a pack's loose value."""

    def __init__(self, live: Any) -> None:
        self._live = live
        self._items: dict[int, tuple[Any, Any]] = {}  # By id of a holder, which is kept too.

    def at(self, keys: list[str]) -> Any:
        value = self._live
        for key in keys:
            if id(value) not in self._items:
                self._items[id(value)] = value, _by_text(value)
            items = self._items[id(value)][1]
            if isinstance(items, dict):
                value = items.get(key)
            else:
                value = items[int(key)] if key.isdecimal() and int(key) < len(items) else None
        return value


def _by_text(live: Any) -> Any:
    if isinstance(live, list | tuple | deque):
        return list(live) if isinstance(live, deque) else live
    return {str(key): item for key, item in _counterparts(live).items()}


def _counterparts(live: Any) -> dict[Any, Any]:
    return {key_name(key, index): item for index, (key, item) in enumerate(records.children(live))}


def _cannot_be_built(live: Any, saved: Any, is_state_dict: bool) -> bool:
    """Whether to load into the live object at this path, as a blank one would lack something."""
    if isinstance(saved, Instance):
        has_resource = any(
            isinstance(item, Supplied) and item.path is None and "<locals>" in item.description
            for item in saved.fields.values()
        )
        return is_state_dict or has_resource or hasattr(type(live), "__del__")
    is_custom = isinstance(live, MutableMapping) and type(live) not in plain.CONTENT_TYPES
    return is_custom and not is_state_dict


def _can_take(live: Any, saved: Any, is_root: bool = False) -> bool:
    match saved:
        case torch.Tensor() | sharded.Shards() | Leaf():
            if not isinstance(live, torch.Tensor) or torch.nn.parameter.is_lazy(live):
                return False
            data = saved.data if isinstance(saved, Leaf) else saved
            if live.is_sparse or getattr(data, "is_sparse", False) or live.is_inference():
                return False
            sides = zip(live.shape, live.stride(), strict=True)
            if any(side > 1 and not stride for side, stride in sides):
                return False
            fits = (live.shape, live.dtype) == (data.shape, data.dtype)
            return (fits or isinstance(saved, Leaf)) and live.is_leaf
        case np.ndarray():
            is_array = isinstance(live, np.ndarray) and live.flags.writeable
            return is_array and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        case Generator():
            return isinstance(live, rng.GENERATOR_TYPES) and family_of(live) == saved.family
        case Instance():
            if saved.tag == "dataclass" and is_root and isinstance(live, MutableMapping):
                return True
            # Compare only the bare names, so that a class may move to another module.
            is_same = type(live).__qualname__.split(".")[-1] == _last_word(saved.class_name)
            return plain.is_plain(type(live)) and (
                is_same or (is_root and saved.tag == "dataclass")
            )
        case dict():
            return isinstance(live, MutableMapping) and not plain.is_supplied(type(live))
        case deque():
            return isinstance(live, deque)
    return any(isinstance(saved, kind) and isinstance(live, kind) for kind in (list, set))


def _last_word(class_name: str) -> str:
    return class_name.rpartition(":")[2].rpartition(".")[2]


def _empty_like(saved: Any, live: Any) -> Any:
    if isinstance(saved, defaultdict):
        return defaultdict(saved.default_factory or getattr(live, "default_factory", None))
    if isinstance(saved, deque):
        return deque(maxlen=saved.maxlen)
    return set() if isinstance(saved, set) else type(saved)()


def _tensor(target: Any, saved: torch.Tensor) -> torch.Tensor:
    if target is None:
        return saved
    target.detach().copy_(saved)
    return target


def _leaf(target: Any, live: Any, saved: Leaf) -> torch.Tensor:
    data = sharded.fit(saved.data, live)
    if target is None:
        target = torch.nn.Parameter(data, False) if saved.is_parameter else data.detach()
    else:
        modules.follow(target, data.shape, data.dtype)
        target.detach().copy_(data)
    target.requires_grad = saved.requires_grad
    modules.set_grad(target, saved.grad)
    return target
