"""Whether the code that a user hands to a framework would notice steps being left out."""

import ast
import inspect
from types import CodeType

from samerun._agent.frameworks.base import Loop
from samerun._agent.skim.control_flow import LOOP_OWNERS
from samerun._agent.skim.syntax import beyond_printing, name_of, tree_of

_TRUSTED = ("builtins", "abc", "typing", "torch", *LOOP_OWNERS)


def act_on_the_step(loop: Loop) -> bool:
    """Whether the user's own methods may set a rate, or depend on the step's number or on a count of their own."""
    bases = (kind for part in loop.extensions() for kind in type(part).__mro__)
    kinds = {kind for kind in bases if kind.__module__.partition(".")[0] not in _TRUSTED}
    members = [member for kind in kinds for member in vars(kind).values() if inspect.isfunction(member)]
    codes = [getattr(inspect.unwrap(member), "__code__", member.__code__) for member in members]
    # A dataclass's methods are generated, and have no file.
    definitions = {code: _definition(code) for code in codes if code.co_filename != "<string>"}
    if None in definitions.values() or any(map(_sets_a_rate, {code.co_filename for code in definitions})):
        return True
    nodes = [(code, node) for code, tree in definitions.items() if tree for node in beyond_printing(tree)]
    counted = {name_of(target) for code, node in nodes if code.co_name != "__init__" for target in _changed_by(node)}
    tests = [node.test for _, node in nodes if isinstance(node, ast.If | ast.IfExp | ast.While)]
    if any(isinstance(part, ast.Attribute) and part.attr in counted for test in tests for part in ast.walk(test)):
        return True
    return any(_reads_the_step(loop, code, node) for code, node in nodes)


def _changed_by(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        return [node]
    return [node.value] if isinstance(node, ast.Attribute) and node.attr in ("append", "extend") else []


def _definition(code: CodeType) -> ast.AST | None:
    for node in ast.walk(tree) if (tree := tree_of(code.co_filename)) else ():
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = next(iter(getattr(node, "decorator_list", ())), node)
            if first.lineno == code.co_firstlineno:
                return node
    return None


def _sets_a_rate(file: str) -> bool:
    """Anywhere in the file, since a hook may leave it to a helper."""
    nodes = ast.walk(tree) if (tree := tree_of(file)) else ()
    stored = (node.slice for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
    return any(isinstance(key, ast.Constant) and key.value == "lr" for key in stored)


def _reads_the_step(loop: Loop, method: CodeType, node: ast.AST) -> bool:
    if not isinstance(getattr(node, "ctx", None), ast.Load):
        return False
    if isinstance(node, ast.Attribute):
        return node.attr in loop.step_numbers or f"{name_of(node.value)}.{node.attr}" in loop.step_numbers
    place = loop.batch_number_places.get(method.co_name)
    arguments = method.co_varnames[: method.co_argcount]
    by_place = place is not None and len(arguments) > 2 and name_of(node) == arguments[place]
    return by_place or name_of(node) in loop.step_numbers
