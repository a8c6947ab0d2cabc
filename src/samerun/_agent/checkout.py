"""Keeps a run in a scratch checkout from using the working tree's code, which would make any two revisions the same.

An editable install, `PYTHONPATH` or a path in the script all lead back there. Imports are sent to the checkout. Any
other read of a file that the revision has otherwise is noted, and samerun then gives no verdict.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlparse

from samerun._agent.hooks.intercept import original
from samerun._agent.user_code import is_installed
from samerun._core.checkout import COMPILED, READ, counterpart
from samerun._core.jobs import Checkout

_open = original(os.open)
# Where projects keep their packages.
_LAYOUTS = ("src", "lib", "python", "")


def install(job: Checkout) -> None:
    sys.addaudithook(functools.partial(_audit, job, set(json.loads(Path(job.changed).read_text()))))

    def for_entry(entry: str) -> Any:
        if (other := counterpart(job, entry)) is None:
            raise ImportError
        return pkgutil.get_importer(other) or _Nothing()

    sys.path_hooks.insert(0, for_entry)
    for entry in [entry for entry in sys.path_importer_cache if counterpart(job, entry)]:
        del sys.path_importer_cache[entry]
    sys.meta_path.insert(0, _Finder(job))


def comes_too_late(job: Checkout) -> bool:
    """Whether this process has imported some of the project already, as where that is a framework itself."""
    built = _built_from(job.tree)
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in ("__main__", "samerun"):
            file = getattr(module, "__dict__", {}).get("__file__")
            if name in built or (isinstance(file, str) and counterpart(job, file)):
                return True
    return False


class _Nothing:
    """For a folder that the revision does not have."""

    def find_spec(self, name: str, target: ModuleType | None = None) -> None:
        return None


class _Finder:
    """Corrects what the other finders have found, since those of editable installs do not go by `sys.path`."""

    def __init__(self, job: Checkout) -> None:
        self._job, self._built = job, _built_from(job.tree)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        if name in self._built and is_installed(spec.origin or next(iter(spec.submodule_search_locations or ()), "")):
            project = counterpart(self._job, self._built[name]) or ""
            found = (PathFinder.find_spec(name, [str(Path(project, layout))]) for layout in _LAYOUTS)
            moved = max(filter(None, found), key=lambda one: one.has_location, default=None)
        elif spec.has_location and (file := counterpart(self._job, spec.origin or "")):
            moved = importlib.util.spec_from_file_location(name, file) if Path(file).is_file() else None
        else:
            return spec
        if moved is None:
            raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
        return moved


@functools.cache
def _built_from(tree: str) -> dict[str, str]:
    """The top-level names of which `pip install .` has installed a copy, each with its project's folder."""
    built: dict[str, str] = {}
    for entry in filter(is_installed, sys.path):
        for file in Path(entry).glob("*.dist-info/direct_url.json"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                source = json.loads(file.read_bytes())
                folder = Path(unquote(urlparse(source["url"]).path)).resolve()
                if not source["dir_info"].get("editable") and folder.is_relative_to(tree):
                    files = importlib.metadata.PathDistribution(file.parent).files or ()
                    built |= {one.parts[0].removesuffix(".py"): str(folder) for one in files if one.suffix == ".py"}
    built.pop("samerun", None)
    return built


def _audit(job: Checkout, changed: set[str], event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "cpython.run_file", "import", "ctypes.dlopen"):
        return
    with contextlib.suppress(OSError, TypeError, ValueError):
        name = os.fsdecode(arguments[event == "import"])
        if event in ("import", "ctypes.dlopen"):
            if os.sep in name and (real := Path(name).resolve()).is_relative_to(job.tree) and not is_installed(name):
                _note(job, COMPILED, str(real))
        elif not (event == "open" and arguments[2] & os.O_WRONLY):
            name = importlib.util.source_from_cache(name) if "__pycache__" in name else name
            # `changed` has each file's name and its real path, so that most opens need no walk along the path.
            is_suspect = name.rpartition(os.sep)[2] in changed or os.path.islink(name)  # noqa: PTH114
            if is_suspect and (path := os.path.realpath(name)) in changed:
                _note(job, READ, path)


def _note(job: Checkout, kind: str, path: str) -> None:
    descriptor = _open(job.notes, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, json.dumps([path, kind]).encode() + b"\n")
    finally:
        os.close(descriptor)
