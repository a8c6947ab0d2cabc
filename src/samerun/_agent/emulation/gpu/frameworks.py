"""Keep Accelerate, Trainer and Lightning on their CPU paths, with their models on a pretend GPU."""

import functools
import inspect
import os
import sys
from typing import Any

from samerun._agent.emulation.gpu import devices, switch
from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Layer, intercept

_CONNECTORS = (
    ("lightning.pytorch.trainer.connectors.accelerator_connector", "_AcceleratorConnector"),
    ("pytorch_lightning.trainer.connectors.accelerator_connector", "_AcceleratorConnector"),
    ("lightning.fabric.connector", "_Connector"),
    ("lightning_fabric.connector", "_Connector"),
)
_GPU_FLAGS = ("bf16", "bf16_full_eval", "fp16", "fp16_full_eval", "tf32")


def install() -> None:
    for module, name in _CONNECTORS:
        when_imported(module, functools.partial(_watch_connector, name))
    intercept("transformers.training_args:TrainingArguments.__post_init__", Layer.STAND_IN, _read_flags)
    intercept("accelerate.state:PartialState.set_device", Layer.STAND_IN, _choose_device)
    switch.at_start.append(_start)


def _start() -> None:
    for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
        intercept(f"transformers.training_args:{name}", Layer.STAND_IN, _accept_flag)
    intercept("transformers.modeling_utils:PreTrainedModel.set_use_kernels", Layer.STAND_IN, _keep_plain_layers)
    # An `Accelerator` that was made before the first request.
    states = sys.modules.get("accelerate.state")
    for name in ("PartialState", "AcceleratorState"):
        _adopt(getattr(getattr(states, name, None), "_shared_state", {}))


def _read_flags(call: Call, arguments: Any) -> Any:
    flag = next((flag for flag in _GPU_FLAGS if getattr(arguments, flag, None)), None)
    if flag and not getattr(arguments, "use_cpu", False) and "torch_xla" not in sys.modules:
        switch.ask(f"TrainingArguments({flag}=True)")
    return call(arguments)


def _accept_flag(call: Call) -> bool:
    return switch.module_of(switch.caller()) == "transformers.training_args" or bool(call())


def _keep_plain_layers(call: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A model loaded onto a GPU would otherwise download CUDA kernels for its layers."""
    return call(model, False)


def _choose_device(call: Call, state: Any) -> None:
    call(state)
    if switch.on and switch.ask("Accelerate's default device"):
        _adopt(state._shared_state)


def _adopt(state: Any) -> None:
    if getattr(state.get("device", None), "type", None) == "cpu":
        if devices.selected is None:
            devices.selected = state.get("local_process_index", 0)
        state["device"] = devices.substitute(devices.current())


def _watch_connector(name: str, module: Any) -> None:
    if hasattr(module, name):
        signature = inspect.signature(getattr(module, name).__init__)
        intercept(f"{module.__name__}:{name}.__init__", Layer.STAND_IN, functools.partial(_connect, signature))


def _connect(signature: inspect.Signature, call: Call, /, *args: Any, **kwargs: Any) -> None:
    bound = signature.bind(*args, **kwargs)
    accelerator = bound.arguments.get("accelerator", "auto")
    wanted = accelerator in ("gpu", "cuda") or type(accelerator).__name__ == "CUDAAccelerator"
    if not (wanted or (accelerator == "auto" and switch.on)) or not switch.ask(f"accelerator={accelerator!r}"):
        call(*args, **kwargs)
        return
    gpus = _lightning_gpus(bound.arguments.get("devices", "auto"))
    bound.arguments.update(accelerator="cpu", devices=len(gpus))
    call(*bound.args, **bound.kwargs)
    strategy = args[0].strategy
    if hasattr(strategy, "_root_device"):
        strategy._root_device = devices.substitute(gpus[0])
    else:
        strategy.parallel_devices = [devices.substitute(gpu) for gpu in gpus]


def _lightning_gpus(choice: Any) -> list[int]:
    if isinstance(choice, str) and "," in choice:
        return [int(index) for index in choice.split(",") if index.strip()]
    if not isinstance(choice, str | int):
        return list(choice)
    if str(choice).strip() in ("auto", "-1"):
        # Under a launcher, Lightning insists on as many devices as there are processes.
        choice = os.environ.get("LOCAL_WORLD_SIZE", switch.count())
    return list(range(int(choice)))
