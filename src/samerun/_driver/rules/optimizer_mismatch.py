"""Another rule, setting, clipping limit or grouping of parameters, or state that one side resets.

Why it matters: from equal gradients, the weights take another step.
Usual cause: parameter groups that are picked by name from a wrapped model; another default; a setting that is changed
later in the run; weights that are clamped or averaged between two steps on one side only.
Not reported: a fused or sharded form of the same rule; the learning rate, which has codes of its own.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs, schedule_horizon
from samerun._driver.rules._kit import Outcomes, listed, named, step_at

ORDER = 61
PART = "optimizer"
TOPICS = ("optimizer",)
NEEDS = (_needs.REPLAYED_PART,)
_GRADIENTS = "this step's gradients are"


def check(runs: Runs) -> Outcomes:
    """The replay cannot pair the steps of sides of which one never steps an optimizer, or never calls `backward`."""
    if runs.reference is None or not runs.candidate.finished or runs.candidate.first.parallel("pipeline"):
        return
    theirs, own = runs.reference.first, runs.candidate.first
    has_gradients = any(step.gradient_norm or step.shard_gradient_norm for step in own.steps)
    if theirs.status.backwards and not (own.status.backwards or has_gradients):
        yield from filter(None, [name(runs, Gap("optimizer", _GRADIENTS, "not computed", "new", 0))])
    held = {name for stream in runs.candidate.streams for one in stream.optimizers.values() for name in one.holds}
    for optimizer in theirs.optimizers.values() if 0 < len(own.optimizers) < len(theirs.optimizers) else ():
        if held and optimizer.holds and held.isdisjoint(optimizer.holds) and own.weights.keys() >= set(optimizer.holds):
            what = f"the {optimizer.name} of {listed(optimizer.holds)} takes"
            gap = Gap("optimizer", what, "no step", "steps", at=theirs.location(optimizer.step_site))
            yield named("optimizer-mismatch", gap, "only the reference gets here", "step it as the reference does")


def name(runs: Runs, gap: Gap) -> Finding | None:
    # A schedule inside an optimizer of the user's own is one of its settings.
    is_own = not all(optimizer.built_in for optimizer in runs.candidate.first.optimizers.values())
    if is_own and any(isinstance(outcome, Finding) for outcome in schedule_horizon.check(runs)):
        return None
    fix = "update the weights as the reference does"
    if " of `" in gap.what and gap.names:
        fix = f"give {listed(gap.names)} the reference's group; a wrapper changes the names that groups are picked by"
    elif gap.what.endswith("` is"):
        fix = f"use {gap.theirs}"
    elif gap.what == _GRADIENTS:
        fix = "zero the gradients and call `backward` once for each micro-batch, as the reference does"
    elif "clipped" in gap.what:
        fix = f"clip it {gap.theirs}"
    return named("optimizer-mismatch", gap, "is not the reference's", fix, step_at(runs))
