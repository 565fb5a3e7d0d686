"""A stream whose own thread reads ahead into a queue.

That thread draws its random numbers at no fixed time. So a replay sets them only as the pass opens,
and the random state means something only while it rests, which it does once its queue is full.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from queue import Queue
from typing import Any

from runmgr import pulse
from runmgr.objects.loaders import components, draws
from runmgr.tracked.fed import Fed, is_waited_for

DOUBT = (
    "the thread that reads ahead of run.steps draws random numbers, and did not come to rest. "
    "Give its queue a small maxsize"
)
_PATIENCE = 3.0  # Seconds.


def _wait_while(is_at_work: Callable[[], bool]) -> bool:
    """Returns whether that has ended in time."""
    deadline = time.monotonic() + _PATIENCE
    while (is_busy := is_at_work()) and time.monotonic() < deadline:
        pulse.beat()
        time.sleep(0.001)
    return not is_busy


def wait_if_begun(data: Any) -> None:
    """For an iterator whose thread was started before `run.steps` got it."""
    found = components.parts(data) if components.is_iterator(data) else []
    threads = [each for each in found if issubclass(type(each), threading.Thread)]
    if queues := [each for each in found if issubclass(type(each), Queue) and each.maxsize]:
        _wait_while(
            lambda: any(e.is_alive() for e in threads) and not any(map(is_waited_for, queues))
        )


class ReadAhead:
    def __init__(self, fed: Fed) -> None:
        self.has_thread = False
        self._fed = fed
        self._queues = weakref.WeakValueDictionary[int, Any]()

    @contextmanager
    def fetching(self) -> Iterator[None]:
        with self._fed.taking_from_threads() as found:
            yield
        self._queues.update((id(each), each) for each in found)
        self.has_thread |= bool(found)

    def wait(self, own: Mapping[str, Any]) -> bool:
        """False if it is still at work after a while, and has drawn numbers meanwhile."""
        if not self._is_at_work():
            return True
        before = draws.snapshot(own)
        return _wait_while(self._is_at_work) or draws.snapshot(own) == before

    def _is_at_work(self) -> bool:
        return any(map(self._fed.is_being_filled, self._queues.values()))
