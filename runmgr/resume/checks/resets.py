"""What the code sets anew in every turn of the running loop, so that its old value is not used."""

import ast
import inspect
import re
from collections.abc import Callable, Collection, Iterable

from runmgr.resume.checks.source import FUNCTIONS, last_word, spot_of
from runmgr.resume.checks.survey import Survey

_COUNTER = re.compile(r"\w*(epoch|step|iter)\w*|it?")

Test = Callable[[ast.AST], bool]


def sets_mode(survey: Survey, names: Collection[str]) -> bool:
    """Whether each turn calls `.train`, or begins with `.eval`, on a module of such a name."""
    if _begins_with_eval(_turn(survey), names):
        return True
    return _in_each_turn(survey, lambda node: _is(node, names, "train"))


def _begins_with_eval(block: list[ast.stmt], names: Collection[str]) -> bool:
    uses = (each for each in block if any(last_word(node) in names for node in ast.walk(each)))
    match next(uses, None):
        case ast.Expr(value=ast.Call(func=method)):
            return _is(method, names, "eval")
        case ast.For(body=body) | ast.While(body=body) | ast.With(body=body):
            return _begins_with_eval(body, names)
    return False


def reads_gradient(survey: Survey, name: str) -> bool:
    return _has_gradient(survey.files(), name)


def clears_gradient(survey: Survey, name: str, modules: Collection[str]) -> bool:
    """Whether each turn clears `name.grad`, itself or through one of the modules that hold it."""

    def clears(node: ast.AST) -> bool:
        match node:
            case ast.Attribute(attr="zero_" | "fill_" | "copy_"):
                return _has_gradient([node.value], name)
            case ast.Assign():
                return _has_gradient(node.targets, name)
        return _is(node, modules, "zero_grad")

    return _in_each_turn(survey, clears)


def _is(node: ast.AST, owners: Collection[str], attribute: str) -> bool:
    """Whether it is `owner.attribute`."""
    return (
        isinstance(node, ast.Attribute)
        and node.attr == attribute
        and last_word(node.value) in owners
    )


def _has_gradient(trees: Iterable[ast.AST], name: str) -> bool:
    return any(_is(node, [name], "grad") for tree in trees for node in ast.walk(tree))


def _turn(survey: Survey) -> list[ast.stmt]:
    """The body of the innermost running loop. Outside a loop, all of the running functions."""
    frames = (f for f in survey.frames if not f.f_code.co_flags & inspect.CO_GENERATOR)
    spots = list(filter(None, map(spot_of, frames)))
    for spot in spots:
        for statement in reversed(spot.statements):
            if isinstance(statement, ast.For | ast.While):
                return statement.body
    return [statement for spot in spots for statement in spot.scope.body]


def _in_each_turn(survey: Survey, does: Test) -> bool:
    """We do not follow calls, so any function that is not running may be part of the turn."""
    running = {spot.scope for spot in map(spot_of, survey.frames) if spot}
    nodes = (node for file in survey.files() for node in ast.walk(file))
    others = [node.body for node in nodes if isinstance(node, FUNCTIONS) and node not in running]
    return any(_always(each, does) for body in (_turn(survey), *others) for each in body)


def _always(node: ast.AST, does: Test) -> bool:
    if isinstance(node, FUNCTIONS) or (isinstance(node, ast.If) and _is_occasional(node)):
        return False
    return does(node) or any(_always(child, does) for child in ast.iter_child_nodes(node))


def _is_occasional(choice: ast.If) -> bool:
    """Whether it may act in one turn and not in the next, unlike `if ema:` or `if epoch > 2:`."""
    match choice.orelse:
        case [ast.If() as further]:
            return _is_occasional(further) or (not further.orelse and _may_flip(choice.test))
        case []:
            return _may_flip(choice.test)
    return False


def _may_flip(test: ast.AST) -> bool:
    match test:
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return False
        case ast.Compare(ops=[ast.Gt() | ast.GtE()]):
            return not _COUNTER.fullmatch(last_word(test.left))
        case ast.Compare() | ast.Call() | ast.BinOp():
            return True
    return any(map(_may_flip, ast.iter_child_nodes(test)))
