"""A lazy device never gets a step barrier, so its graph grows without end.

Why it matters: the numbers stay right, but each read compiles a longer graph, and time and memory run out.
Usual cause: `optimizer.step()` on XLA with no `torch_xla.sync()`, and a loader that is not an `MpDeviceLoader`.
Not reported: a barrier at least every few steps.
"""

from samerun._core.findings import Finding
from samerun._driver.evidence.schedules import courses
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes

ORDER = 70
PART = "step"
NEEDS = (_needs.A_LAZY_DEVICE,)
_FEWEST_STEPS = 6


def check(runs: Runs) -> Outcomes:
    for course in courses(runs.candidate)[:1]:
        steps = [step for step in course.steps if step.graph_size is not None][:_FEWEST_STEPS]
        if len(steps) < _FEWEST_STEPS or steps[-1].barriers != steps[1].barriers:
            continue
        first, last = steps[1].graph_size or 0, steps[-1].graph_size or 0
        if last > first:
            yield Finding(
                "missing-sync",
                "no barrier follows the step, so every step is added to one pending graph",
                location=course.run.first.location(course.optimizer.step_site),
                label="is only traced, never run",
                evidence={
                    "candidate": f"a weight's graph grows from {first:,} to {last:,} nodes in {len(steps) - 2} steps"
                },
                fix="call `torch_xla.sync()` after the step, or use `xm.optimizer_step(optimizer, barrier=True)`",
            )
