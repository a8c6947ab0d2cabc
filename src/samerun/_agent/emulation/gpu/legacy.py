"""The classes that name a GPU as they are called: `Generator("cuda")`, and `torch.cuda.FloatTensor` with its kin."""

from typing import Any

import torch

from samerun._agent.emulation.gpu import devices, switch
from samerun._agent.hooks.intercept import Call, Layer, intercept

_KINDS = """
    BFloat16 Bool Byte Char Double Float Half Int Long Short
""".split()  # noqa: SIM905


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(torch._C.Generator if cls is Generator else cls, instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(torch._C.Generator if cls is Generator else cls, subclass)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """Makes plain generators. A built-in class cannot be intercepted, only replaced."""

    def __new__(cls, device: Any = "cpu") -> Any:
        made = torch._C.Generator if cls is Generator else cls
        return torch._C.Generator.__new__(made, devices.translate(device, "a generator on {!r}"))  # type: ignore[call-arg]


class _TensorType(type):
    """Stands for a `torch.cuda.*Tensor`."""

    real: Any
    on_cpu: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not switch.ask(f"torch.cuda.{cls.__name__}"):
            return cls.real(*args, **kwargs)
        device = kwargs.pop("device", None)
        return cls.on_cpu(*args, **kwargs).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.on_cpu) and devices.gpu_of(instance) is not None

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


_types: dict[str, _TensorType] = {}


def install() -> None:
    vars(torch)["Generator"] = Generator
    for name in (f"{kind}Tensor" for kind in _KINDS):
        members = {"real": getattr(torch.cuda, name), "on_cpu": getattr(torch, name), "__module__": "torch.cuda"}
        vars(torch.cuda)[name] = _types[f"torch.cuda.{name}"] = _TensorType(name, (), members)
    intercept("torch:Tensor.type", Layer.STAND_IN, _convert)
    intercept("torch:set_default_tensor_type", Layer.STAND_IN, _set_default)


def _asked_for(kind: Any) -> _TensorType | None:
    found = _types.get(kind) if isinstance(kind, str) else kind
    return found if isinstance(found, _TensorType) and switch.ask(f"torch.cuda.{found.__name__}") else None


def _convert(call: Call, tensor: torch.Tensor, /, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    kind = _asked_for(dtype)
    return tensor.to("cuda", kind.dtype) if kind else call(tensor, dtype, *args, **kwargs)


def _set_default(call: Call, t: Any) -> None:
    kind = _asked_for(t)
    call(kind.on_cpu if kind else t)
    if kind or devices.default_gpu() is not None:
        torch.set_default_device("cuda" if kind else None)
