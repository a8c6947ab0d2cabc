"""Turn a function into a command that calls it in new processes."""

import contextlib
import dataclasses
import functools
import io
import marshal
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from samerun._core.errors import SamerunError
from samerun._core.launch.leading_imports import FRAMEWORKS
from samerun._driver.api.cells import Cells
from samerun._driver.launch import Command

# Its imports tell a warm interpreter what to load. The guard is for loader workers that are spawned.
_SCRIPT = """\
{note}import pickle
import sys

import torch
{imports}
sys.path[:] = {path!a}
if __name__ == "__main__":
    with open({payload!a}, "rb") as file:
        function, args = pickle.load(file)
    function(*args)
"""
_PORT_MARKS = (b"MASTER_PORT", b"tcp://", b"init_method")


@dataclasses.dataclass(frozen=True)
class _Call(Command):
    label: str = ""

    def __str__(self) -> str:
        return self.label


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, cells: Cells) -> None:
        super().__init__(file)
        self._cells = cells

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(self._cells.on_disk(value)),)
        return super().reducer_override(value)


def function_command(function: Callable[..., object], args: Sequence[object], cells: Cells) -> Command:
    """The command's files go into the folder of `cells`."""
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    name = getattr(inner, "__name__", type(inner).__name__)
    pickled = io.BytesIO()
    try:
        with _by_value(sys.modules.get(getattr(inner, "__module__", ""))):
            _Pickler(pickled, cells).dump((function, tuple(args)))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise SamerunError(
            f"`{name}` cannot be sent to other processes: {str(error).rstrip('.')}. "
            "Make that object inside the function, and not in an argument or a global variable that it uses."
        ) from None
    content = pickled.getvalue()
    script = cells.folder / f"call-{uuid.uuid4().hex[:8]}.py"
    payload = script.with_suffix(".pickle")
    payload.write_bytes(content)
    script.write_text(
        _SCRIPT.format(
            # A check reads the script to learn whether its two sides would meet on one port.
            note="# It may choose its own MASTER_PORT.\n" * any(mark in content for mark in _PORT_MARKS),
            imports="".join(f"import {f}\n" for f in FRAMEWORKS if f in sys.modules and f.encode() in content),
            path=list(map(str, sys.path)),
            payload=str(payload),
        )
    )
    has_arguments = args or inner is not function
    return _Call((sys.executable, str(script)), label=f"{name}({'...' if has_arguments else ''})")


@contextlib.contextmanager
def _by_value(module: ModuleType | None) -> Iterator[None]:
    """Send a module's functions whole if a new process could not import it, as with many of pytest's test files."""
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value() or _is_importable(module):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _is_importable(module: ModuleType) -> bool:
    parts = module.__name__.split(".")
    # pytest's finder stays behind in this process.
    finders = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("_pytest")]
    spec = None
    for depth in range(len(parts)):
        name, folders = ".".join(parts[: depth + 1]), list(spec.submodule_search_locations or ()) if spec else None
        if (spec := next(filter(None, (finder.find_spec(name, folders) for finder in finders)), None)) is None:
            return False
    return spec is not None and spec.origin == getattr(module, "__file__", spec.origin)
