"""`torch.cuda` and `torch.accelerator`, on a machine with no GPU. Work is done as it is issued, so nothing waits."""

import collections
import dataclasses
import functools
import time
from typing import Any

import torch

from samerun._agent.emulation.gpu import devices, generators, switch
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._core.errors import SamerunError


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


_PROPERTIES = Properties()
_THROUGH = ("torch.cuda", "torch.accelerator", "contextlib")
# What a launcher or a model loader calls for the user. A library's other calls may be feelers, which should fail.
_ON_BEHALF = ("torch.accelerator:set_device_index", "torch.cuda:mem_get_info", "torch.cuda:set_device")


def _always(value: Any) -> Call:
    return lambda *args, **kwargs: value


def _select(device: Any) -> None:
    gpu = devices.gpu_named(device)
    if gpu is not None:
        devices.selected = gpu


def _refuse_graph(*args: Any, **kwargs: Any) -> None:
    raise SamerunError("the GPU stand-in cannot replay a CUDA graph: turn the script's graphs off, or check on a GPU")


# Not told to torch or a framework, which would go on to call real CUDA.
_CLAIMS: dict[str, Call] = {
    **dict.fromkeys(
        [
            "torch.accelerator:is_available",
            "torch.backends.cuda:is_built",
            "torch.backends.cudnn:is_available",
            "torch.cuda:is_available",
            "torch.cuda:is_bf16_supported",
            "torch.cuda:is_initialized",
            "torch.cuda:is_tf32_supported",
            "torch.distributed.distributed_c10d:is_nccl_available",
        ],
        _always(True),
    ),
    "torch.accelerator:current_accelerator": _always(torch.device("cuda")),
    "torch.accelerator:device_count": switch.count,
    "torch.cuda:device_count": switch.count,
}
_INQUIRIES = [
    f"torch.{module}:{name}" for module in ("accelerator", "cuda") for name in ("is_available", "device_count")
]

_NOTHING_TO_DO = """
    torch.accelerator:empty_cache torch.accelerator:reset_peak_memory_stats torch.accelerator:set_stream
    torch.accelerator:synchronize torch.cuda.nvtx:mark torch.cuda.profiler:start torch.cuda.profiler:stop
    torch.cuda:init torch.cuda:ipc_collect torch.cuda:reset_accumulated_memory_stats
    torch.cuda:reset_max_memory_allocated torch.cuda:reset_max_memory_cached torch.cuda:reset_peak_memory_stats
    torch.cuda:set_per_process_memory_fraction torch.cuda:set_stream torch.cuda:set_sync_debug_mode
    torch.cuda:synchronize torch.cuda.memory:_record_memory_history
""".split()  # noqa: SIM905
_ZERO = """
    torch.accelerator:max_memory_allocated torch.accelerator:max_memory_reserved torch.accelerator:memory_allocated
    torch.accelerator:memory_reserved torch.cuda.nvtx:range_end torch.cuda.nvtx:range_pop torch.cuda.nvtx:range_push
    torch.cuda.nvtx:range_start torch.cuda:clock_rate torch.cuda:device_memory_used torch.cuda:memory_usage
    torch.cuda:power_draw torch.cuda:temperature torch.cuda:utilization
""".split()  # noqa: SIM905

# Given to anyone. While the stand-in is off, a call that fails for want of a GPU is a request for it.
_SERVICES: dict[str, Call] = {
    **dict.fromkeys(_NOTHING_TO_DO, _always(None)),
    **dict.fromkeys(_ZERO, _always(0)),
    "torch.accelerator:current_device_index": devices.current,
    "torch.accelerator:current_stream": lambda *args: Stream(),
    "torch.accelerator:set_device_index": _select,
    "torch.cuda.graphs:CUDAGraph.__new__": _refuse_graph,
    "torch.cuda.streams:Event.__new__": lambda *args, **kwargs: Event(),
    "torch.cuda.streams:Stream.__new__": lambda *args, **kwargs: Stream(),
    "torch.cuda:can_device_access_peer": _always(True),
    "torch.cuda:current_device": devices.current,
    "torch.cuda:current_stream": lambda device=None: Stream(),
    "torch.cuda:default_stream": lambda device=None: Stream(),
    "torch.cuda:get_device_properties": _always(_PROPERTIES),
    "torch.cuda:get_rng_state": lambda device=None: generators.named(device).get_state(),
    "torch.cuda:get_rng_state_all": lambda: [generators.of(gpu).get_state() for gpu in range(switch.count())],
    "torch.cuda:initial_seed": lambda: generators.named().initial_seed(),
    "torch.cuda:is_current_stream_capturing": _always(False),
    "torch.cuda:make_graphed_callables": lambda callables, *args, **kwargs: callables,
    "torch.cuda:mem_get_info": _always((_PROPERTIES.total_memory, _PROPERTIES.total_memory)),
    "torch.cuda:memory_stats": lambda device=None: collections.defaultdict(int),
    "torch.cuda:memory_summary": _always(f"{_PROPERTIES.name}: memory is not measured"),
    "torch.cuda:set_device": _select,
}


def install() -> None:
    for target, service in _SERVICES.items():
        intercept(target, Layer.STAND_IN, functools.partial(_serve, target, service))
    intercept("torch.cuda:device.__enter__", Layer.STAND_IN, _enter_device)
    intercept("torch.cuda:device.__exit__", Layer.STAND_IN, _exit_device)
    intercept("torch.cuda:device.__init__", Layer.STAND_IN, _name_device)
    if switch.on:
        _start()
    elif switch.inquiry:
        for target in _INQUIRIES:
            intercept(target, Layer.STAND_IN, _inquire)


def _inquire(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    switch.note_inquiry()
    return call(*args, **kwargs)


def _start() -> None:
    intercept("torch:Tensor.record_stream", Layer.STAND_IN, _always(None))
    for target, claim in _CLAIMS.items():
        intercept(target, Layer.STAND_IN, functools.partial(_claim, claim))


def _spelled(target: str) -> str:
    module, _, name = target.partition(":")
    package = ".".join(module.split(".")[:2])
    return f"{package}.{name.removesuffix('.__new__')}()"


def _claim(claim: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return (claim if switch.caller_is_told() else call)(*args, **kwargs)


def _serve(target: str, service: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if switch.on:
        return service(*args, **kwargs)
    try:
        return call(*args, **kwargs)
    except Exception:
        if target in _ON_BEHALF or switch.caller_is_users(_THROUGH):
            switch.ask(_spelled(target))
        raise


def _name_device(call: Call, context: Any, device: Any) -> None:
    gpu = devices.gpu_named(device)
    call(context, device if gpu is None or (not switch.on and device == "cuda") else gpu)


def _enter_device(call: Call, context: Any) -> Any:
    if context.idx < 0 or not switch.ask(f"torch.cuda.device({context.idx})"):
        return call(context)
    context._samerun_outside, devices.selected = devices.selected, context.idx
    return None


def _exit_device(call: Call, context: Any, *failure: Any) -> Any:
    if not hasattr(context, "_samerun_outside"):
        return call(context, *failure)
    devices.selected = context._samerun_outside
    return False
