"""Keyed dropout against PyTorch's own, forward and backward: time, and memory kept.

The time is one thread's CPU time, or on a GPU the time until it has finished.

Run: python benchmarks/dropout.py [--device cuda]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from samerun import invariant

SHAPES = [(32, 128, 768), (8, 12, 128, 128), (32, 256)]
ROUNDS = 21


def now(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def seconds(layer: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor) -> float:
    start = now(x.device)
    torch.autograd.grad(layer(x), x, gradient)
    return now(x.device) - start


def bytes_kept(layer: Callable[[Tensor], Tensor], x: Tensor) -> int:
    kept: list[int] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: x):
        layer(x)
    return sum(kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    torch.set_num_threads(1)
    invariant.seed(0)
    layers = [nn.Dropout(0.1), invariant.Dropout(0.1)]
    for shape in SHAPES:
        x, gradient = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape, device=device)
        with invariant.at(0, range(shape[0])):
            # In turns, so that a change in the machine's load falls on both.
            rounds = [[seconds(layer, x, gradient) for layer in layers] for _ in range(ROUNDS)]
            plain_bytes, keyed_bytes = (bytes_kept(layer, x) / x.numel() for layer in layers)
        plain, keyed = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{' x '.join(map(str, shape))}: PyTorch {plain * 1e3:.2f} ms, keyed {keyed * 1e3:.2f} ms, "
            f"speed-up {plain / keyed:.2f}; bytes kept per element {plain_bytes:g} and {keyed_bytes:g}"
        )


if __name__ == "__main__":
    main()
