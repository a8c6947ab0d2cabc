"""The stand-in, as a framework's module sees it."""

import torch

from samerun._agent import frameworks
from samerun._agent.emulation.gpu import devices, switch


class _Gpus:
    ask = staticmethod(switch.ask)
    count = staticmethod(switch.count)
    device = staticmethod(devices.substitute)

    def is_on(self) -> bool:
        return switch.on

    def own_device(self, local_rank: int) -> torch.device:
        if devices.selected is None:
            devices.selected = local_rank
        return devices.substitute(devices.current())

    def calling_module(self) -> str:
        return switch.module_of(switch.caller())


def install() -> None:
    for framework in frameworks.ALL:
        framework.stand_in(_Gpus())
