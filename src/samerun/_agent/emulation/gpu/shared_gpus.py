"""On a machine with some GPUs, but fewer than the script asks for: GPU k is played by GPU k modulo their number.

Tensors, generators and autocast are real there, so only the names of devices change.
"""

from typing import Any

from samerun._agent.emulation.gpu import devices, requests, switch
from samerun._agent.hooks.intercept import Call, Layer, intercept

_LIKE = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")


def install() -> None:
    # `set_device`, streams, properties and memory statistics all read their argument through this.
    intercept("torch.cuda._utils:_get_device_index", Layer.STAND_IN, _index)
    if switch.on:
        _start()


def _start() -> None:
    intercept("torch.cuda:device_count", Layer.STAND_IN, _count)
    for name in _LIKE:
        intercept(f"torch:{name}_like", Layer.STAND_IN, requests.make)


def _index(call: Call, device: Any, *args: Any, **kwargs: Any) -> Any:
    return call(devices.translate(device, "the GPU {!r}"), *args, **kwargs)


def _count(call: Call) -> int:
    real: int = call()
    return max(real, switch.count()) if switch.caller_is_told() else real
