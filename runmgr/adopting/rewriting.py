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


class Site(NamedTuple):
    """A loop that trains."""

    where: str  # Its file and line.
    has_steps: bool  # Whether loops that train lie inside it.
    surely_trains: bool
    only_gathers: bool
    builds_graph: bool


# A `Site` in the rewritten code, whose constants are plain.
Fields = tuple[str, bool, bool, bool, bool]


def hook(name: str, *arguments: Any) -> ast.Call:
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load()), nodes, [])


def _leaves_a_loop(nodes: list[ast.stmt]) -> bool:
    return any(
        isinstance(each, ast.Break | ast.Continue) for node in nodes for each in ast.walk(node)
    )


class Rewriter(ast.NodeTransformer):
    def __init__(self, survey: Survey, tree: ast.Module, file: Path) -> None:
        self.loops = 0
        self._survey, self._outline = survey, Outline(tree, file)
        self._file = file.name

    def _site(self, loop: Loop) -> Fields | None:
        """The fields of a `Site`, if it trains."""
        survey, code = self._survey, self._outline.loops.get(loop)
        if not (code and survey.trains(code)):
            return None
        self.loops += 1
        return (
            f"{self._file}:{loop.lineno}",
            survey.has_steps(code),
            survey.surely_trains(code),
            survey.only_gathers(code),
            survey.builds_graph(code),
        )

    def visit_For(self, node: ast.For) -> ast.For:
        site = self._site(node)
        self.generic_visit(node)
        if site:
            data = node.iter
            # So that the data is opened by us, and not before we see it.
            if isinstance(data, ast.Call) and getattr(data.func, "id", None) == "enumerate":
                call = hook("counted", site, data.func, *data.args)
                call.keywords = data.keywords
            else:
                call = hook("loop", site, data)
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
        turns = ast.copy_location(hook("turns", site), node.test)
        return ast.copy_location(
            ast.For(ast.Name("__turn__", ast.Store()), turns, [check, *node.body], []), node
        )
