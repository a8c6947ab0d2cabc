"""A module trains in evaluation mode or frozen on one side or rank, or is left so by an evaluation.

Why it matters: its dropout is then off, its batch norm stands still, or it does not learn at all.
Usual cause: no `model.train()` after an evaluation, often one that only the first rank makes.
Not reported: layers that are frozen or in evaluation mode on purpose, throughout, on both sides; layers that do the
same in either mode.
"""

from samerun._core.findings import Finding, Location
from samerun._core.record import schema
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import named, step_at, toggled_at, weight_at

ORDER = 37
PART = "schedule"
TOPICS = ("mode", "frozen")
NEEDS = (_needs.REPLAYED_PART,)


def name(runs: Runs, gap: Gap) -> Finding:
    if gap.topic == "frozen":
        fix = "freeze and unfreeze the same tensors as the reference, at the same steps"
        return named("mode-mismatch", gap, "learns on one side only", fix, _toggled(runs, gap) or step_at(runs))
    if gap.own == "in evaluation mode":
        fix = "call `model.train()` after each evaluation, on every rank that makes it"
    else:
        fix = "call `eval()` on it here, as the reference does"
    return named("mode-mismatch", gap, "leaves it in that mode", fix, step_at(runs), also="it runs here")


def _toggled(runs: Runs, gap: Gap) -> Location | None:
    """The statement that only one side has reached by then, or else where the weight is made."""
    streams = [run.first for run in (runs.candidate, runs.reference) if run]
    own, theirs = (toggled_at(stream, gap.names, gap.step or 0) for stream in streams)
    latest = [max((e.step for e in s.all(schema.Toggled) if e.step <= (gap.step or 0)), default=-1) for s in streams]
    return (theirs if latest[1] > latest[0] else own) or own or theirs or weight_at(runs, gap)
