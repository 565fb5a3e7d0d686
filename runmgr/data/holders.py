"""Data that has a `state_dict`: loading it, and undoing that where it proves wrong."""

import copy
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from runmgr.data import libraries
from runmgr.data.sources import END, own_stream
from runmgr.objects.loaders import orders
from runmgr.objects.loaders.components import attributes, is_iterator, parts
from runmgr.objects.parts import Treatment, shape_of
from runmgr.tracked.kinds.stateful import has_state


def _is_hidden(value: Any) -> bool:
    is_foreign = shape_of(type(value)).role in (Treatment.FOREIGN, Treatment.SERVICE)
    return is_foreign or is_iterator(value) or (has_state(value) and own_stream(value) is None)


class Holder:
    """An object that knows its own place in the data, and the state that we have given it."""

    def __init__(self, value: Any, is_tracked: Callable[[Any], bool]) -> None:
        self.value = value
        self._is_tracked = is_tracked
        self.pending: Any = END  # The saved state that its next pass starts from.
        self.is_loaded = False  # Whether that state has been loaded into it.
        self.was_left = False  # Whether that state is from a pass that was left before its end.
        self.has_been_read = False
        self.is_sticky = False  # Whether every pass would start from the state that it was given.
        # The digest of the first batch after the resume, to detect that.
        self.resumed_with: Any = None
        # Whether we changed its settings, which persistent workers would keep.
        self.is_spoilt = False
        self.fresh: list[Any] | None = None  # Its state before its first pass, if known.
        self._streams: list[tuple[Any, Any]] | None = None  # Hugging Face's, with their own states.
        self._remembered: Any = END

        is_loader = issubclass(type(value), DataLoader)
        self._is_torchdata = is_loader and type(value).__iter__.__module__.startswith("torchdata.")
        # Accelerate's loaders count each `iter` and talk to other ranks in it, so allow only one.
        self.can_start_over = not hasattr(value, "use_stateful_dataloader")
        self.dataset = value.dataset if self._is_torchdata else value
        self.is_hugging_face = libraries.is_hugging_face(self.dataset)

    @property
    def has_shuffle_buffer(self) -> bool:
        return libraries.has_shuffle_buffer(parts(self.dataset))

    def owners(self) -> list[Any]:
        """The objects that only its state puts in place. The rest of a stream is unnamed state."""
        found = list(filter(has_state, [self.dataset]))
        if (stream := own_stream(self.value)) is None:
            return found
        held = attributes(stream).values()
        hidden = [each for each in held if any(map(_is_hidden, parts(each, without=[stream])))]
        return [each for each in found if each is not stream] + hidden

    def take_up(self, written: Container[int]) -> bool:
        """Have torchdata take up its state now, if its samplers are `written`. Returns if so.

        Even for a pass that has ended, it makes them draw their order again.
        """
        if not self._is_torchdata or not any(
            id(e) in written for e in orders.order_sources(self.value)
        ):
            return False
        self.value.state_dict()
        return True

    def state(self) -> Any:
        return copy.deepcopy(self.value.state_dict())

    def opening(self) -> list[Any]:
        """The state that `rewind` needs to begin the coming pass again, if it needs one."""
        # Workers change only their own copies, and asking torchdata for its state would start them.
        is_copied = self._is_torchdata and self.value.num_workers
        if self.can_start_over and has_state(self.dataset):
            with suppress(Exception):  # Some have no state before their first pass.
                if not (is_copied or self.is_hugging_face):
                    return [copy.deepcopy(self.dataset.state_dict())]
        return []

    def _before_loading(self) -> None:
        if self._streams is None:
            streams = filter(libraries.is_hugging_face, parts(self.value))
            # A state that the user gave it stays; one that run.restore gave it does not.
            self._streams = [
                (each, None if self._is_tracked(each) else libraries.given_state(each))
                for each in streams
            ]
            self.fresh = self.opening() if self.fresh is None else self.fresh

    @property
    def at_start(self) -> list[Any] | None:
        """What `rewind` needs besides the rewinding of unnamed state, to begin this pass again."""
        return self.fresh if self.owners() else []

    def load(self, state: Any) -> None:
        self._before_loading()
        self.value.load_state_dict(copy.deepcopy(state))

    def rewind(self, states: list[Any] | None) -> None:
        self._before_loading()
        self.restart()
        for state in states or ():
            self.dataset.load_state_dict(copy.deepcopy(state))

    def restart(self) -> None:
        """Clear the loaded state of a torchdata loader and of Hugging Face streams."""
        if self._is_torchdata:
            self.value.load_state_dict({})
            self.value.next_iter_state = None  # A state that made `iter` fail is still there.
        for stream, state in self._streams or ():
            stream.load_state_dict(state)

    def forget_place(self) -> None:
        """Keep a later pass from starting at the state that was loaded for an earlier one."""
        if self.is_hugging_face and self._is_tracked(self.dataset):
            self._before_loading()
        if self.is_sticky:
            self.rewind(self.fresh)
        elif self._streams or self.is_spoilt:
            self.restart()
        self.is_sticky, self._streams = False, None

    def settle(self) -> None:
        """Leave the data as an unbroken run would, as the code after its loop may read it."""
        if self.pending is END:
            for stream, state in self._streams or ():
                stream.load_state_dict(state)
        elif not (self.is_loaded or self.is_hugging_face):
            self.load(self.pending)
            self.is_loaded = True

    def remember(self) -> None:
        """Keep the state from before a fetch, so that a checkpoint does not count that batch."""
        if self._remembered is END:  # Else the step has already looked ahead.
            self._remembered = self.state()

    def forget(self) -> None:
        self._remembered = END

    def to_record(self) -> Any:
        if self.pending is not END:
            return self.pending
        return self.value.state_dict() if self._remembered is END else self._remembered
