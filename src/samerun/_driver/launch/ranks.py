"""The variables that make N processes on this machine one group, and the few ranks to run of a larger job."""

import dataclasses
import os
import socket
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from samerun._driver.launch.command import Command

_LOOPBACK = "127.0.0.1"
_GPU_DEVICES = ("nvidia[0-9]*", "kfd", "dxg")  # NVIDIA, ROCm, and any GPU under WSL

_ALWAYS_REAL = 16
_PROCESSES_PER_CORE = 4
# What torch takes before there is any model.
_BYTES_PER_PROCESS = 2**29


class Port:
    """A free port, kept from other programs until `release`."""

    def __init__(self) -> None:
        self._socket = socket.socket()
        # Linux hands a bound port to nobody who asks for a free one, yet lets rank 0 listen on it with this option.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind((_LOOPBACK, 0))
        self.number: int = self._socket.getsockname()[1]
        if sys.platform != "linux":
            self.release()

    def release(self) -> None:
        self._socket.close()


def rank_environments(
    processes: int, port: Port, base: Mapping[str, str], ranks: Sequence[int] | None = None
) -> list[dict[str, str]]:
    defaults = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    if has_gpu(base):
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    else:
        # Without it, Accelerate and Trainer let each CPU process train alone.
        defaults["ACCELERATE_USE_CPU"] = "true"
    group = {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(processes)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port.number),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    own = ["RANK", "LOCAL_RANK", "ROLE_RANK"]
    if "SLURM_JOB_ID" in base:
        # Many scripts take their rank from SLURM where it is set, and these would describe the allocation.
        group |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"), str(processes))
        group |= {"SLURM_NNODES": "1", "SLURM_JOB_NUM_NODES": "1", "SLURM_NODEID": "0"}
        group |= dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"), _LOOPBACK)
        own += ["SLURM_PROCID", "SLURM_LOCALID"]
    return [{**defaults, **base, **group, **dict.fromkeys(own, str(rank))} for rank in ranks or range(processes)]


def has_gpu(env: Mapping[str, str] = os.environ) -> bool:
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(any(Path("/dev").glob(pattern)) for pattern in _GPU_DEVICES)


def capacity() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(_ALWAYS_REAL, min(_PROCESSES_PER_CORE * cores, psutil.virtual_memory().total // _BYTES_PER_PROCESS))


def sampled(command: Command, most: int | None = None) -> Command:
    """Rank 0 often has work of its own, rank 1 is its neighbour, and the last rank gets what is left over."""
    if command.processes is None or command.processes <= max(most or capacity(), 3):
        return command
    return dataclasses.replace(command, ranks=(0, 1, command.processes - 1))
