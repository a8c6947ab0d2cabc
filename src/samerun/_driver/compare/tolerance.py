"""Sets each tensor's error beside a tolerance that was measured on the user's own model."""

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from samerun._core.replay import Difference, Report, StepReport
from samerun._driver.records.replayed import Compared, ReplayedStep, relative

# How far beyond the measured rounding floor an error must be.
_MARGIN = 10
# Sums in another order, which a nudge of the weights does not imitate: of a tensor's own size, and of the whole's.
_OWN_SLACK = 1e-5
_WHOLE_SLACK = 1e-6
_LAST_DIGIT = 2.0**-23
# No ReLU that flips moves a whole gradient by more.
LARGEST_FLIP = 3e-2
_WATCHED_STEPS = 10


class Turn(NamedTuple):
    """One turn of every rank of both sides."""

    number: int
    theirs: list[StepReport]
    own: list[StepReport]


def turns(lead: list[Report], others: list[Report]) -> Iterator[Turn]:
    """Those in which both sides stepped the same optimizer on the same samples."""
    tables = [[{step.turn: step for step in report.steps} for report in side] for side in (lead, others)]
    is_paired = False
    for number in tables[0][0]:
        if not all(number in table for side in tables for table in side):
            continue
        theirs, own = ([table[number] for table in side] for side in tables)
        ids = [{sample for step in side for sample in step.ids} for side in (theirs, own)]
        # A second optimizer may step on the batch of the first.
        is_paired = ids[0] == ids[1] and None not in ids[0] and (bool(ids[0]) or is_paired)
        if is_paired:
            yield Turn(number, theirs, own)


def _whole(differences: list[Difference]) -> float:
    return math.hypot(*(difference.reference for difference in differences))


def _usual_floors(nudged: Report) -> dict[str, float]:
    """As shares of the whole: the median over the steps, since one in which a ReLU flips would hide real faults."""
    shares: dict[str, list[float]] = {}
    for step in nudged.steps:
        whole = _whole(step.gradients)
        for difference in step.gradients if 0 < whole < math.inf else ():
            shares.setdefault(difference.name, []).append(difference.error / whole)
    return {name: statistics.median_low(found) for name, found in shares.items()}


def _worst(ranks: list[list[Difference]]) -> list[Compared]:
    worst: dict[str, Difference] = {}
    for difference in (difference for rank in ranks for difference in rank):
        if difference.name not in worst or not difference.error <= worst[difference.name].error:
            worst[difference.name] = difference
    # Until it is measured, the floor is the last digit of the tensor that moved.
    return [Compared(d.name, d.error, d.reference, d.own, d.product, _LAST_DIGIT * d.size) for d in worst.values()]


def compare(
    lead: list[Report], nudged: Report, others: list[Report], still: Mapping[int, float], same_lead: bool = True
) -> list[ReplayedStep]:
    """`nudged` may have followed an earlier lead, whose single steps then say nothing of this one's."""
    usual = _usual_floors(nudged)
    floors = {step.turn: {d.name: d.error for d in step.gradients} for step in nudged.steps if same_lead}
    steps = []
    for number, (theirs, *_), ranks in turns(lead, others):
        gradients, updates = _worst([s.gradients for s in ranks]), _worst([s.updates for s in ranks])
        whole = math.hypot(*(tensor.reference for tensor in gradients))
        if not math.isfinite(whole):
            continue
        for tensor in gradients:
            tensor.floor = usual.get(tensor.name, 0.0) * whole
            slack = _OWN_SLACK * tensor.reference + _WHOLE_SLACK * whole / math.sqrt(len(gradients))
            own_floor = min(floors.get(number, {}).get(tensor.name, 0.0), _MARGIN * tensor.floor)
            tensor.tolerance = _MARGIN * max(tensor.floor, own_floor) + slack
        for tensor in updates:
            tensor.tolerance = _MARGIN * tensor.floor + 10 * _OWN_SLACK * tensor.reference
        step = ReplayedStep(number, ranks[0].optimizer, gradients, updates)
        rates = [max((group.get("lr") or 0.0 for group in side.settings), default=0.0) for side in (ranks[0], theirs)]
        step.rate_ratio = rates[0] / rates[1] if rates[1] else 1.0
        # Only where clipping took effect can it hide a scale; the norm is one rank's if ranks do not agree on it.
        own = ranks[0].clip
        if own and theirs.clip and theirs.clip[0] and all(rank.clip == own for rank in ranks):
            step.unclipped_ratio = own[0] / theirs.clip[0] if max(own[0], theirs.clip[0]) > own[1] else None
        if number not in still or _is_scaled(step, still[number]):
            steps.append(step)
    _excuse_flips(steps, nudged)
    return steps


def _is_scaled(step: ReplayedStep, samples: float) -> bool:
    """Of a last batch that one side pads, only a factor counts that its other number of samples does not explain."""
    if not step.gradients_differ or not (largest := max(step.gradients, key=lambda tensor: tensor.reference)).reference:
        return False
    is_multiple = all(tensor.is_multiple(largest.ratio) for tensor in step.gradients)
    ratio, bound = step.unclipped_ratio or largest.ratio, max(samples, 1 / samples)
    return is_multiple and relative(step.gradients, "tolerance") < 1e-2 and not 0.98 / bound <= ratio <= 1.02 * bound


def _excuse_flips(steps: list[ReplayedStep], nudged: Report) -> None:
    """Where a nudge of the reference's own weights throws single steps off, so may the candidate's rounding."""
    errors = [
        math.hypot(*(d.error for d in step.gradients)) / whole
        for step in nudged.steps
        if 0 < (whole := _whole(step.gradients)) < math.inf
    ]
    usual = _MARGIN * statistics.median_low(errors or [0.0]) + _OWN_SLACK
    flips = sum(error >= usual for error in errors)
    if not flips or sum(step.gradients_differ for step in steps) > 3 * flips * max(len(steps) / len(errors), 1) + 2:
        return
    bound = min(_MARGIN * max(errors), LARGEST_FLIP)
    lasting = [stays_off(steps, place) for place in range(len(steps))]
    for step, lasts in zip(steps, lasting, strict=True):
        step.excused = not lasts and max(relative(step.gradients), abs((step.unclipped_ratio or 1) - 1)) <= bound


def stays_off(steps: list[ReplayedStep], place: int) -> bool:
    """Whether the gradients that differ in this step do so in nearly all the next steps that have them."""
    if not steps[place].gradients_differ:
        return False
    name = steps[place].gradients[0].name
    later = [
        step for step in steps[place : place + 4 * _WATCHED_STEPS] if step.gradients and step.gradients[0].name == name
    ]
    later = later[:_WATCHED_STEPS]
    return len(later) > 2 and sum(step.gradients_differ for step in later) >= 0.8 * len(later)
