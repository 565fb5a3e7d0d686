"""Python values to tagged JSON plus named tensors, and back. Nothing is pickled or imported.

JSON's own types stand for themselves. Anything else is an object whose "$" names its kind.
"""

import base64
import dataclasses
import enum
import json
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from runmgr.errors import CheckpointError
from runmgr.state import sharded
from runmgr.state.tensorfile import DTYPE_NAMES, as_bytes


class Placeholder(enum.Enum):
    TRACKED = "tracked"  # A container's item that is stored under a name of its own.
    LAZY = "lazy"  # A lazy module's tensor that has no shape yet.


_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_TORCH_DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_NUMPY_KINDS = "biufcSUMm"
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Document(NamedTuple):
    """What goes into one file. Its tensors are still the live ones."""

    tree: Any
    tensors: dict[str, torch.Tensor]
    offsets: dict[str, list[int]]  # Where each tensor that is a shard lies in the whole.

    def metadata(self) -> dict[str, str]:
        return {"state": json.dumps(self.tree), "offsets": json.dumps(self.offsets)}


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.offsets: dict[str, list[int]] = {}
        self._names = {"__metadata__"}
        self._tied: dict[Any, tuple[Any, torch.Tensor]] = {}
        self._apart: Mapping[int, Any] = {}

    def document(self, tree: Any) -> Document:
        return Document(tree, self.tensors, self.offsets)

    def encode(self, value: Any, path: str = "", apart: Mapping[int, Any] | None = None) -> Any:
        """`path` names tensors, and the culprit in errors. `apart`: ids of items to leave out."""
        self._tied, self._apart = {}, apart or {}
        try:
            return self._encode(value, path)
        except RecursionError:
            raise _unstorable(path, "a structure that contains itself") from None

    def encode_shards(self, value: Any, path: str, apart: Mapping[int, Any] | None = None) -> None:
        """Keep only this rank's shards of something whose rest rank 0 stores."""
        other = Encoder()
        other.encode(value, path, apart)
        self._names.update(other.offsets)
        self.offsets.update(other.offsets)
        self.tensors.update({name: other.tensors[name] for name in other.offsets})

    def _encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind is int or kind is str or kind is bool:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "text": repr(value)}
        if self._apart and id(value) in self._apart:
            return {"$": Placeholder.TRACKED.value}
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if kind is list:
            return self._items(value, path)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if kind in _TAGS:
            items = self._items(value, path)
            # A set's order differs from process to process.
            is_set = isinstance(value, set | frozenset)
            return {"$": _TAGS[kind], "items": sorted(items, key=repr) if is_set else items}
        return self._rare(value, path)

    def _items(self, values: Iterable[Any], path: str) -> list[Any]:
        return [
            value if type(value) is int else self._encode(value, f"{path}/{index}")
            for index, value in enumerate(values)
        ]

    def _mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        prefix = f"{path}/" if path else ""
        values = [self._encode(item, f"{prefix}{key}") for key, item in value.items()]
        tag = "defaultdict" if isinstance(value, defaultdict) else _TAGS.get(type(value), "dict")
        if tag == "dict" and "$" not in value and all(type(key) is str for key in value):
            return dict(zip(value, values, strict=True))
        node = {"$": tag, "keys": self._items(value, f"{prefix}keys"), "values": values}
        if isinstance(value, defaultdict):
            node["factory"] = getattr(value.default_factory, "__name__", "")
        return node

    def _rare(self, value: Any, path: str) -> Any:
        if isinstance(value, Placeholder):
            return {"$": value.value}
        if isinstance(value, enum.Enum):
            return _instance("enum", value, path) | {"value": self._encode(value.value, path)}
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, path)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return _instance("namedtuple", value, path) | {"items": self._items(value, path)}
        if is_dataclass_instance(value):
            fields = self._mapping(dataclass_fields(value), path)
            return {"$": "dataclass", "class": _class_name(value), "fields": fields}
        if isinstance(value, deque):
            return {"$": "deque", "items": self._items(value, path), "maxlen": value.maxlen}
        if isinstance(value, bytes | bytearray):
            tag = "bytes" if isinstance(value, bytes) else "bytearray"
            return {"$": tag, "base64": base64.b64encode(value).decode()}
        if isinstance(value, complex):
            return {"$": "complex", "items": self._items([value.real, value.imag], path)}
        if isinstance(value, range):
            return {"$": "range", "items": [value.start, value.stop, value.step]}
        for tag, kind in (("path", PurePath), ("dtype", torch.dtype), ("device", torch.device)):
            if isinstance(value, kind):
                return {"$": tag, "text": str(value)}
        raise _unstorable(path, f"a {type(value).__name__}")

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
        if value.dtype.kind not in _NUMPY_KINDS or isinstance(value, np.ma.MaskedArray):
            raise _unstorable(path, f"a NumPy {type(value).__name__} of {value.dtype}")
        if isinstance(value, np.generic):
            data = base64.b64encode(np.asarray(value).tobytes()).decode()
            return {"$": "numpy", "dtype": np.asarray(value).dtype.str, "base64": data}
        flat = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        name = self._add(torch.from_numpy(flat), path)
        return {"$": "array", "name": name, "dtype": value.dtype.str, "shape": list(value.shape)}

    def _tensor(self, tensor: Any, path: str) -> Any:
        if type(tensor) not in _PLAIN_TENSORS:
            if torch.nn.parameter.is_lazy(tensor):
                return {"$": Placeholder.LAZY.value}
            if sharded.is_sharded(tensor):
                return self._once(id(tensor), self._shard, tensor, path)
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise _unstorable(path, f"a {type(tensor).__name__}")
        if tensor.is_sparse:
            parts = self._items([tensor._indices(), tensor._values()], path)
            coalesced = tensor.is_coalesced()
            return {"$": "sparse", "items": parts, "shape": [*tensor.shape], "coalesced": coalesced}
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized:
            raise _unstorable(path, "a meta, quantized or compressed tensor")
        address = 0 if tensor.is_xla else tensor.data_ptr()
        return self._once(address or id(tensor), self._dense, tensor, path)

    def _once(self, key: int, encode: Callable[[Any, str], Any], tensor: Any, path: str) -> Any:
        """Tied tensors share one node, and so one name."""
        if key not in self._tied:
            # The tensor is kept so that nothing else can be given its address.
            self._tied[key] = encode(tensor, path), tensor
        node, first = self._tied[key]
        return node if first is tensor or _same_view(first, tensor) else encode(tensor, path)

    def _dense(self, tensor: torch.Tensor, path: str) -> Any:
        node: dict[str, Any] = {"$": "tensor"}
        if not tensor.is_cpu:
            node["device"] = str(tensor.device)
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            # Fused kernels need optimizer state laid out as its channels-last parameter is.
            node["order"] = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if tensor.dtype not in DTYPE_NAMES:
            node |= {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}
            tensor = torch.from_numpy(np.array(as_bytes(tensor)))
        node["name"] = self._add(tensor, path)
        return node

    def _shard(self, tensor: Any, path: str) -> Any:
        if any(placement.is_partial() for placement in tensor.placements):
            raise _unstorable(path, "a DTensor that is not reduced yet")
        name = self._claim(path)
        if chunk := sharded.own_chunk(tensor):
            self.offsets[name], self.tensors[name] = chunk
        return {
            "$": "shards",
            "name": name,
            "dtype": str(tensor.dtype),
            "shape": list(tensor.shape),
        }


def _same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    views = [(t.shape, t.stride(), t.dtype, t.device, t.is_conj(), t.is_neg()) for t in (a, b)]
    return views[0] == views[1]


def is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def dataclass_fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _unstorable(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot store {path}: it is {what}. Use tensors, arrays, numbers, text and containers "
        "of them, or give its owner state_dict() and load_state_dict()."
    )


def _class_name(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def _loaded_class(name: str) -> Any:
    """Only among the modules that the program has imported itself."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else object


def _instance(tag: str, value: Any, path: str) -> dict[str, Any]:
    if _loaded_class(_class_name(value)) is not type(value):
        raise _unstorable(path, f"a {type(value).__name__}, a class defined inside a function")
    return {"$": tag, "class": _class_name(value)}


def copied(value: Any, path: str, apart: Mapping[int, Any] | None = None) -> Any:
    """What a checkpoint would give back for it now."""
    encoder = Encoder()
    tree = encoder.encode(value, path, apart)
    tensors = {name: each.detach().clone() for name, each in encoder.tensors.items()}
    return Decoder(tensors).decode(tree)


class Decoder:
    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        chunks: Callable[[str], Iterable[sharded.Chunk]] = lambda name: (),
        place: Callable[[torch.Tensor, str], torch.Tensor] | None = None,
    ) -> None:
        """`place` is given each tensor and the device that it was saved from."""
        self._tensors = tensors
        self._chunks = chunks
        self._place = place
        self._tied: dict[str, Any] = {}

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
            return [self._decode(item) for item in node]
        if type(node) is not dict:
            return node
        if "$" not in node:
            return {key: self._decode(item) for key, item in node.items()}
        tag = node["$"]
        if tag in ("tensor", "shards"):
            if (name := node["name"]) not in self._tied:
                self._tied[name] = self._tensor(node) if tag == "tensor" else self._shards(node)
            return self._tied[name]
        if "keys" in node:
            pairs = dict(zip(self._decode(node["keys"]), self._decode(node["values"]), strict=True))
            if tag == "defaultdict":
                return defaultdict(_FACTORIES.get(node["factory"]), pairs)
            return _MAPPINGS[tag](pairs)
        if "items" in node:
            return self._collection(tag, self._decode(node["items"]), node)
        return self._rare(tag, node)

    def _tensor(self, node: dict[str, Any]) -> torch.Tensor:
        tensor = self._tensors[node["name"]]
        if "dtype" in node:
            tensor = tensor.view(_TORCH_DTYPES[node["dtype"]]).view(node["shape"])
        if order := node.get("order"):
            inverse = sorted(range(len(order)), key=order.__getitem__)
            tensor = tensor.permute(order).contiguous().permute(inverse)
        return self._place(tensor, node.get("device", "cpu")) if self._place else tensor

    def _shards(self, node: dict[str, Any]) -> sharded.Shards:
        name, dtype = node["name"], _TORCH_DTYPES[node["dtype"]]
        return sharded.Shards(name, node["shape"], dtype, lambda: self._chunks(name))

    def _collection(self, tag: str, items: list[Any], node: dict[str, Any]) -> Any:
        match tag:
            case "deque":
                return deque(items, node["maxlen"])
            case "complex":
                return complex(*items)
            case "range":
                return range(*items)
            case "sparse":
                options = {"is_coalesced": node["coalesced"], "check_invariants": True}
                return torch.sparse_coo_tensor(items[0], items[1], node["shape"], **options)
            case "namedtuple":
                kind = _loaded_class(node["class"])
                is_known = issubclass(kind, tuple) and hasattr(kind, "_fields")
                return tuple.__new__(kind if is_known else tuple, items)
        return _SEQUENCES[tag](items)

    def _rare(self, tag: str, node: dict[str, Any]) -> Any:
        match tag:
            case "float":
                return float(node["text"])
            case "path":
                return Path(node["text"])
            case "dtype":
                return _TORCH_DTYPES[node["text"]]
            case "device":
                return torch.device(node["text"])
            case "bytes":
                return base64.b64decode(node["base64"])
            case "bytearray":
                return bytearray(base64.b64decode(node["base64"]))
            case "numpy":
                return np.frombuffer(base64.b64decode(node["base64"]), _numpy_dtype(node))[0]
            case "array":
                data = bytearray(as_bytes(self._tensors[node["name"]]))
                return np.frombuffer(data, _numpy_dtype(node)).reshape(node["shape"])
            case "enum":
                kind, value = _loaded_class(node["class"]), self._decode(node["value"])
                return kind(value) if issubclass(kind, enum.Enum) else value
            case "dataclass":
                kind, fields = _loaded_class(node["class"]), self._decode(node["fields"])
                if not dataclasses.is_dataclass(kind):
                    return fields
                instance = object.__new__(kind)  # type: ignore[arg-type]
                for name, value in fields.items():
                    object.__setattr__(instance, name, value)
                return instance
        return Placeholder(tag)


def _numpy_dtype(node: dict[str, Any]) -> np.dtype[Any]:
    text = node["dtype"]
    if text[0] not in "<>|" or text[1] not in _NUMPY_KINDS or "," in text:
        raise ValueError(text)
    return np.dtype(text)
