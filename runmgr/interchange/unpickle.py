"""Reading other people's pickles and torch files as inert data.

The pickle is interpreted here, opcode by opcode, and no name in it is ever imported or called.
A few known names have rebuilders of our own; any other class or function becomes a `StandIn`.
"""

import io
import math
import pickletools
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from runmgr.errors import CheckpointError
from runmgr.messages import failing_to
from runmgr.tensors.model_folder import cut_off

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DEEPEST_KEY = 20
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}
_DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}


class Name(NamedTuple):
    """A class or function that the pickle names."""

    module: str
    name: str


class StandIn:
    """What would have been an object: its class's name, and what it would have been built from."""

    def __init__(self, kind: Any, arguments: Any) -> None:
        self.kind = kind.name if isinstance(kind, Name) else "object"
        self.arguments = arguments
        self.state: Any = None
        self.items: dict[Any, Any] = {}
        self.values: list[Any] = []
        self.built: Any = None  # An array or dtype, once its state has arrived.

    @property
    def fields(self) -> dict[Any, Any]:
        """Its attributes and, for a dict's subclass, its items."""
        states = self.state if type(self.state) is tuple else (self.state,)
        found: dict[Any, Any] = {}
        for state in states:
            found.update(state if isinstance(state, dict) else {})
        return found | self.items

    def __repr__(self) -> str:
        return f"<{self.kind}>"


def fields_of(value: Any) -> dict[Any, Any]:
    return value.fields if isinstance(value, StandIn) else value if isinstance(value, dict) else {}


def resolved(value: Any) -> Any:
    return value.built if isinstance(value, StandIn) and value.built is not None else value


class _Storage(NamedTuple):
    data: torch.Tensor  # Bytes.
    dtype: torch.dtype


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> torch.Tensor:
    dtype = next(
        (_DTYPES[f"torch.{each.name}"] for each in rest if isinstance(each, Name)), storage.dtype
    )
    # An expanded tensor is small in the file, and may be enormous once it is written out.
    if math.prod(shape) > 1024 * max(1024, len(storage.data)):
        raise ValueError("a tensor is far larger than its data")
    return storage.data.view(dtype).as_strided(shape, strides, offset)


def _key(value: Any, depth: int = 0) -> Any:
    # Hashing a key visits every nested tuple, which could take for ever or overflow the stack.
    if isinstance(value, tuple | frozenset):
        if depth > _DEEPEST_KEY or (
            depth and len(value) > 1 and any(type(v) is tuple for v in value)
        ):
            raise ValueError("a key is nested too deeply")
        for item in value:
            _key(item, depth + 1)
    return value


def _dict(pairs: Any = ()) -> dict[Any, Any]:
    return dict(pairs) if isinstance(pairs, dict) else {_key(key): value for key, value in pairs}


def _bytes(value: Any) -> bytes:
    return value.encode("latin-1") if isinstance(value, str) else bytes(memoryview(value))


def _numpy_dtype(stand_in: StandIn) -> np.dtype[Any] | None:
    code, order = stand_in.arguments[0], stand_in.state[1]
    is_plain = code[0] in "biufcUS" and code[1:].isdigit() and order in ("<", ">", "|", "=")
    return np.dtype(order + code) if is_plain else None


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    if not isinstance(kind := resolved(dtype), np.dtype):
        return None
    array = np.frombuffer(_bytes(data), kind).reshape(shape, order=order)
    return array.astype(kind.newbyteorder("="))


def _scalar(dtype: Any, data: Any) -> Any:
    array = _array(data, dtype, (), "C")
    return None if array is None else array.item()


def _first(value: Any, *rest: Any) -> Any:
    return value


_REBUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): _dict,
    ("collections", "defaultdict"): lambda *factory: {},
    ("collections", "Counter"): lambda counts=(): Counter(_dict(counts)),
    ("builtins", "dict"): _dict,
    ("builtins", "set"): lambda items=(): set(map(_key, items)),
    ("builtins", "bytes"): lambda: b"",
    ("_codecs", "encode"): lambda text, encoding: _bytes(text),
    ("torch", "Size"): tuple,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_tensor_v3"): _tensor,
    ("torch._utils", "_rebuild_parameter"): _first,
    ("torch._utils", "_rebuild_parameter_with_state"): _first,
    ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"): _first,
    ("torch._utils", "_rebuild_xla_tensor"): lambda array, *rest: torch.from_numpy(resolved(array)),
    ("torch._utils", "_rebuild_device_tensor_from_numpy"): lambda array, *rest: torch.from_numpy(
        resolved(array)
    ),
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, kind, arguments, state: _call(
        rebuild, arguments
    ),
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _array,
    ("copyreg", "_reconstructor"): lambda kind, base, state: _reconstruct(kind, state),
}
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def _reconstruct(kind: Any, state: Any) -> StandIn:
    stand_in = StandIn(kind, ())
    stand_in.items.update(state if isinstance(state, dict) else {})
    return stand_in


def _call(function: Any, arguments: Any) -> Any:
    if isinstance(function, Name):
        module = _RENAMED.get(function.module, function.module).replace("numpy._core", "numpy.core")
        if rebuild := _REBUILDERS.get((module, function.name)):
            return rebuild(*arguments)
    return StandIn(function, arguments)


def _build(target: Any, state: Any) -> None:
    if isinstance(target, StandIn):
        target.state = state
        if target.kind == "dtype":
            target.built = _numpy_dtype(target)
        elif target.kind == "_reconstruct":
            shape, dtype, is_fortran, data = state[-4:]
            target.built = _array(data, dtype, shape, "F" if is_fortran else "C")


_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": tuple,
    "EMPTY_DICT": dict,
    "EMPTY_SET": set,
}
_ITEM_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_TO_MARK = (
    "TUPLE",
    "LIST",
    "DICT",
    "FROZENSET",
    "APPENDS",
    "SETITEMS",
    "ADDITEMS",
    "POP_MARK",
    "OBJ",
    "INST",
)


def _interpret(file: IO[bytes], persistent: Callable[[Any], Any]) -> Any:
    stack: list[Any] = []
    frames: list[list[Any]] = []
    memo: dict[int, Any] = {}
    for opcode, argument, _ in pickletools.genops(file):
        op = opcode.name
        value: Any = argument
        items: list[Any] = []
        if op in _TO_MARK:
            items, stack = stack, frames.pop()
        elif op in _ITEM_COUNTS:
            items = [stack.pop() for _ in range(_ITEM_COUNTS[op])][::-1]
        match op:
            case "PROTO" | "FRAME" | "POP_MARK":
                pass
            case "STOP":
                return stack.pop()
            case "MARK":
                frames.append(stack)
                stack = []
            case "POP":
                stack.pop()
            case "DUP":
                stack.append(stack[-1])
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if op == "MEMOIZE" else value] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[value])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(items))
            case "LIST":
                stack.append(items)
            case "FROZENSET":
                stack.append(frozenset(map(_key, items)))
            case "DICT" | "SETITEM" | "SETITEMS":
                if op == "DICT":
                    stack.append({})
                target = stack[-1].items if isinstance(stack[-1], StandIn) else stack[-1]
                dict.update(target, _dict(zip(items[::2], map(resolved, items[1::2]), strict=True)))
            case "APPEND" | "APPENDS":
                target = stack[-1].values if isinstance(stack[-1], StandIn) else stack[-1]
                list.extend(target, map(resolved, items))
            case "ADDITEMS":
                set.update(stack[-1], map(_key, items))
            case "GLOBAL":
                stack.append(Name(*value.split(" ", 1)))
            case "STACK_GLOBAL":
                stack[-2:] = [Name(str.strip(stack[-2]), str.strip(stack[-1]))]
            case "REDUCE" | "NEWOBJ":
                stack[-2:] = [_call(stack[-2], stack[-1])]
            case "NEWOBJ_EX":
                stack[-3:] = [_call(stack[-3], stack[-2])]
            case "OBJ":
                stack.append(StandIn(items[0], items[1:]))
            case "INST":
                stack.append(StandIn(Name(*value.split(" ", 1)), items))
            case "BUILD":
                _build(stack[-2], stack.pop())
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case _ if op in _CONSTANTS:
                stack.append(_CONSTANTS[op]())
            case _ if opcode.arg and not op.startswith(("EXT", "PERSID")):
                stack.append(value)
            case _:
                raise ValueError(f"the pickle uses {op}")
    raise EOFError


def _storage_dtype(kind: Name) -> torch.dtype:
    return _STORAGES[kind.name.removesuffix("Storage")]


def check_archive(archive: zipfile.ZipFile, size: int, path: object) -> None:
    if sum(info.file_size for info in archive.infolist()) > 100 * size + 2**28:
        raise CheckpointError(f"{path} unpacks to over a hundred times its size.")
    if any(info.header_offset < 0 for info in archive.infolist()):  # Bytes have been lost.
        raise zipfile.BadZipFile


def _load_zip(file: IO[bytes], size: int, path: str) -> Any:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        top = names[0].partition("/")[0]
        if f"{top}/constants.pkl" in names:
            raise CheckpointError(
                f"{path} is TorchScript, which holds code. If you trust it, save its weights with "
                "torch.save(torch.jit.load(PATH).state_dict(), 'weights.pt'), and use that file."
            )
        if f"{top}/data.pkl" not in names:
            raise CheckpointError(f"{path} is a zip archive, but not one that torch.save wrote.")
        check_archive(archive, size, path)
        loaded: dict[str, torch.Tensor] = {}

        def storage(reference: Any) -> _Storage:
            _, kind, key, _, _ = reference
            if key not in loaded:
                data = bytearray(archive.read(f"{top}/data/{str.strip(key)}"))
                loaded[key] = torch.from_numpy(np.frombuffer(data, np.uint8))
            return _Storage(loaded[key], _storage_dtype(kind))

        return _interpret(io.BytesIO(archive.read(f"{top}/data.pkl")), storage)


def _load_flat(file: IO[bytes], size: int) -> Any:
    """A plain pickle, or torch's format from before 1.6: five pickles, then the storages."""
    storages: dict[str, _Storage] = {}

    def storage(reference: Any) -> Any:
        if reference[0] == "module":  # A class, with its source code.
            return reference[1]
        _, kind, key, _, count, view = reference
        dtype = _storage_dtype(kind)
        if key not in storages:
            if sum(len(each.data) for each in storages.values()) + count * dtype.itemsize > size:
                raise EOFError
            data = torch.zeros(count * dtype.itemsize, dtype=torch.uint8, device="cpu")
            storages[key] = _Storage(data, dtype)
        if view:
            raise ValueError("it holds a view of a storage, as torch wrote before 0.4")
        return storages[key]

    first = _interpret(file, storage)
    if type(first) is not int or first != _LEGACY_MAGIC:
        return first
    _, _, content, keys = (_interpret(file, storage) for _ in range(4))
    if set(map(_key, keys)) != storages.keys():
        raise ValueError("its list of storages is wrong")
    for key in keys:
        data = storages[key].data.numpy()
        file.read(8)
        if file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise EOFError
    return content


def check_content(path: Path) -> bytes:
    """The first bytes of a file, unless they show that it holds no checkpoint at all."""
    with failing_to(f"read {path}"), open(path, "rb") as file:
        head = file.read(200)
    if not head:
        raise CheckpointError(f"{path} is empty.")
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull"
        )
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise CheckpointError(
            f"{path} is a web page, saved in place of the file. Download it again."
        )
    return head


def load(path: Path) -> Any:
    head = check_content(path)
    with failing_to(f"read {path}"), open(path, "rb") as file:
        return _load(file, path.stat().st_size, head, str(path))


def loads(data: bytes, source: str) -> Any:
    """As `load`, for a torch file that is embedded in another file."""
    return _load(io.BytesIO(data), len(data), data[:2] or b"PK", source)


def _load(file: IO[bytes], size: int, head: bytes, path: str) -> Any:
    try:
        if head.startswith(b"PK"):
            return _load_zip(file, size, path)
        return resolved(_load_flat(file, size))
    except (EOFError, zipfile.BadZipFile, zlib.error):
        raise cut_off(path) from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RuntimeError,
        ArithmeticError,
        MemoryError,
    ) as error:
        if not head.startswith((b"PK", b"\x80")):
            raise CheckpointError(f"{path} is neither a torch file nor a pickle.") from None
        if any(sign in str(error) for sign in ("exhausted", "only", "not enough", "no newline")):
            raise cut_off(path) from None
        raise CheckpointError(
            f"{path} is damaged, or holds data that runmgr cannot read: {error}."
        ) from None
