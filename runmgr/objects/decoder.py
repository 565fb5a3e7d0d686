"""Tagged JSON and named tensors, back to Python values. Nothing is unpickled or imported."""

import array
import base64
import dataclasses
import datetime
import decimal
import enum
import io
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from runmgr.errors import CheckpointError
from runmgr.objects import instances, names, parts, sets
from runmgr.objects.records import (
    FACTORIES,
    TAGS,
    Instance,
    Members,
    Packed,
    Placeholder,
    Reference,
    packed_in,
)
from runmgr.tensors import layouts, sharded
from runmgr.tensors.tensorfile import as_bytes

SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
NUMPY_KINDS = "biufcSUMm"
_RECORD_TYPES = {tag: kind for kind, tag in TAGS.items()}
_FACTORIES = {kind.__name__: kind for kind in FACTORIES}
_TORCH_DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "hex": lambda text: int(text, 16),
    "path": Path,
    "dtype": _TORCH_DTYPES.__getitem__,
    "device": torch.device,
    "decimal": decimal.Decimal,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
}
# A subclass of one of these is stored as its text, if its constructor makes the same of that.
WRITTEN = PurePath, datetime.date, datetime.timedelta, decimal.Decimal
_FROM_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
_FROM_ITEMS: dict[str, Any] = {
    "complex": complex,
    "range": range,
    "slice": slice,
    "timedelta": datetime.timedelta,
    "typed_array": array.array,
}


class Decoder:
    """The values of one file."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        chunks: Callable[[str], Iterable[sharded.Chunk]] = lambda name: (),
        place: Callable[[torch.Tensor, str], torch.Tensor] | None = None,
        shared: dict[int, Any] | None = None,
    ) -> None:
        """`place` is given each tensor and the device that it was saved from.

        `shared` collects the things that occur more than once in the file. Pass it when decoding a
        tracked object. Dataclasses and sets then come back as records, to be loaded in place.
        """
        self._tensors = tensors
        self._chunks = chunks
        self._place = place
        self._tied: dict[str, Any] = {}
        self._gives_records = shared is not None
        self._shared = {} if shared is None else shared
        self._classes: dict[tuple[str, type], Any] = {}

    def decode(self, tree: Any) -> Any:
        try:
            return self._decode(tree)
        except torch.OutOfMemoryError:
            raise
        except (
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            ArithmeticError,
            RuntimeError,
        ) as e:
            raise CheckpointError(f"The stored state cannot be understood ({e!r}).") from None

    def _decode(self, node: Any) -> Any:
        if type(node) is list:
            if node and type(node[0]) is dict and node[0].get("$") == "id":
                return self._shared_list(node)
            return [self._decode(item) for item in node]
        if type(node) is not dict:  # Python interns such literals, so `mode is "train"` works.
            return sys.intern(node) if type(node) is str and node.isidentifier() else node
        if "$" not in node:
            return {key: self._decode(item) for key, item in node.items()}
        tag = node["$"]
        if "id" not in node:
            return self._tagged(tag, node)
        if tag != "same" and node["id"] not in self._shared:
            self._share(node, self._tagged(tag, node))
        elif tag in ("tensor", "shards"):
            self._tied[node["name"]] = self._shared[node["id"]]
        return self._shared[node["id"]]

    def _share(self, node: dict[str, Any], value: Any) -> Any:
        """Register a container before decoding its items, which may refer back to it."""
        if "id" in node:
            self._shared[node["id"]] = value
        return value

    def _shared_list(self, node: list[Any]) -> Any:
        if (number := node[0]["id"]) not in self._shared:
            self._share(node[0], []).extend(map(self._decode, node[1:]))
        return self._shared[number]

    def _tagged(self, tag: str, node: dict[str, Any]) -> Any:
        if tag in ("tensor", "shards"):
            if (name := node["name"]) not in self._tied:
                self._tied[name] = self._tensor(node) if tag == "tensor" else self._shards(node)
            return self._tied[name]
        if kind := _RECORD_TYPES.get(tag):
            fields = (field.name for field in dataclasses.fields(kind) if field.name in node)
            record = self._share(node, object.__new__(kind))
            record.__init__(**{name: self._decode(node[name]) for name in fields})
            return record
        if tag == "packed":
            return self._packed(node)
        if "keys" in node:
            is_default = tag == "defaultdict"
            mapping = (
                defaultdict(_FACTORIES.get(node["factory"])) if is_default else MAPPINGS[tag]()
            )
            self._share(node, mapping)
            keys, values = self._decode(node["keys"]), self._decode(node["values"])
            for key, value in zip(keys, values, strict=True):
                mapping[key] = value
            return mapping
        if tag == "deque":
            queue = self._share(node, deque(maxlen=node["maxlen"]))
            queue.extend(self._decode(node["items"]))
            return queue
        if "items" in node:
            return self._collection(tag, self._decode(node["items"]), node)
        if tag in ("object", "dataclass"):
            return self._instance(tag, node)
        return self._rare(tag, node)

    def _tensor(self, node: dict[str, Any]) -> torch.Tensor:
        tensor = self._tensors[node["name"]]
        if "dtype" in node:
            tensor = tensor.view(_TORCH_DTYPES[node["dtype"]]).view(node["shape"])
        if order := node.get("order"):  # Formats 1 and 2 have it in place of the strides.
            inverse = sorted(range(len(order)), key=order.__getitem__)
            tensor = tensor.permute(order).contiguous().permute(inverse)
        tensor = self._place(tensor, node.get("device", "cpu")) if self._place else tensor
        return layouts.laid_out(tensor, node.get("strides"))

    def _shards(self, node: dict[str, Any]) -> sharded.Shards:
        name, dtype = node["name"], _TORCH_DTYPES[node["dtype"]]
        return sharded.Shards(name, node["shape"], dtype, lambda: self._chunks(name))

    def _packed(self, node: dict[str, Any]) -> Packed:
        """Its columns are unpacked only by whoever needs the items."""
        packed = Packed(self._decode(node["loose"]))
        packed.length, packed.columns = int(node["length"]), list(node["columns"])
        packed.places, packed.links = list(node["places"]), list(node["links"])
        packed.blocks = [
            (self._tensors[each["name"]], numpy_dtype(each)) for each in node["blocks"]
        ]
        packed.classes = [self._tuple_class(each) for each in node["classes"]]
        packed.shared, packed.place = self._shared, self._place
        return packed

    def _class(self, node: dict[str, Any], base: type) -> Any:
        if (key := (node["class"], base)) not in self._classes:
            self._classes[key] = names.find_class(*key)
        return self._classes[key]

    def _collection(self, tag: str, items: list[Any], node: dict[str, Any]) -> Any:
        if tag in _FROM_ITEMS:
            return _FROM_ITEMS[tag](*items)
        match tag:
            case "sparse":
                options = {"is_coalesced": node["coalesced"], "check_invariants": True}
                indices, values = items
                return torch.sparse_coo_tensor(
                    indices, values, node["shape"], device=values.device, **options
                )
            case "compressed":
                options = {"layout": vars(torch)[node["layout"]], "check_invariants": True}
                outer, inner, values = items
                return torch.sparse_compressed_tensor(
                    outer, inner, values, node["shape"], device=values.device, **options
                )
            case "struct":
                kind = self._class(node, tuple)
                return kind(*items) if kind and is_struct(kind) else tuple(items[0])
            case "namedtuple":
                return tuple.__new__(self._tuple_class(node), items)
            case "objects" if packed_in(items) is not None:
                (objects := np.empty(node["shape"], object)).flat[:1] = np.fromiter(
                    items, object, 1
                )
                return objects
            case "objects":
                return np.fromiter(items, object, len(items)).reshape(node["shape"])
            case "set" if (is_packed := packed_in(items) is not None) or (
                self._gives_records and "size" in node
            ):
                members = Members(() if is_packed else items)
                members.order, members.slots = items, sets.slots_in(node)
                return members
            case "set" | "frozenset":
                return sets.made(SEQUENCES[tag], items, sets.slots_in(node))
        return SEQUENCES[tag](items)

    def _tuple_class(self, node: dict[str, Any]) -> Any:
        if (key := (node["class"] + str(node.get("names")), tuple)) not in self._classes:
            kind, fields = self._class(node, tuple), node.get("names")
            if fields is not None and list(getattr(kind, "_fields", ())) != fields:
                module, _, qualified = node["class"].partition(":")
                make: Any = namedtuple
                kind = make("Fields", fields, rename=True, module=module)
                kind.__qualname__ = qualified
            self._classes[key] = kind if hasattr(kind, "_fields") else tuple
        return self._classes[key]

    def _instance(self, tag: str, node: dict[str, Any]) -> Any:
        if tag == "dataclass" and not self._gives_records:
            return as_dataclass(node["class"], self._decode(node["fields"]))
        instance = self._share(node, Instance(str(node["class"]), tag))
        instance.kind = self._decode(node.get("kind"))
        instance.fields = dict(self._decode(node["fields"]))
        instance.content = self._decode(node.get("content"))
        instance.data = self._decode(node.get("data", []))
        instance.deleted = list(node.get("deleted", ()))
        instance.is_own_dict = bool(node.get("is_own_dict"))
        return instance

    def _subclass(self, node: dict[str, Any]) -> Any:
        kind, inner = self._class(node, torch.Tensor), self._decode(node["inner"])
        if kind is None:
            raise CheckpointError(
                f"The checkpoint holds a tensor of the class {node['class']}, which this program "
                "has not defined. Import its module first."
            )
        if "context" in node:
            shape, stride = torch.Size(node["shape"]), tuple(node["stride"])
            return kind.__tensor_unflatten__(inner, self._decode(node["context"]), shape, stride)
        tensor = inner.as_subclass(kind)
        vars(tensor).update(self._decode(node["fields"]))
        return tensor

    def _extended(self, node: dict[str, Any]) -> Any:
        base = type(value := self._decode(node["value"]))
        if (kind := self._class(node, base)) and parts.extended_base(kind) is base:
            fields = self._decode(node["fields"]).items()
            instances.set_attributes_of_each([value := base.__new__(kind, value)], [fields])
        return value

    def _rare(self, tag: str, node: dict[str, Any]) -> Any:
        if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](node["text"])
        if tag in _FROM_BYTES:
            return _FROM_BYTES[tag](base64.b64decode(node["base64"]))
        match tag:
            case "numpy":
                return np.frombuffer(base64.b64decode(node["base64"]), numpy_dtype(node))[0]
            case "array":
                data = bytearray(as_bytes(self._tensors[node["name"]]))
                values = np.ndarray(node["shape"], numpy_dtype(node), data)
                return layouts.laid_out(values, node.get("strides"))
            case "numpy_dtype":
                return numpy_dtype(node)
            case "stream":
                stream = io.BytesIO(as_bytes(self._tensors[node["name"]]))
                stream.seek(node["position"])
                return stream
            case "enum" if "name" in node:
                return (
                    kind[node["name"]] if (kind := self._class(node, enum.Enum)) else node["name"]
                )
            case "enum":
                kind, value = self._class(node, enum.Enum), self._decode(node["value"])
                return kind(value) if kind else value
            case "extended":
                return self._extended(node)
            case "text":
                kind = next(filter(None, (self._class(node, base) for base in WRITTEN)), str)
                return kind(node["text"])
            case "subclass":
                return self._subclass(node)
            case "tracked" if "name" in node:
                return Reference(node["name"], is_part=True)
        return Placeholder(tag)


def is_struct(kind: type) -> bool:
    """Whether it is a tuple with named fields that is written in C, as `torch.topk` returns."""
    return "n_sequence_fields" in vars(kind) and "__new__" in vars(kind)


def as_dataclass(class_name: str, fields: dict[str, Any]) -> Any:
    """An instance if the class is at the top of an imported module; otherwise just the fields."""
    kind: Any = names.by_name(class_name)
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return fields
    instance = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def numpy_dtype(node: dict[str, Any]) -> np.dtype[Any]:
    text = node["dtype"]
    if type(text) is list:
        kinds = [
            (numpy_dtype(kind if type(kind) is dict else {"dtype": kind}), tuple(shape))
            for _, kind, shape in text
        ]
        fields: Any = {"names": [name for name, *_ in text], "formats": kinds}
        return np.dtype(fields | node.get("places", {}), align=bool(node.get("is_aligned")))
    if text[0] not in "<>|" or text[1] not in NUMPY_KINDS or "," in text:
        raise ValueError(text)
    return np.dtype(text)
