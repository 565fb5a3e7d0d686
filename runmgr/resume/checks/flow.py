"""Which variables the code will still use from where it stands: a liveness analysis.

A variable that is assigned before it is next read cannot make a resume differ. Nor can one that is
only printed, or that only feeds variables which are. Whatever is not understood counts as a use.
"""

import ast
import functools
from collections.abc import Iterable

from runmgr.resume.checks import derived
from runmgr.resume.checks.source import FUNCTIONS, Spot, assigned_in, last_word, names_in, root_name


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PRINTING = _words(
    "print pprint debug info warning error critical exception set_description set_postfix "
    "set_description_str set_postfix_str add_scalar add_scalars add_text add_histogram add_image"
)
_PRINTERS = _words("stdout stderr tqdm wandb mlflow console logger logging tensorboard")
_PURE = _words(
    "abs bool dict float format int len list max min range repr round sorted str sum tuple "
    "compute cpu detach exp get item items join keys mean median sqrt std timedelta tolist values"
)
_PURE_MODULES = _words("math time statistics datetime")
_OVERWRITING = _words("clear copy_ fill fill_ normal_ uniform_ zero_")

Names = frozenset[str]
_NONE: Names = frozenset()


def _is_printing(call: ast.Call) -> bool:
    owner = last_word(call.func.value) if isinstance(call.func, ast.Attribute) else ""
    return last_word(call.func) in _PRINTING or owner in _PRINTERS


class Flow:
    """The variables that matter at one spot, found by going backwards through its function."""

    def __init__(self, spot: Spot, plain: Names, counts_printing: bool) -> None:
        """`plain`: variables that hold only data, so that their methods change nothing else."""
        self.in_body = _NONE  # What matters as the spot's `for` body begins, with its targets.
        self.after = _NONE  # What matters once the spot's statement is over.
        self._spot = spot
        self._plain = plain
        self._clocks = derived.from_the_clock(spot.scope)
        self._counts_printing = counts_printing
        self._effects = 0  # Statements seen that do something which matters.
        self._loops: list[tuple[Names, Names]] = []  # What matters after `break`, and `continue`.
        self._handlers = _NONE
        shared = (n for n in ast.walk(spot.scope) if isinstance(n, ast.Global | ast.Nonlocal))
        is_function = isinstance(spot.scope, FUNCTIONS)
        self._at_exit = frozenset(name for n in shared for name in n.names if is_function)
        self._block(spot.scope.body, self._at_exit)

    def needed(self, loop_goes_on: bool) -> Names:
        """`loop_goes_on`: if the spot is a `for`, whether it is about to get another item."""
        *enclosing, statement = self._spot.statements
        # A loop's target stands for its iterator, which no variable holds.
        loops = [each for each in enclosing if isinstance(each, ast.For)]
        turns = {n for loop in loops for n in names_in(loop.target) - assigned_in(*loop.body)}
        if isinstance(statement, ast.For):
            rest = self.in_body - names_in(statement.target) if loop_goes_on else self.after
        elif isinstance(statement, ast.Assign):
            rest = self.after - {t.id for t in _flat(statement.targets) if isinstance(t, ast.Name)}
        else:
            rest = self.after | self.in_body
        return rest | turns

    def _block(self, body: list[ast.stmt], live: Names) -> Names:
        for statement in reversed(body):
            if statement is self._spot.statement:
                self.after |= live
            live = self._statement(statement, live) | self._handlers
        return live

    def _use(self, *nodes: ast.AST | None) -> Names:
        self._effects += 1
        return frozenset(names_in(*nodes))

    def _side_effects(self, node: ast.AST | None, live: Names) -> Names:
        """What an expression uses even if its value is thrown away."""
        if node is None:
            return _NONE
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.NamedExpr):
            return self._use(node)
        if isinstance(node, ast.Call):
            owner = root_name(node.func) if isinstance(node.func, ast.Attribute) else ""
            if _is_printing(node):
                if self._counts_printing:
                    return self._use(node)
            elif owner in self._plain and owner not in live:
                if self._counts_printing and not last_word(node.func).startswith(_FEEDING):
                    return self._use(node)
                # An argument that is a variable may be what the method changes.
                given = [*node.args, *(keyword.value for keyword in node.keywords)]
                given = [g for g in given if root_name(g) and root_name(g) not in self._plain]
                if given:
                    return frozenset(names_in(*node.args, *node.keywords))
            elif last_word(node.func) not in _PURE and owner not in _PURE_MODULES:
                return self._use(node)
        before = self._effects
        used = _NONE.union(*(self._side_effects(n, live) for n in ast.iter_child_nodes(node)))
        is_conditional = isinstance(node, _CONDITIONAL) and self._effects > before
        return self._use(node) if is_conditional else used

    def _assign(self, targets: list[ast.expr], value: ast.expr | None, live: Names) -> Names:
        targets = list(_flat(targets))
        whole = {root_name(target) for target in targets if _is_whole(target)}
        if all(root_name(target) in self._clocks for target in targets):
            return live
        if any(self._matters(target, live) for target in targets):
            parts = [target for target in targets if not isinstance(target, ast.Name)]
            return (live | self._use(*parts)) - whole | self._use(value)
        return live | self._side_effects(value, live)

    def _matters(self, target: ast.expr, live: Names) -> bool:
        name = root_name(target)
        return name in live or not (isinstance(target, ast.Name) or name in self._plain)

    def _branches(self, test: ast.expr, bodies: list[list[ast.stmt]], live: Names) -> Names:
        before = self._effects
        live = _NONE.union(*(self._block(body, live) for body in bodies))
        return live | (
            self._use(test) if self._effects > before else self._side_effects(test, live)
        )

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, live: Names) -> Names:
        before, ended = self._effects, self._block(node.orelse, live)
        is_while = isinstance(node, ast.While)
        header = node.test if isinstance(node, ast.While) else node.iter
        targets = set() if isinstance(node, ast.While) else names_in(node.target)
        top = _NONE if is_while and isinstance(header, ast.Constant) else ended
        while True:
            self._loops.append((live, top))
            in_body = self._block(node.body, top)
            self._loops.pop()
            wider = top | (in_body - targets) | (self._use(header) if is_while else _NONE)
            if wider == top:
                break
            top = wider
        if node is self._spot.statement:
            self.in_body |= in_body
        if isinstance(header, ast.Call) and last_word(header.func) == "steps":
            top &= in_body | targets  # The body runs at least once, as a pass has a step.
            top -= targets
        return top | (
            self._use(header) if self._effects > before else self._side_effects(header, top)
        )

    def _try(self, node: ast.Try | ast.TryStar, live: Names) -> Names:
        outer, live = self._handlers, self._block(node.finalbody, live)
        handlers = _NONE.union(*(self._block(each.body, live) for each in node.handlers))
        ended = self._block(node.orelse, live)
        self._handlers = outer | handlers | self._block(node.finalbody, _NONE)
        live = self._block(node.body, ended)
        self._handlers = outer
        return live

    def _statement(self, node: ast.stmt, live: Names) -> Names:
        match node:
            case ast.Assign():
                return self._assign(node.targets, node.value, live)
            case ast.AnnAssign():
                return self._assign([node.target], node.value, live) if node.value else live
            case ast.AugAssign():
                name = root_name(node.target)
                if name in self._clocks:
                    return live
                if name in self._plain and name not in live:
                    return live | self._side_effects(node.value, live)
                return live | self._use(node)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))) as call):
                method = last_word(call.func)
                if method in _OVERWRITING or (method == "reset" and name in self._plain):
                    return live - {name} | self._use(*call.args)
                return live | self._side_effects(call, live)
            case ast.Expr():
                return live | self._side_effects(node.value, live)
            case ast.If():
                return self._branches(node.test, [node.body, node.orelse], live)
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node, live)
            case ast.Try() | ast.TryStar():
                return self._try(node, live)
            case ast.With() | ast.AsyncWith():
                live = self._block(node.body, live) - names_in(
                    *(i.optional_vars for i in node.items)
                )
                return live | self._use(*(item.context_expr for item in node.items))
            case ast.Match():
                bodies = [[], *(case.body for case in node.cases)]
                tests = [part for case in node.cases for part in (case.pattern, case.guard)]
                return self._branches(node.subject, bodies, live) | names_in(*tests)
            case ast.Break() | ast.Continue():
                return self._loops[-1][isinstance(node, ast.Continue)] | self._use()
            case ast.Return() | ast.Raise():
                return self._at_exit | self._use(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                return live - {node.name} | self._use(node) - _own_names(node)
            case ast.Delete() if all(isinstance(target, ast.Name) for target in node.targets):
                return live - names_in(node)
            case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.Import() | ast.ImportFrom():
                return live
        return live | self._use(node)


@functools.lru_cache(64)
def flow_at(spot: Spot, plain: Names = _NONE, counts_printing: bool = False) -> Flow:
    return Flow(spot, plain, counts_printing)


_FEEDING = ("add", "append", "extend", "update", "record", "push")
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def _flat(targets: Iterable[ast.expr]) -> Iterable[ast.expr]:
    for target in targets:
        if isinstance(target, ast.Tuple | ast.List):
            yield from _flat(target.elts)
        else:
            yield target.value if isinstance(target, ast.Starred) else target


def _is_whole(target: ast.expr) -> bool:
    """Whether nothing is left of the old value: `x = `, `x[:] = ` or `x[...] = `."""
    if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
        return ast.unparse(target.slice) in (":", "...")
    return isinstance(target, ast.Name)


def _own_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    nodes = list(ast.walk(function))
    own = {n.arg for n in nodes if isinstance(n, ast.arg)}
    own |= assigned_in(function)
    shared = {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    return own - shared - names_in(*function.args.defaults)
