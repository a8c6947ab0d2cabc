"""Which module is running right now, by a name that is the same on both sides."""

import threading
from typing import Any

from torch import nn

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import models, scattering
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.replay import stage
from samerun._core.replay import Frame


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []


_running = _Running()
_names: ByIdentity[str] = ByIdentity()


def name_of(module: nn.Module) -> str:
    """Empty for a module without weights, so that `nn.Dropout` and `F.dropout` in its parent are one place."""
    if module not in _names:
        _names[module] = ""
        for model in models.known_models() if next(module.parameters(), None) is not None else ():
            for name, part in model.modules():
                if not _names.get(part) and next(part.parameters(), None) is not None:
                    _names[part] = f"{model.key}/{name}"
    return _names[module]


def running() -> list[nn.Module]:
    """Outermost first, without wrappers."""
    return [module for module in _running.modules if not models.is_transparent(type(module))]  # type: ignore[arg-type]


def innermost() -> str:
    return next(filter(None, map(name_of, reversed(running()))), "")


def place_of_innermost() -> Frame | None:
    """A layer of torch's own gets its settings where it is built."""
    module = next(reversed(running()), None)
    is_torchs = module is not None and type(module).__module__.startswith("torch.nn.")
    return (stage.here(models.built_at(module)) if module is not None and is_torchs else None) or stage.here()


def _call(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    modules = _running.modules
    modules.append(scattering.original_of(module))
    try:
        return call(module, *args, **kwargs)
    finally:
        modules.pop()


def install() -> None:
    intercept("torch.nn:Module._call_impl", Layer.REPLAY, _call)
