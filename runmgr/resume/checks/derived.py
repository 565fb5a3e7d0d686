"""Values that are meant to differ, as they come from the clock or from the resume itself."""

import ast
import functools
import re
import time
from collections.abc import Callable, Iterator, Set

from runmgr.resume.checks.source import last_word

_CLOCK_CALLS = re.compile(
    r"(time|perf_counter|monotonic|process_time|thread_time)(_ns)?|default_timer|now|utcnow|"
    r"strftime|elapsed_time|getpid|(max_)?memory_(allocated|reserved)|getrusage|memory_info"
)
_TIMER_WORDS = frozenset(
    "time times timer timers timing timings runtime walltime clock elapsed duration latency "  # noqa: SIM905
    "seconds secs minutes hours throughput fps sps wps mfu flops tflops".split()
)
# A metric with such a name is a measurement. A variable may well be a buffer or a step size.
_MEASUREMENT_WORDS = _TIMER_WORDS | frozenset(
    "s ms sec second eta speed ips tps mem memory ram vram rss util utilization".split()  # noqa: SIM905
)
_CACHE_NAME = re.compile(r"cache|memo(?!r)", re.IGNORECASE)
_LITERALS = (ast.Dict, ast.List, ast.Tuple, ast.Set)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def sounds_like_a_timer(name: str) -> bool:
    return not _TIMER_WORDS.isdisjoint(_words(name))


def sounds_like_a_measurement(name: str) -> bool:
    return not _MEASUREMENT_WORDS.isdisjoint(_words(name))


def sounds_like_a_cache(name: str) -> bool:
    return bool(_CACHE_NAME.search(name))


def is_wall_clock(number: float) -> bool:
    """Whether it is a date of the last months, in seconds, milliseconds or nanoseconds."""
    now = time.time()
    return any(now - 2e7 < number / unit < now + 1e5 for unit in (1, 1e3, 1e9))


def _symbol(node: ast.AST) -> str:
    """`name` for a variable, and `.name` for an attribute or a key of any object."""
    word = last_word(node)
    return word if isinstance(node, ast.Name) or not word else f".{word}"


def symbols_in(*nodes: ast.AST) -> set[str]:
    return {_symbol(each) for node in nodes for each in ast.walk(node)}


def _pairs(target: ast.AST, value: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(target, ast.Tuple):
        values = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
        for one, its_value in zip(target.elts, values, strict=False):
            yield from _pairs(one, its_value)
    elif symbol := _symbol(target):
        yield symbol, value


def _assignments(tree: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each symbol with a value assigned to it.

    Feeding a meter counts as an assignment, and so does passing a keyword, as to `run.log`.
    """
    for node in ast.walk(tree):
        match node:
            case ast.Assign():
                for target in node.targets:
                    yield from _pairs(target, node.value)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
                yield from _pairs(node.target, node.value)
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="update" | "append" | "add"))):
                call: ast.Call = node.value  # type: ignore[assignment]
                if call.args:
                    yield from _pairs(call.func.value, call.args[0])  # type: ignore[attr-defined]
            case ast.keyword(arg=str(name)):
                yield f".{name}", node.value
            case ast.Dict():
                for key, value in zip(node.keys, node.values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(key.value, str):
                        yield f".{key.value}", value


def _derived(
    assignments: list[tuple[str, ast.AST]], is_source: Callable[[ast.AST], bool], only: bool
) -> frozenset[str]:
    """The symbols that are computed from a source. With `only`, not from anything else as well."""
    found = set[str]()

    def is_derived(value: ast.AST) -> bool:
        # A record that has a time in it is not itself a time.
        is_record = isinstance(value, _LITERALS) or getattr(value, "keywords", None)
        return not (only and is_record) and any(
            is_source(node) or _symbol(node) in found for node in ast.walk(value)
        )

    while more := {name for name, value in assignments if name not in found and is_derived(value)}:
        found |= more
    if only:
        found -= {name for name, value in assignments if not is_derived(value) and _varies(value)}
    return frozenset(found)


def _varies(value: ast.AST) -> bool:
    """Whether it reads a variable, unlike an initial value such as `0.0` or `Meter("time")`."""
    called = {id(node.func) for node in ast.walk(value) if isinstance(node, ast.Call)}
    names = (node for node in ast.walk(value) if isinstance(node, ast.Name))
    return any(id(node) not in called and not node.id[0].isupper() for node in names)


def _is_reading(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(_CLOCK_CALLS.fullmatch(last_word(node.func)))


@functools.lru_cache(64)
def from_the_clock(tree: ast.AST) -> frozenset[str]:
    return _derived(list(_assignments(tree)), _is_reading, only=True)


@functools.lru_cache(64)
def from_constants(tree: ast.AST) -> frozenset[str]:
    """The symbols that are only ever computed from constants and each other, never a clock."""
    assignments = list(_assignments(tree))
    found = {name for name, _ in assignments}

    def is_arithmetic(value: ast.AST) -> bool:
        if isinstance(value, ast.BinOp | ast.UnaryOp):
            return all(
                is_arithmetic(n) for n in ast.iter_child_nodes(value) if isinstance(n, ast.expr)
            )
        return isinstance(value, ast.Constant) or _symbol(value) in found

    while others := {name for name, v in assignments if name in found and not is_arithmetic(v)}:
        found -= others
    return frozenset(found)


@functools.lru_cache(64)
def from_themselves(tree: ast.AST) -> frozenset[str]:
    """The symbols whose new value builds on the old, which a cache's never does."""
    found = {
        name
        for name, value in _assignments(tree)
        if not isinstance(value, ast.IfExp | ast.BoolOp) and name in _operands(value)
    }
    for node in ast.walk(tree):
        match node:
            case (
                ast.AugAssign(target=target)
                | ast.Call(func=ast.Attribute(value=target, attr="mul_" | "add_" | "lerp_"))
            ):
                found.add(container_of(target))
            case ast.Assign(targets=[ast.Subscript() as target]):
                found |= {container_of(target)} & _operands(node.value)
    return frozenset(found)


def _operands(value: ast.AST) -> set[str]:
    """The symbols that it does arithmetic on or concatenates. `x.to(device)` has none."""
    sums = [
        node
        for node in ast.walk(value)
        if isinstance(node, ast.BinOp)
        or (isinstance(node, ast.Call) and last_word(node.func) == "cat")
    ]
    return symbols_in(*sums)


def container_of(target: ast.AST) -> str:
    """`a` for `a[i]`."""
    while isinstance(target, ast.Subscript) and not _symbol(target):
        target = target.value
    return _symbol(target)


def overwritten_by(function: ast.AST) -> frozenset[str]:
    """The containers and attributes to which it assigns a value that does not build on the old."""
    targets = (t for n in ast.walk(function) if isinstance(n, ast.Assign) for t in n.targets)
    found = {container_of(t.value if isinstance(t, ast.Subscript) else t) for t in targets}
    return frozenset(found) - from_themselves(function)


def from_the_resume(tree: ast.AST, runs: Set[str]) -> frozenset[str]:
    """The symbols that the set-up reads from the run, as in `start = run.step`.

    `runs` names the variables that hold a `Run`.
    """

    def asks_the_run(node: ast.AST) -> bool:
        asked = ("step", "epoch", "restore", "latest", "best", "checkpoints", "metrics")
        is_asking = isinstance(node, ast.Attribute) and node.attr in asked
        return is_asking and last_word(node.value) in runs  # type: ignore[attr-defined]

    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
    in_loops = {value for loop in loops for _, value in _assignments(loop)}
    set_up = [(name, value) for name, value in _assignments(tree) if value not in in_loops]
    return _derived(set_up, asks_the_run, only=False)


def from_hyperparameters(tree: ast.AST, keys: Set[str]) -> frozenset[str]:
    return (
        _derived(list(_assignments(tree)), lambda node: last_word(node) in keys, only=False) | keys
    )
