"""A pin's replay follows made-up weights, which learn little. What only a trained model does shows in the records."""

import math

from samerun._core.findings import Part
from samerun._core.record import schema
from samerun._driver.pairing.paired_steps import turn_of
from samerun._driver.pairing.plan import Plan
from samerun._driver.records.stream import Stream

_CLEAR_GAP = 1e-3


def doubts(plan: Plan) -> dict[Part, str]:
    found: dict[Part, str] = {}
    runs = plan.reference, plan.candidate
    theirs, own = (turn_of(run.first.status.steps, side) for run, side in zip(runs, plan.reach.unpaired, strict=True))
    if theirs != own and all(run.finished for run in runs) and not plan.reach.cut_short:
        found["length"] = (
            f"in real training it takes {own:,} steps and the pinned run {theirs:,}, which a metric may have decided"
        )
    if (step := _parting(plan.reference.first, plan.candidate.first)) is not None:
        found["schedule"] = (
            f"in real training the runs are equal to the last bit, until they part by step {step + 1:,}; to find why, "
            "check against the old code itself"
        )
    return found


def _parting(theirs: Stream, own: Stream) -> int | None:
    """The first measured step that is clearly another, after equal ones, and on the same samples and draws."""
    measured = {step.index: step for step in theirs.steps if step.gradients is not None}
    pairs = [
        (measured[step.index], step) for step in own.steps if step.gradients is not None and step.index in measured
    ]
    unequal = [(one, other) for one, other in pairs if one.gradients != other.gradients]
    if not unequal or unequal[0] == pairs[0]:
        return None
    one, other = unequal[0]
    if math.isclose(one.gradient_norm or 0, other.gradient_norm or 0, rel_tol=_CLEAR_GAP):
        return None
    inputs = [_inputs(stream, one.index) for stream in (theirs, own)]
    return one.index if inputs[0] == inputs[1] else None


def _inputs(stream: Stream, last: int) -> tuple[list[list[str]], list[int]]:
    draws = (draw for draw in stream.all(schema.Draws) if draw.step <= last and draw.with_gradients)
    return [batch.fields for batch in stream.training if batch.step <= last], [draw.state for draw in draws]
