"""What the script's source and variables say of its loops, so that skimming does not change where they end."""

import ast
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from samerun._agent import frameworks
from samerun._agent.frameworks.base import Loop
from samerun._agent.skim.syntax import beyond_printing, called, tree_of
from samerun._agent.user_code import is_users

_Loop = ast.For | ast.While
LOOP_OWNERS = frameworks.every(lambda one: one.packages if one.runs_the_loop else ())
_PASSING_ON = ("enumerate", "tqdm")
_DEEPEST = 3
_MOST_MEMBERS = 256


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
