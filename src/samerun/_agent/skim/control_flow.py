"""What the script's source and variables say of its loops and callbacks, so that skimming changes no outcome."""

import ast
import functools
import inspect
import itertools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from samerun._agent import frameworks
from samerun._agent.frameworks.base import Loop
from samerun._agent.user_code import is_users

_Loop = ast.For | ast.While
LOOP_OWNERS = frameworks.every(lambda one: one.packages if one.runs_the_loop else ())
_PASSING_ON = ("enumerate", "tqdm")
_DEEPEST = 3
_MOST_MEMBERS = 256

_PRINTING = ("print", "info", "debug", "set_description", "set_postfix", "log", "log_dict")

_TRUSTED = ("builtins", "abc", "typing", "torch", *LOOP_OWNERS)


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def framework_loop() -> Loop | None:
    """The one that the caller is inside."""
    return next((loop for frame in frames() for one in frameworks.ALL if (loop := one.loop_at(frame))), None)


@functools.cache
def _around(file: str, line: int) -> list[ast.stmt]:
    """The statements that hold a line, outermost first."""
    nodes = ast.walk(tree) if (tree := tree_of(file)) else ()
    return [node for node in nodes if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)]


def _loops(frame: FrameType) -> list[_Loop]:
    return [node for node in _around(frame.f_code.co_filename, frame.f_lineno) if isinstance(node, _Loop)]


def _has_exit(loop: _Loop) -> bool:
    return isinstance(loop, ast.While) or any(
        isinstance(node, ast.Break | ast.Return) or called(node) in ("exit", "quit", "SystemExit")
        for node in ast.walk(loop)
    )


def may_leave_early() -> bool:
    """Whether the training loop may end on a metric, as early stopping does. Skimming makes every metric stall."""
    if any((frame.f_globals.get("__name__") or "").startswith(LOOP_OWNERS) for frame in frames()):
        return True
    loops = [loop for frame in frames() if is_users(frame) for loop in _loops(frame)]
    return not loops or any(map(_has_exit, loops))


def reads_to_the_end(loader: Any) -> bool:
    """Whether the batch that is being asked for goes to a plain `for batch in loader` with no way out."""
    frame = next((frame for frame in frames() if is_users(frame)), None)
    loop = next(reversed(_loops(frame)), None) if frame else None
    if frame is None or not isinstance(loop, ast.For) or frame.f_lineno >= loop.body[0].lineno or _has_exit(loop):
        return False
    if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(loop)):
        return False
    source = loop.iter
    while isinstance(source, ast.Call) and called(source) in _PASSING_ON and source.args:
        source = source.args[0]
    value = _value_of(source, frame)
    return value is loader or (type(value).__module__.startswith("tqdm.") and value.iterable is loader)


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, frame), "__dict__", {}).get(node.attr)
    return frame.f_locals.get(node.id, frame.f_globals.get(node.id)) if isinstance(node, ast.Name) else None


def counters() -> dict[str, int]:
    """The whole numbers and lengths within the script's reach. One that moves with the steps may steer the script."""
    found: dict[str, int] = {}
    for depth, frame in enumerate(filter(is_users, frames())):
        for name, value in {**frame.f_globals, **frame.f_locals}.items():
            numbers = dict(_numbers(f"{depth}.{name}", value, 0)) if not name.startswith("__") else {}
            if numbers and not (type(value) is int and _is_only_printed(frame.f_code.co_filename, name)):
                found.update(numbers)
    return found


def _numbers(path: str, value: Any, depth: int) -> Iterator[tuple[str, int]]:
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, itertools.count):
        yield path, hash(repr(value))
    elif isinstance(value, int) or (library == "numpy" and type(value).__name__.startswith("int")):
        yield path, int(value)
    elif type(value).__name__ == "Tensor" and value.dim() == 0 and not value.is_floating_point():
        yield path, value._version ^ id(value)
    elif isinstance(value, FunctionType | GeneratorType):
        for name, member in _captured(value).items() if depth < _DEEPEST - 1 else ():
            yield from _numbers(f"{path}.{name}", member, _DEEPEST - 1)
    elif depth < _DEEPEST and not isinstance(value, ModuleType | type) and library != "tqdm":
        if isinstance(value, list | dict):
            yield path, len(value)
        # torch's own counts, such as a scheduler's, are advanced by the leap.
        if library != "torch":
            members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            pairs = enumerate(value) if isinstance(value, list) and len(value) < 4 else members.items()
            for key, member in itertools.islice(pairs, _MOST_MEMBERS):
                yield from _numbers(f"{path}.{key}", member, depth + 1)


def _captured(value: "FunctionType | GeneratorType[Any, Any, Any]") -> dict[str, Any]:
    """A helper can count in its closure, or in a variable of its own module."""
    if isinstance(value, GeneratorType):
        return inspect.getgeneratorlocals(value)
    try:
        variables = inspect.getclosurevars(value)
    except ValueError:
        return {}
    return {**variables.globals, **variables.nonlocals}


@functools.cache
def _is_only_printed(file: str, name: str) -> bool:
    """As `step` is in `if step % 100 == 0: print(step)`."""
    if (tree := tree_of(file)) is None:
        return False
    names = (node for node in beyond_printing(tree) if isinstance(node, ast.Name))
    return not any(node.id == name and isinstance(node.ctx, ast.Load) for node in names)


@functools.cache
def tree_of(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(file)) or "?")
    except (SyntaxError, ValueError):
        return None


def name_of(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def called(node: ast.AST) -> str:
    function = getattr(node, "func", None)
    return name_of(function) if function else ""


def beyond_printing(tree: ast.AST) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        if not _prints(node := pending.pop()):
            yield node
            pending.extend(ast.iter_child_nodes(node))


def _prints(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return all(map(_prints, [*node.body, *node.orelse]))
    if not (isinstance(node, ast.Expr) and called(node.value) in _PRINTING):
        return False
    # `print(evaluate(model))` does more than print.
    inner = [part for part in ast.walk(node.value) if isinstance(part, ast.Call) and part is not node.value]
    return all(called(part) in ("item", "format", "len", "float", "round", "get_last_lr") for part in inner)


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
