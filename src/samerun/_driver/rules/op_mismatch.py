"""One operator gives another result for the same inputs, beyond rounding.

Why it matters: the script is right, and the device's library computes something else.
The judge is the same call in float64 on the CPU, forward and backward. The step is then replayed with the CPU computing
that operator, to show that it is the cause. `check --repro FILE` writes a small script for the library's maintainers.
Not reported: an operator that differs without changing the step, such as one that picks another of equal maxima;
random draws; errors that only show in a fused or compiled graph, which are left to `step-mismatch`.
"""

import math

from samerun._core.findings import Finding, Location
from samerun._driver.evidence.gradients import layers, measured
from samerun._driver.records.replayed import WrongOperator, relative
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import Outcomes, related

ORDER = 59
PART = "step"
EXPLAINS = (
    "objective-mismatch",
    "evaluation-mismatch",
    "step-mismatch",
    "gradient-scale",
    "loss-weighting",
    "batch-coupling",
)


def applies(runs: Runs) -> bool:
    """Operators are only examined once two devices have parted."""
    return runs.replay is not None and "op-mismatch" in runs.replay.extra


def check(runs: Runs) -> Outcomes:
    replay = runs.replay
    if replay is None or not applies(runs) or (step := replay.first_difference) is None:
        return
    wrong: WrongOperator = replay.extra["op-mismatch"]
    suspect, parting = wrong.suspect, replay.parting
    frames = [Location(file, line, column, end) for file, line, _, column, end in suspect.stack]
    location = next(iter(frames), None)
    built_at = parting.built_at if parting and parting.called_at == location else None
    name, what = suspect.operator.rpartition(".")[2], "result" if suspect.direction == "forward" else "gradient"
    size = f"is off by {suspect.error:.2g}" if math.isfinite(suspect.error) else "is not finite, or has another shape"
    yield Finding(
        "op-mismatch",
        f"`{name}` gives a wrong {what} on {suspect.device}",
        location=location,
        label=f"differs from the CPU in the {suspect.direction} pass",
        evidence={
            "call": suspect.call,
            "error": f"against float64 on equal inputs, {suspect.device} {size}; the CPU is off by {suspect.floor:.1g}",
            "candidate": measured(step),
            "cause": _cause(wrong),
            "operator": [suspect.operator],
            "layers": layers(step.gradients if step.gradients_differ else step.updates),
        },
        related=related((built_at, "built here"), besides=location),
        fix=f"write this with other operators, or compute it on the CPU; `--repro FILE` writes a script to send to "
        f"the maintainers of the {suspect.device} backend",
    )


def _cause(wrong: WrongOperator) -> str:
    also = "".join(f" and `{operator.rpartition('.')[2]}`" for operator in wrong.others)
    step, given = wrong.without, f"with the CPU computing this operator{also}"
    if not step.differs:
        return f"{given}, the step agrees"
    error = relative(step.gradients if step.gradients_differ else step.updates)
    return f"{given}, the step is still off by {error:.2g}: check again once it is fixed"
