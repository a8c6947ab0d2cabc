"""What a pretend GPU says of itself, and its streams and events. Work is done as it is issued, so nothing waits."""

import dataclasses
import time
from typing import Any

import torch

from samerun._agent.emulation.gpu import devices


@dataclasses.dataclass(frozen=True)
class Properties:
    """An Ampere card: the first kind that passes a script's checks for bfloat16 and TF32."""

    name: str = "samerun stand-in GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = 80 * 2**30
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


class Event:
    def __init__(self) -> None:
        self._recorded = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._recorded - self._recorded) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream:
    cuda_stream = stream_id = priority = 0

    def __init__(self) -> None:
        self.device_index = devices.current()
        self.device = torch.device("cuda", self.device_index)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *failure: object) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass
