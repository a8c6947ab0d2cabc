"""Turns off the shorter products that an accelerator, or a CPU with oneDNN, would use for float32."""

import torch

from samerun._agent.frameworks import xla
from samerun._agent.loop import steps


def multiply_in_full() -> None:
    """PyTorch has old and new flags, and reading the old ones raises unless both agree. So both are set."""
    torch.set_float32_matmul_precision("highest")
    torch._C._set_cudnn_allow_tf32(False)
    # From 2.9 on. The old flag leaves an operator to inherit what the script set for all backends.
    if hasattr(torch.backends, "fp32_precision"):
        torch._C._set_fp32_precision_setter("generic", "all", "ieee")
        for backend in ("cuda", "mkldnn"):
            for operator in ("all", "matmul", "conv", "rnn"):
                torch._C._set_fp32_precision_setter(backend, operator, "ieee")
    xla.multiply_in_full()


def install() -> None:
    steps.forward_begins.connect(lambda forward: multiply_in_full())
