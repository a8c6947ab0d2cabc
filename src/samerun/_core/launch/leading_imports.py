"""Read from a script's source, without running it, which libraries a warm parent may import for it."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from samerun._core.launch.python_target import PythonTarget

# Each with the other frameworks that it imports, so that scripts which differ only in those share a parent.
FRAMEWORKS = {
    "accelerate": (),
    "datasets": ("pandas",),
    "diffusers": (),
    "evaluate": ("datasets", "pandas"),
    "lightning": ("torchmetrics",),
    "lightning_fabric": (),
    "pandas": (),
    "peft": ("accelerate", "transformers"),
    "pytorch_lightning": ("torchmetrics",),
    "scipy": (),
    "sentence_transformers": ("accelerate", "transformers"),
    "sklearn": ("scipy",),
    "timm": ("torchvision",),
    "torch_geometric": (),
    "torchmetrics": (),
    "torchvision": (),
    "transformers": ("accelerate",),
    "trl": ("accelerate", "transformers"),
}
# In the place of a name: the installed module is not imported, since it is to be run, but all that it imports is.
AS_MAIN = "__main__"
_LIBRARIES = {"functorch", "numpy", "torch", *FRAMEWORKS}
# torch imports these when the first optimizer, loader or DDP model is used. "?" allows for versions without one.
_TORCH = (
    "torch",
    "?:numpy.random",
    "?:torch.distributed",
    "?:torch._dynamo",
    "?:torch.distributed.algorithms.join",
    "?:torch.profiler._cupti_monitor",
)
# It may import TensorFlow.
_NEVER = "torch.utils.tensorboard"
_MOST_FILES = 100


def preloads(target: PythonTarget, cwd: Path, python_path: Sequence[str]) -> list[str]:
    """What to import, as "module" or "module:name". Nothing if the script is better started cold."""
    script = (cwd / target.name).resolve()
    # What `pip install --target` has filled holds libraries, as site-packages does.
    own = [cwd / entry for entry in python_path if not any((cwd / entry).glob("*.dist-info"))]
    scan = _Scan([cwd if target.is_module else script.parent, *own])
    if target.is_module:
        if not scan.follow(f"{target.name}.__main__", scan.roots) and library_of(target.name) in _LIBRARIES:
            scan.found.append(f"{target.name}:{AS_MAIN}")
    elif script.suffix != ".pyc":
        scan.read(script)
    found = list(dict.fromkeys(scan.found))
    if any(library_of(name) != "numpy" for name in found) or (scan.torch_later and not scan.sets_variables):
        return [*_TORCH, *found]
    return []


def imported_by(file: Path) -> list[str]:
    """In its functions too, where a library's script puts its imports to keep `--help` quick."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    statements = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    absolute = (target for node in statements if not getattr(node, "level", 0) for target in _targets(node))
    return [] if any(map(_sets_variable, nodes)) else [name for name in absolute if library_of(name) in _LIBRARIES]


def library_of(target: str) -> str:
    return target.removeprefix("?:").partition(":")[0].partition(".")[0]


class _Scan:
    """Follows module-level imports through the user's own files, until a line sets an environment variable."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = roots
        self.found: list[str] = []
        self.sets_variables = self.torch_later = False
        self._seen: set[Path] = set()

    def read(self, file: Path) -> None:
        if file in self._seen or len(self._seen) >= _MOST_FILES:
            return
        self._seen.add(file)
        try:
            module = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            return
        for statement in module.body:
            if self.sets_variables:
                return
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._take(statement, file)
            elif isinstance(statement, ast.Try) and isinstance(first := statement.body[0], ast.Import | ast.ImportFrom):
                self._take(first, file, "?:")
                self._look_inside(statement)
            else:
                self._look_inside(statement)

    def follow(self, module: str, roots: Sequence[Path]) -> bool:
        """Read the files that importing `module` runs. False if it is not the user's."""
        parts = [part for part in module.split(".") if part]
        for root in roots:
            paths = [root.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
            files = [file for path in paths for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()]
            for file in files:
                self.read(file)
            if files:
                return True
        return False

    def _take(self, statement: ast.Import | ast.ImportFrom, file: Path, prefix: str = "") -> None:
        level = statement.level if isinstance(statement, ast.ImportFrom) else 0
        roots = file.parents[level - 1 : level] if level else self.roots
        for target in _targets(statement):
            dotted = target.replace(":", ".")
            if self.follow(dotted, roots) or level or dotted.startswith(_NEVER):
                continue
            if library_of(target) in _LIBRARIES:
                self.found.append(prefix + target.removesuffix(":*"))

    def _look_inside(self, statement: ast.stmt) -> None:
        runs_now = not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        for node in ast.walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.torch_later |= any(library_of(target) in {"torch", *FRAMEWORKS} for target in _targets(node))
            elif runs_now and _sets_variable(node):
                self.sets_variables = True


def _targets(statement: ast.Import | ast.ImportFrom) -> Iterator[str]:
    for alias in statement.names:
        yield alias.name if isinstance(statement, ast.Import) else f"{statement.module or ''}:{alias.name}"


def _sets_variable(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return _last_name(node.value) == "environ" and not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.Attribute) and node.attr in ("setdefault", "update", "pop"):
        return _last_name(node.value) == "environ"
    return isinstance(node, ast.Call) and _last_name(node.func) in ("putenv", "load_dotenv")


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)
