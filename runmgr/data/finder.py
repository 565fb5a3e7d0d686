"""Bringing a stream to a checkpoint's place: by its state if that works, or else by replay.

A correct next batch does not prove that the state works. If the state leaves out a shuffle buffer,
that batch is sometimes right, and the buffer's other samples are still lost.
"""

import functools
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from runmgr import pulse
from runmgr.data import read_ahead
from runmgr.data.holders import Holder
from runmgr.data.passes import Pass, Plan
from runmgr.data.sources import END
from runmgr.data.streams import Stream
from runmgr.messages import batches, listed, notice
from runmgr.objects.iterators import is_iterator
from runmgr.objects.loaders import draws, taps
from runmgr.objects.loaders.batches import Digest, is_same

_TRIAL = 8  # How many batches must repeat after a state is saved and loaded, to trust it.
_ADVICE = (
    "Either it has changed, or it depends on something that a resume does not restore: a file, "
    "the clock, what the steps have changed since the pass began, or an iterator or persistent "
    "workers that are kept from pass to pass."
)


def _are_same(a: list[Digest], b: list[Digest]) -> bool:
    return len(a) == len(b) and all(map(is_same, a, b))


class Finder:
    """One search for the place. It leaves the stream there, with the next batch in `fetched`."""

    def __init__(
        self,
        stream: Stream,
        current: Pass,
        plan: Plan,
        reset: Callable[[], None],
        report: Callable[[str], None],
    ) -> None:
        """`reset` puts the stream's state as it was when the pass began."""
        self.fetched: list[Any] = []
        self._stream = stream
        self._plan = plan
        self._count = plan.place[0] if plan.place else current.batches
        self._reset = reset
        self._report = report

    def _open(self, count: int = 0, load: Callable[[], object] = lambda: None) -> None:
        self._reset()
        self.fetched = []
        self._stream.open(count, load)

    def _is_next_right(self) -> bool:
        if self._plan.upcoming is None:
            return True
        batch, found = self._stream.next_with_digest()
        self.fetched = [batch]
        return is_same(found, self._plan.upcoming)

    def _skip(self) -> bool:
        stream = self._stream
        for _ in range(stream.count, self._count):
            pulse.beat()  # A long replay is no hang.
            if stream.next() is END:
                return False
        return True

    def replay(self) -> None:
        self._open()
        if self._count and not self._stream.is_inert:
            notice(f"replaying {batches(self._count)}, as this data cannot skip ahead")
        if not self._skip():
            self._report(f"ended before the {self._count:,} batches already trained on. {_ADVICE}")
        elif not (self._is_next_right() or self._is_right_with_draws()):
            self._report_other_batch()
        else:
            self._compare_inside()
        self._stream.await_thread()
        if self._plan.is_restless:
            taps.watch.listeners[-1].on_doubt(read_ahead.DOUBT)
        self._doubt_unless_whole()

    def _is_right_with_draws(self) -> bool:
        """It has a thread, but may also draw numbers in ours, between those of the steps."""
        if self._stream.repeats_draws or is_iterator(self._stream.data):
            return False
        self._stream.await_thread()
        self._stream.repeats_draws = True
        self._open()
        return self._skip() and self._is_next_right()

    def _compare_inside(self) -> None:
        """A difference may be only a timer, or an order that came from the model of that moment."""
        count, then = self._plan.inside or (-1, {})
        now = self._stream.inside() if count == self._stream.count else {}
        if other := [name for name in now if name in then and not is_same(now[name], then[name])]:
            taps.watch.listeners[-1].on_doubt(
                f"the data was read again, and {listed(other)} came out differently. The next "
                "batch is right, but later ones may not be"
            )

    def _doubt_unless_whole(self) -> None:
        if not self._stream.draws.is_whole:
            taps.watch.listeners[-1].on_doubt()

    def _report_other_batch(self) -> None:
        self._report(
            f"differs at batch {self._count + 1:,} from what it gave before the stop, so this pass "
            f"may repeat some samples and miss others. {_ADVICE}"
        )

    def restore(self, holder: Holder, state: Any) -> None:
        """Continue in mid-pass from the data's own state, or replay if that state does not work."""
        is_trusted = not holder.can_start_over
        if is_trusted and (self._stream.draws.has_drawn or self._plan.worker_draws):
            # Accelerate's state would have a batch loaded again with other random numbers.
            if self._plan.number:  # Only the first pass has the iterator that came with the loader.
                holder.value.load_state_dict({})
            self.replay()
            return
        with suppress(Exception):  # What is truly broken raises again below.
            is_trusted = is_trusted or self._is_borne_out(holder, state)
        if not is_trusted and self._replay_instead(holder):
            return
        self._open(self._count, lambda: holder.load(state))
        if not self._is_next_right():
            self._report_other_batch()
        elif not is_trusted:
            self._report(
                "gives different batches once its state_dict is loaded, and its pass cannot be "
                "replayed from the start. Put everything that it depends on, such as a buffer, "
                "into its state_dict."
            )

    def _is_borne_out(self, holder: Holder, state: Any) -> bool:
        stream = self._stream
        if self._plan.place or holder.has_shuffle_buffer:
            return False
        self._open(self._count, lambda: holder.load(state))
        first = stream.next_with_digest()[1]
        if self._plan.upcoming and not is_same(first, self._plan.upcoming):
            return False
        _, given = stream.in_workers()
        if self._plan.worker_draws & ~given:  # The state leaves out their random numbers.
            return False
        if first and self._count and not holder.is_hugging_face and not stream.workers:
            self._look_for_stickiness(holder, state, first)
        verdict = self._survives_a_round_trip(holder) if first else None
        if verdict is None:  # Too near the end to tell.
            self._open(0, lambda: holder.rewind(holder.at_start))
            verdict = stream.next() is END or self._survives_a_round_trip(holder)
        return verdict is not False

    def _look_for_stickiness(self, holder: Holder, state: Any, batch: Digest) -> None:
        """Some data starts every later pass from the state that it was given, too."""
        if self._stream.draws.has_drawn:  # Then it must be tested now, with these numbers.
            self._open(self._count)
            holder.is_sticky = is_same(batch, self._stream.next_with_digest()[1])
            self._open(self._count, lambda: holder.load(state))
            self._stream.next()
        elif not is_same(batch, self._plan.first):
            holder.resumed_with = batch

    def _survives_a_round_trip(self, holder: Holder) -> bool | None:
        self._stream.digests(self._stream.workers - 1)  # So that each worker has moved.
        count, state = self._stream.count, holder.state()
        numbers = draws.snapshot(own := self._stream.draws.own)
        if not (ahead := self._stream.digests(_TRIAL)):
            return None
        self._open(count, lambda: holder.load(state))
        draws.put(numbers, own)
        return _are_same(ahead, self._stream.digests(_TRIAL))

    def _replay_instead(self, holder: Holder) -> bool:
        first = self._plan.first
        if first is None and self._count and not holder.is_hugging_face:
            return False  # We could not tell whether the replay begins where the pass did.
        # Between two passes, some data's state describes the end of the last pass rather than the
        # start of the next. So try the fresh state too.
        for states in [*filter(None, [self._plan.states]), holder.at_start]:
            self._open(0, functools.partial(holder.rewind, states))
            if first and self._count and not is_same(self._stream.next_with_digest()[1], first):
                continue
            notice(f"replaying {batches(self._count)}, as this data's state_dict is incomplete")
            if self._skip() and self._is_next_right():
                self._doubt_unless_whole()
                return True
        return False

    def _first(self, holder: Holder, load: Callable[[], object]) -> Digest | None:
        def load_and_note() -> None:
            load()
            self._plan.states = holder.opening()

        self._open(0, load_and_note)
        batch, found = self._stream.next_with_digest()
        self.fetched = [batch]
        return found

    def begin(self, holder: Holder) -> None:
        """Begin a new pass from the data's current state."""
        holder.forget_place()
        suspect, holder.resumed_with = holder.resumed_with, None
        if suspect is None:
            self._stream.open(0, lambda: self._plan.states.extend(holder.opening()))
            holder.fresh = self._plan.states if holder.fresh is None else holder.fresh
        elif is_same(self._first(holder, lambda: None), suspect):
            fresh = holder.fresh
            self._first(holder, lambda: holder.rewind(fresh))

    def begin_after(
        self,
        holder: Holder,
        state: Any,
        written: Container[int],
        after_loading: Callable[[], object],
    ) -> None:
        """Begin a new pass from the state that the last pass left, without continuing that pass.

        `written`: the ids of the objects that the resume has put back as they were.
        """

        def load() -> None:
            holder.load(state)
            if holder.take_up(written):
                self._reset()
            after_loading()

        def rewind() -> None:
            holder.rewind(holder.fresh)
            after_loading()

        first = functools.partial(self._first, holder)
        if holder.is_hugging_face:
            self._open(0, lambda: holder.rewind([]))
        elif not holder.can_start_over:
            self._open(0, load)
        elif holder.was_left:
            # Does a new `iter` go on from where the last one stood, or start over?
            loaded, second, third = first(load), first(holder.restart), first(holder.restart)
            if second is None:
                first(rewind)
            elif is_same(loaded, second) or not is_same(second, third):
                first(load)
        elif first(load) is None and first(holder.restart) is None:
            first(rewind)
