"""One source file, as what each of its functions and loops refers to.

A reference has a name and the *owners* that it may come from: a scope, a class or a module. It
means each definition that has the same name and one of those owners.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

Loop = ast.For | ast.While

ANYONE = "<anyone>"  # An owner for when the code does not say whose function it calls.
CALLED = "<called>"  # Of every reference but a variable that is only read.
GRAPH = "<graph>"  # The name of a gradient that is taken in order to be differentiated again.
_A_MODULE = "<module>"
# Every module has these, and calling them trains nothing.
_OF_EVERY_CLASS = frozenset({"forward", "__init__", "__call__"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Reference(NamedTuple):
    name: str
    owners: frozenset[str]


class Code(NamedTuple):
    uses: set[Reference]
    loops: list["Code"]  # At any depth.


class Definition(NamedTuple):
    """A function, or another name for one, as in `step = torch.compile(train_step)`."""

    name: str
    owners: frozenset[str]
    code: Code
    home: str | None = None  # The class whose method or attribute it is.


class _Scope(NamedTuple):
    """What the names mean in a module, or in one of its functions."""

    key: str
    bound: dict[str, str]  # The key of the scope that binds each name.
    variables: set[str]  # Those that an assignment or a caller binds.
    modules: dict[str, str]  # Those that a plain `import` binds, each with its own name.
    home: str | None = None
    attributes: frozenset[str] = frozenset()  # Those that the class assigns.


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Without the insides of functions and classes."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)


class Outline:
    def __init__(self, tree: ast.Module, file: Path) -> None:
        self.definitions: list[Definition] = []
        self.loops: dict[ast.AST, Code] = {}
        self._file, self._packages = str(file), {file.stem, *file.parent.parts}
        self._top = f"{file}:0"  # The key of its outermost scope.
        nodes = [e for e in ast.walk(tree) if isinstance(e, ast.alias | ast.ClassDef)]
        # An object of unknown class is most likely of one that this file names.
        self._in_sight = frozenset({self._file, ANYONE, CALLED, *(each.name for each in nodes)})
        self._read(tree.body, _Scope(self._top, {}, set(), {}))

    def _read(self, body: Iterable[ast.AST], outer: _Scope) -> Code:
        """A module's statements, or a function's with its arguments."""
        nodes = list(_own_nodes(body))
        scope = _with_names_of(nodes, outer)
        self._define(nodes, scope, None)
        return self._code(nodes, scope)

    def _define(self, nodes: list[ast.AST], scope: _Scope, home: str | None) -> None:
        """`home`: the class in whose body these nodes are."""
        for node in reversed(nodes):  # So the inner loops come first.
            if isinstance(node, Loop):
                self.loops[node] = self._code(list(_own_nodes(node.body)), scope)
            elif isinstance(node, ast.ClassDef):
                every = (e for e in ast.walk(node) if isinstance(e, ast.Attribute))
                assigned = frozenset(e.attr for e in every if isinstance(e.ctx, ast.Store))
                inner = scope._replace(home=node.name, attributes=assigned)
                self._define(list(_own_nodes(node.body)), inner, node.name)
            elif isinstance(node, _FUNCTIONS):
                inner = scope._replace(key=f"{self._file}:{node.lineno}")
                self._add(node.name, self._read([node.args, *node.body], inner), scope, home)
            elif isinstance(node, ast.ImportFrom):
                for each in node.names:
                    code = Code({Reference(each.name, frozenset({_A_MODULE}))}, [])
                    self._add(each.asname or each.name, code, scope, home, is_public=False)
            elif isinstance(node, ast.Assign) and (used := self._functions_in(node.value, scope)):
                used |= {Reference(name, frozenset({home})) for name, _ in used if home}
                for target in node.targets:
                    if isinstance(target, ast.Name):
                        self._add(target.id, Code(used, []), scope, home, is_public=bool(home))
                    elif isinstance(target, ast.Attribute):
                        self._add(target.attr, Code(used, []), scope, scope.home or self._file)

    def _add(
        self, name: str, code: Code, scope: _Scope, home: str | None, is_public: bool = True
    ) -> None:
        """`is_public`: whether an object or an argument in another file may lead to it."""
        owners = {self._file, home or scope.key, *[ANYONE] * is_public}
        if not home and scope.key == self._top:
            owners |= {_A_MODULE, *self._packages}
        if name not in _OF_EVERY_CLASS:
            self.definitions.append(Definition(name, frozenset(owners), code, home))

    def _code(self, nodes: list[ast.AST], scope: _Scope) -> Code:
        names = (e for e in nodes if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Load))
        uses = {self._reference(each, scope) for each in names}
        for call in (each for each in nodes if isinstance(each, ast.Call)):
            if isinstance(call.func, ast.Name | ast.Attribute) and not _switches_mode(call):
                uses.add(self._reference(call.func, scope, is_called=True))
                uses |= {Reference(name, frozenset({CALLED})) for name in _gradients_of(call)}
        return Code(uses, [self.loops[each] for each in nodes if each in self.loops])

    def _reference(
        self, node: ast.Name | ast.Attribute, scope: _Scope, is_called: bool = False
    ) -> Reference:
        if isinstance(node, ast.Name):
            owners = {scope.bound.get(node.id, _A_MODULE), *[CALLED] * is_called}
            owners |= {self._file, ANYONE} if is_called and node.id in scope.variables else set()
            return Reference(node.id, frozenset(owners))
        owner = ast.unparse(node.value)
        if scope.home and owner in ("self", "super()") and node.attr not in scope.attributes:
            return Reference(node.attr, frozenset({scope.home, CALLED}))
        first, *rest = owner.split(".")
        if first in scope.modules and len(rest) < 2:
            return Reference(node.attr, frozenset({scope.modules[first], CALLED, *rest}))
        return Reference(node.attr, self._in_sight)

    def _functions_in(self, value: ast.expr, scope: _Scope) -> set[Reference]:
        """What an assignment may give another name to. A call's own function gives a result."""
        if isinstance(value, ast.Lambda):
            return self._code(list(ast.walk(value.body)), scope).uses
        if isinstance(value, ast.IfExp):
            return self._functions_in(value.body, scope) | self._functions_in(value.orelse, scope)
        if isinstance(value, ast.Call):
            is_wrapping = re.search("compile|partial|jit|graphed|wrap", ast.unparse(value.func))
            return self._functions_in(value.args[0], scope) if is_wrapping and value.args else set()
        is_name = isinstance(value, ast.Name | ast.Attribute)
        return {self._reference(value, scope)} if is_name else set()  # type: ignore[arg-type]


def _with_names_of(nodes: list[ast.AST], outer: _Scope) -> _Scope:
    variables, others, modules = set[str](), set[str](), dict[str, str]()
    for node in nodes:
        if isinstance(node, ast.arg):
            variables.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            variables.add(node.id)
        elif isinstance(node, _FUNCTIONS):
            others.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            others |= {each.asname or each.name for each in node.names}
        elif isinstance(node, ast.Import):
            for each in node.names:
                name = each.name if each.asname else each.name.partition(".")[0]
                modules[each.asname or name] = name.rpartition(".")[2]
    return outer._replace(
        bound=outer.bound | dict.fromkeys(variables | others, outer.key),
        variables=outer.variables - others | variables,
        modules={k: v for k, v in (outer.modules | modules).items() if k not in variables},
    )


def _switches_mode(call: ast.Call) -> bool:
    """Whether it is `model.train()`, and not `trainer.train()`."""
    if not (isinstance(call.func, ast.Attribute) and call.func.attr == "train"):
        return False
    has_data = call.keywords or any(not isinstance(each, ast.Constant) for each in call.args)
    owner = ast.unparse(call.func.value).lower()
    return not (has_data or re.search("^self$|trainer|agent|solver", owner))


def _gradients_of(call: ast.Call) -> list[str]:
    """What it stands for, although it has another name."""
    if not (isinstance(call.func, ast.Attribute) and call.func.attr in ("step", "grad")):
        return []
    owner = ast.unparse(call.func.value).lower()
    if call.func.attr == "step":
        return ["backward"] * ("opt" in owner)
    name = GRAPH if "create_graph=True" in map(ast.unparse, call.keywords) else "backward"
    return [name] * owner.endswith("autograd")
