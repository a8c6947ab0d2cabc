"""How new code refers to a module, the rank and the number of processes, in the script's own words if it has any."""

import ast
from typing import NamedTuple

from samerun._driver.fix.patches.source import Edit, NoEdit, Source
from samerun._driver.fix.patches.syntax import assigned, name_of, scope_of

_RANK = ("get_rank", "process_index", "global_rank", "RANK")
_PROCESSES = ("get_world_size", "num_processes", "world_size", "WORLD_SIZE")


class Phrase(NamedTuple):
    """An expression, and the import that it needs."""

    code: str
    edits: tuple[Edit, ...] = ()


def module(source: Source, name: str, above: ast.stmt) -> Phrase:
    imports = [node for node in source.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    imports = [node for node in imports if node.lineno < above.lineno]
    for statement in imports:
        package = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
        for alias in statement.names:
            if package + alias.name == name:
                return Phrase(alias.asname or alias.name)
    plain = {
        alias.name.partition(".")[0]
        for s in imports
        if isinstance(s, ast.Import)
        for alias in s.names
        if not alias.asname
    }
    if name.partition(".")[0] in plain:
        return Phrase(name)
    if not imports:
        raise NoEdit(f"{source.path.name} has no imports to add `{name}` to")
    if name == "os" and getattr(imports[0], "module", None) != "__future__":
        return Phrase(name, (source.before(imports[0], ["import os"]),))
    return Phrase(name, (source.after(imports[-1], [f"import {name}"]),))


def rank(source: Source, above: ast.stmt) -> Phrase:
    return _own(source, above, _RANK, "process_index") or _from_launcher(source, above, "RANK", 0)


def processes(source: Source, above: ast.stmt) -> Phrase:
    return _own(source, above, _PROCESSES, "num_processes") or _from_launcher(source, above, "WORLD_SIZE", 1)


def _own(source: Source, above: ast.stmt, marks: tuple[str, ...], of_accelerator: str) -> Phrase | None:
    """A variable that is surely set by then: one that a block around the statement assigns, further up."""
    for outer in (above, *source.ancestors(above)):
        for earlier in source.block_of(outer) if isinstance(outer, ast.stmt) else ():
            if not isinstance(earlier, ast.Assign) or earlier.lineno >= above.lineno:
                continue
            values = earlier.value.elts if isinstance(earlier.value, ast.Tuple) else [earlier.value]
            for name, value in zip(assigned(earlier), values, strict=False):
                if name_of(value) == "Accelerator":
                    return Phrase(f"{name}.{of_accelerator}")
                if _only_reads(value, marks) and len(values) == len(assigned(earlier)):
                    return Phrase(name)
    # As `torch.multiprocessing.spawn` passes them, which sets no variable.
    parameters = getattr(getattr(scope_of(source, above), "args", None), "args", ())
    wanted = "rank" if marks is _RANK else "world_size"
    return Phrase(wanted) if any(parameter.arg == wanted for parameter in parameters) else None


def _only_reads(value: ast.expr, marks: tuple[str, ...]) -> bool:
    """`dist.get_rank()` does, and `dist.get_rank() == 0` does not."""
    if isinstance(value, ast.IfExp):
        return _only_reads(value.body, marks)
    if isinstance(value, ast.Call) and name_of(value) in ("int", "get", "getenv") and value.args:
        return _only_reads(value.args[0], marks)
    if isinstance(value, ast.Subscript):
        return _only_reads(value.slice, marks)
    return (value.value if isinstance(value, ast.Constant) else name_of(value)) in marks


def _from_launcher(source: Source, above: ast.stmt, variable: str, default: int) -> Phrase:
    os = module(source, "os", above)
    return Phrase(f'int({os.code}.environ.get("{variable}", {default}))', os.edits)
