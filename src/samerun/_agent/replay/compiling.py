"""Sets a side's compiled steps beside its own eager ones.

Nothing is dealt or keyed, since those hooks cannot reach into compiled code. Both runs only start from the same seeds.
"""

import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import models, steps
from samerun._agent.loop.signals import position
from samerun._agent.replay import folding, saved_bytes, saved_tensors, stage, weight_comparison
from samerun._agent.user_code import is_users
from samerun._core.replay import ModuleOutput
from samerun._tensors.access import is_at_hand, tensors_in, whole

_MOST_MICRO_BATCHES = 256

_hooked: dict[str, nn.Module] = {}
# Compiled code can add to a list without leaving its graph.
_outputs: list[tuple[str, Any]] = []


def _note_compiler(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    compiled = call(*args, **kwargs)
    if not (kwargs.get("disable") or _is_a_librarys_import()):
        stage.report.compiled_at = stage.report.compiled_at or stage.here()
    if stage.told.alone == "compiled" and (set_stance := getattr(torch.compiler, "set_stance", None)):
        set_stance("default")
    return compiled


def _is_a_librarys_import() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and not is_users(frame) and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is None or not is_users(frame)


def _configure(config: Any) -> None:
    # Eager code's random numbers, and no pool of compiling processes.
    config.fallback_random, config.compile_threads = True, 1


def _backward() -> None:
    """A compiled model's call is not seen."""
    if not position().backwards:
        weight_comparison.start_trained_models()
    if position().micro_batch > _MOST_MICRO_BATCHES:
        stage.give_up("its optimizer's step is compiled too")


def _keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
    if torch.is_grad_enabled():
        _outputs.append((name, output))


def _hook_modules(optimizer: Optimizer) -> None:
    for model in models.models_holding(steps.parameters_of(optimizer)):
        for path, module in model.modules():
            if (name := f"{model.key}/{path}") not in _hooked and not isinstance(module, torch.jit.ScriptModule):
                _hooked[name] = module
                module.register_forward_hook(functools.partial(_keep, name))


@stage.unwatched
def _compare_outputs(optimizer: Optimizer) -> None:
    """Of each module's first call in the traced step, in the order in which they ended."""
    for name, output in dict(_outputs[::-1]).items() if stage.is_traced() and not stage.rank() else ():
        tensor = next((t for _, t in tensors_in(output) if is_at_hand(t) and t.is_floating_point()), None)
        if tensor is None:
            continue
        sums, module = folding.fold(whole(tensor)), _hooked[name]
        if stage.told.lead:
            saved_bytes.put_value(f"output {name}", sums.tolist())
        elif theirs := saved_bytes.get_value(f"output {name}"):
            gap = saved_tensors.difference(name, sums, sums.new_tensor(theirs))
            order = next(place for place, (other, _) in enumerate(_outputs) if other == name)
            stage.report.outputs.append(
                ModuleOutput(gap, order, type(module).__name__, stage.here(models.built_at(module)))
            )
    _outputs.clear()


def install() -> None:
    intercept("torch:compile", Layer.REPLAY, _note_compiler)
    if stage.told.alone:
        when_imported("torch._inductor.config", _configure)
        steps.backward_begins.connect(_backward)
    if stage.told.alone and stage.told.traced_turn is not None:
        steps.optimizer_built.connect(_hook_modules)
        steps.gradients_ready.connect(_compare_outputs)
