"""Tensors that outlive a step outside the optimizers: how they start, and how they move."""

import collections

from samerun._core.replay import Moved
from samerun._driver.compare import Outcome, short, some
from samerun._driver.compare.localisation import location
from samerun._driver.compare.parameters import unequal_starts
from samerun._driver.compare.trial import Trial
from samerun._driver.records.replayed import Gap
from samerun._driver.text import count

_KINDS = ("buffer", "running", "weight", "copy", "scale")
# Of the move, and of the tensor. What is worked out from activations is rounded more than a copy of the weights.
_MOVE_SLACK = 1e-3
_SLACK = {"buffer": 2e-5, "running": 2e-5}
_LAST_DIGITS = 1e-6
_LASTING = 3


def moved(trial: Trial, *kinds: str) -> list[tuple[int, Moved]]:
    """With each one's rank, earliest first. A buffer's rare small slip is an assignment that rounding tipped."""
    paired = {turn.number for turn in trial.turns} - trial.plan.still.keys()
    found = [
        (report.rank, one)
        for report in trial.candidate
        for one in report.moved
        if one.kind in kinds
        and (one.turn - (one.kind != "running") in paired)
        and not one.difference.error
        <= _MOVE_SLACK * one.difference.reference + _SLACK.get(one.kind, _LAST_DIGITS) * one.difference.size
    ]
    times = collections.Counter((rank, one.difference.name) for rank, one in found)
    lasting = [
        (rank, one)
        for rank, one in found
        if one.kind not in _SLACK
        or times[rank, one.difference.name] >= _LASTING
        or not one.difference.error < 0.3 * one.difference.reference
    ]
    return sorted(lasting, key=lambda pair: pair[1].turn)


def movement(found: list[tuple[int, Moved]]) -> Gap:
    rank, first = found[0]
    names = list(dict.fromkeys(one.difference.name for _, one in found if one.turn == first.turn))
    move = first.difference
    own, theirs = (f"by {norm:.3g}" if norm else "not at all" for norm in (move.own, move.reference))
    own = own if own != theirs else f"as far, in another direction (off by {move.error:.2g})"
    step = max(first.turn - (first.kind != "running"), 0)
    return Gap(
        "state",
        f"{some(names)} move{'s' * (len(names) == 1)}",
        own,
        theirs,
        step,
        location(first.at),
        None,
        rank,
        names,
    )


def compare(trial: Trial, is_forward_equal: bool) -> Outcome:
    """What a forward pass writes says nothing new where that pass is known to differ."""
    theirs, own = trial.lead[0], trial.candidate[0]
    # Batch norm's statistics over other micro-batches are other estimates of the same thing.
    kinds = [kind for kind in _KINDS if kind != "running" or trial.plan.same_layout]
    gaps = unequal_starts(trial, "state", *_KINDS)
    found = moved(trial, *(kind for kind in kinds if is_forward_equal or kind not in _SLACK))
    may_follow = bool(found and trial.uncopied_at_start)
    if found := [] if may_follow else found:
        gaps.append(movement(found))
    for fact in trial.facts("momentum ", lambda fact: fact.own and fact.theirs)[:1]:
        what = f"the momentum of the statistics in {short(fact.key.removeprefix('momentum '))} is"
        gaps = [Gap("state", what, str(fact.own[0]), str(fact.theirs[0]), fact.turn, fact.at), *gaps][
            : 1 + len(gaps) - bool(found)
        ]
    lacking = [name for name in theirs.moving if name not in own.kinds]
    extra = [name for name in own.moving if name not in theirs.kinds]
    reports = (*trial.lead, *trial.candidate)
    has_flat_copy = any(report.has_flat_copy for report in reports)
    for names, states in ((lacking, ("not there", "kept and moved")), (extra, ("kept and moved", "not there"))):
        if names and not (lacking and extra) and not has_flat_copy:
            gaps.append(
                Gap(
                    "state",
                    f"{some(names)} {'is' if len(names) == 1 else 'are'}",
                    *states,
                    at=trial.place(names[0]),
                    names=names,
                )
            )
    compared = [name for name, kind in own.kinds.items() if kind in _KINDS]
    extent = f"{count(len(compared), 'tensor')} at the start and after every compared step"
    if "running" in own.kinds.values() and "running" not in kinds:
        extent += "; of batch norm's statistics, the start and the momentum"
    outcome = Outcome(extent, gaps)
    if has_flat_copy:
        outcome.doubt = "the script keeps a copy of flattened shards, which cannot be compared by name"
    elif late := [name for report in reports for name in report.late_shards]:
        outcome.doubt = (
            f"after the last step, or before a checkpoint, the shards of {some(late[:1])} may move otherwise"
        )
    elif lacking and extra:
        outcome.doubt = (
            f"the reference keeps {some(lacking)} and the candidate {some(extra)}, which could not be paired"
        )
    elif may_follow:
        outcome.doubt = "it moves otherwise, as it may where the sides could not be given the same first weights"
    elif not is_forward_equal and any(own.kinds[name] in _SLACK for name in compared):
        outcome.doubt = "buffers cannot be compared while the forward passes differ"
    elif not compared and not gaps:
        outcome.absence = "neither side has a buffer, a copy of the weights, an untrained weight or a loss scale"
    return outcome
