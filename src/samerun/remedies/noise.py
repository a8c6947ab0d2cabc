"""Keys dropout and per-sample noise by step and sample, and leaves alone the draws that ranks must share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samerun.inject.frames import user_stack
from samerun.inject.intercept import Call, Layer, intercept
from samerun.invariant.keyed import mix
from samerun.loop import draws, models, steps
from samerun.loop.draws import Draw, drawn_shape
from samerun.loop.signals import PerReplica, position, thread
from samerun.remedies import generators, keying, names, notes, progress, replicas, samples
from samerun.remedies.keying import CannotKey
from samerun.remedies.samples import InHand

_CODE = "shared-noise"

_keys = PerReplica(lambda: keying.Keys(seed=0))
# Where two runs were compared: for each line that draws while training, whether it draws per sample, and its axis.
_measured: dict[str, tuple[bool, int | None]] = {}
# The lines that were keyed in a forward pass, and the axis, for a checkpoint's repeat of it.
_keyed_lines: dict[str, int | None] = {}


def line_of(draw: Draw) -> str:
    frame = next(iter(user_stack()), None)
    return names.line(draw.name, frame.file, frame.line) if frame else f"`{draw.name}`"


def salted(draw: Draw, key: int) -> Any:
    """The draw as it is, from its own generator under another seed."""
    generator = draw.generator
    if not generators.is_generator(generator):
        raise CannotKey
    with generators.borrowed([generator]):
        generators.reseed(generator, key)
        return draw.run()


def _cure(draw: Draw, proceed: Callable[[], Any]) -> Any:
    if thread.fetch is not None or draw.kind == "permutation":
        return proceed()
    try:
        if steps.in_backward():
            return _repeat(draw)
        held = samples.in_hand()
        if held is not None:
            return _first_time(draw, held, proceed)
    except CannotKey:
        pass
    return proceed()


def _first_time(draw: Draw, held: InHand, proceed: Callable[[], Any]) -> Any:
    line, axis = draw.name, None
    if draw.kind != "dropout":
        line = line_of(draw)
        per_sample, axis = _measured.get(line, (None, None))
        if per_sample is None:
            per_sample = _may_be_per_sample(draw, held) and _has_a_row_each(_shape_of(draw), held)
        if not per_sample or _chooses_rows(draw, held):
            return proceed()
        _keyed_lines[line] = axis
    key, ids, earlier = _keys().next(progress.step(), held.token, line, held.ids or _before_any_batch(draw))
    if not held.by_index:
        notes.could_not(
            _CODE,
            "no loader's indices name the samples, so noise is keyed by their place in the step. It differs between "
            "ranks, but may change with their number",
        )
    return _keyed(draw, line, mix(progress.seed(), key), ids, earlier, axis)


def _repeat(draw: Draw) -> Any:
    line = draw.name if draw.kind == "dropout" else line_of(draw)
    if draw.kind != "dropout" and line not in _keyed_lines:
        raise CannotKey
    key, ids, earlier = _keys().next(progress.step(), None, line, ())
    return _keyed(draw, line, mix(progress.seed(), key), ids, earlier, _keyed_lines.get(line))


def _before_any_batch(draw: Draw) -> list[int]:
    place = replicas.place()
    if place is None or (draw.kind != "dropout" and not torch.is_grad_enabled()):
        raise CannotKey
    size = max(next(iter(_shape_of(draw)), 1), 1)
    return list(range(place[0] * size, (place[0] + 1) * size))


def _keyed(draw: Draw, line: str, key: int, ids: Sequence[int], earlier: int, axis: int | None) -> Any:
    draw.keyed_by = hash((key, earlier, *ids))
    try:
        if draw.kind == "dropout":
            return _dropout(draw, mix(key, earlier), ids)
        result = _without_a_trace(draw)
        if math.prod(drawn_shape(draw, result)) < len(ids) or not drawn_shape(draw, result):
            # A loop over the rows, with one draw for each.
            rounds, row = divmod(earlier, len(ids))
            result = salted(draw, mix(key, ids[row], rounds))
        else:
            hint = _hint(drawn_shape(draw, result), len(ids)) if axis is None else axis
            result = keying.keyed_numbers(draw, result, mix(key, earlier), ids, hint)
        notes.changed(_CODE, f"{line} is keyed by step and sample")
    except CannotKey:
        result = salted(draw, mix(key, earlier, *ids))
        notes.could_not(
            _CODE,
            f"{line_of(draw)} cannot be keyed by sample. It differs between ranks, but changes with their number",
        )
    return result


def _dropout(draw: Draw, key: int, ids: Sequence[int]) -> Tensor:
    shape = getattr(draw.args[0], "shape", ()) if draw.args and not getattr(draw.args[0], "is_nested", False) else ()
    result = keying.keyed_dropout(draw, key, ids, _hint(shape, len(ids)))
    notes.changed(_CODE, "dropout masks are keyed by step and sample")
    if draw.name == "scaled_dot_product_attention":
        notes.could_not(
            _CODE,
            "keyed attention dropout cannot use a fused kernel, so on a GPU attention is slower and holds its whole "
            "matrix of weights. An attention dropout of 0 keeps the kernel",
        )
    return result


def _hint(shape: Sequence[int], size: int) -> int | None:
    """Rows merged with positions are likelier than samples along the last axis."""
    return 0 if len(shape) > 1 and size not in shape[:-1] else None


def _without_a_trace(draw: Draw) -> Any:
    """The generator must not move by an amount that depends on this rank's batch."""
    with generators.borrowed([draw.generator]):
        return draw.run()


def _shape_of(draw: Draw) -> tuple[int, ...]:
    if draw.kind == "dropout" or draw.name.endswith(("_like", "_")):
        return tuple(getattr(draw.argument(0, "input"), "shape", ()))
    return drawn_shape(draw, _without_a_trace(draw))


def _chooses_rows(draw: Draw, held: InHand) -> bool:
    return held.batch is None and draw.kind == "choice" and not thread.module_depth and len(_shape_of(draw)) <= 1


def _may_be_per_sample(draw: Draw, held: InHand) -> bool:
    """Not noise for weights or gradients, which replicas must share."""
    given = draw.args[0] if draw.args else None
    if not held.ids or isinstance(given, nn.Parameter):
        return False
    return torch.is_grad_enabled() or held.batch is not None


def _has_a_row_each(shape: Sequence[int], held: InHand) -> bool:
    size = len(held.ids)
    if size == 1:
        fits = len(shape) > 1 and shape[0] == 1
    else:
        # Noise for the whole global batch, of which each rank takes a slice, is right as it is.
        merged = len(shape) > 1 and shape[0] % size == 0 and shape[0] != size * replicas.width()
        fits = size in shape[:2] or (merged and bool(thread.module_depth))
        fits = fits and not (shape[0] == size * replicas.width() != size and shape[1:2] == (size,))
    # Once a batch has been through backward, a draw may be for the update.
    late = held.batch.use == "trained" if held.batch else bool(position().micro_batch or position().stepping)
    return fits and not (late and not thread.module_depth and _is_a_weights_shape(shape))


def _is_a_weights_shape(shape: Sequence[int]) -> bool:
    return any(tuple(held.tensor.shape) == shape for model in models.known_models() for held in model.tensors())


def _compile(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    notes.could_not(
        _CODE, "`run --fix` cannot reach draws inside `torch.compile`. Use `samerun.invariant.Dropout` there"
    )
    return call(*args, **kwargs)


def install(measured: Mapping[str, Any]) -> None:
    _measured.update(measured.get("noise", {}))
    samples.install()
    draws.handle(Layer.REMEDY, _cure)
    intercept("torch:compile", Layer.REMEDY, _compile)
