"""Chooses the few ranks to run of a job that is too large for this machine."""

import dataclasses
import os

import psutil

from samerun._driver.launch.command import Command

_ALWAYS_REAL = 16
_PROCESSES_PER_CORE = 4
# What torch takes before there is any model.
_BYTES_PER_PROCESS = 2**29


def capacity() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(_ALWAYS_REAL, min(_PROCESSES_PER_CORE * cores, psutil.virtual_memory().total // _BYTES_PER_PROCESS))


def sampled(command: Command, most: int | None = None) -> Command:
    """Rank 0 often has work of its own, rank 1 is its neighbour, and the last rank gets what is left over."""
    if command.processes is None or command.processes <= max(most or capacity(), 3):
        return command
    return dataclasses.replace(command, ranks=(0, 1, command.processes - 1))
