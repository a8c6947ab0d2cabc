"""The replayed step differs beyond rounding, and no rule explains it.

Why it matters: on the same weights and the same samples, the two sides do not compute the same thing.
The evidence names the first module, in forward or in backward, where they part.
Not reported: anything on inputs that were not verified to be equal; a reference that does not repeat itself.
"""

from samerun._core.findings import Finding
from samerun._driver.evidence.gradients import is_compensated, layers, loss_location, measured
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import NEEDS_REPLAY, Outcomes, listed, related

ORDER = 99
PART = "step"
NEEDS = (_needs.STEPS_AGREE,)
IN_EVERY_ROUND = True


def check(runs: Runs) -> Outcomes:
    replay = runs.replay
    if replay is None or replay.status == "unproven":
        yield NEEDS_REPLAY
        return
    step, parting, stream = replay.unexplained, replay.parting, runs.candidate.first
    # Where samples were repeated to fill a larger batch, a loss over the whole batch differs by right.
    if step is None or is_compensated(replay) or replay.repetition != 1:
        return
    tensors = step.gradients
    names = [tensor.name for tensor in tensors if tensor.differs]
    weight = stream.weights.get(names[-1]) if names else None
    location, also = stream.location(weight.site) if weight else None, None
    if parting is not None and (parting.module or parting.direction == "forward"):
        where = f"in the {parting.direction} pass of `{parting.module or 'the model'}` ({parting.kind})"
        location, also = parting.built_at or parting.called_at, parting.called_at
    else:
        where = "in the loss" if parting else f"in the gradient of {listed(names)}"
        location = loss_location(runs) if parting else location
    yield Finding(
        "step-mismatch",
        f"the sides first part {where}",
        location=location or loss_location(runs),
        label="differs from the reference here",
        evidence={
            "candidate": measured(step),
            "which": f"{len(names)} of {len(tensors)} tensors: {listed(names)}",
            "module": [parting.module] if parting else [],
            "layers": layers(tensors),
        },
        related=related((also, "called here"), besides=location),
        fix="look there for what depends on the rank, the number of processes, the batch's shape or the device",
    )
