"""The sentences of `why`'s report, shared by all its formats."""

import math
from collections.abc import Iterator

from samerun._driver.report import study_wording
from samerun._driver.report.source import places
from samerun._driver.text import count
from samerun._driver.trials.outcome import Outcome
from samerun._driver.why.causes import Cause
from samerun._driver.why.explaining import ENOUGH_PRECISION, Explanation, Part, Plan, Split


def cost(plan: Plan, max_runs: int) -> str:
    causes = plan.diagnosis.causes
    if not causes:
        return f"no cause can be undone. Judging the gap takes at most {2 * max_runs} runs: 2 for each seed."
    return (
        f"{count(len(causes), 'cause')} to undo: {', '.join(cause.name for cause in causes)}. That takes at most "
        f"{len(plan.setups) * max_runs} runs: 2 for each seed until the gap is known to be real, and then "
        f"{len(plan.setups)} for each of at most {max_runs} seeds."
    )


def conclusion(explanation: Explanation) -> str:
    text, split = study_wording.conclusion(explanation.study), explanation.split
    if split is None or not math.isfinite(split.together.doubt):
        return text
    cause, part = split.causes[0]
    if part.share_interval[0] <= 0:
        return f"{text}. No cause alone is shown to explain any of it"
    return f"{text}. Undoing {cause.name} closes {_percent(part.share)} of that gap"


def parts(split: Split) -> list[tuple[str, Part]]:
    together = [("together", split.together)] * (len(split.causes) > 1)
    return [*((cause.name, part) for cause, part in split.causes), *together, ("left", split.left)]


def table(explanation: Explanation) -> list[list[str]]:
    """A heading and its rows, or nothing."""
    if explanation.split is None:
        return []
    rows = [["cause", "part of the gap", "share", "95% interval"]]
    for name, part in parts(explanation.split):
        rows.append(
            [name, study_wording.amount(explanation.study, part.amount, "+"), _percent(part.share), _range(part)]
        )
    return rows


def causes(explanation: Explanation) -> list[tuple[str, str]]:
    """Each finding's code, and what it is."""
    diagnosis, split = explanation.diagnosis, explanation.split
    ranked = [cause for cause, _ in split.causes] if split else diagnosis.causes
    return [line for cause in (*ranked, *diagnosis.others) for line in _described(cause)]


def facts(explanation: Explanation) -> list[tuple[str, str]]:
    of_study = study_wording.facts(explanation.study)
    if not explanation.rounds:
        return [*of_study, *_facts(explanation)]
    runs = [run for runs in explanation.rounds for run in runs.values()]
    return [*(fact for fact in of_study if fact[0] != "runs"), *_facts(explanation), ("runs", _made(runs))]


def _described(cause: Cause) -> Iterator[tuple[str, str]]:
    for finding in cause.findings:
        where = "".join(f" ({place.path}:{place.line})" for place in places(finding) if place.primary)
        yield finding.code, finding.message + where


def _facts(explanation: Explanation) -> Iterator[tuple[str, str]]:
    diagnosis, split = explanation.diagnosis, explanation.split
    for cause in diagnosis.others:
        counted = " Whatever it costs is in what is left." * (split is not None)
        yield "left", f"{cause.name} was not undone: {cause.obstacle}.{counted}"
    for name in explanation.rounds[0] if explanation.rounds else ():
        if " without " in name and (failed := [r[name] for r in explanation.rounds if r[name].status != "ok"]):
            where = f"Their seeds are left out of the shares (see {failed[0].folder})."
            yield "failed", f"{count(len(failed), 'run')} of the {name}. {where}"
    if split is None:
        yield "shares", f"none, since {_why_no_split(explanation)}."
        return
    for cause, part in split.causes:
        if cause.is_on_both_sides:
            yield "note", f"The reference has {cause.name} too, so it was undone on both sides."
        if part.share_interval[1] < 0:
            yield "note", f"Undoing {cause.name} alone makes the gap wider."
    low, high = split.overlap.share_interval
    if len(split.causes) > 1 and (low > 0 or high < 0):
        way = "more" if low > 0 else "less"
        points = f"{abs(split.overlap.share) * 100:.0f} points"
        yield "overlap", f"The causes interact: together they explain {points} {way} than their shares add up to."
    if not split.is_precise:
        precision = f"{ENOUGH_PRECISION * 100:.0f} points"
        yield "shares", f"Not all are known to within {precision}. A higher --max-runs goes on from these runs."


def _why_no_split(explanation: Explanation) -> str:
    diagnosis, judgement = explanation.diagnosis, explanation.study.judgement
    if not diagnosis.causes and not diagnosis.others:
        return f"the check found no cause; its verdict was `{diagnosis.result.verdict}`"
    if not diagnosis.causes:
        return "no cause can be undone"
    if explanation.rounds:
        return "there is no seed on which every setup finished"
    if judgement.unseeded:
        return "they need a seed that reaches both sides"
    return "no gap in the metric that matters has been shown"


def _made(runs: list[Outcome]) -> str:
    stored = sum(run.stored for run in runs)
    where = next((f", in {run.folder.parents[1]}" for run in runs if run.folder), "")
    return f"{len(runs) - stored} made now and {stored} reused{where}."


def _percent(share: float) -> str:
    return f"{round(share * 100)}%" if math.isfinite(share) else "unknown"


def _range(part: Part) -> str:
    return " to ".join(map(_percent, part.share_interval)) if math.isfinite(part.doubt) else "unbounded"
