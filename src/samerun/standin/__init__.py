"""Stand in for GPUs that are not there, so that a script written for them runs unmodified.

It lies dormant until the script asks for a missing GPU. From then on the user's code sees GPUs, while libraries
still see the CPU and so make no real CUDA call.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from samerun.inject.imports import when_imported
from samerun.inject.intercept import together
from samerun.standin import switch
from samerun.standin.missing import explain_missing_device

if TYPE_CHECKING:
    import torch

__all__ = ["LIMITS", "explain_missing_device", "generator_for", "install"]

LIMITS = (
    "The stand-in cannot show what only real GPUs do: their kernels' rounding and nondeterminism, "
    "compiled code, NCCL, races between streams, running out of memory, or a tensor left on the wrong device."
)


def install(options: Mapping[str, Any]) -> None:
    """Lie in wait in this process.

    - `gpus`: how many GPUs the script is told of.
    - `marker`: a file that the first request for a missing GPU creates, as JSON with `asked_for`, `file` and `line`.
    - `eager`: be on from the start, so that `torch.cuda.is_available()` is true.
    - `hint`: a file like the marker, created when a dormant run gives its GPU a seed of its own. That seed does
      nothing on the CPU, so only an eager run draws its noise as the real one would.
    """
    switch.configure(options)
    when_imported("torch", _attach)


def generator_for(args: Sequence[Any], kwargs: Mapping[str, Any]) -> "torch.Generator | None":
    """The pretend GPU's generator that a random function will draw from when called now with these arguments.

    None means that the stand-in changes nothing: the draw uses its `generator=`, or else its device's default.
    """
    generator: torch.Generator | None = switch.find_generator(args, kwargs)
    return generator


def _attach(torch: ModuleType) -> None:
    from samerun.standin import parts

    with together():
        parts.install()
    if switch.settings.eager and switch.present < switch.settings.gpus:
        switch.turn_on()
