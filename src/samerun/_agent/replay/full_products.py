"""Turns off the shorter products that an accelerator would use for float32."""

import torch

from samerun._agent.frameworks import xla
from samerun._agent.loop import steps


def _full_products(forward: steps.Forward) -> None:
    if torch.cuda.is_initialized():
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    xla.multiply_in_full()


def install() -> None:
    steps.forward_begins.connect(_full_products)
