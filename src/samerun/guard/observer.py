"""Collect what one rank does, step by step, into summaries for its peer."""

import functools
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from samerun._tensors import fingerprints
from samerun.guard.first_draws import Draw, DrawWatcher, is_compiled

NOISE_STEPS = 3
BATCH_STEPS = 32
_DROPOUTS = nn.modules.dropout._DropoutNd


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
