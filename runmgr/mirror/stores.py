"""What a mirror needs of the place where it lies."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from runmgr.errors import RunError

AT_ONCE = 4  # Requests in flight. With the size of a piece, this bounds the memory.

T = TypeVar("T")
R = TypeVar("R")
Version = Any  # What a store tells the heads of one run apart by.


class StoreError(RunError):
    """A request failed. It may have had its effect all the same, or have it later."""


class RefusedError(StoreError):
    """The store has answered, and asking again will not change the answer."""


class Store(Protocol):
    """One run's place in a mirror: pieces that never change, and a head that names them."""

    def head(self) -> tuple[bytes, Version] | None: ...

    def swap(self, data: bytes, expected: Version | None) -> Version | None:
        """Replace the head if it is the expected one (None: if there is none). Else None."""

    def put(self, key: str, data: bytes | memoryview) -> None: ...

    def get(self, key: str) -> bytes | memoryview | None: ...

    def sizes(self) -> dict[str, int]:
        """Of all pieces, by key."""

    def delete(self, keys: list[str]) -> None: ...

    def delete_head(self) -> None:
        """For a run that is removed, once its pieces are gone."""

    def children(self) -> list[str]:
        """The names of the folders in it."""


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """The results, in order. At most `AT_ONCE` items have been taken and are not yet done."""

    def carry_out(item: T, future: "Future[R]") -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)

    # Not an executor: Python would wait at its exit for a request that gets no answer.
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(Future())
        threading.Thread(target=carry_out, args=(item, pending[-1]), daemon=True).start()
        if len(pending) == AT_ONCE:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
