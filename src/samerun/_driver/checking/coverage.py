"""The table that the verdict comes from. A part is unverified until a comparison has moved it."""

import dataclasses
from collections.abc import Mapping, Sequence

from samerun._core.findings import PARTS, Check, Coverage, Finding, Part
from samerun._driver import rules
from samerun._driver.evidence.gradients import measured
from samerun._driver.records.replayed import Replay, relative
from samerun._driver.text import count

NO_REPLAY = "records alone cannot prove it; `samerun check` replays both sides"
# Notes that name a real difference, which may be meant.
_DIFFERENCES = ("global-batch-changed", "gradient-scale")


def coverage(
    replay: Replay | None, findings: Sequence[Finding], checks: Sequence[Check], unhooked: Mapping[str, str]
) -> tuple[Coverage, ...]:
    """Only the replay makes a part equal. A rule can make it different, or take that back for lack of evidence."""
    causes = [f for f in findings if f.severity != "note" or f.code in _DIFFERENCES]
    return tuple(doubted(_row(_replayed(replay, part), causes, checks), unhooked.get(part)) for part in PARTS)


def doubted(row: Coverage, reason: str | None) -> Coverage:
    if reason is None:
        return row
    if row.status == "different":
        return dataclasses.replace(row, reason=reason, masked=True)
    return Coverage(row.part, "unverified", row.extent, reason)


def _replayed(replay: Replay | None, part: Part) -> Coverage:
    if replay is None:
        return Coverage(part, reason=NO_REPLAY)
    if part == "step" and replay.steps:
        return _step(replay)
    return replay.parts.get(part) or Coverage(part, reason=replay.reason)


def _step(replay: Replay) -> Coverage:
    last = replay.rounds[-1]
    differing = next((step for step in last.steps if step.gradients_differ), None)
    if last.status == "unproven":
        return Coverage("step", reason=last.reason)
    if differing is not None:
        return Coverage("step", "different", count(len(last.steps), "step"), measured(differing), masked=True)
    worst = max(
        (step for step in last.steps if not step.excused),
        key=lambda step: relative(step.gradients),
        default=last.steps[0],
    )
    extent = (
        f"the gradients of {count(len(last.steps), 'step')}: largest error {relative(worst.gradients):.0e}, "
        f"tolerance {relative(worst.gradients, 'tolerance'):.0e}"
    )
    for found in replay.compiled:
        extent += f"; the {found.side}'s first {found.steps} also compiled" * (not found.obstacle)
    if replay.behind:
        extent += f", with {count(len(replay.rounds) - 1, 'cause')} neutralised"
    if replay.repetition != 1:
        return Coverage("step", "different", f"on equal samples, {extent}", "the global batches differ")
    # A cause that was neutralised still differs, unless it belongs to another part.
    is_own = any(found.unexplained or any(gap.topic == "loss" for gap in found.causes) for found in replay.rounds)
    return Coverage("step", "different" if is_own else "equal", extent)


def _row(row: Coverage, causes: Sequence[Finding], checks: Sequence[Check]) -> Coverage:
    codes = tuple(dict.fromkeys(f.code for f in causes if rules.part_of(f.code) == row.part))
    own = [check for check in checks if check.name == "record" or rules.part_of(check.name) == row.part]
    doubt = next((check for check in own if check.blocks_proof), None)
    hidden = next((check.reason for check in own if check.reason.startswith("it would follow")), "")
    if codes:
        is_open = row.masked or row.status == "unverified" or doubt is not None
        reason = row.reason if is_open and row.status != "absent" else ""
        return Coverage(row.part, "different", row.extent, reason, codes, is_open)
    if row.status == "different":
        return Coverage(
            row.part,
            "different",
            row.extent,
            hidden.replace("it would follow", "it follows") or row.reason,
            masked=True,
        )
    if doubt is not None and row.status != "unverified":
        reason = doubt.reason if doubt.name == "record" else f"{doubt.name} was not checked: {doubt.reason}"
        return Coverage(row.part, "unverified", row.extent, reason)
    return row
