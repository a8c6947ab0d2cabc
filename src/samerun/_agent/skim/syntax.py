"""Reading the script's source."""

import ast
import functools
import linecache
from collections.abc import Iterator

_PRINTING = ("print", "info", "debug", "set_description", "set_postfix", "log", "log_dict")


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
