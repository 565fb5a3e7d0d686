"""Stored state back to live objects: in place where the program has them, and new ones if not.

A stored thing is written into the object of the baseline that it came from. If it has none, it is
written into whatever code that ran again has made in its place, since that code may also have put
the object where we cannot see. Never is one of the baseline's objects filled for lying in a place:
it may be a constant, or a slice of the dataset.
"""

import array
import dataclasses
import functools
import itertools
import os
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from runmgr import patching
from runmgr.errors import Misfit
from runmgr.objects import (
    authors,
    classes,
    compiling,
    copies,
    digests,
    files,
    generators,
    instances,
    iterators,
    leaves,
    masking,
    names,
    parts,
    rebuilding,
    recipes,
    rng,
    services,
    sets,
    targets,
)
from runmgr.objects.baseline import Baseline, Path, label, objects_of
from runmgr.objects.instances import ABSENT
from runmgr.objects.leaves import Leaf
from runmgr.objects.memory import Memory, address_of, place
from runmgr.objects.parts import SCALARS, Treatment
from runmgr.objects.records import (
    Composed,
    Derived,
    Generator,
    Instance,
    Kept,
    Link,
    Members,
    Packed,
    Placeholder,
    Reference,
    Supplied,
    Weight,
    Window,
    key_name,
    packed_in,
)
from runmgr.objects.unpacking import Unpacker, item_of
from runmgr.tensors import layouts, sharded

_WHOLE = (torch.nn.Module, torch.optim.Optimizer)  # Filled throughout, if they are filled at all.
_NO_ATTRIBUTES = generators.ORIGIN, copies.LIKENESS, compiling.OPTIONS, rebuilding.VARIABLE
_NO_CLASS = "a class that the program has not defined by now. Define or import it before the loop."


class NoService(Misfit):
    """The program has not made a service again. That alone loses nothing."""


class Program(NamedTuple):
    """What a loader must know of the program that it loads into."""

    baseline: Baseline
    find: Callable[[str], Any] = lambda name: None  # The named object or weight of a name.
    is_named: Callable[[Any, bool], bool] = lambda value, only_models: False
    keeps: Container[int] = ()  # Objects that others load. They stay as they are.
    is_new_setting: Callable[[Any, Any], bool] = lambda stored, live: False
    on_unreadable: Callable[[str, str], None] = lambda path, description: None
    on_backward: Callable[[str], None] = lambda path: None
    imported: Callable[[str, str], Any] = lambda module, name: None  # By one of the code's imports.


class Loader:
    """Loads several objects together, so that what they shared at the save is shared again."""

    def __init__(self, program: Program) -> None:
        self.made: list[Any] = []  # The new objects.
        self.has_run_code = False
        self.may_run_code = True
        # While this is set, an attribute that does not fit is reported to it and left as it is.
        self.on_misfit: Callable[[str, Misfit], None] | None = None
        self.in_use: Container[int] = ()  # By id: those of the baseline that stay themselves.
        self._program = program
        self._baseline = program.baseline
        self._memory = Memory(program.baseline)
        self._origins: Mapping[str, Path | str] = {}
        self._is_by_place = False  # Whether even the baseline's objects are filled by their places.
        self._is_state_dict = False
        self._spares_the_live = False  # While a new class is filled, they belong to another.
        # Both by the id of a stored thing.
        self._targets: dict[int, Any] = {}  # The live object that it is to be written into.
        self._results: dict[int, tuple[Any, Any]] = {}  # Itself, and what it has become.
        self._taken: dict[int, Any] = {}
        self._classes: dict[str, Any] = {}
        self._filled_kinds: set[type] = set()
        self._unpacker = Unpacker()
        self._record_unpacker = Unpacker()  # For items that are loaded one by one.

    def update(
        self, live: Any, saved: Any, name: str, origins: Mapping[str, Path | str] | None
    ) -> None:
        """Without `origins`, everything is written into whatever lies in its place."""
        if parts.is_dataclass_instance(live) and type(saved) is dict:
            saved = Instance("", "dataclass", saved)
        if not targets.can_take(live, saved, is_root=True):
            stored = saved.class_name if isinstance(saved, Instance) else type(saved).__name__
            raise ValueError(f"a {type(live).__name__} cannot take the stored {stored}")
        self._results.pop(id(saved), None)
        self._targets[id(saved)] = self._taken[id(live)] = live
        self._origins, self._is_by_place = origins or {}, origins is None
        try:
            self.build(live, saved, name)
        finally:
            self._origins, self._is_by_place = {}, False

    def revived(self, like: Any, saved: Any, name: str) -> Any:
        """A state dict that is ready to load. Objects that `like` has too are reused."""
        before, self._is_state_dict = self._is_state_dict, True
        try:
            return self.build(like, saved, name)
        finally:
            self._is_state_dict = before

    # Which live object a stored thing is written into.

    @functools.cached_property
    def _running_cells(self) -> dict[str, types.CellType]:
        return rebuilding.running_cells()

    def _target(self, live: Any, saved: Any, path: str) -> Any:
        if id(saved) in self._targets:
            return self._targets[id(saved)]
        variable = saved.fields.get(rebuilding.VARIABLE) if type(saved) is Instance else None
        if variable and (cell := self._running_cells.get(variable)) is not None:
            return cell
        if self._spares_the_live:
            return None
        if (origin := self._origins.get(path)) and self._take(found := self.find(origin), saved):
            return found
        is_needed = (
            targets.cannot_be_built(live, saved, self._is_state_dict)
            and id(live) not in self.in_use
        )
        if self._is_by_place or is_needed:
            return live if self._take(live, saved) else None
        is_free = not self._is_state_dict and self._baseline.number_of(live) is None
        is_free = is_free and (isinstance(saved, Leaf) or layouts.of(live) == layouts.of(saved))
        if is_free and targets.can_take(live, saved) and self._memory.claim(live):
            return live if self._take(live, saved) else None
        return None

    def _take(self, live: Any, saved: Any) -> bool:
        # Never write into a named object: `{"best": model}` must not overwrite the model.
        if not targets.can_take(live, saved) or self._program.is_named(live, self._is_by_place):
            return False
        identity = targets.identity(live)
        return identity not in self._taken and self._taken.setdefault(identity, live) is live

    def find(self, path: Path | str) -> Any:
        """The baseline's object. Format 2 wrote its path as one text, without `.` and `[]`."""
        if not isinstance(path, str):
            return self._baseline.find(path)
        root = max((r for r in self._baseline.roots if f"{path}/".startswith(f"{r}/")), default="")
        value = self._baseline.root(root)
        for key in path[len(root) :].split("/")[1:]:
            steps = self._baseline.steps_from(value)
            value = next(
                (steps[s] for s in (f".{key}", f"[{key}]", f"[{key!r}]") if s in steps), ABSENT
            )
        return value

    # Building.

    def build(self, live: Any, saved: Any, path: str) -> Any:
        """The live value for `saved`. `live` is what lies in its place now, or None."""
        if type(saved) in SCALARS:
            return live if self._program.is_new_setting(saved, live) else saved
        if type(saved) in (Instance, Derived) and type(saved.kind) is Composed:
            self.build(live, saved.kind, f"{path}/__class__")  # First, as it may hold this too.
        if id(saved) in self._results:
            return self._results[id(saved)][1]
        match saved:
            case Kept():
                return self.kept(saved)
            case Reference():
                return self._referred(live, saved, path)
            case Supplied():
                return self._supplied(live, saved, path)
            case Placeholder() if saved is Placeholder.TRACKED:
                return live
            case Link():
                target = self.build(None, saved.target, path)
                return getattr(target, saved.method) if saved.method else weakref.ref(target)
            case Window():
                base, origin = self.build(_base_of(live), saved.base, path), self._origins.get(path)
                is_there = origin and _base_of(found := self.find(origin)) is base
                return self._became(saved, found if is_there else saved.onto(base))
            case Composed():
                made = self._composed(live, saved, path)
                made = self._results.get(id(saved), (saved, made))[1]  # It may contain itself.
                return self._became(saved, made, made is not live)
            case Derived():
                return self._derived(live, saved, path)
            case Weight():
                return self._became(saved, made := self._weight(live, saved), made is not live)
            case tuple() if not isinstance(saved, torch.Size):
                items = self._items(live, saved, path)
                is_same = type(live) is type(saved) and [*map(id, live)] == [*map(id, items)]
                if not is_same:
                    self.made.append(live := rebuilding.tuple_like(saved, items))
                return live
            case frozenset():
                return sets.made(frozenset, self._items(None, saved, path), sets.slots_of(saved))
        is_kept = id(live) in self._program.keeps and self._baseline.number_of(live) is None
        if is_kept and not self._is_state_dict and targets.can_take(live, saved):
            return self._became(saved, live)
        try:
            return self._filled(self._target(live, saved, path), live, saved, path)
        except Misfit:
            self._results.pop(id(saved), None)
            raise

    def _filled(self, target: Any, live: Any, saved: Any, path: str) -> Any:
        live = live if target is None else target
        match saved:
            case torch.Tensor() | sharded.Shards():
                values = sharded.fit(saved, live)
                if target is not None:
                    target.detach().copy_(values)
                return self._became(saved, values if target is None else target, target is None)
            case Leaf():
                return self._became(saved, self._leaf(target, live, saved, path), target is None)
            case Generator():
                return self._became(saved, rebuilding.generator(target, saved), target is None)
            case np.ndarray():
                return self._array(target, saved, path)
            case bytearray() | array.array() if target is not None:
                target[:] = saved
                return self._became(saved, target)
            case Instance() if target is None and copies.LIKENESS in saved.fields:
                kind = self._class(live, saved, path)
                made = copies.made(kind, saved.fields[copies.LIKENESS], path)
                self.made.append(self._taken.setdefault(id(made), made))
                with copies.filled_in_place(made, path):
                    return self._instance(made, made, saved, path)
            case Instance() if compiling.OPTIONS in saved.fields:
                return self._compiled_module(target, saved, path)
            case Instance():
                return self._instance(target, live, saved, path)
            case dict() | list() | deque() | set():
                result = _empty_like(saved, live) if target is None else target
                self._fill(
                    self._became(saved, result, target is None), type(result), live, saved, path
                )
                return result
        return saved

    def _became(self, saved: Any, result: Any, is_new: bool = False) -> Any:
        self._results[id(saved)] = saved, result
        if is_new:
            self.made.append(result)
        return result

    def result_of(self, saved: Any) -> Any:
        """What a stored object has become, or ABSENT."""
        if type(saved) is Kept:
            with suppress(Misfit):
                return self.kept(saved)
        return self._results.get(id(saved), (None, ABSENT))[1]

    def written(self) -> set[int]:
        """The ids of what it has made or filled."""
        return {*map(id, self.made), *map(id, self._taken.values())}

    def has_filled(self, value: Any) -> bool:
        return (
            self._taken.get(id(value)) is value or self._taken.get(targets.identity(value)) is value
        )

    def kept(self, saved: Kept) -> Any:
        found = self._baseline.find(saved.path)
        if saved.kind is None and (items := self._baseline.first_items(found)) is not None:
            return items
        # An object may have taken another class since, as a lazy layer does.
        kinds = type(found), self._baseline.first_kind(found)
        is_changeable = isinstance(found, torch.nn.Module) or torch.nn.parameter.is_lazy(found)
        if found is ABSENT or not (is_changeable or saved.kind in [k.__name__ for k in kinds]):
            raise Misfit(f"it needs {label(saved.path)}, which the set-up has not made again")
        return found

    def _unpacked(self, live: Any, packed: Packed, path: str) -> list[list[Any]]:
        """A mapping's keys if it is one, and then the items, all of them built."""
        if self._is_by_place and not isinstance(live, deque | set | np.ndarray | None):
            *keys, values = self._record_unpacker.records(packed)
            if not keys:
                return [self._items(live, values, path)]
            return self.entries(live, dict(zip(keys[0], values, strict=True)), path)
        places = targets.Places(live)

        def finish(saved: Any, keys: list[str] | None) -> Any:
            if type(saved) is Composed and saved.how == "kind":  # It is for `blanks`.
                return saved
            return self.build(keys and places.at(keys), saved, "/".join([path, *(keys or ())]))

        def blanks(like: Instance, count: int) -> list[Any]:
            first = self._blank(places.at(["0"]), like, f"An item of {path}")
            return rebuilding.blanks_like(first, count)

        return self._unpacker.columns(packed, finish, blanks)

    def entries(self, live: Any, saved: dict[Any, Any], path: str) -> list[list[Any]]:
        """A mapping's keys, and its values. One that is a missing service stays as it is."""
        if (packed := packed_in(saved)) is not None:
            return self._unpacked(live, packed, path)
        likes = live if isinstance(live, dict) else targets.counterparts(live)
        keys = self._items(None, list(saved), path)
        # A hook's key is a running number, so a function may lie under another key here.
        spare = (each for key, each in likes.items() if callable(each) and key not in keys)
        found: list[list[Any]] = [[], []]
        for index, (key, (stored_key, item)) in enumerate(zip(keys, saved.items(), strict=True)):
            like = dict.get(likes, key, ABSENT)
            if like is ABSENT and type(key) is int and not _is_data(item):
                like = next((e for e in spare if self._baseline.number_of(e) is None), ABSENT)
            try:
                value = self.build(_or_none(like), item, f"{path}/{key_name(stored_key, index)}")
            except NoService:
                value = like
            if value is not ABSENT:
                found[0].append(key)
                found[1].append(value)
        return found

    def _items(self, live: Any, saved: Any, path: str) -> list[Any]:
        if (packed := packed_in(saved)) is not None:
            return self._unpacked(live, packed, path)[0]
        likes = live if isinstance(live, list | tuple | deque) else ()
        pairs = zip(saved, itertools.chain(likes, itertools.repeat(None)), strict=False)
        try:
            return [
                item if type(item) in SCALARS else self.build(like, item, f"{path}/{index}")
                for index, (item, like) in enumerate(pairs)
            ]
        except NoService as missing:
            raise missing if not any(map(_is_data, saved)) else Misfit(str(missing)) from None

    def _fill(self, result: Any, methods: Any, live: Any, saved: Any, path: str) -> None:
        """Replace the items of `result`, through the methods of the class `methods`."""
        if isinstance(saved, dict):
            keys, values = self.entries(live, saved, path)
            methods.clear(result)
            for key, value in zip(keys, values, strict=True):
                methods.__setitem__(result, key, value)
        elif isinstance(saved, Members):
            sets.fill(result, self._items(None, saved.order, path), saved.slots)
        else:
            items = self._items(live, saved, path)
            methods.clear(result)
            (methods.update if isinstance(saved, set) else methods.extend)(result, items)

    def _leaf(self, target: Any, live: Any, saved: Leaf, path: str) -> torch.Tensor:
        """Something else may hold its gradient too."""
        is_own = isinstance(saved.grad, torch.Tensor | sharded.Shards | None)
        is_own = is_own and id(saved.grad) not in self._results
        own = saved if is_own else dataclasses.replace(saved, grad=None)
        if target is None:
            data = sharded.fit(saved.data, live)
            target = torch.nn.Parameter(data, False) if saved.is_parameter else data.detach()
            target.requires_grad = saved.requires_grad
            leaves.set_grad(target, own.grad)
        else:
            leaves.set_leaf(target, own)
        if not is_own:
            target.grad = self.build(None, saved.grad, path)
        elif saved.grad is not None:
            self._became(saved.grad, target.grad)
        return target

    def _array(self, target: Any, saved: np.ndarray[Any, Any], path: str) -> Any:
        result = self._became(saved, saved if target is None else target, target is None)
        if saved.dtype.hasobject:
            items = self._items(None, saved.ravel(), path)
            result[...] = np.fromiter(items, object, len(items)).reshape(saved.shape)
        elif target is not None:
            target[...] = saved
        return result

    # Objects.

    def _instance(self, target: Any, live: Any, saved: Instance, path: str) -> Any:
        if target is None and generators.ORIGIN in saved.fields:
            self._require_last(types.GeneratorType)
            origin = self.build(None, saved.fields[generators.ORIGIN], path)
            if id(saved) in self._results:  # Its function leads to it.
                return self._results[id(saved)][1]
            result = generators.made(origin, saved.data[0], len(saved.content), saved.fields)
            live = None
        else:
            result = self._blank(live, saved, path) if target is None else target
        self._became(saved, result, target is None)
        kind = type(result) if saved.kind is None else self._class(result, saved, path)
        if kind is not type(result):
            instances.set_attribute(result, "__class__", kind)
        if targets.is_mapping(result) and saved.tag == "dataclass" and not saved.content:
            self._fill(result, type(result), live, saved.fields, path)
            return result
        fields = {k: v for k, v in saved.fields.items() if k not in _NO_ATTRIBUTES}
        first = self._baseline.number_of(result)
        if isinstance(target, DataLoader):
            fields = {k: v for k, v in fields.items() if k not in services.LOADER_OPTIONS}
        # An attribute that the code has gained since the checkpoint stays.
        gained = set() if first is None else self._baseline.attribute_names(first)
        gained.add("default_factory")  # Formats 1 and 2 have it only among the items.
        gone = parts.own_attributes(result).keys() - saved.fields.keys() - gained
        was_by_place = self._is_by_place
        self._is_by_place |= first is not None and isinstance(target, _WHOLE)
        try:
            self.put_data(result, saved.data, path)
            self.put_attributes(result, live, fields, path, is_new=target is None)
            self.put_items(result, live, saved.content, path)
        finally:
            self._is_by_place = was_by_place
        for name in gone.union(saved.deleted) if target is not None else ():
            self._write(result, name, ABSENT)
        return result

    def _compiled_module(self, target: Any, saved: Instance, path: str) -> Any:
        """It goes on calling the module that it was given, so it is of no use around another."""
        like = None if target is None else vars(target)["_modules"]["_orig_mod"]
        inner = self.build(
            like, saved.fields["_modules"]["_orig_mod"], f"{path}/_modules/_orig_mod"
        )
        if inner is not like:
            target = compiling.made(inner, self.build(None, saved.fields[compiling.OPTIONS], path))
            self.made.append(self._taken.setdefault(id(target), target))
        return self._instance(target, target, saved, path)

    def _compiled_function(self, live: Any, source: Any, options: Any, path: str) -> Any:
        """One that the code has compiled again stays, with today's options."""
        is_again = compiling.options_of(live) and self._baseline.number_of(live) is None
        like = compiling.source_of(live)
        try:
            source = self.build(like, source, path)
            if not (is_again and source == like):
                return compiling.made(source, self.build(None, options, path))
        except Misfit as misfit:
            if not is_again:  # Code that finds None may compile it, as it would make a service.
                raise (NoService if live is None else Misfit)(str(misfit)) from None
        return live

    def _derived(self, live: Any, saved: Derived, path: str) -> Any:
        value = self.build(live, saved.data, path)
        made = rebuilding.derived(value, self._class(live, saved, path), path)
        self._became(saved, made, made is not value)
        facet, likes = parts.shape_of(type(made)).attributes, instances.own_dict(live)
        for name, item in saved.attributes.items():
            item = self.build(likes.get(name), item, f"{path}/{name}")
            ((facet and facet.write) or instances.set_attribute)(made, name, item)
        return made

    def put_attributes(
        self, result: Any, live: Any, fields: Mapping[str, Any], path: str, is_new: bool = False
    ) -> None:
        likes = parts.attributes(live)
        self._filled_kinds.add(type(result))
        if is_new:  # The optimizer that it replaces keeps its state to itself.
            likes = {k: v for k, v in likes.items() if id(v) not in self._program.keeps}
        for name, item in fields.items():
            try:
                value = self.build(likes.get(name), item, f"{path}/{name}")
                if is_new or value is not likes.get(name, ABSENT):
                    self._write(result, name, value)
            except Misfit as misfit:
                spare = services.SPARES.get(item.description) if type(item) is Supplied else None
                if is_new and spare:
                    self._write(result, name, self._became(item, spare(item.name)))
                elif is_new:
                    raise Misfit(str(misfit)) from None
                elif not (self.on_misfit or isinstance(misfit, NoService)):
                    raise
                if self.on_misfit:
                    self.on_misfit(f"{path}/{name}", misfit)

    def _write(self, result: Any, name: str, value: Any) -> None:
        is_unbound = value is ABSENT and isinstance(result, types.GeneratorType)
        if (facet := parts.shape_of(type(result)).attributes) and facet.write and not is_unbound:
            facet.write(result, name, value)

    def put_items(self, result: Any, live: Any, saved: Any, path: str) -> None:
        facet = parts.shape_of(type(result)).items
        if saved is None or not (facet and facet.write):
            return
        if base := parts.content_type(type(result)):
            self._fill(result, base, live, saved, path)
        else:
            facet.write(result, self._items(parts.items(result), saved, path))

    def put_data(self, result: Any, saved: list[Any], path: str) -> None:
        if not saved:
            return
        self._require_last(type(result))
        facet, is_moving = parts.shape_of(type(result)).data, isinstance(result, parts.MOVING)
        if not (facet and facet.read and facet.write):
            raise Misfit(f"it is a {type(result).__name__}, whose content cannot be set")
        if isinstance(result, torch.Tensor) and isinstance(saved[0], Composed):
            place(result, self.build(None, saved[0], path))
            return
        if isinstance(saved[0], Leaf):
            self._leaf(result, None, saved[0], path)
            return
        if isinstance(data := saved[0], np.ndarray):
            facet.write(result, data)
            return
        # Only one that is complete is read: a blank one may crash on that.
        if is_moving:
            data = self.build(
                facet.read(result) if instances.own_dict(result) else None, data, path
            )
        else:
            is_foreign = parts.shape_of(type(result)).role is Treatment.FOREIGN
            has_like = is_foreign and self._baseline.number_of(result) is not None
            data = self.revived(facet.read(result) if has_like else None, data, path)
        if is_moving and digests.of_pickle(_place(facet, result)) != digests.of_pickle(_last(data)):
            self.has_run_code = True
        facet.write(result, data)

    def _blank(self, live: Any, saved: Instance, path: str) -> Any:
        self._require_last(kind := self._class(live, saved, path))
        return rebuilding.blank(kind, saved, path)

    def _require_last(self, kind: type) -> None:
        """Also before one is made: dropping it unfinished would run its clean-up."""
        if issubclass(kind, parts.MOVING) and not self.may_run_code:
            raise Misfit("it is an iterator, which is moved only as the replay ends")

    def _class(self, live: Any, saved: Instance | Derived, path: str) -> Any:
        name, kind = saved.class_name, saved.kind
        # The baseline lacks a path before the first loop, and may after an edit.
        kind = self.find(kind.path) if type(kind) is Supplied and kind.path else kind
        kind = self.build(live, kind, path) if type(kind) is Composed else kind
        for each in (kind, type(live)):
            if issubclass(type(each), type) and names.class_name(each) == name:
                return each
        if (kind := self._class_called(name)) is None:
            raise Misfit(f"{path} is a {name}, {_NO_CLASS}")
        return kind

    def _class_called(self, name: str) -> Any:
        if name not in self._classes:
            self._classes[name] = names.find_class(name)
        return self._classes[name]

    def _new_class(self, live: Any, saved: Composed, path: str) -> Any:
        """Its bases may hold it too, so it is made with them before any is filled."""
        due: list[tuple[Composed, Any, Any]] = []
        spared = self._spares_the_live
        try:
            kind = self._empty_class(live, saved, path, due)
            for record, made, like in due:
                self._spares_the_live = is_new = made is not like
                self.put_attributes(made, like, record.pieces[2], path, is_new)
        except Misfit:
            for record, *_ in due:
                del self._results[id(record)]
            raise
        finally:
            self._spares_the_live = spared
        return kind

    def _empty_class(self, live: Any, saved: Any, path: str, due: list[Any]) -> Any:
        """The one that code which ran again has made in its place, or else another."""
        if type(saved) is not Composed or id(saved) in self._results:
            return self.build(live, saved, path)
        name, (above, special), fields = saved.pieces
        kind = live if issubclass(type(live), type) else type(live)
        is_here = bool(above) and names.class_name(kind) == name
        if (like := kind if is_here else self._class_called(name)) is None and not above:
            raise Misfit(f"{path} is {name}, {_NO_CLASS}")
        likes = (type(like), *like.__bases__) if like else ()
        pairs = zip(above, itertools.chain(likes, itertools.repeat(None)), strict=False)
        is_free = self._is_free(like) and (not above or (is_here and self._is_free(live)))
        kinds = [self._empty_class(e if is_free else None, base, path, due) for base, e in pairs]
        if not (is_free or above):  # An edit has moved it into the set-up.
            return self._became(saved, like)
        is_free = is_free and (not above or classes.is_built_on(like, kinds))
        kind = like if is_free else classes.made(name, like, kinds, special)
        self.has_run_code |= not is_free  # Such as an `__init_subclass__`.
        if is_free and not authors.is_users(kind):  # What an edit has added to the user's stays.
            for gone in classes.attributes(kind).keys() - fields.keys():
                self._write(kind, gone, ABSENT)
        due.append((saved, kind, like))
        self._taken[id(kind)] = kind
        return self._became(saved, kind, not is_free)

    def _is_free(self, live: Any) -> bool:
        """Whether code that ran again has made it, and nothing else has been written into it."""
        is_taken = self._spares_the_live or id(live) in self._taken
        return not is_taken and self._baseline.number_of(live) is None

    # What is not stored with the object that holds it.

    def _referred(self, live: Any, saved: Reference, path: str) -> Any:
        if (found := self._program.find(saved.name)) is None:
            if live is None:
                # In unnamed state, the code names it again when it comes to that.
                raise (NoService if self.on_misfit else Misfit)(
                    f"{path} refers to {saved.name}. Pass that to run.restore too."
                )
            return live
        if not saved.is_detached:
            return found
        is_view = isinstance(live, torch.Tensor) and address_of(live) == address_of(found)
        return live if is_view and live is not found else found.detach()

    def _weight(self, live: Any, saved: Weight) -> torch.Tensor:
        """Its module's load gives it its values."""
        is_alike = isinstance(live, torch.Tensor) and id(live) not in self._taken
        is_alike = is_alike and isinstance(live, torch.nn.Parameter) == saved.is_parameter
        is_free = is_alike and self._is_free(live)
        is_free = is_free and (saved.is_parameter or self._memory.claim(live))
        if is_alike and (sharded.is_sharded(live) or (is_free and live.is_leaf)):
            self._taken[id(live)] = live
            leaves.follow(live, torch.Size(saved.shape), saved.dtype, saved.layout)
            return live
        blank = layouts.empty(saved.place, saved.shape, saved.dtype, saved.layout).zero_()
        return torch.nn.Parameter(blank, blank.is_floating_point()) if saved.is_parameter else blank

    def _supplied(self, live: Any, saved: Supplied, path: str) -> Any:
        name = saved.description.removeprefix("code ")
        is_nameless = name != saved.description and not names.is_named_code(live)
        if self.on_misfit and is_nameless and not saved.path and saved.content is None:
            # Training made it, so the set-up's is another, although its class is the same.
            live = live if self._baseline.number_of(live) is None else ABSENT
        for found in (self.find(saved.path) if saved.path else ABSENT, live):
            is_same = found is not ABSENT and names.description(found).removeprefix("code ") == name
            if is_same and (
                saved.content in (None, -1) or digests.of_pickle(found) == saved.content
            ):
                if saved.content == -1:
                    self._program.on_unreadable(path, name)
                return found
        if name != saved.description and (
            found := rebuilding.code(name, saved.content, self._filled_kinds)
        ):
            return found
        if saved.content == -1:
            self._program.on_unreadable(path, name)
        is_data = saved.content not in (None, -1) or name != saved.description
        kind = names.find_class(name) if saved.path and not is_data else None
        is_data |= kind is not None and parts.shape_of(kind).role is not Treatment.SERVICE
        raise (Misfit if is_data else NoService)(
            f"{path} is {name}, which no checkpoint can hold, and the program has not made the "
            "same again by the time that training resumes. Make it before the loop, or give the "
            "object that holds it state_dict() and load_state_dict()."
        )

    def _composed(self, live: Any, saved: Composed, path: str) -> Any:
        how, pieces = saved.how, saved.pieces
        if how == "closure":
            return self._closure(live, path, *pieces)
        if how == "masked":
            return masking.of(self._baseline).unmasked(pieces[0], path)
        if how == "class":
            return self._new_class(live, saved, path)
        if how == "compiled":
            return self._compiled_function(live, pieces[0], pieces[1], path)
        if how == "import":
            return self._program.imported(*pieces)
        if how == "rest":
            self._targets[id(pieces[1])] = self.build(None, pieces[0], path)
            return self.build(None, pieces[1], path)
        if how == "input":
            file = files.again(live, self._is_free(live), *pieces[:2])
            self._taken[id(file)] = file
            self.put_data(file, pieces[2:], path)
            return file
        if how == "defaultdict":
            if id(live) in self._program.keeps:
                return live
            is_alike = type(live) is defaultdict
            factory = self.build(live.default_factory if is_alike else None, pieces[0], path)
            result = self._target(live, {}, path) if is_alike else None
            result = self._became(saved, defaultdict() if result is None else result)
            result.default_factory = factory
            self._fill(result, defaultdict, live, pieces[1], path)
            return result
        has_pieces = parts.shape_of(type(live)).role in (Treatment.VALUE, Treatment.ITERATOR)
        likes = parts.items(live) if has_pieces else None
        if how == "builtin" and issubclass(type(live), (types.MethodType, *parts.BUILTIN_METHODS)):
            likes = [live.__self__]
        is_code = how == "recipe" and parts.shape_of(type(live)).role is Treatment.CODE
        built = self._items(recipes.of(live) if is_code else likes, pieces, path)
        match how:
            case "iterator":
                wanted = iterators.made(*built)
                is_free = (
                    id(live) not in self._taken and self._taken.setdefault(id(live), live) is live
                )
                return live if is_free and iterators.move_to(live, wanted) else wanted
            case "lazy":
                is_there = self._is_free(live) and torch.nn.parameter.is_lazy(live)
                return (
                    self._taken.setdefault(id(live), live) if is_there else rebuilding.lazy(*built)
                )
            case "graph":
                return self._cut_off(built[0], path)
        return _COMPOSERS[how](*built)

    def _closure(
        self,
        live: Any,
        path: str,
        description: str,
        signature: int,
        fields: Any,
        own_globals: Any = None,
    ) -> Any:
        others = (each for _, each in self._baseline.of_kind(types.FunctionType))
        code, space = rebuilding.closure_code(
            description, signature, live, others, self._filled_kinds
        )
        is_same = getattr(live, "__code__", None) is code
        likes = parts.attributes(live) if is_same else {}
        for name in set(code.co_freevars) - fields.keys():  # It is a service's decorator.
            if not is_same:
                raise Misfit(f"it is a function whose variable {name} was not stored")
            return live
        values = {k: self.build(likes.get(k), v, f"{path}/{k}") for k, v in fields.items()}
        cells = tuple(values.pop(name) for name in code.co_freevars)
        # One of the same code has defaults and attributes of its own, as in `lambda x, k=k: ...`.
        is_reused = is_same and self._is_free(live)
        if own_globals:
            space = space if is_reused else dict(space)
            space.update(zip(*self.entries(space, own_globals, path), strict=True))
        if not is_reused or [*map(id, cells)] != [*map(id, live.__closure__ or ())]:
            earlier, live = live, types.FunctionType(code, space, closure=cells)
            for name in functools.WRAPPER_ASSIGNMENTS if is_same else ():
                setattr(live, name, getattr(earlier, name))
        self._taken[id(live)] = live
        for name, value in values.items():
            setattr(live, name, value)
        return live

    def _cut_off(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        """It was part of an autograd graph. That matters only if a backward pass comes to it."""
        on_backward = self._program.on_backward
        with torch.enable_grad():
            (start := tensor.detach().requires_grad_()).register_hook(lambda _: on_backward(path))
            result = start.clone()
        result.data = tensor  # It may be a view of a weight.
        return result


_COMPOSERS: dict[str, Callable[..., Any]] = {
    "method": types.MethodType,
    "builtin": rebuilding.method_of,
    "recipe": recipes.made,
    "weakref": lambda target, *callback: (
        weakref.ref(set()) if target is None else weakref.ref(target, *callback)
    ),
    "partial": lambda function, arguments, options: functools.partial(
        function, *arguments, **options
    ),
    "detached": torch.Tensor.detach,
    "placed": place,
    "global": lambda family: {rng.family_of(e): e for e in rng.global_generators()}[family],
    "meta": rebuilding.on_meta,
    "patched": patching.with_wrappers,
    "gradient": lambda weight, gradient: setattr(weight, "grad", gradient),
    "tensor": torch.from_numpy,  # This and the next are in stored runs, as a window's base.
    "array": lambda tensor: tensor.detach().numpy(),
    "id": id,
    "process": os.getpid,
    "item": item_of,
    "only": lambda value: objects_of([value]),
}


def _or_none(value: Any) -> Any:
    return None if value is ABSENT else value


def _base_of(view: Any) -> Any:
    return (
        view._base
        if isinstance(view, torch.Tensor)
        else view.base
        if type(view) is np.ndarray
        else None
    )


def _is_data(saved: Any) -> bool:
    is_function = isinstance(saved, Composed) and saved.how in ("closure", "method", "partial")
    return not (is_function or isinstance(saved, Supplied | Instance))


def _last(data: Any) -> Any:
    return data[-1] if isinstance(data, tuple) else data


def _place(facet: Any, iterator: Any) -> Any:
    is_blank = not isinstance(iterator, types.GeneratorType) and not vars(iterator)
    return None if is_blank else _last(facet.read(iterator))


def _empty_like(saved: Any, live: Any) -> Any:
    if isinstance(saved, defaultdict):
        return defaultdict(saved.default_factory or getattr(live, "default_factory", None))
    if isinstance(saved, deque):
        return deque(maxlen=saved.maxlen)
    return set() if isinstance(saved, set) else type(saved)()
