"""How the sides were set up otherwise, in ways that are no fault by themselves."""

from samerun._driver.compare.localisation import location
from samerun._driver.compare.trial import Trial
from samerun._driver.records.replayed import Gap

_MOST_SHOWN = 3


def of_the_pipeline(trial: Trial) -> list[Gap]:
    """Without those that follow from the rank or the number of processes."""
    theirs, own = trial.lead[0].pipeline, trial.candidate[0].pipeline
    ranks = len(trial.lead), len(trial.candidate)
    gaps = []
    for name in (name for name in own if theirs.get(name, own[name]) != own[name]):
        is_of_a_rank = any(report.pipeline.get(name) != own[name] for report in trial.candidate)
        counts = [int(side[name]) for side in (theirs, own) if side[name].isdigit()]
        is_scaled = len(counts) == 2 and any(counts[0] * a == counts[1] * b for a, b in (ranks, ranks[::-1]))
        if not (is_of_a_rank or is_scaled):
            gaps.append(Gap("input", f"`{name}` is", own[name], theirs[name]))
    return gaps[:_MOST_SHOWN]


def of_the_arithmetic(trial: Trial) -> Gap | None:
    """The replay has taken it out on both sides."""
    theirs, own = trial.lead[0].arithmetic, trial.candidate[0].arithmetic
    if theirs.keys() == own.keys():
        return None
    at = next(side[name] for side, other in ((own, theirs), (theirs, own)) for name in side if name not in other)
    used = [" and ".join(side) or "float32" for side in (own, theirs)]
    return Gap("loss", "the script computes with", used[0], used[1], at=location(at))
