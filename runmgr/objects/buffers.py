"""Reading and writing data that is no Python object, such as an array's values."""

import ctypes
import io
from typing import Any

import numpy as np

from runmgr.errors import Misfit
from runmgr.objects import digests


def array_digest(values: np.ndarray[Any, Any]) -> int | None:
    # A view that cannot be written changes only with its base, which is one of its parts.
    is_shadow = not values.flags.writeable and isinstance(values.base, np.ndarray)
    return 0 if values.dtype == object or is_shadow else digests.of_array(values)


def set_array(values: np.ndarray[Any, Any], data: np.ndarray[Any, Any]) -> None:
    if (values.shape, values.dtype) != (data.shape, data.dtype) or not values.flags.writeable:
        raise Misfit("it is an array that has another shape or type here, or is read-only")
    np.asarray(values)[...] = data


def row_digest(row: np.void) -> int | None:
    return digests.of_array(np.asarray(row))


def set_row(row: np.void, data: np.ndarray[Any, Any]) -> None:
    """It is a view of its array of records."""
    set_array(np.asarray(row), data)


def set_slice(value: Any, data: Any) -> None:
    value[:] = data


def holds_c_numbers(kind: Any) -> bool:
    """As `multiprocessing.Value` and `Array` do. An address means nothing in another process."""
    if issubclass(kind, ctypes.Array):
        return holds_c_numbers(kind._type_)
    return issubclass(kind, ctypes._SimpleCData) and kind._type_ not in "PzZO"


def set_c_numbers(value: Any, data: bytes) -> None:
    if len(data) != ctypes.sizeof(value):
        raise Misfit("it has another size here")
    ctypes.memmove(ctypes.addressof(value), data, len(data))


def set_stream(stream: io.BytesIO, data: tuple[bytes, int] | None) -> None:
    if data and not stream.closed:
        stream.seek(0), stream.truncate(), stream.write(data[0]), stream.seek(data[1])


def text_of(stream: io.StringIO) -> Any:
    return None if stream.closed else stream.__getstate__()


def set_text(stream: Any, state: Any) -> None:
    stream.__init__()  # It may be closed.
    stream.close() if state is None else stream.__setstate__(state)


def state_of(value: Any) -> Any:
    reduced = value.__reduce_ex__(4)
    return reduced[2] if len(reduced) > 2 else None


def set_state(value: Any, state: Any) -> None:
    value.__setstate__(state)
