"""One module for each framework, with all that samerun knows of its insides. None imports torch or its framework."""

from collections.abc import Callable, Iterable

from samerun._agent.frameworks import accelerate, companions, lightning, transformers, xla
from samerun._agent.frameworks.base import Framework

# One that builds on another comes before it.
ALL: tuple[Framework, ...] = (
    lightning.Lightning(),
    transformers.Transformers(),
    accelerate.Accelerate(),
    xla.Xla(),
    companions.Datasets(),
    companions.DeepSpeed(),
    companions.Hydra(),
    companions.Ray(),
    companions.TorchMetrics(),
    companions.TorchVision(),
    companions.WebDataset(),
)


def every(names: Callable[[Framework], Iterable[str]]) -> tuple[str, ...]:
    """One fact, of all the frameworks together."""
    return tuple(name for framework in ALL for name in names(framework))
