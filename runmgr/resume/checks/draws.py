"""Caches that keep random draws. Unlike other caches, they fill with other values on a resume."""

import ast
import functools
import re
from collections.abc import Iterator, Sequence

from runmgr.resume.checks import derived
from runmgr.resume.checks.source import assigned_in, last_word, root_name

_DRAW = re.compile(
    r"((np|numpy)\.)?random\.(?!get)[a-z_]+|random\.getrandbits|[\w.]*rng\.[a-z_]+"
    r"|torch\.(rand\w*|normal|bernoulli|multinomial|poisson)"
    r"|.*\.(normal|uniform|bernoulli|random|exponential)_"
)
_SEEDING = re.compile(r"\w*seed\w*|set_?(rng_)?state|default_rng|Random|RandomState")


def _calls(*nodes: ast.AST) -> Iterator[ast.Call]:
    return (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call))


def draws(block: list[ast.stmt], before: Sequence[ast.stmt] = ()) -> bool:
    """Whether the block draws from a generator that neither it nor what is `before` has set up."""
    if any(_SEEDING.fullmatch(last_word(call.func)) for call in _calls(*before, *block)):
        return False
    made = assigned_in(*before, *block) | {""}  # A generator that a call returns has no name.
    for call in _calls(*block):
        name = ast.unparse(call.func)
        generators = [each.value for each in call.keywords if each.arg == "generator"]
        generators += [call.func] if "rng." in name else []
        if _DRAW.fullmatch(name) and made.isdisjoint(map(root_name, generators)):
            return True
    return False


def _tests(statement: ast.AST, symbol: str) -> bool:
    """Whether it looks the cache up, to do one thing on a hit and another on a miss."""
    if isinstance(statement, ast.If):
        return symbol in derived.symbols_in(statement.test)
    return isinstance(statement, ast.Try) and symbol in derived.symbols_in(*statement.body)


def _filled(block: list[ast.stmt], holder: ast.AST, before: list[ast.stmt]) -> Iterator[str]:
    """`holder` is the statement that has the block, and `before` leads up to that."""
    for end, statement in enumerate(block):
        for target in statement.targets if isinstance(statement, ast.Assign) else ():
            symbol = derived.container_of(target)
            start = max((i + 1 for i in range(end) if _tests(block[i], symbol)), default=0)
            is_on_a_miss = start or _tests(holder, symbol)
            if is_on_a_miss and draws(block[start : end + 1], before + block[:start]):
                yield symbol
        # Seeding counts only within the same function, and the same turn of a loop.
        leading = before + block[:end] if isinstance(statement, ast.If | ast.Try | ast.With) else []
        blocks = [getattr(statement, name, []) for name in ("body", "orelse")]
        for inner in blocks + [each.body for each in getattr(statement, "handlers", ())]:
            yield from _filled(inner, statement, leading)


@functools.lru_cache(64)
def filled_with_draws(file: ast.Module) -> frozenset[str]:
    """The symbols to which the code assigns a random value when a lookup finds nothing."""
    return frozenset(_filled(file.body, file, []))
