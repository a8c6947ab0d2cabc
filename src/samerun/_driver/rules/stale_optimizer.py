"""The optimizer holds tensors that the model no longer uses.

Why it matters: `step` runs without an error, and those weights never change.
Usual cause: the optimizer is built before `.to()` on XLA, before `fully_shard`, or before a layer is replaced.
Not reported: parameters that are frozen, or left out of the optimizer, on purpose.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import Outcomes, listed, named
from samerun._driver.text import count

ORDER = 7
TOPICS = ("stale",)
PART = "optimizer"
EXPLAINS = (
    "optimizer-mismatch",
    "mode-mismatch",
    "evaluation-mismatch",
    "step-mismatch",
    "lost-updates",
    "gradient-scale",
    "unsynced-gradients",
)


def check(runs: Runs) -> Outcomes:
    stream = runs.candidate.first
    for optimizer in stream.optimizers.values():
        if optimizer.stale and optimizer.orphans:
            theirs = runs.reference.first.optimizers.get(optimizer.id) if runs.reference else None
            evidence = {"candidate": f"gradients reach no optimizer for {listed(optimizer.orphans)}"}
            if theirs is not None:
                evidence["reference"] = "has the same fault" if theirs.stale else "trains them"
            yield Finding(
                "stale-optimizer",
                f"{optimizer.name} holds {count(optimizer.stale, 'tensor')} that the model no longer uses",
                location=stream.location(optimizer.site, optimizer.step_site),
                label="built before the parameters are replaced",
                evidence=evidence,
                fix="build the optimizer last: after the model is moved, sharded or given new layers",
            )


def name(runs: Runs, gap: Gap) -> Finding:
    return named(
        "stale-optimizer",
        gap,
        "holds the tensors that were replaced",
        "do not move or replace parameters once the optimizer is built; evaluate or save a copy of the model instead",
    )
