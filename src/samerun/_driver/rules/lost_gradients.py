"""Some micro-batches' gradients are computed, and never reach the optimizer's step.

Why it matters: those samples cost their time and teach nothing, and the batch is smaller than it seems.
Usual cause: `zero_grad` before every micro-batch, or in an evaluation that falls between two of them; a library that
copies gradients where it should add them.
Not reported: a backward pass that is thrown away on purpose, as in sharpness-aware minimisation, since the step then
agrees with the reference's without it.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import in_a_library, main_line, named, step_at

ORDER = 59
PART = "step"
TOPICS = ("lost",)
NEEDS = (_needs.STEPS_AGREE,)


def name(runs: Runs, gap: Gap) -> Finding:
    if gap.own == "zeroed":
        label = "zeroes the gradients between two micro-batches"
        fix = "call `zero_grad` only between an optimizer's step and the next backward pass"
    else:
        label = "computes a gradient that the step does not get"
        fix = "find what clears or replaces `.grad` between two micro-batches, and do that only after a step"
    finding = named("lost-gradients", gap, label, fix, step_at(runs))
    if not (inside := gap.at.inside if gap.at else ()):
        return finding
    fix = f"use no accumulation, or check again with another release of {main_line(inside)[0]}"
    return in_a_library(finding, inside, fix)
