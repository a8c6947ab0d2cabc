"""Questions that the editors ask of a syntax tree."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from samerun._core.findings import Location
from samerun._driver.fix.patches.source import Edit, NoEdit, Source

# Edits that belong together. An editor offers its best one first.
Proposal = tuple[Edit, ...]
Proposals = Iterator[Proposal]

LOOPS = (ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_CALLERS_FOLLOWED = 3


class Project:
    """The files that may be edited: those in `folder` that a command or a finding names."""

    def __init__(self, folder: Path, files: Iterable[str]) -> None:
        self.folder = folder.resolve()
        self._files = list(dict.fromkeys(Path(file).resolve() for file in files))
        self._sources: dict[Path, Source] = {}

    def source(self, file: str | Path) -> Source:
        path = Path(file).resolve()
        if not path.is_relative_to(self.folder):
            raise NoEdit(f"{path} is outside the working folder")
        if not {"site-packages", "dist-packages"}.isdisjoint(path.relative_to(self.folder).parts):
            raise NoEdit(f"{path.name} belongs to an installed package")
        if path not in self._sources:
            self._sources[path] = Source(path)
        return self._sources[path]

    def sources(self) -> Iterator[Source]:
        for file in self._files:
            try:
                yield self.source(file)
            except NoEdit:
                continue

    def at(self, location: Location) -> tuple[Source, ast.stmt]:
        source = self.source(location.file)
        return source, source.statement_at(location.line)

    def leading_to(self, location: Location) -> Iterator[tuple[Source, ast.stmt]]:
        """The statement at `location`, then the one that calls its function while there is only one, and so on."""
        source, statement = self.at(location)
        for _ in range(_CALLERS_FOLLOWED):
            yield source, statement
            function = scope_of(source, statement)
            if not isinstance(function, ast.FunctionDef):
                return
            name = getattr(next(source.ancestors(function)), "name", "") if function.name == "__init__" else None
            callers = [(other, call) for other in self.sources() for call in calls(other.tree, name or function.name)]
            if len(callers) != 1:
                return
            source, statement = callers[0][0], callers[0][0].statement_of(callers[0][1])


def name_of(node: ast.AST) -> str:
    """The last part of a dotted name, or of the name that a call calls."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")


def calls(node: ast.AST, *names: str) -> list[ast.Call]:
    """In the order of the source. With no `names`, all."""
    found = [call for call in ast.walk(node) if isinstance(call, ast.Call) and (not names or name_of(call) in names)]
    return sorted(found, key=lambda call: (call.lineno, call.col_offset))


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((given.value for given in call.keywords if given.arg == name), None)


def mentions(node: ast.AST, *dotted: str) -> bool:
    return any(isinstance(n, ast.Name | ast.Attribute) and ast.unparse(n) in dotted for n in ast.walk(node))


def assigned(statement: ast.AST) -> list[str]:
    """The plain and dotted names that an assignment binds."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    parts = [part for target in targets for part in (target.elts if isinstance(target, ast.Tuple) else [target])]
    return [ast.unparse(part) for part in parts if isinstance(part, ast.Name | ast.Attribute)]


def scope_of(source: Source, node: ast.AST) -> ast.AST:
    return next((outer for outer in source.ancestors(node) if isinstance(outer, _FUNCTIONS)), source.tree)


def loops_around(source: Source, node: ast.AST) -> list[ast.For | ast.While]:
    """Within its function, innermost first."""
    scope = scope_of(source, node)
    return [loop for loop in source.ancestors(node) if isinstance(loop, LOOPS) and scope_of(source, loop) is scope]


def operand(source: Source, node: ast.expr) -> str:
    """`node`'s code, safe to put before an operator."""
    is_whole = isinstance(node, ast.Name | ast.Attribute | ast.Constant | ast.Call | ast.Subscript)
    return source.code(node) if is_whole else f"({source.code(node)})"
