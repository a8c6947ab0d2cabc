"""Reach the references to file functions that are not module attributes, which the interception layer cannot."""

import builtins
import functools
import io
import os
import sys
from types import FunctionType, ModuleType
from typing import Any

from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Handler, original
from samerun._agent.sandbox import files
from samerun._agent.sandbox.overlay import Overlay


def install(overlay: Overlay) -> None:
    wrappers = [builtins.open, *(getattr(os, name) for name in files.handlers(overlay))]
    by_original = {id(original(wrapper)): wrapper for wrapper in wrappers}
    # shutil picks its methods by looking functions up in these.
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update(wrapper for wrapper in wrappers if original(wrapper) in supported)
    by_identity = {**by_original, **{id(wrapper): wrapper for wrapper in wrappers}}
    for name in ("pathlib", "glob", "tempfile"):
        when_imported(name, functools.partial(_update_classes, by_identity))
    # np.savetxt and np.loadtxt keep `open` in a table.
    if datasource := sys.modules.get("numpy.lib._datasource"):
        datasource._file_openers._file_openers[None] = builtins.open
    redirect_class(io, "FileIO", functools.partial(files.open_file, overlay, 2))


def redirect_class(module: ModuleType, name: str, handler: Handler) -> None:
    """Put `handler` around the construction of a native class, which cannot be patched, and keep `isinstance` true."""
    native: Any = getattr(module, name)
    kind: Any = type(native)

    class Redirecting(kind):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return handler(native, *args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, native) if cls is stand_in else bool(super().__instancecheck__(instance))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, native) if cls is stand_in else bool(super().__subclasscheck__(other))

    stand_in = Redirecting(name, (native,), {"__module__": module.__name__})
    setattr(module, name, stand_in)


def _update_classes(wrappers: dict[int, Call], module: ModuleType) -> None:
    """These modules keep functions as class attributes and as default arguments."""
    for owner in [value for value in vars(module).values() if isinstance(value, type)]:
        for name, value in list(vars(owner).items()):
            function = value.__func__ if isinstance(value, staticmethod) else value
            if id(function) in wrappers:
                setattr(owner, name, staticmethod(wrappers[id(function)]))
            elif isinstance(function, FunctionType) and function.__defaults__:
                function.__defaults__ = tuple(wrappers.get(id(default), default) for default in function.__defaults__)
