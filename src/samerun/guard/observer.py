"""Collect what one rank does, step by step, into summaries for its peer."""

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch.utils._device import DeviceContext

from samerun._tensors import fingerprints, sample_axis
from samerun._tensors.random_operators import LAYERS, NOISE

_RANDOM = LAYERS | NOISE
_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

NOISE_STEPS = 3
BATCH_STEPS = 32
_DROPOUTS = nn.modules.dropout._DropoutNd


@dataclass(frozen=True)
class Draw:
    site: str
    state: str
    shape: tuple[int, ...]
    is_layer: bool

    def is_per_sample(self, batch_sizes: set[int], weight_shapes: set[tuple[int, ...]]) -> bool:
        if self.is_layer:
            return any(sample_axis.may_lead(self.shape, size) for size in batch_sizes)
        # A vector as long as the batch may as well be indices into a shard, or one number per layer.
        return len(self.shape) > 1 and self.shape[0] in batch_sizes and self.shape not in weight_shapes


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


class DrawWatcher(overrides.TorchFunctionMode):
    """Passes every call through as it is, and keeps the first draw of each site and shape."""

    def __init__(self) -> None:
        self._draws: dict[tuple[str, tuple[int, ...]], Draw] = {}
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._paused_for: nn.Module | None = None

    def start(self) -> None:
        self._hooks = [
            nn.modules.module.register_module_forward_pre_hook(self._before_module),
            nn.modules.module.register_module_forward_hook(self._after_module, always_call=True),
        ]
        self._place(True)

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._paused_for = None
        self._place(False)

    def take(self) -> list[Draw]:
        draws, self._draws = self._draws, {}
        return list(draws.values())

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (name := getattr(func, "__name__", "")) not in _RANDOM:
            return func(*args, **kwargs)
        given = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        before = _state(name, given, kwargs)
        result = func(*args, **kwargs)
        drawn = given if name in LAYERS else result
        if before is not None and isinstance(drawn, Tensor) and before != _state(name, given, kwargs):
            site = f"{name} at {_caller(sys._getframe(1))}"
            shape = () if drawn.is_nested else tuple(drawn.shape)
            self._draws.setdefault((site, shape), Draw(site, before, shape, name in LAYERS))
        return result

    def _before_module(self, module: nn.Module, _: Any) -> None:
        # Under any mode, PyTorch's attention layers give up an inference path that rounds in its own way.
        if torch.compiler.is_compiling() or self._paused_for is not None:
            return
        if ((isinstance(module, _FAST_PATHS) and not module.training) or is_compiled(module)) and self._place(False):
            self._paused_for = module

    def _after_module(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and module is self._paused_for:
            self._paused_for = None
            self._place(True)

    def _place(self, present: bool) -> bool:
        """Join or leave this thread's stack of modes, and say whether it was there.

        It goes under the script's own modes, which expect to find themselves on top when they end.
        """
        stack = [overrides._pop_mode() for _ in overrides._get_current_function_mode_stack()][::-1]
        others = [mode for mode in stack if mode is not self]
        if present:
            others.insert(sum(isinstance(mode, DeviceContext) for mode in others), self)
        for mode in others:
            overrides._push_mode(mode)
        return self in stack


def _state(name: str, given: Tensor | None, kwargs: dict[str, Any]) -> str | None:
    """None where the draw is of no interest, or its generator cannot be read."""
    # Weights are no samples. Without a gradient, this is likely a picture of progress, but actions are sampled so too.
    if isinstance(given, nn.Parameter) or not (torch.is_grad_enabled() or name == "multinomial"):
        return None
    try:
        device = kwargs.get("device", None if given is None else given.device)
        return fingerprints.of_device_generator(
            torch.device("cpu" if device is None else device), kwargs.get("generator")
        )
    except Exception:
        return None


def _caller(frame: FrameType) -> str:
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "samerun"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@dataclass
class Observed:
    """One step: a hash of each input row, and the generator's state at each site of per-sample noise."""

    step: int
    first_pass: bool
    rows: list[str] = field(default_factory=list)
    noise: dict[str, str] = field(default_factory=dict)


class Observer:
    """Hooks on the model last for the first steps only. Without `hook_inputs`, the caller shows each batch."""

    def __init__(self, model: nn.Module, hook_inputs: bool) -> None:
        self._model = weakref.proxy(model)
        self._rows: list[str] = []
        self._sizes: set[int] = set()
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._is_compiled = any(map(is_compiled, model.modules()))
        self._watcher = DrawWatcher()
        self._state_at_input: tuple[torch.device, str | None] | None = None
        self._compiled_draws: list[Draw] = []
        self.steps_with_rows = 0
        self.sees_noise = hook_inputs or not self._is_compiled
        if hook_inputs and not isinstance(model, torch.jit.ScriptModule):
            self._hooks = [
                model.register_forward_pre_hook(_Hook(self._before_forward), with_kwargs=True),
                model.register_forward_hook(_Hook(self._after_forward)),
            ]
        # Compiled code would be traced through the watcher, and compiled again after it.
        if not self._is_compiled:
            self._watcher.start()

    def see(self, batch: Any) -> None:
        try:
            size, rows = fingerprints.of_rows(batch)
        except Exception:
            # An input that cannot be read counts as unseen, which is reported.
            return
        if size and len(self._rows) < 4096:
            self._sizes.add(size)
            self._rows += rows

    def finish(self, step: int, first_pass: bool) -> Observed:
        observed = Observed(step, first_pass, self._rows)
        if step <= NOISE_STEPS:
            parameters = self._model.parameters()
            shapes = {tuple(parameter.shape) for parameter in parameters if not nn.parameter.is_lazy(parameter)}
            for draw in self._watcher.take() + self._compiled_draws:
                if draw.is_per_sample(self._sizes, shapes):
                    observed.noise.setdefault(draw.site, draw.state)
        self.steps_with_rows += bool(self._rows)
        self._rows, self._sizes, self._compiled_draws = [], set(), []
        if step == NOISE_STEPS:
            self._watcher.stop()
        return observed

    def stop(self) -> None:
        self._watcher.stop()
        while self._hooks:
            self._hooks.pop().remove()

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # A script may switch the model inside the wrapper to evaluation, and not the wrapper.
        inner = module._modules.get("module") or module
        if not (module.training and inner.training and torch.is_grad_enabled()) or torch._C._get_tracing_state():
            return
        self.see((args, kwargs))
        if self._is_compiled and (parameter := next(module.parameters(), None)) is not None:
            self._state_at_input = parameter.device, fingerprints.of_device_generator(parameter.device)

    def _after_forward(self, module: nn.Module, *_: Any) -> None:
        """Of a compiled model, all that shows is that it has dropout and used the generator."""
        if self._state_at_input is None:
            return
        (device, state), self._state_at_input = self._state_at_input, None
        has_dropout = any(isinstance(part, _DROPOUTS) and part.training and part.p > 0 for part in module.modules())
        if has_dropout and state is not None and state != fingerprints.of_device_generator(device):
            self._compiled_draws.append(Draw("dropout in the compiled model", state, tuple(self._sizes), True))


class _Hook:
    """A hook that is left out of compiled graphs, and of copies and pickles of the model."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # `sys.audit` takes any arguments and returns None, and loading it does not need samerun.
        return functools.partial, (sys.audit, "samerun.guard")
