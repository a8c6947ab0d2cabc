"""Replicas that started equal hold different weights after a step.

Why it matters: the ranks then train different models with one gradient, and only one of them is saved.
Usual cause: a parameter that is changed in place from each rank's own batch, such as a codebook's moving average;
optimizer state that only one rank restored.
Not reported: shards; batch-norm statistics and other buffers; drift that another finding explains.
"""

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.evidence.replicas import (
    disagreements,
    first_disagreement,
    first_unequal_weights,
    own_shards,
    unequal_at_start,
)
from samerun._driver.records.run import Runs
from samerun._driver.records.stream import Stream
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes, listed, related

ORDER = 35
PART = "step"
NEEDS = (_needs.SEVERAL_RANKS,)
EXPLAINS = (
    "state-mismatch",
    "optimizer-mismatch",
    "evaluation-mismatch",
    "step-mismatch",
    "batch-coupling",
    "loss-weighting",
)


def check(runs: Runs) -> Outcomes:
    run = runs.candidate
    stream = run.first
    if stream.parallel("join") or first_disagreement(run, lambda step: step.rates):
        return
    from_the_start = set(unequal_at_start(runs))
    if any(not stream.weights[name].buffer for name in from_the_start):
        return
    found = next(disagreements(runs, lambda detail: detail.weights), None)
    steps = first_unequal_weights(runs)
    last_detail = max((detail.step for detail in stream.all(schema.Detail)), default=0)
    # After the last step that was recorded tensor by tensor, only the digest of all of them can tell.
    if steps is None or (found is None and (steps[0].index <= last_detail or own_shards(runs))):
        return
    optimizer = stream.optimizers[steps[0].optimizer]
    names = found.names if found else []
    by_hand = [name for name in names if not any(name in other.holds for other in stream.optimizers.values())]
    few = found is not None and len(names) < found.out_of / 2
    step_at = stream.location(optimizer.step_site)
    location = (stream.location(stream.weights[names[0]].site) if few or by_hand else None) or step_at
    yield Finding(
        "replica-drift",
        f"the replicas' weights part {_when(stream, steps[0])}, although their gradients are reduced",
        location=location,
        label="differs from rank to rank",
        evidence={"candidate": f"{listed(names)}: norms differ by up to {found.largest:.2%}"} if found else {},
        related=related((step_at, "they are unequal by the time of this step"), besides=location),
        fix="all-reduce the statistics that it is moved by, so that every rank makes the same change"
        if by_hand
        else "make every change to the weights and to the optimizer's state on all ranks alike, from reduced values",
    )


def _when(stream: Stream, unequal: schema.Step) -> str:
    """The weights of a long run, or of a large model, are not read at every step."""
    read = (step.index for step in stream.steps if step.weights is not None and step.index < unequal.index)
    equal = max(read, default=-1)
    if unequal.index - equal == 1:
        return f"at step {unequal.index + 1:,}"
    return f"between steps {equal + 1:,} and {unequal.index + 1:,}"
