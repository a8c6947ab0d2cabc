"""The guard's share of a distilgpt2 step, on two gloo ranks with one thread each.

Two runs of such a step differ by more than the guard costs, so its own CPU time is measured within one run:
its start, its step hooks, the input hook and the store traffic. The draw watcher, which is on for three steps, is
timed on the same architecture shrunk until the arithmetic no longer hides it: it costs per call, not per element.

Run: python benchmarks/guard.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from samerun import guard
from samerun.guard.observer import NOISE_STEPS, DrawWatcher

MODEL = "distilbert/distilgpt2"
BATCH = (4, 128)
TIMED_STEPS = 3
RUN_STEPS = 1000


def seconds(action: Callable[[], Any]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, shape: tuple[int, int]) -> None:
    tokens = torch.randint(100, shape)
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def watcher_seconds() -> float:
    config = AutoConfig.from_pretrained(MODEL, n_embd=12, vocab_size=100, bos_token_id=0, eos_token_id=0)
    model, watcher = AutoModelForCausalLM.from_config(config).train(), DrawWatcher()
    optimizer, extra = torch.optim.AdamW(model.parameters()), []
    for _ in range(15):
        plain = seconds(lambda: train(model, optimizer, (2, 4)))
        watcher.start()
        extra.append(seconds(lambda: train(model, optimizer, (2, 4))) - plain)
        watcher.stop()
    return statistics.median(extra)


def guard_seconds(model: DistributedDataParallel) -> list[float]:
    """The guard's time in each step of a run on the real weights and batches, with the arithmetic left out."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / RUN_STEPS)
    model.forward = lambda **_: None
    times = []
    start = time.process_time()
    with guard.watch(model, optimizer, scheduler, total_steps=RUN_STEPS, on_fault="raise") as watching:
        starting = time.process_time() - start
        for _ in range(RUN_STEPS):
            tokens = torch.randint(100, BATCH)
            times.append(seconds(lambda tokens=tokens: (model(input_ids=tokens, labels=tokens), optimizer.step())))
            scheduler.step()
            dist.barrier()
    assert not watching.unchecked
    return [starting + times[0], *times[1:]]


def main(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/port", 2)
    server = dist.TCPStore("127.0.0.1", int(store.get("port")) if rank else 0, 2, rank == 0, wait_for_workers=False)
    store.set("port", str(server.port))
    dist.init_process_group("gloo", store=server, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL).train())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    step = min(seconds(lambda: train(model, optimizer, BATCH)) for _ in range(TIMED_STEPS))
    times, watcher = guard_seconds(model), watcher_seconds()
    times[:NOISE_STEPS] = [spent + watcher for spent in times[:NOISE_STEPS]]
    if rank == 0:
        print(f"a step of {BATCH[0]} x {BATCH[1]} tokens per rank: {step:.2f} s of CPU time")
        print(f"the guard's costliest step: {max(times) * 1e3:.1f} ms, {max(times) / step:.2%}")
        for count in (10, 100, RUN_STEPS):
            mean = statistics.mean(times[:count])
            print(f"its mean over the first {count} steps: {mean * 1e3:.2f} ms, {mean / step:.3%}")
    dist.barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shared:
        torch.multiprocessing.start_processes(main, (shared,), nprocs=2, start_method="fork")
