"""Reads the graph near the loss. Under `check`, records the steps at which it is first put together in a new way."""

import collections
import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder.recording import guarded, is_checking, recorder
from samerun._core.record import schema
from samerun._tensors.access import is_lazy, tensors_in

# From the loss. Of operators that are alike there, as a recurrent layer's steps are, only a few are followed, so what
# is seen does not depend on a sequence's length.
_DEEPEST = 16
_MOST_ALIKE = 4
# From a loss that a model returns, to where its layers begin.
_DEEPEST_INSIDE = 6
_OUTPUT = "samerun.output"
_SCALING = ("MulBackward", "DivBackward")
_SETTINGS = ("other", "alpha", "exponent", "beta", "delta", "min", "max", "margin", "p", "ignore_index", "reduction")

# An operator's kind, and its scalars with the kind of what they apply to.
Terms = set[Hashable]


class _Seen:
    def __init__(self) -> None:
        self.edges: set[tuple[str, str]] = set()


def _saved(node: Any, name: str) -> Tensor | None:
    """None where reading it would run a hook, as activation checkpointing's does, or a lazy device's graph."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", True) is not None:
        return None
    try:
        tensor = getattr(node, f"_saved_{name}")
    except RuntimeError:
        return None
    return tensor if isinstance(tensor, Tensor) and not is_lazy(tensor) else None


def _is_switched_off(node: Any) -> bool:
    """A term whose factor is still zero is in the graph, and not in the gradient."""
    if node.name() != "MulBackward0":
        return False
    sides = zip(("self", "other"), node.next_functions, strict=False)
    factors = (_saved(node, name) for name, (source, _) in sides if source is None)
    return any(factor is not None and factor.numel() == 1 and not factor.item() for factor in factors)


def _kind(node: Any) -> str:
    name: str = node.name()
    return f"weighted {name}" if name.startswith("NllLoss") and _saved(node, "weight") is not None else name


@guarded
def _note(losses: Any) -> None:
    level = [("", loss.grad_fn) for _, loss in tensors_in(losses)]
    edges: set[tuple[str, str]] = set()
    visited: set[Any] = set()
    for _ in range(_DEEPEST):
        alike: collections.Counter[tuple[str, str]] = collections.Counter()
        nodes, level = level, []
        for user, node in nodes:
            if node is not None and not _is_switched_off(node):
                edges.add(edge := (user, _kind(node)))
                if node not in visited and alike[edge] < _MOST_ALIKE:
                    visited.add(node)
                    alike[edge] += 1
                    level += [(edge[1], source) for source, _ in node.next_functions]
    seen = recorder().state(_Seen)
    if not edges <= seen.edges:
        seen.edges |= edges
        recorder().add(schema.NewGraph(position().steps))


@guarded
def mark_outputs(output: Any) -> None:
    """In the graph itself, since holding its nodes would keep it alive."""
    for _, tensor in tensors_in(output):
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata[_OUTPUT] = "loss" if tensor.numel() == 1 else "rows"


def terms(losses: Any) -> tuple[Terms, Terms]:
    """Those between the loss and the models' outputs, which skimming keeps, and those of a loss that a model makes."""
    roots = [_past_the_wrapper(loss.grad_fn, loss.output_nr) for _, loss in tensors_in(losses)]
    outputs: list[Any] = []
    outside = _terms(roots, _DEEPEST, outputs)
    return outside, _terms([node for node in outputs if node.metadata[_OUTPUT] == "loss"], _DEEPEST_INSIDE, None)


def _terms(level: list[Any], depth: int, outputs: list[Any] | None) -> Terms:
    """With `outputs`, the walk ends at the models' outputs, and gathers them there."""
    found: Terms = set()
    visited: set[Any] = {None}
    for _ in range(depth):
        alike: dict[str, int] = {}
        nodes, level = level, []
        for node in nodes:
            if node in visited:
                continue
            visited.add(node)
            if outputs is not None and _OUTPUT in node.metadata:
                outputs.append(node)
                continue
            name = node.name()
            sources = [_past_the_wrapper(*source) for source in node.next_functions]
            if values := _scalars(node, name, sources):
                applied_to = next((source for source in sources if source is not None), None)
                found.add((name, values, applied_to and (_OUTPUT in applied_to.metadata or applied_to.name())))
            else:
                found.add(name)
            alike[name] = alike.get(name, 0) + 1
            if alike[name] <= _MOST_ALIKE:
                level += sources
        if not level:
            break
    return found


def _past_the_wrapper(node: Any, place: int) -> Any:
    """DDP may put a node of its own behind a model's outputs, and skimming goes round DDP."""
    return node.next_functions[place][0] if type(node).__name__ == "_DDPSinkBackward" else node


@functools.cache
def _settings_of(kind: type) -> list[str]:
    """Only a saved tensor has a raw form."""
    return [f"_saved_{n}" for n in _SETTINGS if hasattr(kind, f"_saved_{n}") and not hasattr(kind, f"_raw_saved_{n}")]


def _scalars(node: Any, name: str, sources: list[Any]) -> tuple[Hashable, ...]:
    values = [getattr(node, setting) for setting in _settings_of(type(node))]  # type: ignore[arg-type]
    if name.startswith(_SCALING):
        factors = (_saved(node, side) for side, source in zip(("self", "other"), sources, strict=False) if not source)
        values += [factor.item() for factor in factors if type(factor) is Tensor and not factor.dim()]
    return tuple([value if value == value else "nan" for value in values if isinstance(value, int | float)])


def _backward(call: Call, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not (is_dynamo_compiling() or steps.in_backward() or thread.module_depth):
        _note(tensors)
    return call(tensors, *args, **kwargs)


def install() -> None:
    if is_checking():
        intercept("torch.autograd:backward", Layer.RECORDER, _backward)
