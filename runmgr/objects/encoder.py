"""Python values to tagged JSON plus named tensors. Nothing is pickled.

JSON's own types stand for themselves. Anything else is an object whose "$" names its kind.
"""

import array
import base64
import dataclasses
import datetime
import decimal
import enum
import io
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from runmgr.errors import CheckpointError
from runmgr.objects import names, parts, sets
from runmgr.objects.decoder import (
    MAPPINGS,
    NUMPY_KINDS,
    SEQUENCES,
    WRITTEN,
    Decoder,
    is_struct,
    numpy_dtype,
)
from runmgr.objects.graph import Graph, Scope
from runmgr.objects.masking import Masks
from runmgr.objects.packing import LARGE
from runmgr.objects.records import RECORDS, Later, Members, Placeholder, key_name
from runmgr.objects.sharing import Shared
from runmgr.tensors import layouts, sharded
from runmgr.tensors.blocks import Joined
from runmgr.tensors.tensorfile import DTYPE_NAMES, Document, as_bytes

_TAGS = {kind: tag for tag, kind in (SEQUENCES | MAPPINGS).items()} | {Members: "set"}
_TEXT = {str}
_AS_TEXT = (
    ("path", PurePath),
    ("dtype", torch.dtype),
    ("device", torch.device),
    ("decimal", decimal.Decimal),
    ("datetime", datetime.datetime),
    ("date", datetime.date),
)

_INDICES = {
    **dict.fromkeys([torch.sparse_csr, torch.sparse_bsr], ("crow_indices", "col_indices")),
    **dict.fromkeys([torch.sparse_csc, torch.sparse_bsc], ("ccol_indices", "row_indices")),
}
_STOCK = {*WRITTEN, type(Path()), datetime.datetime, bytes, complex}

# Context for encoding a tracked object: a Scope, or just the tracked objects' names by id.
Around = Scope | Mapping[int, Any] | None


class Encoder:
    """The tensors of one file."""

    def __init__(self, is_for_comparing: bool = False) -> None:
        """`is_for_comparing`: leave out what may differ between equal states."""
        self.tensors: dict[str, torch.Tensor] = {}
        self.offsets: dict[str, list[int]] = {}
        self.is_for_comparing = is_for_comparing
        self._names = {"__metadata__"}
        self._tied: dict[Any, tuple[Any, torch.Tensor]] = {}
        self.shared = Shared()
        self._takes_objects = False
        self.graph = Graph(self, None, Scope(), self.shared)  # Of the latest call of `encode`.

    def document(self, tree: Any) -> Document:
        if tree is not None:
            self.shared.link_packs()
            for each in self.shared.packs:
                each.node["blocks"] = [self._block(data, each.path) for data in each.pack.blocks]
        self.shared = Shared()
        self.graph = None  # type: ignore[assignment]  # A cycle would keep gradients alive.
        return Document(tree, self.tensors, self.offsets)

    def _block(self, data: Any, path: str) -> dict[str, str]:
        is_joined = isinstance(data, Joined)
        tensor = data if is_joined else torch.from_numpy(data.view(np.uint8))
        name = self._add(tensor, f"{path}/#{len(self.tensors)}")
        return {"name": name, "dtype": (data.numpy_dtype if is_joined else data.dtype).str}

    def encode(
        self, value: Any, path: str = "", around: Around = None, masks: Masks | None = None
    ) -> Any:
        """Tensors and errors are named after `path`. Storing plain objects needs `around`."""
        self._takes_objects = around is not None
        if not isinstance(around, Scope):
            is_given = around is not None
            around = Scope(around or {}, is_container=is_given, keeps_sharing=is_given)
        around = around._replace(masks=masks) if masks else around
        # These store no tensor again that a container or unnamed state has stored.
        known = self.shared.tensors if around.is_unnamed or around.joins_containers else []
        self._tied = {}
        for node, each in known:
            if _is_dense(each):
                self._tied[self._key(each.data_ptr(), each)] = node, each
        self.graph = Graph(self, value, around, self.shared)
        try:
            node = self.node(value, path)
        except RecursionError:
            raise _unstorable(path, "a structure that contains itself, or is too deep") from None
        self.graph.finish(self._tied.values())
        return node

    def encode_shards(self, value: Any, path: str, around: Around = None) -> None:
        """Add only this rank's shards of a value. Rank 0 stores all the rest of it."""
        other = Encoder()
        other.encode(value, path, around)
        self._names.update(other.offsets)
        self.offsets.update(other.offsets)
        self.tensors.update({name: other.tensors[name] for name in other.offsets})

    def node(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in layouts.PLAIN and not self.graph.is_active:
            return self._ordinary(value, path) or self._tensor(value, path)
        if kind is str:
            return self.graph.text(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if -LARGE < value < LARGE else self.graph.large(value, path)
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "text": repr(value)}
        if kind is tuple:
            return {"$": "tuple", "items": self._contents(value, path)}
        return self.graph.encode(value, path) if self.graph.is_active else self.by_type(value, path)

    def by_type(self, value: Any, path: str) -> Any:
        """Encode a value by its type alone, without checking whether it was met before."""
        kind = type(value)
        if kind is dict:
            return self._mapping(value, path)
        if kind is np.ndarray:
            return self._numpy(value, path)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if kind is list:
            return self._contents(value, path)
        if issubclass(kind, Mapping):
            return self._mapping(value, path)
        if kind not in _TAGS:
            return self._rare(value, path)
        if not isinstance(value, set | frozenset):
            return {"$": _TAGS[kind], "items": self._items(value, path)}
        members = getattr(value, "order", value)
        if self.is_for_comparing:  # A set's order differs from process to process.
            items = self._items(self.graph.unpacked(members), path)
            return {"$": _TAGS[kind], "items": sorted(items, key=repr)}
        items = (self._items if kind is frozenset else self._contents)(members, path)
        slots = value.slots if isinstance(value, Members) else sets.slots_of(value)
        return {"$": _TAGS[kind], "items": items, **slots}

    def _items(self, values: Iterable[Any], path: str) -> list[Any]:
        return [
            value
            if type(value) is int and 0 <= value < LARGE
            else self.node(value, f"{path}/{index}")
            for index, value in enumerate(list(values))  # A copy, as a thread may change it.
        ]

    def _contents(self, container: Any, path: str) -> list[Any]:
        """A node for each of its items, or one for all of them if they are many."""
        packed = self.graph.packed(container, path)
        return [packed] if packed else self._items(container, path)

    def fields(self, fields: dict[str, Any], path: str) -> Any:
        """The node of an object's attributes, which are never packed."""
        return self._mapping(fields, path, may_pack=False)

    def _mapping(self, value: Mapping[Any, Any], path: str, may_pack: bool = True) -> Any:
        prefix, has_text_keys = f"{path}/" if path else "", False
        value = parts.without_ours(value) if parts.has_our_hook(value) else value
        packed = may_pack and self.graph.packed(value, path)
        if not packed and type(value) in parts.CONTENT_TYPES:
            value = value.copy()  # type: ignore[union-attr]  # A thread may change it.
        if packed:
            keys, values = [{"$": Placeholder.COLUMNS.value}], [packed]
        elif has_text_keys := set(map(type, value)) <= _TEXT:
            values = [
                self.node(item, prefix + key) for key, item in self.graph.items(value, prefix)
            ]
        else:
            # Keys go first, as in decoding: a shared thing must be stored before it is referred to.
            keys = self._items(self.graph.keys(value), f"{prefix}keys")
            values = [
                self.node(item, f"{prefix}{key_name(key, index)}")
                for index, (key, item) in enumerate(value.items())
            ]
        tag = "defaultdict" if isinstance(value, defaultdict) else _TAGS.get(type(value), "dict")
        if tag == "dict" and "$" not in value and has_text_keys:
            return dict(zip(value, values, strict=True))
        node = {"$": tag, "keys": list(value) if has_text_keys else keys, "values": values}
        if isinstance(value, defaultdict):
            node["factory"] = getattr(value.default_factory, "__name__", "")
        return node

    def _rare(self, value: Any, path: str) -> Any:
        if isinstance(value, Placeholder):
            return {"$": value.value}
        if isinstance(value, Later):
            return [self.node(each, path) for each in value.values]
        if isinstance(value, RECORDS):
            return self.graph.record(value, path)
        if isinstance(value, enum.Enum):
            if not parts.is_constant(value.value):  # Such as a class, which is no copy's equal.
                return self.of_class("enum", value) | {"name": value.name}
            return self.of_class("enum", value) | {"value": self.node(value.value, path)}
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, path)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.of_class("namedtuple", value) | {"items": self._items(value, path)}
        if isinstance(value, tuple) and is_struct(type(value)):
            items = self._items(value.__reduce__()[1], path)
            return {"$": "struct", "class": names.class_name(type(value)), "items": items}
        if parts.extended_base(type(value)):
            fields = parts.trimmings(value) or {}
            if parts.are_constants(fields.values()):
                node = self.of_class("extended", value) | {"fields": self.fields(fields, path)}
                return node | {"value": self.node(parts.bare(value), path)}
            if not self._takes_objects:  # It is in our own notes.
                return self.node(parts.bare(value), path)
        if parts.is_dataclass_instance(value):
            if self._takes_objects and not self.graph.is_active and parts.is_plain(type(value)):
                return self.graph.last_resort(value, path)
            fields = self.fields(
                {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, path
            )
            return {"$": "dataclass", "class": names.class_name(type(value)), "fields": fields}
        if isinstance(value, deque):
            return {"$": "deque", "items": self._contents(value, path), "maxlen": value.maxlen}
        if isinstance(value, (*WRITTEN, bytes, complex)) and type(value) not in _STOCK:
            if _is_made_from_text(value):
                return self.of_class("text", value) | {"text": str(value)}
            if self._takes_objects and self.graph.is_in_object:
                return self.graph.last_resort(value, path)
        if isinstance(value, bytes | bytearray):
            tag = "bytes" if isinstance(value, bytes) else "bytearray"
            return {"$": tag, "base64": base64.b64encode(value).decode()}
        if isinstance(value, complex):
            return {"$": "complex", "items": self._items([value.real, value.imag], path)}
        if isinstance(value, range):
            return {"$": "range", "items": [value.start, value.stop, value.step]}
        for tag, kind in _AS_TEXT:
            if isinstance(value, kind):
                return {"$": tag, "text": str(value)}
        node = self._rarest(value, path)
        if node is None and self._takes_objects:
            node = self.graph.last_resort(value, path)
        if node is None:
            raise _unstorable(path, f"a {type(value).__name__}")
        return node

    def _rarest(self, value: Any, path: str) -> Any:
        match value:
            case io.BytesIO() if not value.closed:
                data = torch.from_numpy(np.frombuffer(value.getvalue(), np.uint8).copy())
                return {"$": "stream", "name": self._add(data, path), "position": value.tell()}
            case np.dtype() if described := _described(value):
                return {"$": "numpy_dtype"} | described
            case slice():
                tag, items = "slice", [value.start, value.stop, value.step]
            case datetime.timedelta():
                tag, items = "timedelta", [value.days, value.seconds, value.microseconds]
            case array.array():
                tag, items = "typed_array", [value.typecode, value.tobytes()]
            case _:
                return None
        return {"$": tag, "items": self._items(items, path)}

    def of_class(self, tag: str, value: Any) -> dict[str, Any]:
        node: dict[str, Any] = {"$": tag, "class": names.class_name(type(value))}
        if isinstance(value, tuple) and names.by_name(node["class"]) is not type(value):
            node["names"] = list(value._fields)  # type: ignore[attr-defined]
        return node

    def _claim(self, path: str) -> str:
        name = path if path.isascii() else path.encode(errors="replace").decode()
        while name in self._names:
            name += "'"
        self._names.add(name)
        return name

    def _add(self, tensor: torch.Tensor, path: str) -> str:
        self.tensors[name := self._claim(path)] = tensor
        return name

    def _numpy(self, value: Any, path: str) -> Any:
        described = None if isinstance(value, np.ma.MaskedArray) else _described(value.dtype)
        if value.dtype.kind == "O" and self._takes_objects:
            items = self._contents(value.ravel(), path)
            return {"$": "objects", "items": items, "shape": list(value.shape)}
        if described is None:
            raise _unstorable(path, f"a NumPy {type(value).__name__} of {value.dtype}")
        if isinstance(value, np.generic):
            data = base64.b64encode(np.asarray(value).tobytes()).decode()
            return {"$": "numpy", "dtype": np.asarray(value).dtype.str, "base64": data} | (
                described if value.dtype.names else {}
            )
        is_usable = type(value) is np.ndarray and value.flags.carray
        whole = value if is_usable else np.require(value, requirements=["C", "W"])
        flat = whole.reshape(-1).view(np.uint8)
        name = self._add(torch.from_numpy(flat), path)
        node = {"$": "array", "name": name, **described, "shape": list(value.shape)}
        return node | self._layout(value)

    def _layout(self, value: Any) -> dict[str, Any]:
        if not (layout := layouts.of(value)):
            return {}
        if not self.is_for_comparing:
            return {"strides": list(layout)}
        # Only the order of the sides: a copy has no gaps, and repeats no element.
        sides = [side for side, length in enumerate(value.shape) if length > 1 and layout[side]]
        order = sorted(sides, key=lambda side: -abs(layout[side]))
        return {} if order == sides else {"order": order}

    def _ordinary(self, tensor: torch.Tensor, path: str) -> Any:
        """A fast path of `_tensor` for dense, contiguous tensors. None for any other."""
        if not (
            ((is_cpu := tensor.is_cpu) or tensor.is_cuda)
            and layouts.is_usual(tensor)
            and tensor.dtype in DTYPE_NAMES
            and (address := tensor.data_ptr())
            and address not in self._tied
            and path not in self._names
            and path.isascii()
        ):
            return None
        self._names.add(path)
        self.tensors[path] = tensor
        node = {"$": "tensor", "name": path}
        if not (is_cpu or self.is_for_comparing):
            node["device"] = str(tensor.device)
        self._tied[address] = node, tensor
        return node

    def _tensor(self, tensor: Any, path: str) -> Any:
        if tensor.is_nested:
            raise _unstorable(path, "a nested tensor")
        if type(tensor) not in layouts.PLAIN:
            if torch.nn.parameter.is_lazy(tensor):
                return {"$": Placeholder.LAZY.value}
            if sharded.is_sharded(tensor):
                return self._once(id(tensor), self._shard, tensor, path)
            if not layouts.has_own_memory(tensor):
                return self._once(id(tensor), self._subclass, tensor, path)
        if tensor.is_sparse:
            parts = self._pieces(tensor, ("_indices", "_values"), path)
            coalesced = tensor.is_coalesced()
            return {"$": "sparse", "items": parts, "shape": [*tensor.shape], "coalesced": coalesced}
        if indices := _INDICES.get(tensor.layout):
            pieces = self._pieces(tensor, (*indices, "values"), path)
            layout = str(tensor.layout).removeprefix("torch.")
            return {"$": "compressed", "items": pieces, "shape": [*tensor.shape], "layout": layout}
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized:
            raise _unstorable(path, "a meta, quantized or MKL-DNN tensor")
        address = 0 if tensor.is_xla else tensor.data_ptr()
        return self._once(address or id(tensor), self._dense, tensor, path)

    def _pieces(self, sparse: Any, getters: Iterable[str], path: str) -> list[Any]:
        """As bare tensors, since the decoder joins them before any record is resolved."""
        found = (getattr(sparse, each)() for each in getters)
        return [self.by_type(each, f"{path}/{index}") for index, each in enumerate(found)]

    def _once(self, address: int, encode: Callable[[Any, str], Any], tensor: Any, path: str) -> Any:
        """Tied tensors share one node, and so one name."""
        if (key := self._key(address, tensor)) not in self._tied:
            # The tensor is kept so that nothing else can be given its address.
            self._tied[key] = encode(tensor, path), tensor
        return self._tied[key][0]

    def _key(self, address: int, tensor: Any) -> Any:
        """Others may begin at the same address, as a matrix and its first row do."""
        _, first = self._tied.get(address, (None, tensor))
        is_first = first is tensor or _view(first) == _view(tensor)
        return address if is_first else (address, _view(tensor))

    def _dense(self, tensor: torch.Tensor, path: str) -> Any:
        node: dict[str, Any] = {"$": "tensor"} | self._layout(tensor)
        if not (tensor.is_cpu or self.is_for_comparing):
            node["device"] = str(tensor.device)
        if tensor.dtype not in DTYPE_NAMES:
            node |= {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}
            tensor = torch.from_numpy(np.array(as_bytes(tensor)))
        node["name"] = self._add(tensor, path)
        return node

    def _subclass(self, tensor: Any, path: str) -> Any:
        node: dict[str, Any] = {"$": "subclass", "class": names.class_name(type(tensor))}
        if hasattr(tensor, "__tensor_flatten__"):
            inner_names, context = tensor.__tensor_flatten__()
            inner = {
                name: self.by_type(getattr(tensor, name), f"{path}/{name}") for name in inner_names
            }
            # A separate encoder, as the context must be readable without any live objects.
            alone = Encoder()
            node |= {"inner": inner, "context": alone.encode(context, f"{path}/context")}
            if alone.tensors:
                raise _unstorable(path, f"a {type(tensor).__name__} with tensors in its context")
            return node | {"shape": list(tensor.shape), "stride": list(tensor.stride())}
        if tensor.numel() and not tensor.data_ptr():
            raise _unstorable(path, f"a {type(tensor).__name__} without __tensor_flatten__")
        data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        data.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return node | {"inner": self._dense(data, path), "fields": self.fields(vars(tensor), path)}

    def _shard(self, tensor: Any, path: str) -> Any:
        if any(placement.is_partial() for placement in tensor.placements):
            raise _unstorable(path, "a DTensor that is not reduced yet")
        if type(inner := sharded.local(tensor)).__module__.startswith("torchao.optim"):
            raise _unstorable(path, f"a DTensor whose shards are of {type(inner).__name__}")
        name = self._claim(path)
        if chunk := sharded.own_chunk(tensor):
            self.offsets[name], self.tensors[name] = chunk
        return {
            "$": "shards",
            "name": name,
            "dtype": str(tensor.dtype),
            "shape": list(tensor.shape),
        }


def _is_made_from_text(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return isinstance(value, WRITTEN) and bool(type(value)(str(value)) == value)  # type: ignore
    return False


def _is_dense(tensor: Any) -> bool:
    return type(tensor) in layouts.PLAIN and not tensor.is_xla and tensor.numel() > 0


def _view(tensor: torch.Tensor) -> tuple[Any, ...]:
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, *flags


def _described(dtype: np.dtype[Any]) -> dict[str, Any] | None:
    """The dtype as JSON, or None if its bytes alone would not give the values back."""
    if dtype.kind in NUMPY_KINDS:
        return {"dtype": dtype.str}
    if not dtype.fields or dtype.hasobject or len(dtype.fields) != len(dtype.names or ()):
        return None
    listed, offsets = [], [field[1] for field in dtype.fields.values()]
    for name, (kind, *_) in dtype.fields.items():
        if not (inner := _described(kind.base)):
            return None
        listed.append([name, inner if kind.base.names else inner["dtype"], list(kind.shape)])
    node = {"dtype": listed, "is_aligned": dtype.isalignedstruct}
    places = {"offsets": offsets, "itemsize": dtype.itemsize}
    return node if numpy_dtype(node) == dtype else node | {"places": places}


def _unstorable(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot store {path}: it is {what}. Use tensors, arrays, numbers, text and containers "
        "of them, or give its owner state_dict() and load_state_dict()."
    )


def copied(value: Any, path: str, around: Around = None) -> Any:
    """A copy of the value, exactly as saving it and reading it back would give it."""
    encoder = Encoder()
    tree = encoder.encode(value, path, around)
    tensors = {
        name: each.tensor() if isinstance(each, Joined) else each.detach().clone()
        for name, each in encoder.document(tree).tensors.items()
    }
    return Decoder(tensors, shared=None if around is None else {}).decode(tree)
