"""CPU time of a training step under the GPU stand-in and each emulated arithmetic, as a ratio to a plain step.

Run: python benchmarks/emulation_cost.py
"""

import multiprocessing
import time

import torch
from torch import nn

from samerun._agent.emulation import gpu, precision
from samerun._core.jobs import StandIn

MODELS = {
    "2-layer MLP, width 32": (lambda: nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.Linear(32, 32)), (16, 32), 200),
    "Transformer layer, width 256": (lambda: nn.TransformerEncoderLayer(256, 4, 1024), (64, 4, 256), 3),
}
SETUPS = ("plain", "dormant", "on", *precision.ARITHMETICS)
ROUNDS = 7


def serve(setup: str, connection) -> None:
    torch.set_num_threads(1)
    started = time.process_time()
    if setup in precision.ARITHMETICS:
        precision.install(setup)
    elif setup != "plain":
        gpu.install(StandIn(1, on=setup == "on"))
    connection.send(time.process_time() - started)
    device = "cuda" if setup == "on" else "cpu"
    while name := connection.recv():
        build, shape, steps = MODELS[name]
        model = build().to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        started = time.process_time()
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(shape).to(device)).square().mean().backward()
            optimizer.step()
        connection.send(time.process_time() - started)


def main() -> None:
    context, workers = multiprocessing.get_context("fork"), {}
    for setup in SETUPS:
        workers[setup], theirs = context.Pipe()
        context.Process(target=serve, args=(setup, theirs), daemon=True).start()
        print(f"installing {setup}: {workers[setup].recv() * 1000:.0f} ms")
    for name in MODELS:
        # The setups take turns, so that a change in the machine's load falls on all of them.
        best = dict.fromkeys(SETUPS, float("inf"))
        for _ in range(ROUNDS):
            for setup, worker in workers.items():
                worker.send(name)
                best[setup] = min(best[setup], worker.recv())
        print(f"{name}: " + ", ".join(f"{setup} x{best[setup] / best['plain']:.2f}" for setup in SETUPS[1:]))


if __name__ == "__main__":
    main()
