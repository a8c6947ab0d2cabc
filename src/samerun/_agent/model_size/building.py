"""What the libraries' hooks share: seeing a model being built, and telling samerun's process about it."""

import contextlib
import copy
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import Tensor, nn

from samerun._agent.hooks.intercept import Call, Handler, Layer, intercept, resolve
from samerun._agent.user_code import Frame, user_stack
from samerun._core.jobs import ModelSize
from samerun._core.model_size import Built, Refusal, leave

job = ModelSize("")
_numbers = itertools.count()
# The second holds the code that comes with a model.
_LIBRARIES = ("transformers", "transformers_modules", "diffusers")


class Nesting(threading.local):
    """Whether this thread is inside a call that has been dealt with as a whole."""

    is_inside = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before, self.is_inside = self.is_inside, True
        try:
            yield
        finally:
            self.is_inside = before


def is_a_librarys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def around_constructors(base: str, handler_for: Callable[[type], Handler]) -> None:
    """Intercept the library's own `__init__` of each class under `base`, when it is first used.

    That reaches classes whenever they were imported, and leaves the script's own untouched.
    """
    seen: set[type] = set()

    def new(_: Call, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        owner = next((parent for parent in kind.__mro__ if is_a_librarys(parent) and "__init__" in vars(parent)), None)
        if owner is not None and owner not in seen:
            seen.add(owner)
            found = owner.__module__ in sys.modules and resolve(sys.modules[owner.__module__], owner.__qualname__)
            if found and found[2] is owner:
                intercept(f"{owner.__module__}:{owner.__qualname__}.__init__", Layer.MODEL_SIZE, handler_for(owner))
        return object.__new__(kind)

    intercept(f"{base}.__new__", Layer.MODEL_SIZE, new)


def on_copies(build: Call, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """For building a model once more. A constructor may use up its arguments, or initialise a part that it is given."""

    def again() -> Any:
        if any(isinstance(value, nn.Module | Tensor) for value in (*args, *kwargs.values())):
            raise ValueError("a part that exists already is not copied")
        return build(*copy.deepcopy(args), **copy.deepcopy(kwargs))

    return again


def where() -> Frame:
    return next(iter(user_stack()), Frame("", 0, ""))


def note(name: str, model: nn.Module, sizes: dict[str, list[Any]], source: str = "") -> None:
    if job.shrink:
        # DeepSpeed leaves a sharded parameter empty.
        parameters = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())
        leave(job.folder, Built(name, source, sizes, parameters, *where()[:2]), next(_numbers))


def refuse(reason: str, is_for_memory: bool = False, is_crowded: bool = False) -> NoReturn:
    leave(job.folder, Refusal(reason, is_for_memory, is_crowded))
    raise SystemExit(f"samerun: {reason}")
