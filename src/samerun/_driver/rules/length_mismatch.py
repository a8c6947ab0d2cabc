"""The sides train on other amounts of data, or stop for other reasons.

Why it matters: a shorter run has learnt less, and its schedule ends elsewhere.
Usual cause: another number of epochs or steps; a limit that is divided by the number of processes; another patience.
Not reported: padding or dropping under one global batch in a pass; early stopping that ends at the same step once both
sides have the same weights.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import advice, named, step_at

ORDER = 25
PART = "length"
TOPICS = ("length",)
NEEDS = (_needs.REPLAYED_PART,)
EXPLAINS = ("schedule-horizon", "warmup-share", "schedule-pace", "learning-rate-changed", "evaluation-mismatch")


def name(runs: Runs, gap: Gap) -> Finding:
    fix = advice(
        runs.candidate,
        "give both sides the same number of epochs or optimizer steps, and the same rule for stopping early",
        trainer="give both sides the same `num_train_epochs` or `max_steps`, and the same callbacks",
        lightning="give both sides the same `max_epochs`, `max_steps` and `limit_train_batches`",
    )
    return named("length-mismatch", gap, "runs for another length", fix, step_at(runs))
