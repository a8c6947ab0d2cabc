"""Stand in for GPUs that are not there, so that a script written for them runs unmodified.

It is on from the start or not at all, since a script may ask for GPUs long before it uses one. While it is off, it only
watches for the first request for a missing GPU.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from samerun._agent.emulation.gpu import switch
from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import together
from samerun._core.jobs import StandIn

if TYPE_CHECKING:
    import torch


def install(job: StandIn) -> None:
    switch.configure(job)
    when_imported("torch", _attach)


def generator_for(args: Sequence[Any], kwargs: Mapping[str, Any]) -> "torch.Generator | None":
    """The pretend GPU's generator that a random function will draw from when called now with these arguments.

    None means that the stand-in changes nothing: the draw uses its `generator=`, or else its device's default.
    """
    generator: torch.Generator | None = switch.find_generator(args, kwargs)
    return generator


def _attach(torch: ModuleType) -> None:
    from samerun._agent.emulation.gpu import parts

    with together():
        parts.install()
    if switch.on:
        switch.ask("this thread")
