"""The weights as training begins, and whether their ties last."""

import math

from samerun._core.replay import Start
from samerun._driver.compare import Outcome, either, short, some
from samerun._driver.compare.localisation import location
from samerun._driver.compare.trial import Trial
from samerun._driver.records.replayed import Gap, Topic
from samerun._driver.text import count

_ROUNDING = 1e-5
# Standard errors, as for the records.
_BEYOND_CHANCE = 8


def drew_alike(trial: Trial, rank: int = 0) -> bool:
    """Whether both sides drew the same numbers before training, so that no seed explains a difference."""
    return set(trial.lead[0].setup) == set(trial.candidate[rank].setup)


def _is_another_draw(start: Start, trial: Trial) -> bool:
    made_by = [report.initialisers.get(start.name) for report in (trial.lead[0], trial.candidate[0])]
    is_loaded = any(start.name in report.loaded for report in (trial.lead[0], trial.candidate[0]))
    if drew_alike(trial) or is_loaded or made_by[0] != made_by[1]:
        return False
    if start.elements < 4:
        return True
    error = _BEYOND_CHANCE / math.sqrt(start.elements)
    spread = max(start.deviations)
    gaps = abs(start.means[0] - start.means[1]), abs(start.deviations[0] - start.deviations[1])
    is_related = abs(start.correlation) > min(max(error, 0.3), 0.999)
    return (
        bool(min(start.deviations)) and not is_related and gaps[0] <= 1.5 * error * spread and gaps[1] <= error * spread
    )


def unequal_starts(trial: Trial, topic: Topic, *kinds: str) -> list[Gap]:
    starts = [start for start in trial.candidate[0].starts if not start.error <= _ROUNDING]
    # A copy of weights that were drawn otherwise, or are named already, differs with them.
    is_copy = any(start.kind == "trained" for start in starts)
    wanted = [s for s in starts if s.kind in kinds and not (is_copy and s.kind in ("copy", "weight"))]
    if not (found := [start for start in wanted if not _is_another_draw(start, trial)]):
        return []
    first, names = found[0], [start.name for start in found]
    theirs, own = (
        f"mean {mean:.3g} and deviation {spread:.3g}"
        for mean, spread in zip(first.means, first.deviations, strict=True)
    )
    if first.elements == 1 or not any(first.deviations):
        theirs, own = (f"{mean:.6g}" for mean in first.means)
    elif own == theirs:
        own, theirs = f"other values (off by {first.error:.2g}, relative)", own
    what = (
        f"{some(names)} start{'s' * (len(names) == 1)} otherwise: {short(first.name)} has"
        if len(names) > 1
        else f"{short(first.name)} starts with"
    )
    return [Gap(topic, what, own, theirs, at=location(first.at), names=names)]


def compare(trial: Trial) -> Outcome:
    gaps = unequal_starts(trial, "start", "trained")
    for fact in trial.facts("ties"):
        own, theirs = ({tuple(pair) for value in side for pair in value} for side in (fact.own, fact.theirs))
        name, first = min(own ^ theirs)
        states = either((name, first) in theirs, "separate", "one tensor")
        gaps.append(Gap("ties", f"{short(name)} and {short(first)} are", *states, fact.turn, names=[name, first]))
    tensors = {tensor.name for step in trial.steps for tensor in step.gradients}
    drawn = sum(start.kind == "trained" and not start.error <= _ROUNDING for start in trial.candidate[0].starts)
    drawn = min(drawn, len(tensors))
    how = "by their sums" if trial.plan.is_pinned else "value by value"
    how = f"{drawn:,} as other draws from the same initialisers" if drawn and not gaps else how
    return Outcome(f"{count(len(tensors), 'trained tensor')} at the start, {how}; ties in every compared step", gaps)
