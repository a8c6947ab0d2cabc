"""Sets each tensor's error beside a tolerance that was measured on the user's own model."""

import math
import statistics
from collections.abc import Callable

from samerun.record.replayed import Compared, ReplayedStep
from samerun.replay.exchange import Difference, Report, StepReport

# How far beyond the measured rounding floor an error must be.
_MARGIN = 10
# Sums in another order, which a nudge of the weights does not imitate: of a tensor's own size, and of the whole's.
_OWN_SLACK = 1e-5
_WHOLE_SLACK = 1e-6

Part = Callable[[StepReport], list[Difference]]


def _whole(differences: list[Difference]) -> float:
    return math.hypot(*(difference.reference for difference in differences))


def _floors(nudged: Report, part: Part) -> Callable[[str, float], float]:
    """The median over the steps, since a step in which a ReLU flips would give a floor that hides real faults."""
    shares: dict[str, list[float]] = {}
    for step in nudged.steps:
        whole = _whole(part(step))
        for difference in part(step) if whole else ():
            shares.setdefault(difference.name, []).append(difference.error / whole)
    return lambda name, whole: statistics.median_low(shares.get(name, [0.0])) * whole


def _worst(reports: list[Report], index: int, part: Part) -> list[Compared]:
    worst: dict[str, Difference] = {}
    for report in reports:
        for difference in part(report.steps[index]):
            if difference.name not in worst or not difference.error <= worst[difference.name].error:
                worst[difference.name] = difference
    return [Compared(d.name, d.error, d.reference, d.own, d.product) for d in worst.values()]


def compare(lead: list[Report], nudged: list[Report], candidate: list[Report]) -> list[ReplayedStep]:
    gradient_floor = _floors(nudged[0], lambda step: step.gradients)
    steps = []
    for index, (theirs, own) in enumerate(zip(lead[0].steps, candidate[0].steps, strict=True)):
        gradients = _worst(candidate, index, lambda step: step.gradients)
        updates = _worst(candidate, index, lambda step: step.updates)
        whole = _whole(own.gradients)
        for tensor in gradients:
            tensor.floor = gradient_floor(tensor.name, whole)
            slack = _OWN_SLACK * tensor.reference + _WHOLE_SLACK * whole / math.sqrt(len(gradients))
            tensor.tolerance = _MARGIN * tensor.floor + slack
        # An update's floor is the weight's own last digit, whatever the size of the step.
        last_digits = {d.name: d.error for d in nudged[0].steps[index].updates}
        for tensor in updates:
            tensor.floor = last_digits.get(tensor.name, 0.0)
            tensor.tolerance = _MARGIN * tensor.floor + 10 * _OWN_SLACK * tensor.reference
        step = ReplayedStep(index, own.optimizer, gradients, updates)
        step.rate_ratio = own.rate / theirs.rate if theirs.rate else 1.0
        # Only where clipping took effect can it hide a scale; the norm is one rank's if ranks do not agree on it.
        norms = {report.steps[index].unclipped for report in candidate}
        if len(norms) == 1 and own.unclipped and theirs.unclipped and max(own.unclipped, theirs.unclipped) > 1:
            step.unclipped_ratio = own.unclipped / theirs.unclipped
        steps.append(step)
    return steps
