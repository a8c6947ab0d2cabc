"""Rounds off ReLU's kink in the backward pass, alike on both sides. The forward pass stays as it is.

Among millions of activations, rounding tips some over zero in every step, and each takes its whole gradient along.
"""

from typing import Any

import torch
from torch import Tensor

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.replay import stage

# The gradient rises from nothing at zero to its whole size here. It must not depend on the batch.
_WIDTH = 2.0**-3
_TARGETS = ("torch:relu", "torch:relu_", "torch:Tensor.relu", "torch:Tensor.relu_")


def _relu(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    output = call(*args, **kwargs)
    if type(output) is Tensor and output.requires_grad and not torch._C._are_functorch_transforms_active():
        stage.note(stage.report.neutralised, "ReLU's kink (rounded off in the backward pass)")
        values = output.detach()
        output.register_hook(lambda gradient: None if gradient is None else gradient * (values / _WIDTH).clamp(max=1))
    return output


def install() -> None:
    for target in _TARGETS if stage.told.smooth else ():
        intercept(target, Layer.REPLAY, _relu)
