"""The CPU time and memory of reading a metric from large logs and tables, and of refusing larger ones.

Each reading is a process of its own, held to 2 GB of memory and 120 CPU seconds. Its time is also given as a multiple
of that of splitting the same lines into words.
Usage: python benchmarks/trials_reading.py [--megabytes 100] [KIND ...]
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._driver.trials.metrics import Metric
from samerun._driver.trials.privacy import Hider
from samerun._driver.trials.results import read_results

r = random.Random(0).random
WORDS = ["the", "model", "said", "a", "test", "of", "words", "that", "loss", "is", "3", "never", "repeat,", "and"]

# By name: the file, its first line, and the line of a step.
KINDS: dict[str, tuple[str, str, Callable[[int], str]]] = {
    "steps": ("0.log", "", lambda i: f"epoch {i // 1000} step {i} loss {r():.4f} acc {r():.4f} lr {r():.2e}\n"),
    "dicts": ("0.log", "", lambda i: f"{dict(loss=r(), grad_norm=r(), learning_rate=r(), acc=r(), epoch=i / 99)}\n"),  # noqa: C408
    "splits": (
        "0.log",
        "",
        lambda i: f"step {i} train loss {r():.4f} acc {r():.4f} | val loss {r():.4f} f1 {r():.4f}\n",
    ),
    "pairs": ("0.log", "", lambda i: f"2026-01-02 10:11:12 INFO step {i} loss/acc: {r():.4f}/{r():.4f} lr {r():.2e}\n"),
    "bars": (
        "0.log",
        "",
        lambda i: f"\rEpoch 1: {i % 100}%|#####     | {i}/9999 [00:01<00:09, 9.12it/s, acc={r():.3f}]",
    ),
    "prose": ("0.log", "", lambda i: f"acc={r():.3f} {' '.join(random.choices(WORDS, k=30))}\n"),
    "one-line": ("0.log", "", lambda i: f"step={i}, loss={r():.6f}, lr={r():.6f}, acc={r():.6f}, "),
    "csv": ("log.csv", "step,loss,lr,norm,acc\n", lambda i: f"{i},{r()},{r()},{r()},{r()}\n"),
    "jsonl": ("log.jsonl", "", lambda i: json.dumps({"step": i, "loss": r(), "lr": r(), "acc": r()}) + "\n"),
}


def read(file: Path) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    started = time.process_time()
    try:
        if file.name == "runs.csv":
            said = f"{len(read_results(file, 'acc').pairs):,} pairs"
        else:
            metric = Metric("acc", "mean", file=None if file.suffix == ".log" else file.name)
            said = f"{len(metric.find([file], {file.name: file})[0].values):,} values"
    except SamerunError as error:
        said = str(error).replace(str(file.parent) + os.sep, "").partition(". ")[0]
    seconds = time.process_time() - started
    if file.suffix == ".log" and "limit" not in said:
        Hider([]).log(file)
        said += f"; hiding secrets, once, takes {time.process_time() - started - seconds:.1f} s"
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, said]))


def measure(name: str, file: Path, baseline: bool = True) -> float:
    done = subprocess.run([sys.executable, __file__, "--read", file], stdout=subprocess.PIPE, check=True)
    seconds, megabytes, said = json.loads(done.stdout)
    ratio = ""
    if baseline:
        started = time.process_time()
        with file.open() as stream:
            while lines := stream.read(1 << 20).splitlines():
                for line in lines:
                    line.split()
        ratio = f"{seconds / (time.process_time() - started):.0f} x splitting"
    print(f"{name:10} {seconds:6.1f} s {ratio:>15} {megabytes:6.0f} MB  {said}", flush=True)
    file.unlink()
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        read(arguments.read)
        return 0
    slowest = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for kind in arguments.kinds:
            name, header, line = KINDS[kind]
            with (file := Path(folder, name)).open("w") as stream:
                size, step = stream.write(header), 0
                while size < arguments.megabytes * 1e6:
                    size, step = size + stream.write(line(step)), step + 1
            seconds = measure(kind, file)
            slowest = max(slowest, seconds * (name == "0.log"))
        (file := Path(folder, "runs.csv")).write_text(
            "setup,seed,acc\n" + "".join(f"{side},{seed},{r()}\n" for side in "ab" for seed in range(50_000))
        )
        measure("results", file, baseline=False)
        for name, size in (("runs.csv", 1.1e9), ("log.csv", 1.1e9), ("0.log", 3e9)):
            (file := Path(folder, name)).touch()
            os.truncate(file, int(size))
            measure("too large", file, baseline=False)
    return int(slowest > arguments.megabytes / 10)


if __name__ == "__main__":
    sys.exit(main())
