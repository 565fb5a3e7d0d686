"""Finding wrappers around `run.steps`, such as `zip`, whose position no checkpoint holds."""

import ast
import dis
import gc
import inspect
import itertools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, GeneratorType
from typing import Any

from runmgr.ranks.lead import Role
from runmgr.resume.checks import derived, frames
from runmgr.resume.checks.flow import flow_at
from runmgr.resume.checks.source import Spot, last_word, names_in, spot_of
from runmgr.usercode import is_our_file

_COUNTING = (zip, itertools.zip_longest, itertools.islice, enumerate, map)
_PASSING = (*_COUNTING, filter, itertools.chain, itertools.takewhile, tuple)
_GET_ITER = dis.opmap["GET_ITER"]

_READS_AHEAD = (
    "Something takes batches from run.steps ahead of the training step ({line}), as a prefetcher "
    "or list() does. A checkpoint would count those batches as trained, and a resume would skip "
    "them. Wrap the data instead: run.steps(prefetch(loader))."
)
_OUTSIDE = "{wrapper}() is outside run.{call} ({line}), so after a resume {effect}. {remedy}."
_EFFECTS = {
    "zip": ("its other data starts from the beginning", "Put it inside: run.steps(zip(a, b))"),
    "islice": ("it counts from 0 again", "Put it inside: run.steps(islice(loader, n))"),
    "enumerate": (
        "it counts from 0 again, and training uses that count",
        "Use run.step, or put it inside: run.steps(enumerate(loader))",
    ),
}
_FOR_EPOCHS = "Use the epoch's number, which run.epochs yields"


def is_plain_for() -> bool:
    """Whether the caller of `iter` is a `for` of the user's, with nothing in between."""
    frame = next(frames.stack())
    code = frame.f_code
    return code.co_code[frame.f_lasti] == _GET_ITER and not code.co_flags & inspect.CO_GENERATOR


def _consumers() -> list[FrameType]:
    """The frames that consume the loop, outwards up to the first that is not a generator."""
    found = []
    for frame in frames.stack():
        found.append(frame)
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
    return found


def _leads_to(value: Any, running: list[FrameType], depth: int = 0) -> bool:
    if type(value) is GeneratorType:
        return value.gi_running and value.gi_frame in running
    inner = gc.get_referents(value) if type(value) in _PASSING and depth < 6 else ()
    return any(_leads_to(each, running, depth + 1) for each in inner[:8])


def _has_a_place(iterator: Any) -> bool:
    """Whether a resume loses its position. `repeat` has none, and another run keeps its own."""
    is_ours = type(iterator) is GeneratorType and is_our_file(iterator.gi_code.co_filename)
    return not is_ours and type(iterator) is not itertools.repeat


def _counting(call: str, users: Callable[[Any], bool]) -> list[str]:
    """A warning for each built-in that counts the steps for itself.

    They are on no stack and in no variable, so the garbage collector's list is searched for them.
    """
    outer = _consumers()
    # Not this frame: the cycle would keep the loop's reader, and its workers, alive.
    running = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    running = running[: running.index(outer[-1])]
    mine = [frame for frame in outer if users(frame.f_code)] or outer[-1:]
    texts = []
    for wrapper in [each for each in gc.get_objects() if type(each) in _COUNTING]:
        if not _leads_to(wrapper, running):
            continue
        name = "zip" if type(wrapper) in (map, itertools.zip_longest) else type(wrapper).__name__
        held = next((each for each in gc.get_referents(wrapper) if type(each) is tuple), ())
        others = [each for each in held if not _leads_to(each, running)]
        if name == "zip" and not any(map(_has_a_place, others)):
            continue
        if name == "enumerate" and not any(
            _needs_count(spot_of(f), f) for f in outer if users(f.f_code)
        ):
            continue
        effect, remedy = _EFFECTS[name]
        facts = {
            "line": frames.line_of(mine[0]),
            "remedy": remedy if call == "steps" else _FOR_EPOCHS,
        }
        texts.append(_OUTSIDE.format(wrapper=name, call=call, effect=effect, **facts))
    return texts


def _needs_count(spot: Spot | None, frame: FrameType) -> bool:
    if spot is None or not isinstance(spot.statement, ast.For):
        return "enumerate" in frame.f_code.co_names
    loop, scope = spot.statement, spot.scope
    calls = [
        n for n in ast.walk(scope) if isinstance(n, ast.Call) and last_word(n.func) == "enumerate"
    ]
    calls = [call for call in calls if call in set(ast.walk(loop.iter))] or calls
    starts = [each for call in calls for each in (*call.args[1:], *call.keywords)]
    if not calls or names_in(*starts):  # The user passes a start of their own.
        return False
    count = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
    plain = derived.from_the_clock(scope) | _meters(loop)
    return bool(names_in(count) & flow_at(spot, plain).in_body)


def _meters(loop: ast.For) -> set[str]:
    """Variables that only display progress, recognised by calls like `progress.display(i)`."""
    calls = (n.func for n in ast.walk(loop) if isinstance(n, ast.Call))
    shows = ("display", "show", "report", "print", "log_every")
    return {last_word(f.value) for f in calls if isinstance(f, ast.Attribute) and f.attr in shows}


def _collecting(users: Callable[[Any], bool]) -> str | None:
    """A warning if an expression such as `sum(step(b) for b in ...)` gathers the results."""
    inline = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
    outer = (f for f in frames.stack() if users(f.f_code) and f.f_code.co_name not in inline)
    frame = next(outer, None)
    if frame is None or (spot := spot_of(frame)) is None:
        return None
    nodes = ast.walk(spot.statement)
    if not any(isinstance(node, ast.comprehension) or last_word(node) == "map" for node in nodes):
        return None
    match spot.statement:
        case ast.Assign(targets=targets) if names_in(*targets) & flow_at(spot).after:
            pass
        case ast.Return() | ast.AugAssign():
            pass
        case ast.Expr(value=ast.Call(func=ast.Attribute())):
            pass
        case _:
            return None
    return (
        f"The expression at {frames.line_of(frame)} gathers the results of all steps, and has lost "
        "those from before the stop. Write a `for` loop instead, append the results to a list, and "
        "pass that list to run.restore."
    )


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
        return id(frame), frame.f_lasti, {k: id(v) for k, v in frames.locals_of(frame).items()}

    def was_read_ahead(self) -> bool:
        """Whether the next batch was asked for before any training, or any use of the first."""
        asker = self._look()
        has_arrived = asker[:2] == self._asker[:2] and asker[2] != self._asker[2]
        return not has_arrived and self._pulse() == self._before


class Wrappers:
    """What stands between each of the user's loops and ours. Each loop is looked into once."""

    def __init__(self, role: Role, users: Callable[[Any], bool], pulse: Callable[[], Any]) -> None:
        self._role = role
        self._users = users
        self._pulse = pulse
        self._thread = threading.current_thread()
        self._found: dict[Any, list[str]] = {}  # By the place that asks for the first item.
        self._running: dict[str, list[str]] = {}  # The warnings for the loops that are running.
        self._handover: tuple[_Handover, str] | None = None

    def doubts(self) -> list[str]:
        """Why a resume from here would differ."""
        return [text for texts in self._running.values() for text in texts]

    def first_item(self, call: str, is_plain: bool) -> None:
        """`call`, which is "steps" or "epochs", is about to yield for the first time."""
        consumers = _consumers()
        site = call, *((frame.f_code, frame.f_lasti) for frame in consumers)
        is_new, self._handover = site not in self._found, None
        self._running[call] = texts = self._found.setdefault(site, [])
        modules = (frame.f_globals.get("__name__", "") for frame in consumers)
        if not is_new or any(name.startswith("runmgr.integrations.") for name in modules):
            return
        texts += filter(None, [_collecting(self._users)])
        if is_plain:
            return
        for text in _counting(call, self._users):
            self._warn(call, text)
        mine = (frame for frame in frames.stack() if self._users(frame.f_code))
        text = _READS_AHEAD.format(line=frames.line_of(next(mine, consumers[-1])))
        if call == "steps" and threading.current_thread() is not self._thread:
            self._warn(call, text)
        elif call == "steps":
            self._handover = _Handover(self._pulse), text

    def asked_again(self) -> None:
        """The first step is over, as far as the loop can tell."""
        if self._handover and self._handover[0].was_read_ahead():
            self._warn("steps", self._handover[1])
        self._handover = None

    def _warn(self, call: str, text: str) -> None:
        self._running[call].append(text)
        self._role.warn_once(text)

    def ended(self, call: str, is_outermost: bool) -> None:
        """Drop the loop's warnings, except that about reading ahead.

        Batches that were read ahead are still untrained at the loop's last checkpoint.
        """
        texts = self._running.get(call, []) if is_outermost else []
        self._running[call] = [text for text in texts if text.startswith(_READS_AHEAD[:20])]

    def clear(self) -> None:
        self._running = {}
