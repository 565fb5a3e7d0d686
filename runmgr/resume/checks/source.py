"""The source of the user's running code, as far as Python still has it."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from runmgr.state.bulk import no_collection

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Spot(NamedTuple):
    """Where in its source a frame is."""

    scope: Scope
    statements: tuple[ast.stmt, ...]  # The enclosing statements, then the one being run.

    @property
    def statement(self) -> ast.stmt:
        return self.statements[-1]


@functools.lru_cache(32)
def _parse(text: str) -> ast.Module | None:
    try:
        # In Python 3.11 a parse fails if another begins inside it, as when a finalizer raises.
        with no_collection():
            return ast.parse(text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


@functools.lru_cache(256)
def _find(filename: str, code: CodeType) -> tuple[ast.Module, Scope] | None:
    linecache.checkcache(filename)
    if (file := _parse("".join(linecache.getlines(filename)))) is None:
        return None
    if code.co_name == "<module>":
        return file, file
    for node in ast.walk(file):
        if isinstance(node, FUNCTIONS) and node.name == code.co_name:
            first = min(each.lineno for each in (node, *node.decorator_list))
            if first == code.co_firstlineno:
                return file, node
    return None


def source_of(code: CodeType) -> tuple[ast.Module, Scope] | None:
    """The file and the function, as they were at the first call: later edits are not seen."""
    return _find(code.co_filename, code)


def _inner_statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from child.body


def spot_of(frame: FrameType) -> Spot | None:
    if (found := source_of(frame.f_code)) is None:
        return None
    line, statements = frame.f_lineno, list[ast.stmt]()
    node: ast.AST = found[1]
    while not (isinstance(node, ast.For) and line <= (node.iter.end_lineno or 0)):
        inner = (s for s in _inner_statements(node) if s.lineno <= line <= (s.end_lineno or 0))
        if (statement := next(inner, None)) is None:
            break
        statements.append(node := statement)
    return Spot(found[1], tuple(statements)) if statements else None


def names_in(*nodes: ast.AST | None) -> set[str]:
    return {n.id for node in nodes if node for n in ast.walk(node) if isinstance(n, ast.Name)}


def assigned_in(*nodes: ast.AST) -> set[str]:
    names = (n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def last_word(node: ast.AST) -> str:
    """`c` for each of `c`, `a.b.c` and `a["c"]`."""
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word):
            return word
        case ast.Subscript(slice=ast.Constant(value=str(word))):
            return word
    return ""


def root_name(node: ast.AST) -> str:
    """`a` for `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


@functools.lru_cache(32)
def texts_in(file: ast.Module) -> set[str]:
    constants = (node.value for node in ast.walk(file) if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def is_probed(code: ast.AST, attribute: str) -> bool:
    """Whether the code asks `hasattr` or `getattr` about this attribute."""
    return any(
        isinstance(node, ast.Call)
        and last_word(node.func) in ("hasattr", "getattr")
        and any(isinstance(arg, ast.Constant) and arg.value == attribute for arg in node.args)
        for node in ast.walk(code)
    )


def asks_whether_filled(file: ast.Module, name: str) -> bool:
    """Whether the code has `name.get(...)`, `... in name` or `name is None`."""
    for node in ast.walk(file):
        match node:
            case (
                ast.Attribute(value=asked, attr="get")
                | ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[asked])
                | ast.Compare(left=asked, ops=[ast.Is() | ast.IsNot()])
            ) if last_word(asked) == name:
                return True
    return False


def sets_before_use(body: list[ast.stmt], attribute: str) -> bool:
    """Whether these statements always assign an attribute before they read it."""
    for statement in body:
        if is_probed(statement, attribute):
            return False
        nodes = ast.walk(statement)
        if uses := [n for n in nodes if isinstance(n, ast.Attribute) and n.attr == attribute]:
            is_plain = isinstance(statement, ast.Assign | ast.AnnAssign)
            return is_plain and all(isinstance(use.ctx, ast.Store) for use in uses)
    return False
