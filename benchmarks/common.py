"""What the benchmarks share: running a command, and counting the CPU time and memory of all its processes."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from samerun._driver.launch.ranks import Port, rank_environments

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

ENV = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass
class Cost:
    cpu_seconds: float
    peak_megabytes: float
    output: str


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure(commands: list[tuple[list[str], dict[str, str]]], folder: Path) -> Cost:
    """Sampled, since processes that are killed or orphaned never report to their parent. Each may lose 20 ms."""
    log = folder / "benchmark.log"
    with log.open("w") as output:
        started = [subprocess.Popen(argv, cwd=folder, env=env, stdout=output, stderr=output) for argv, env in commands]
    seconds: dict[psutil.Process, float] = {}
    peak = 0.0
    while any(process.poll() is None for process in started):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                times = process.cpu_times()
                seconds[process] = times.user + times.system
                peak = max(peak, peak_megabytes(process.pid))
        time.sleep(0.02)
    return Cost(sum(seconds.values()), peak, log.read_text())


def plainly(arguments: list[str], processes: int, folder: Path, env: dict[str, str] = ENV) -> Cost:
    """With torchrun's variables, and without the cost of torchrun itself."""
    port = Port()
    ranks = rank_environments(processes, port, env)
    try:
        return measure([([sys.executable, *arguments], variables) for variables in ranks], folder)
    finally:
        port.release()


def samerun(arguments: list[str], folder: Path) -> Cost:
    return measure([([sys.executable, "-m", "samerun", *arguments], ENV)], folder)
