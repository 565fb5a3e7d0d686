"""What stands between the user's `for` and our loop, such as `enumerate`, `zip` or a prefetcher.

These are in no variable. Their counts and their other iterators are put back; where that cannot be
done, there is a *doubt*, which is a warning at once and a finding on a resume.
"""

import dis
import functools
import gc
import inspect
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, GeneratorType
from typing import Any

import xxhash

from runmgr.objects import frames, headers, iterators, names, parts, stacks
from runmgr.objects.headers import Slot
from runmgr.objects.records import Composed
from runmgr.objects.variables import Variables, stack
from runmgr.usercode import is_our_file, is_users_file

_COUNTING = (enumerate, itertools.islice)
_WRAPPING = frozenset((*_COUNTING, *iterators.PAIRING))
_DEEPEST, _WIDEST = 6, 8
_PASSING = (*_WRAPPING, filter, itertools.chain, itertools.takewhile, tuple)
_GET_ITER = dis.opmap["GET_ITER"]

_READS_AHEAD = (
    "Something takes batches from run.steps ahead of the training step ({line}), as a prefetcher "
    "or list() does. A checkpoint would count those batches as trained, and a resume would skip "
    "them. Wrap the data instead: run.steps(prefetch(loader))."
)
_COMES_FIRST = (
    "At {line}, another iterator is read just before run.{call}, and a resume cannot take back "
    "that item. Put run.{call} first, or the other inside it: run.steps(zip(a, b))."
)
_GATHERS = (
    "A call such as sum() or map() gathers results of the loop at {line}, where no checkpoint can "
    "reach them. Gather them in a list first: sum([train(x) for x in ...])."
)


def is_plain_for(is_adopted: bool) -> bool:
    """Whether the caller of `iter` is a `for` of the user's, with nothing in between."""
    frame = next(stack())
    code = frame.f_code
    return (
        is_adopted or code.co_code[frame.f_lasti] == _GET_ITER
    ) and not code.co_flags & inspect.CO_GENERATOR


def _consumers() -> list[FrameType]:
    """The frames that consume the loop, outwards up to the first that is not a generator."""
    found = []
    for frame in stack():
        found.append(frame)
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
    return found


def _distance(value: Any, running: list[FrameType], depth: int = 0) -> tuple[int, int] | None:
    """How far it is from our loop, if it leads there: in frames, and then in wrappers."""
    if type(value) is GeneratorType:
        frame = value.gi_frame if value.gi_running else None
        return (running.index(frame), depth) if frame and frame in running else None
    inner = gc.get_referents(value) if type(value) in _PASSING and depth < _DEEPEST else ()
    return next(
        filter(None, (_distance(each, running, depth + 1) for each in inner[:_WIDEST])), None
    )


def _has_a_place(slot: Slot) -> bool:
    """`repeat` has none, and another run keeps its own."""
    iterator = slot.value
    is_ours = type(iterator) is GeneratorType and is_our_file(iterator.gi_code.co_filename)
    return not is_ours and type(iterator) is not itertools.repeat


def _candidates() -> Iterable[Any]:
    """A `for` has its iterator on the stack. What `next` is given may lie anywhere."""
    consumers = _consumers()
    tops = [stacks.values(each)[-1:] if frames.is_in_for(each) else [] for each in consumers]
    if not all(tops):
        everything = gc.get_objects()
        return itertools.compress(everything, map(_WRAPPING.__contains__, map(type, everything)))
    found, level = dict[int, Any](), [top for [top] in tops]
    for _ in range(_DEEPEST):
        found |= {id(each): each for each in level}
        level = [e for v in level if type(v) in _PASSING for e in gc.get_referents(v)[:_WIDEST]]
    return found.values()


def _offset(frame: FrameType) -> int:
    return frames.step_at(frame.f_code, frame.f_lasti).offset


def _around() -> tuple[list[Slot], list[Any]]:
    """The counts and iterators that must be put back, and the kinds of wrapper that have none.

    A wrapper that has read another iterator before ours is among the latter, as `zip`.
    """
    # Not this frame: the cycle would keep the loop's reader, and its workers, alive.
    running = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    running = running[: running.index(_consumers()[-1])]
    wrappers = [each for each in _candidates() if type(each) in _WRAPPING]
    near = [(found, each) for each in wrappers if (found := _distance(each, running))]
    placed, hopeless = [], []
    for _, wrapper in sorted(near, key=lambda each: each[0]):
        if type(wrapper) in _COUNTING:
            put = functools.partial(iterators.set_counts, wrapper)
            placed.append(Slot(tuple(iterators.counts(wrapper)), put))
            continue
        held = headers.partners(wrapper)
        ours = next(index for index, each in enumerate(held) if _distance(each.value, running))
        placed += filter(_has_a_place, held[ours + 1 :])
        hopeless += [zip] * any(map(_has_a_place, held[:ours])) + [map] * (type(wrapper) is map)
    return placed, hopeless


def _is_gathering(consumers: list[FrameType], users: Iterable[FrameType], has_map: bool) -> bool:
    """Whether a call such as `sum` takes results of the training, and keeps them out of sight."""
    takers = [each.f_back for each in users if each.f_code.co_flags & inspect.CO_GENERATOR]
    return any(frame and _keeps_all(frame) for frame in takers + [consumers[-1]] * has_map)


def _is_used(frame: FrameType) -> bool:
    """Whether the code goes on with the result of the call that this frame is making."""
    own = frames.step_at(frame.f_code, frame.f_lasti)
    later = (s.opname for s in dis.get_instructions(frame.f_code) if s.offset > own.offset)
    return next((name for name in later if name != "CALL"), "") != "POP_TOP"


def _keeps_all(frame: FrameType) -> bool:
    """Of a frame that is taking items: whether it does so in one call, and uses the result."""
    code, own = frame.f_code, frames.step_at(frame.f_code, frame.f_lasti)
    is_one_by_one = own.opname in ("FOR_ITER", "SEND") or {"next", "send"} & {*code.co_names}
    return is_users_file(code.co_filename) and _is_used(frame) and not is_one_by_one


def _is_defined(name: str, signature: int) -> bool:
    """If not, it has been renamed or edited."""
    codes = (each.__code__ for each in gc.get_objects() if type(each) is FunctionType)
    return any(each.co_qualname == name and names.signature(each) == signature for each in codes)


class _Handover:
    """How things stood as a loop gave out its first batch."""

    def __init__(self, pulse: Callable[[], Any]) -> None:
        """`pulse` changes whenever training does anything."""
        self._pulse = pulse
        self._before = pulse()
        self._asker = self._look()

    @staticmethod
    def _look() -> tuple[int, int, dict[str, int]]:
        frame = _consumers()[-1]
        return id(frame), frame.f_lasti, {k: id(v) for k, v in frames.own_variables(frame).items()}

    def was_read_ahead(self) -> bool:
        """Whether the next batch was asked for before any training, or any use of the first."""
        asker = self._look()
        has_arrived = asker[:2] == self._asker[:2] and asker[2] != self._asker[2]
        return not has_arrived and self._pulse() == self._before


class Wrappers:
    """The wrappers of the running loops. Each place in the code is looked into once."""

    def __init__(
        self, variables: Variables, warn: Callable[[str], None] | None, pulse: Callable[[], Any]
    ) -> None:
        """Without `warn`, there are no doubts."""
        self.driver: str | None = None  # "steps" or "epochs": the loop whose generator is running.
        self._variables = variables
        self._warn = warn
        self._pulse = pulse
        self._thread = threading.current_thread()
        # By the place that asks for the first item: its doubts, and whether it has iterators.
        self._found: dict[Any, tuple[list[str], bool]] = {}
        self._running: dict[str, tuple[list[str], bool]] = {}
        self._at_epoch: list[Any] = []
        self._places_of_loops: set[str] = set()
        self._places_in_epoch: set[str] = set()
        self._is_repeated = False
        self._handover: tuple[_Handover, str] | None = None

    def doubts(self) -> list[str]:
        """Why a resume from here would differ."""
        return [text for texts, _ in self._running.values() for text in texts]

    def place(self) -> list[list[Any]]:
        """Where the run was entered, and then each call up to the `for` that is taking steps."""
        running = list(self._variables.frames().values()) if self.driver == "steps" else []
        if not running or (taker := _consumers()[-1]) not in running or not frames.is_in_for(taker):
            return []
        places = [(each, _offset(each)) for each in running[: running.index(taker) + 1]]
        return [
            [each.f_code.co_qualname, names.signature(each.f_code), offset]
            for each, offset in [(running[0], self._variables.entered_at(running[0])), *places]
        ]

    def sequel(self, place: list[list[Any]]) -> int:
        """A digest of what the callers of that `for` will do once it has returned."""
        callers = list(self._variables.frames().values())[: max(len(place) - 2, 0)]
        texts = (frames.what_follows(each.f_code, each.f_lasti) for each in callers)
        return xxhash.xxh32_intdigest("".join(texts).encode())

    def is_elsewhere(self, then: list[list[Any]], sequel: int | None) -> bool:
        """Whether the same code has come to another `for` than that of the checkpoint.

        With a `sequel`, it must also have come by a way that goes on alike.
        """
        if not (then and (now := self.place())) or then[0] != now[0]:
            return False
        if then[-1] == now[-1]:
            return then != now and sequel not in (None, self.sequel(now))
        codes = {name: code for name, code, _ in then}
        is_edited = any(codes.get(name, code) != code for name, code, _ in now)
        return not is_edited and (then[-1][0] == now[-1][0] or _is_defined(*then[-1][:2]))

    def live(self) -> tuple[str, Callable[[], list[Slot]]] | None:
        return (self.driver, lambda: _around()[0]) if self.driver else None

    def _places(self, call: str) -> list[Any]:
        if not self._running.get(call, ((), False))[1]:
            return []
        return [each.value for each in _around()[0]]

    def to_state(self) -> dict[str, list[Any]]:
        """A resume yields the interrupted epoch again, so it needs the places from before that."""
        return {"epochs": self._at_epoch} | (
            {self.driver: self._places(self.driver)} if self.driver else {}
        )

    def before_item(self, call: str, is_plain: bool, is_first: bool) -> None:
        """`call`, which is "steps" or "epochs", is about to yield."""
        if is_first:
            self._look(call, is_plain)
        if call == "epochs":
            self._at_epoch = [
                each if type(each) is tuple else Composed("iterator", parts.items(each))
                for each in self._places(call)
            ]

    def _look(self, call: str, is_plain: bool) -> None:
        consumers = _consumers()
        site = call, *((frame.f_code, frame.f_lasti) for frame in consumers)
        is_new, self._handover = site not in self._found, None
        self._running[call] = self._found.setdefault(site, ([], False))
        modules = (frame.f_globals.get("__name__", "") for frame in consumers)
        is_ours = any(name.startswith("runmgr.integrations.") for name in modules)
        if is_ours or not (is_new or self._is_repeated):
            return
        placed, hopeless = ([], []) if is_plain else _around()
        self._running[call] = self._found[site] = [], bool(placed)
        frame = next((f for f in stack() if self._variables.is_users(f.f_code)), consumers[-1])
        facts = {
            "call": call,
            "line": f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}",
        }
        is_fixed = all(
            type(e) is tuple or parts.shape_of(type(e)).role is parts.Treatment.ITERATOR
            for e, _ in placed
        )
        if zip in hopeless or (call == "epochs" and not is_fixed):
            self._running[call] = self._found[site] = [], False
            self._doubt(call, _COMES_FIRST.format(**facts))
        users = self._variables.frames().values()
        if self._is_repeated or _is_gathering(consumers, users, map in hopeless):
            self._doubt(call, _GATHERS.format(**facts))
        if call == "steps" and threading.current_thread() is not self._thread:
            self._doubt(call, _READS_AHEAD.format(**facts))
        elif call == "steps" and not is_plain:
            self._handover = _Handover(self._pulse), _READS_AHEAD.format(**facts)

    def asked_again(self) -> None:
        """The first step is over, as far as the loop can tell."""
        if self._handover and self._handover[0].was_read_ahead():
            self._doubt("steps", self._handover[1])
        self._handover = None

    def _doubt(self, call: str, text: str) -> None:
        if self._warn:
            self._running[call][0].append(text)
            self._warn(text)

    def ended(self, call: str, is_outermost: bool) -> None:
        """Drop the loop's doubts, but for batches that were read ahead and are yet untrained."""
        texts = self._running.get(call, ([], False))[0] if is_outermost else []
        self._running[call] = [text for text in texts if text.startswith(_READS_AHEAD[:20])], False

    def enter_outermost(self) -> None:
        """Also of a loop that the replay skips."""
        self._running, self._at_epoch = {}, []
        self._is_repeated = self._is_called_again(self._places_of_loops, is_inner=False)

    def enter_inner(self, is_first: bool) -> None:
        self._places_in_epoch = set() if is_first else self._places_in_epoch
        self._is_repeated = self._is_called_again(self._places_in_epoch, is_inner=True)

    def _is_called_again(self, earlier: set[str], is_inner: bool) -> bool:
        """Whether the loop that repeats this one is out of sight, as in `min(rates, key=train)`."""
        if (place := self._variables.place()) not in earlier:
            earlier.add(place)
            return False
        callers = list(self._variables.frames().values())[:-1]
        loops = self._variables.plain_loops(is_inner)
        is_in_sight = any(not frames.is_in_for(f) or start != _offset(f) for f, start in loops)
        return not is_in_sight and any(map(_is_used, callers))
