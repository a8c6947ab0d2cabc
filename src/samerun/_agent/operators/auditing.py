"""Repeats each call of one step on the CPU, and lets the script go on with the CPU's result where they differ.

The replay then shows whether those calls are what parts the sides. An operator can differ and do no harm, as when it
sends a gradient to another of several equal maxima.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samerun._agent.hooks.intercept import original
from samerun._agent.loop.signals import thread
from samerun._agent.operators import scripts
from samerun._agent.operators.calls import CPU, Call, filled, mapped, slotted
from samerun._agent.operators.judging import Wrong, judge
from samerun._agent.operators.shrinking import shrink
from samerun._agent.replay import stage
from samerun._agent.user_code import Stack, user_stack
from samerun._core.jobs import OperatorAudit
from samerun._core.operators import Suspect
from samerun._tensors.access import is_readable

_NAMESPACES = ("nn.functional", "", "Tensor", "linalg", "fft", "special", "_VF")
# These move, allocate or describe a tensor, so there is no arithmetic in them to repeat.
_BOOKKEEPING = frozenset(
    """
    backward clone copy_ cpu cuda data detach detach_ device dim element_size empty_like item new_empty
    new_empty_strided numel pin_memory record_stream requires_grad_ resize_ resize_as_ retain_grad set_ size
    storage_offset stride to tolist type type_as
    """.split()  # noqa: SIM905
)
_SYMBOLS = "add and floordiv lshift matmul mod mul or pow rshift sub truediv div xor".split()  # noqa: SIM905
_SPECIAL_METHODS = frozenset(
    [f"__{side}{name}__" for name in _SYMBOLS for side in ("", "r", "i")]
    + [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "invert", "getitem", "setitem")]
)
_CASTS = frozenset({"bool", "int", "long"})


@functools.lru_cache(maxsize=4096)
def public_name(function: Callable[..., Any]) -> str | None:
    """Such as "torch.nn.functional.linear". None for what must not be repeated, such as a collective or a hook."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}" if str(function).startswith("aten.") else None
    own = getattr(function, "__name__", "")
    if own in _BOOKKEEPING or own.startswith("is_"):
        return None
    for namespace in _NAMESPACES:
        path = ["torch", *filter(None, namespace.split("."))]
        owner = functools.reduce(getattr, path[1:], torch)
        for name in (own, own.removeprefix(f"{namespace}_"), f"__{own}__", own.lstrip("_")):
            if original(getattr(owner, name, None)) is original(function) and _computes(namespace, name):  # type: ignore[arg-type]
                return ".".join([*path, name])
    return None


def _computes(namespace: str, name: str) -> bool:
    if namespace not in ("", "Tensor") or name in _SPECIAL_METHODS | _CASTS:
        return True
    return not name.startswith("__") and (hasattr(torch.ops.aten, name) or name in torch.functional.__all__)


class Audit(TorchFunctionMode):
    """It follows functions, since the dispatcher's operators differ by device and know no `requires_grad`."""

    def __init__(self, job: OperatorAudit) -> None:
        super().__init__()
        self._folder, self._step, self._spared, self._with_scripts = Path(job.folder), job.step, job.spared, job.scripts
        self._suspects: dict[str, Suspect] = {}
        self._calls = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The replay is still being imported when the first calls come.
        name = public_name(func) if hasattr(stage, "told") and stage.turn() == self._step else None
        device = _device_of(slotted((args, kwargs))[1]) if name else None
        if name is None or device is None:
            return func(*args, **kwargs)
        stack = user_stack()
        site = f"{name} {stack[0].file}:{stack[0].line}" if stack else name
        if site != self._spared and self._is_wrong(_call(name, func, args, kwargs), device, site, stack):
            return _on_the_cpu(func, args, kwargs, device)
        return func(*args, **kwargs)

    def _is_wrong(self, call: Call, device: torch.device, site: str, stack: Stack) -> bool:
        self._calls += 1
        stage.show_progress(calls=self._calls)
        # What the repeats draw is no draw of the script's.
        was_drawing, thread.drawing = thread.drawing, True
        try:
            wrong = judge(call, lambda made: made.run(device))
            if wrong is not None and site not in self._suspects:
                self._note(call, wrong, device, site, stack)
        finally:
            thread.drawing = was_drawing
        return wrong is not None

    def _note(self, call: Call, wrong: Wrong, device: torch.device, site: str, stack: Stack) -> None:
        size, direction = wrong.size or 1.0, "forward" if wrong.key[1] is None else "backward"
        errors = wrong.error / size, wrong.floor / size
        suspect = Suspect(site, call.name, scripts.describe(call), device.type, direction, *errors, list(stack))  # type: ignore[arg-type]
        if self._with_scripts:
            suspect.script = scripts.standalone(*shrink(call, wrong, lambda made: self._run(made, device)), device)
        self._suspects[site] = suspect
        listed = [dataclasses.asdict(suspect) for suspect in self._suspects.values()]
        (self._folder / f"{stage.rank()}-{os.getpid()}.json").write_text(json.dumps(listed))

    def _run(self, call: Call, device: torch.device) -> Any:
        self._calls += 1
        stage.show_progress(calls=self._calls)
        return call.run(device)


def _device_of(tensors: list[Tensor]) -> torch.device | None:
    """None unless the call is on a device, and all its tensors can be copied from there as they are."""
    if all(type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided and is_readable(t) for t in tensors):
        return next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    return None


def _call(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Call:
    # The replay keys dropout further in, where the repeats do not pass.
    if name.endswith(".multi_head_attention_forward"):
        kwargs = {**kwargs, "training": False}
    return Call.of(name, function, args, kwargs)


def _on_the_cpu(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    """As the call itself, with its gradient and its changes to its operands."""
    arguments, tensors = slotted((args, kwargs))
    copies = [tensor.to(CPU, copy=True) for tensor in tensors]
    versions = [copy._version for copy in copies]
    args, kwargs = filled(arguments, copies, CPU)
    result = function(*args, **kwargs)
    for tensor, copy, version in zip(tensors, copies, versions, strict=True):
        if copy._version != version:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not (tensor.is_leaf and tensor.requires_grad)):
                tensor.copy_(copy.to(tensor.device))
    originals = {id(copy): tensor for tensor, copy in zip(tensors, copies, strict=True)}
    moved = mapped(
        result, lambda value: originals.get(id(value), value.to(device)) if torch.is_tensor(value) else value
    )
    return type(result)(moved) if isinstance(result, tuple) else moved


def install(job: OperatorAudit) -> None:
    Audit(job).__enter__()  # type: ignore[no-untyped-call]
