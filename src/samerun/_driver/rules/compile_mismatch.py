"""Under `torch.compile`, a side takes another step than it does eagerly.

Why it matters: all else is compared eagerly, but the compiled step is the one that trains.
Usual cause: a branch on `torch.compiler.is_compiling()`; a custom operator or backend; a value that was fixed when the
graph was traced; a fault in the compiler.
Not reported: rounding; steps that part at a random draw, which stay unverified.
Blind spot: only the first steps are compared, in float32, with eager code's random numbers, and on the device at hand.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import CompiledSteps
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import Outcomes, Unchecked, listed, related

ORDER = 90
PART = "step"


def applies(runs: Runs) -> bool:
    return bool(runs.replay and runs.replay.compiled)


def check(runs: Runs) -> Outcomes:
    for found in runs.replay.compiled if runs.replay else ():
        if found.doubt:
            yield Unchecked(f"on the {found.side}, {found.doubt}")
        elif found.step is not None:
            yield _finding(found, found.step)
        elif found.obstacle:
            reason = f"the {found.side}'s compiled code was only run eagerly: {found.obstacle}"
            yield Unchecked(reason, blocks_proof=False)


def _finding(found: CompiledSteps, step: int) -> Finding:
    parting, where = found.parting, f"in the gradient of {listed(found.names)}"
    if parting:
        module = f"`{parting.module or 'the model'}` ({parting.kind})"
        is_forward = parting.direction == "forward"
        where = f"in the output of {module}" if is_forward else f"in the backward pass, at or just after {module}"
    location = (parting.built_at if parting else None) or found.at
    return Finding(
        "compile-mismatch",
        f"the {found.side}'s compiled step parts from its eager one {where}",
        location=location,
        label="computes something else when it is compiled",
        evidence={
            found.side: f"from the same weights, samples and seeds, the gradient of step {step + 1} is off by "
            f"{found.error:.2g} (relative)"
        },
        related=related((found.at, "compiled here"), besides=location),
        fix="look there for code that only runs when compiled, or leave it out with `torch.compiler.disable`",
    )
