"""Changing a user's file in memory, so that a name or a seed from the clock is the same each time.

f"out/{time.time()}"    becomes    __runmgr__.once(code, f"out/{time.time()}")

A reading that stays a number is left alone, since it may be the start of a time budget.
"""

import ast
from pathlib import Path

from runmgr.adopting.rewriting import hook

_CLOCKS = frozenset(
    "time time_ns now utcnow today strftime uuid1 uuid4 gmtime localtime".split()  # noqa: SIM905
)
# Only for a seed. A text that is made from these may be a key, which must not be stored.
_CHANCES = _CLOCKS | {"urandom", "randbits", "randbelow", "SystemRandom", "getpid"}
_TO_TEXT = frozenset({"str", "isoformat", "format"})
_PRINTING = frozenset({"print", "debug", "info", "warning", "error", "write"})


def _name_of(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", None) or ""


def _calls(node: ast.AST, names: frozenset[str]) -> bool:
    return any(isinstance(e, ast.Call) and _name_of(e.func) in names for e in ast.walk(node))


def _is_reading(node: ast.AST) -> bool:
    """As `int(time.time() * 1000)` is, and no duration or setting that is computed from one."""
    match node:
        case ast.Call(func=ast.Name(id="int" | "round"), args=[inner, *_]):
            return _is_reading(inner)
        case ast.BinOp(left=inner, right=ast.Constant()):
            return _is_reading(inner)
    return isinstance(node, ast.Call) and _name_of(node.func) in _CLOCKS


def _variables(node: ast.AST) -> set[str]:
    return {ast.unparse(e) for e in ast.walk(node) if isinstance(e, ast.Name | ast.Attribute)}


class Clocks(ast.NodeTransformer):
    def __init__(self, file: Path) -> None:
        self.changes = 0
        self._file = file.name
        self._readings: set[str] = set()  # The variables of this scope that hold one, by now.

    def _once(self, node: ast.expr) -> ast.expr:
        self.changes += 1
        return ast.copy_location(hook("once", f"{self._file}: {ast.unparse(node)}", node), node)

    def _has_reading(self, node: ast.AST) -> bool:
        """Other than in a difference, which is a duration."""
        has_any = self._readings and self._readings & _variables(node)
        return bool(has_any) and not any(isinstance(each, ast.Sub) for each in ast.walk(node))

    def _varies(self, node: ast.AST, sources: frozenset[str] = _CLOCKS) -> bool:
        return _calls(node, sources) or self._has_reading(node)

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        outer, self._readings = self._readings, set()
        self.generic_visit(node)
        self._readings = outer
        return node

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_Name(self, node: ast.Name) -> ast.Name:
        if isinstance(node.ctx, ast.Store):
            self._readings.discard(node.id)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        target = node.targets[0]
        if "seed" in _name_of(target).lower() and self._varies(node.value, _CHANCES):
            node.value = self._once(node.value)
        else:
            node.value = self.visit(node.value)
        node.targets = list(map(self.visit, node.targets))
        is_pairs = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
        sides = (vars(each)["elts"] if is_pairs else [each] for each in (target, node.value))
        for own, value in zip(*sides, strict=False):
            if _is_reading(value):
                self._readings.add(ast.unparse(own))
            elif self._readings:
                self._readings.discard(ast.unparse(own))
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        if _calls(node, _CLOCKS):
            return self._once(node)
        for index, part in enumerate(node.values):
            if self._has_reading(part):
                text = self._once(ast.copy_location(ast.JoinedStr([part]), node))
                node.values[index] = ast.FormattedValue(text, -1)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        is_text = isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
        return self._once(node) if is_text and self._varies(node) else self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_text = node.attr == "hex" and self._varies(node)
        return self._once(node) if is_text else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _name_of(node.func)
        if name == "strftime" or (name in _TO_TEXT and self._varies(node)):
            return self._once(node)
        if "seed" in name.lower():
            node.args = [
                self._once(e) if self._varies(e, _CHANCES) and not isinstance(e, ast.Starred) else e
                for e in node.args
            ]
            return node
        before = self.changes
        if name not in _PRINTING:
            self.generic_visit(node)
        # An argument is a hyperparameter, so a resume with another default would be refused.
        for each in node.keywords if name == "add_argument" and self.changes == before else ():
            each.value = self._once(each.value) if self._varies(each.value) else each.value
        return node
