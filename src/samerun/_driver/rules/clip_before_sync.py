"""Gradients are clipped or normalised on each rank, before the reduction.

Why it matters: a mean of clipped gradients is shorter than the clipped mean, and points elsewhere.
Usual cause: `clip_grad_norm_` before a hand-written all-reduce, or after each micro-batch under `no_sync`.
Not reported: clipping after the reduction; clipping each sample's own gradient. It is only a note where the limit is
never reached, or where the replay shows that the reference clips the same parts of its batch.
"""

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.evidence.replicas import own_shards, steps_side_by_side
from samerun._driver.records.run import Runs
from samerun._driver.records.stream import Stream
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes

ORDER = 60
PART = "step"
NEEDS = (
    _needs.SEVERAL_RANKS,
    _needs.CLIPPING,
)
EXPLAINS = ("optimizer-mismatch", "gradient-scale", "loss-weighting", "batch-coupling", "step-mismatch")
_FIX = "reduce the gradients first, and clip once, just before the optimizer's step"


def check(runs: Runs) -> Outcomes:
    stream = runs.candidate.first
    unequal = []
    for steps in steps_side_by_side(runs.candidate) if not (own_shards(runs) or _is_per_sample(stream)) else ():
        norms = [step.clip.norm for step in steps if step.clip and step.clip.norm is not None]
        if len(norms) == len(steps) and max(norms) > 1.001 * min(norms):
            unequal.append((steps[0], norms))
    active = [(step, norms) for step, norms in unequal if step.clip and max(norms) > (step.clip.limit or 0)]
    for step, norms in (active or unequal)[:1]:
        assert step.clip is not None
        excuse = "; the reference clips the same parts" if _is_replayed_alike(runs, step) else ""
        excuse = excuse if active else "; so far, to no effect"
        yield Finding(
            "clip-before-sync",
            "each rank clips its own gradient, before the reduction" + excuse,
            severity="note" if excuse else "error",
            location=stream.location(step.clip.site),
            label="sees another gradient on each rank",
            evidence={
                "candidate": f"at step {step.index + 1}, ranks clip sizes from {min(norms):.3g} to {max(norms):.3g} "
                f"to a limit of {step.clip.limit:.3g}"
            },
            fix=_FIX,
        )
    factors = runs.replay.rescaled if runs.replay and runs.replay.first_difference else None
    if not active and factors and max(factors) > 1.001 * min(factors):
        yield Finding(
            "clip-before-sync",
            "each rank rescales its own gradient, before the reduction",
            location=stream.location(*(backward.site for backward in stream.all(schema.Backward))),
            label="its gradient is changed between here and the reduction",
            evidence={
                "candidate": f"ranks scale their gradients by factors from {min(factors):.3g} to {max(factors):.3g}"
            },
            fix=_FIX,
        )


def _is_per_sample(stream: Stream) -> bool:
    return {backward.rows for backward in stream.all(schema.Backward)} == {1}


def _is_replayed_alike(runs: Runs, step: schema.Step) -> bool:
    replay = runs.replay
    if replay is None or replay.status != "equal" or replay.repetition != 1 or runs.reference is None:
        return False
    # The replay's samples are others, and may not have reached the limit. The reference must clip as many parts.
    theirs = next((other for other in runs.reference.first.steps if other.index == step.index), None)
    parts = step.micro_batches * runs.candidate.width
    return (
        theirs is not None and theirs.micro_batches * runs.reference.width == parts and step.index < len(replay.steps)
    )
