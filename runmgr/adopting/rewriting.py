"""Changing a user's file in memory, so that its loops can be driven. Lines keep their numbers.

for x in DATA:     becomes    for x in __runmgr__.loop(site, DATA):
while TEST:                   for __turn__ in __runmgr__.turns(site):
                                  if __turn__() and not TEST: __turn__(False); break
"""

import ast
from pathlib import Path
from typing import Any, NamedTuple

from runmgr.adopting.outline import Loop, Outline
from runmgr.adopting.survey import Survey

HOOKS = "__runmgr__"  # A built-in name, while the script runs.
_CLOCKS = frozenset(
    "time time_ns now utcnow today strftime uuid1 uuid4 gmtime localtime".split()  # noqa: SIM905
)
# Only for a seed. A text that is made from these may be a key, which must not be stored.
_CHANCES = _CLOCKS | {"urandom", "randbits", "randbelow", "SystemRandom", "getpid"}
_TO_TEXT = frozenset({"str", "strftime", "isoformat", "format"})
_PRINTING = frozenset({"print", "debug", "info", "warning", "error", "write"})


class Site(NamedTuple):
    """A loop that trains."""

    where: str  # Its file and line.
    has_steps: bool  # Whether loops that train lie inside it.
    surely_trains: bool


Fields = tuple[str, bool, bool]  # A `Site` in the rewritten code, whose constants are plain.


def _name_of(node: ast.AST) -> str:
    return (
        getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", None) or ""
    )


def _hook(name: str, *arguments: Any) -> ast.Call:
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load()), nodes, [])


def _calls(node: ast.AST, names: frozenset[str]) -> bool:
    return any(isinstance(e, ast.Call) and _name_of(e.func) in names for e in ast.walk(node))


def _leaves_a_loop(nodes: list[ast.stmt]) -> bool:
    return any(
        isinstance(each, ast.Break | ast.Continue) for node in nodes for each in ast.walk(node)
    )


class Rewriter(ast.NodeTransformer):
    def __init__(self, survey: Survey, tree: ast.Module, file: Path) -> None:
        self.loops = self.changes = 0
        self._survey, self._outline = survey, Outline(tree, file)
        self._file = file.name

    def _site(self, loop: Loop) -> Fields | None:
        """The fields of a `Site`, if it trains."""
        survey, code = self._survey, self._outline.loops.get(loop)
        if not (code and survey.trains(code)):
            return None
        self.loops, self.changes = self.loops + 1, self.changes + 1
        return f"{self._file}:{loop.lineno}", survey.has_steps(code), survey.surely_trains(code)

    def visit_For(self, node: ast.For) -> ast.For:
        site = self._site(node)
        self.generic_visit(node)
        if site:
            data = node.iter
            # So that the data is opened by us, and not before we see it.
            if (
                isinstance(data, ast.Call)
                and _name_of(data.func) == "enumerate"
                and isinstance(data.func, ast.Name)
            ):
                call = _hook("counted", site, data.func, *data.args)
                call.keywords = data.keywords
            else:
                call = _hook("loop", site, data)
            node.iter = ast.copy_location(call, data)
        return node

    def visit_While(self, node: ast.While) -> ast.stmt:
        site = None if _leaves_a_loop(node.orelse) else self._site(node)
        self.generic_visit(node)
        if not site:
            return node
        turn = ast.Name("__turn__", ast.Load())
        is_over = ast.BoolOp(ast.And(), [ast.Call(turn, [], []), ast.UnaryOp(ast.Not(), node.test)])
        leave = [ast.Expr(ast.Call(turn, [ast.Constant(False)], [])), *node.orelse, ast.Break()]
        check = ast.copy_location(ast.If(is_over, leave, []), node.test)
        turns = ast.copy_location(_hook("turns", site), node.test)
        return ast.copy_location(
            ast.For(ast.Name("__turn__", ast.Store()), turns, [check, *node.body], []), node
        )

    # A name or a seed that is made from the clock must be the same in every attempt.

    def _once(self, node: ast.expr) -> ast.expr:
        self.changes += 1
        return ast.copy_location(_hook("once", f"{self._file}: {ast.unparse(node)}", node), node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return self._once(node) if _calls(node, _CLOCKS) else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        is_text = isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
        return self._once(node) if is_text and _calls(node, _CLOCKS) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _name_of(node.func)
        if name == "strftime" or (name in _TO_TEXT and _calls(node, _CLOCKS)):
            return self._once(node)
        if "seed" in name.lower():
            node.args = [
                self._once(e) if _calls(e, _CHANCES) and not isinstance(e, ast.Starred) else e
                for e in node.args
            ]
            return node
        return node if name in _PRINTING else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if "seed" in _name_of(node.targets[0]).lower() and _calls(node.value, _CHANCES):
            node.value = self._once(node.value)
            return node
        return self.generic_visit(node)
