"""How things stand as a pass is opened."""

from typing import Any

from runmgr.data import sources
from runmgr.objects import openings
from runmgr.objects.loaders import draws, taps


class Opening:
    """Made just before `iter` is called on the data. A resume opens it again from this."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.iterator: Any = None
        # An iterator that the data already holds knows how its own pass began.
        taps_ = filter(None, map(taps.tap_of, sources.members(data)))
        earlier = [each for tap in taps_ if tap.order for each in tap.order.noted]
        known = {id(each.value) for each in earlier}
        self.noted = earlier + openings.note(e for e in sources.readers(data) if id(e) not in known)
        self.trial = sources.trial(data)
        is_stream = not sources.is_skippable(data)
        self.random = draws.snapshot(sources.own_generators(data)) if is_stream else {}
        self.memories = [taps.memory_of(each) for each in sources.loaders_in(data) if is_stream]

    def open(self) -> "Opening":
        """For a framework that opens its data well before it reads it."""
        with taps.inside_a_stream():
            self.iterator = iter(self.data)
        return self
