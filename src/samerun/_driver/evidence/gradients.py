"""The shape of the error in a replayed step."""

import math
import statistics
from typing import Any

from samerun._core.findings import Location
from samerun._core.record import schema
from samerun._driver.records.replayed import Compared, Replay, ReplayedStep, relative
from samerun._driver.records.run import Runs

_SHOWN_LAYERS = 64
_STEPS_OF_A_SCALE = 3


def scale_of(step: ReplayedStep) -> tuple[float, list[Compared]] | None:
    """The constant that the differing gradients are multiplied by, and those gradients."""
    differing = [tensor for tensor in step.gradients if tensor.differs]
    if not differing:
        return (step.unclipped_ratio, step.gradients) if step.gradients_differ and step.unclipped_ratio else None
    ratio = max(differing, key=lambda tensor: tensor.reference).ratio
    if ratio <= 0 or not all(tensor.is_multiple(ratio) for tensor in differing):
        return None
    return step.unclipped_ratio or ratio, differing


def constant_scale(replay: Replay) -> tuple[float, list[Compared]] | None:
    """Of the first steps that differ. Whatever else comes later is found once this is neutralised."""
    scales = [scale_of(step) for step in replay.steps if step.gradients_differ][:_STEPS_OF_A_SCALE]
    known = [scale for scale in scales if scale is not None]
    if not scales or len(known) < len(scales) or replay.status != "parted":
        return None
    ratios = [ratio for ratio, _ in known]
    return (statistics.median(ratios), known[0][1]) if max(ratios) < 1.01 * min(ratios) else None


def is_compensated(replay: Replay | None) -> bool:
    """For SGD, a gradient of half the size at twice the rate is the same step."""
    if replay is None or (scale := constant_scale(replay)) is None:
        return False
    rates = [step.rate_ratio for step in replay.steps]
    plain = all(step.optimizer == "SGD" for step in replay.steps)
    return plain and abs(scale[0] - 1) > 0.05 and math.isclose(scale[0] * statistics.median(rates), 1, rel_tol=1e-3)


def measured(step: ReplayedStep) -> str:
    if step.gradients_differ and not any(tensor.differs for tensor in step.gradients):
        return (
            f"on the same weights and samples, the gradient of step {step.index + 1} has {step.unclipped_ratio:.3g} "
            "times the reference's norm before it is clipped"
        )
    part, tensors = ("gradient", step.gradients) if step.gradients_differ else ("update", step.updates)
    return (
        f"on the same weights and samples, the {part} of step {step.index + 1} is off by {relative(tensors):.2g} "
        f"(relative), where rounding explains {relative(tensors, 'floor'):.1g}"
    )


def layers(tensors: list[Compared]) -> list[dict[str, Any]]:
    """For a picture: relative errors, of the worst tensors where there are many, in the model's order."""
    shown = [tensor for tensor in tensors if tensor.reference and math.isfinite(tensor.error)]
    worst = {t.name for t in sorted(shown, key=lambda t: -t.error / (t.tolerance or 1e-30))[:_SHOWN_LAYERS]}
    return [
        {
            "name": t.name.partition("/")[2],
            **{key: getattr(t, key) / t.reference for key in ("error", "floor", "tolerance")},
        }
        for t in shown
        if t.name in worst
    ]


def loss_location(runs: Runs) -> Location | None:
    stream = runs.candidate.first
    found = runs.replay.loss_at if runs.replay else None
    return found or stream.location(*(backward.site for backward in stream.all(schema.Backward)))
