"""PyTorch/XLA, whose tensors are a graph that runs only at a barrier or when one is read."""

import re
import sys
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from samerun._agent.frameworks.base import Framework

if TYPE_CHECKING:
    from torch import Tensor

DEVICE = "xla"
PACKAGE = "torch_xla"
# It runs replicas as threads, each of which begins by calling this with its device.
ENTERING_A_REPLICA = "torch_xla:_XLAC._xla_set_default_device"
SEEDING_THE_DEVICE = "torch_xla.core.xla_model:set_rng_state"
_NODE_TYPE = re.compile(r"= (\w+)\[")


class Xla(Framework):
    packages = (PACKAGE,)
    name = "xla"
    # Importing torch_xla puts this in the place of torch's.
    clipping_by_norm = ("torch_xla._patched_functions:clip_grad_norm_",)
    taking = ("torch_xla.distributed.parallel_loader:PerDeviceLoader.next",)
    seeding = ("torch_xla:manual_seed", SEEDING_THE_DEVICE)
    hooks: ClassVar = {"step": (ENTERING_A_REPLICA,), "noise": (SEEDING_THE_DEVICE,)}

    def drives(self, calling_modules: Collection[str]) -> bool:
        return is_imported()


def is_imported() -> bool:
    return PACKAGE in sys.modules


def _native() -> Any:
    return sys.modules[PACKAGE]._XLAC


def _own(tensors: Iterable["Tensor"]) -> list["Tensor"]:
    return [tensor for tensor in tensors if tensor.device.type == DEVICE]


def pending(tensors: list["Tensor"]) -> bool:
    """Whether reading these would run a graph."""
    return any(_native()._check_tensor_need_materialization(_own(tensors)))


def compute(tensors: list["Tensor"]) -> None:
    """In one graph and with no barrier, where reading them one by one would compile a graph for each."""
    if is_imported() and (own := _own(tensors)):
        _native()._xla_sync_multi(own, devices=[], wait=True, sync_xla_data=False)


def stored_type(tensor: "Tensor") -> Any:
    """Under XLA_USE_BF16, a tensor reports float32 and holds bfloat16."""
    torch = sys.modules["torch"]
    if tensor.dtype is not torch.float32 or not _own([tensor]):
        return tensor.dtype
    is_narrow = _NODE_TYPE.findall(_native()._get_xla_tensors_text([tensor]))[-1:] == ["bf16"]
    return torch.bfloat16 if is_narrow else torch.float32


def barriers() -> int:
    return int(_native()._xla_counter_value("MarkStep") or 0)


def graph_size(tensor: "Tensor") -> int:
    return int(_native()._get_xla_tensors_text([tensor]).count("\n"))


def generator_state() -> int:
    return int(_native()._xla_get_rng_seed(""))


def replica() -> tuple[int, int] | None:
    """This one's number, and how many there are."""
    runtime = sys.modules.get("torch_xla.runtime")
    return (runtime.global_ordinal(), runtime.world_size()) if runtime else None


def multiply_in_full() -> None:
    """A TPU otherwise rounds the operands of products to bfloat16."""
    if is_imported() and (set_precision := getattr(_native(), "_xla_set_mat_mul_precision", None)):
        set_precision("highest")
