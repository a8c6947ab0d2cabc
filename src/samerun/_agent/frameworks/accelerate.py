"""Hugging Face's Accelerate."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar

from samerun._agent.frameworks.base import Framework, Gpus, attributes
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._core.errors import SamerunError

_SET_DEVICE = "accelerate.state:PartialState.set_device"
_BACKEND = "accelerate.utils.imports:get_torch_accelerator_backend"
# They write files or are turned off elsewhere. They stay, since scripts call `accelerator.get_tracker(...)` on them.
_HARMLESS_TRACKERS = ("tensorboard", "wandb", "mlflow", "swanlab", "trackio")
_SETTINGS = "mixed_precision gradient_accumulation_steps step_scheduler_with_optimizer dataloader_config"
_SHARDING = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "TP")


class Accelerate(Framework):
    packages = ("accelerate",)
    name = "accelerate"
    stepping_modules = ("accelerate.accelerator", "accelerate.optimizer")
    holds_the_model = True
    data_holders = ("accelerate:DataLoaderStateMixin",)
    samplers_without_repeats = ("BatchSamplerShard", "SkipBatchSampler", "SeedableRandomSampler")
    dataset_wrappers = ("IterableDatasetShard",)
    loading_modules = ("accelerate.data_loader",)
    reading_ahead = (
        "accelerate.data_loader:DataLoaderShard.__iter__",
        "accelerate.data_loader:DataLoaderDispatcher.__iter__",
    )
    reporting = ("accelerate.accelerator:Accelerator.log",)
    holding_settings = ("accelerate.accelerator:Accelerator.__init__",)
    telling_the_epoch = (
        "accelerate.data_loader:DataLoaderShard.set_epoch",
        "accelerate.data_loader:DataLoaderDispatcher.set_epoch",
    )
    arrivals: ClassVar = {_SET_DEVICE: (1, 0), _BACKEND: (1, 16)}

    def settings(self, frames: Sequence[FrameType], holders: Sequence[Any]) -> Mapping[str, Mapping[str, Any]]:
        for accelerator in [holder for holder in holders if hasattr(holder, "gradient_state")][-1:]:
            state = vars(accelerator.state)
            kind = accelerator.distributed_type.name
            values = {
                **attributes(accelerator, _SETTINGS),
                "distributed_type": kind if kind in _SHARDING else None,
                "gradient_accumulation": {**accelerator.gradient_state.plugin_kwargs, "num_steps": None},
                "dynamo_backend": getattr(state.get("dynamo_plugin"), "backend", None),
                "fsdp": state.get("fsdp_plugin"),
            }
            handlers = attributes(accelerator, "ddp_handler scaler_handler autocast_handler")
            return {"Accelerator": values | {name: one and one.to_kwargs() for name, one in handlers.items()}}
        return {}

    def inner_loader(self, loader: Any) -> tuple[Any, bool]:
        is_dispatched = type(loader).__name__ == "DataLoaderDispatcher" and loader.state.num_processes > 1
        return getattr(loader, "base_dataloader", loader), is_dispatched

    def stand_in(self, gpus: Gpus) -> None:
        intercept("accelerate.state:AcceleratorState.__init__", Layer.STAND_IN, functools.partial(_shard, gpus))
        intercept(_BACKEND, Layer.STAND_IN, functools.partial(_backend, gpus))
        if gpus.is_on():
            # On GPUs, the processes of a launcher would form a group unasked.
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
            intercept(_SET_DEVICE, Layer.STAND_IN, functools.partial(_choose_device, gpus))

    def keep_offline(self) -> None:
        intercept("accelerate.tracking:filter_trackers", Layer.SANDBOX, _filter_trackers)


def _choose_device(gpus: Gpus, call: Call, state: Any) -> None:
    call(state)
    if state.device.type == "cpu":
        state.device = gpus.own_device(state._shared_state.get("local_process_index", 0))


def _backend(gpus: Gpus, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Its FSDP plugin refuses to synchronise the first weights on a CPU."""
    kind, *rest = call(*args, **kwargs)
    is_for_fsdp = kind in (None, "cpu") and gpus.calling_module() == "accelerate.utils.dataclasses"
    return "cuda" if is_for_fsdp and gpus.ask("Accelerate's FSDP") else kind, *rest


def _shard(gpus: Gpus, call: Call, state: Any, /, *args: Any, **kwargs: Any) -> None:
    """Its CPU path would quietly take DDP in the place of FSDP or DeepSpeed."""
    call(state, *args, **kwargs)
    if not kwargs.get("_from_accelerator"):
        return
    if kwargs.get("deepspeed_plugin") and state.distributed_type.name != "DEEPSPEED" and gpus.ask("DeepSpeed"):
        raise SamerunError("the GPU stand-in cannot run DeepSpeed under Accelerate: turn it off, or check on GPUs")
    kinds, plugin = type(state.distributed_type), kwargs.get("fsdp_plugin")
    if plugin is not None and state.distributed_type == kinds.MULTI_CPU and gpus.ask("Accelerate's FSDP"):
        state.distributed_type, state.fsdp_plugin = kinds.FSDP, plugin
        sys.modules["accelerate.state"].PartialState._shared_state["distributed_type"] = kinds.FSDP
        if state.mixed_precision != "no":
            plugin.set_mixed_precision(state.mixed_precision)


def _filter_trackers(call: Call, *args: Any, **kwargs: Any) -> Any:
    # A tracker object has `log`. It is the script's own, and may do anything.
    return [item for item in call(*args, **kwargs) if hasattr(item, "log") or str(item) in _HARMLESS_TRACKERS]
