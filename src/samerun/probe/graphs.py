"""Under `check`, records the steps at which the loss is first put together in a new way, as when a warm-up ends."""

import collections
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from samerun.inject.intercept import Call, Layer, intercept
from samerun.loop import steps
from samerun.loop.signals import position, thread
from samerun.loop.tensors import tensors_in
from samerun.probe.recorder import guarded, options, recorder
from samerun.record import schema

# From the loss. Of operators that are alike there, as a recurrent layer's steps are, only a few are followed, so what
# is seen does not depend on a sequence's length.
_DEEPEST = 16
_MOST_ALIKE = 4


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
    return tensor if isinstance(tensor, Tensor) and tensor.device.type != "xla" else None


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


def _backward(call: Call, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not (is_dynamo_compiling() or steps.in_backward() or thread.module_depth):
        _note(tensors)
    return call(tensors, *args, **kwargs)


def install() -> None:
    if options.checking:
        intercept("torch.autograd:backward", Layer.PROBE, _backward)
