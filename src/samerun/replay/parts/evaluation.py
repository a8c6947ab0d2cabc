"""The numbers that the sides report from the same weights.

Only those count that come from an evaluation: they move when a rerun's evaluations are spoiled, and stand still when
they are not. That leaves out times, counts of processes, and a training loss that is one rank's.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from samerun.record.replayed import Gap
from samerun.replay.exchange import Frame, Report
from samerun.replay.localisation import location
from samerun.replay.parts import Outcome, counted
from samerun.replay.trial import Trial

_NUMBER = re.compile(r"(?<![A-Za-z_])(?:-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|-?\b(?:nan|inf)\b)")
_TIME_BEFORE = re.compile(
    r"(time|elapsed|eta|took|sec\w*|duration|speed|throughput|mem\w*|flos|mfu)\W*$|#:$", re.IGNORECASE
)
_TIME_AFTER = re.compile(r"\s*(m?s|sec\w*|min\w*|\w*/s\w*|[kmg]i?b)\b|:#", re.IGNORECASE)
_ROUNDING = 1e-4
# A call in fewer of the turns than this, or always on the same input, is no part of a training step.
_ROUTINE_SHARE = 0.6
_TELLING_DIGITS = 6

# A line with its numbers left out, and the place of one of them.
Field = tuple[str, int]


class Number(NamedTuple):
    text: str
    at: Frame | None

    @property
    def unit(self) -> float:
        """Of its last digit. A whole number is taken to be exact."""
        digits, _, exponent = self.text.lower().partition("e")
        decimals = len(digits.partition(".")[2])
        return 10.0 ** min(int(exponent or 0) - decimals, 300) if decimals else 0.0

    def units_from(self, other: "Number") -> float:
        one, two = float(self.text), float(other.text)
        if (
            one == two
            or (math.isnan(one) and math.isnan(two))
            or math.isclose(one, two, rel_tol=_ROUNDING, abs_tol=1e-7)
        ):
            return 0.0
        unit = max(self.unit, other.unit)
        return abs(one - two) / unit if unit and math.isfinite(one - two) else math.inf


Reported = dict[Field, dict[int, list[Number]]]


def reported(reports: list[Report]) -> Reported:
    """By turn, from the first rank that has such a line."""
    found: Reported = {}
    for report in reports:
        own: Reported = collections.defaultdict(lambda: collections.defaultdict(list))
        for line in report.lines:
            template = " ".join(_NUMBER.sub("#", line.text.replace("#", " ")).split())
            for place, text in enumerate(_NUMBER.findall(line.text.replace("#", " "))):
                own[template, place][line.turn].append(Number(text, line.at))
        found = {**own, **found}
    return found


def evaluations(report: Report) -> list[str]:
    """The keys of the model calls that are no part of training."""
    steps = collections.Counter(step.grouping for step in report.steps)
    usual = _ROUTINE_SHARE * min(steps.values(), default=0)
    return [
        key
        for key, call in report.model_calls.items()
        if not call.trains and (len(call.turns) < usual or call.varied < len(call.turns) / 2)
    ]


def _is_a_time(field: Field) -> bool:
    pieces = field[0].split("#")
    before, after = "#".join(pieces[: field[1] + 1]), "#".join(pieces[field[1] + 1 :])
    return bool(_TIME_BEFORE.search(before) or _TIME_AFTER.match(after))


def _label(field: Field) -> str:
    words = re.findall(r"[A-Za-z][\w/@.'-]*", field[0].split("#")[field[1]])
    return f"`{' '.join(words[-3:]).strip(chr(39))}`" if words else f"number {field[1] + 1} of `{field[0][:60]}`"


@dataclass
class _Mismatch:
    field: Field
    turn: int
    theirs: Number | None
    own: Number | None


def _mismatches(
    field: Field, theirs: dict[int, list[Number]], own: dict[int, list[Number]], turns: set[int]
) -> Iterator[_Mismatch]:
    shared = [turn for turn in theirs if turn in own and turn in turns]
    # Of lines that come several times in a turn, and not equally often, the last sums up.
    pairs = [
        (turn, *pair)
        for turn in shared
        for pair in (
            zip(theirs[turn], own[turn], strict=True)
            if len(theirs[turn]) == len(own[turn])
            else [(theirs[turn][-1], own[turn][-1])]
        )
    ]
    off = [(turn, one, other) for turn, one, other in pairs if one.units_from(other)]
    # A value that lies between two last digits may round either way, but not time after time.
    is_lasting = len({one.text for _, one, _ in off}) >= max(3, len(pairs) / 2)
    yield from (_Mismatch(field, *found) for found in off if is_lasting or found[1].units_from(found[2]) > 1.01)


def _moved(theirs: Reported, rerun: Reported, turns: set[int]) -> set[Field]:
    return {
        field
        for field, by_turn in theirs.items()
        if any(
            one.units_from(other)
            for turn in by_turn.keys() & rerun.get(field, {}).keys() & turns
            for one, other in zip(by_turn[turn], rerun[field][turn], strict=False)
        )
    }


def compared_turns(trial: Trial) -> set[int]:
    """After which both sides had the same weights."""
    taken = [{step.turn for step in report.steps} for report in (trial.lead[0], trial.candidate[0])]
    return {0} | {
        turn + 1 for turn in taken[0] & taken[1] if any(a <= turn + 1 < b for a, b in trial.instructions.ranges)
    }


def unequal(trial: Trial, spoiled: list[Report]) -> tuple[list[_Mismatch], list[Field], list[Field]]:
    """The numbers that differ, the fields that come from an evaluation, and those of which that is not known."""
    theirs, own, turns = reported(trial.lead), reported(trial.candidate), compared_turns(trial)
    rerun = reported(spoiled)
    fields = [field for field in theirs if not _is_a_time(field) and not turns.isdisjoint(theirs[field])]
    moved = _moved(theirs, rerun, turns)
    # Spoiled evaluations may have ended the rerun, or kept it from a line such as "new best".
    evaluated = {turn for key in evaluations(trial.lead[0]) for turn in trial.lead[0].model_calls[key].turns}
    unseen = [f for f in fields if rerun.get(f, {}).keys().isdisjoint(theirs[f]) and theirs[f].keys() <= evaluated]
    everything = collections.defaultdict(list)
    for turn, numbers in (pair for by_turn in own.values() for pair in by_turn.items()):
        everything[turn] += numbers
    found = []
    for field in (field for field in fields if field in moved or field in unseen):
        mine = own.get(field, {})
        found += _mismatches(field, theirs[field], mine, turns)
        for turn in sorted((theirs[field].keys() - mine.keys()) & turns):
            # Another commit may word its line otherwise.
            if all(theirs[field][turn][-1].units_from(other) > 1.01 for other in everything[turn]):
                found.append(_Mismatch(field, turn, theirs[field][turn][-1], None))
        found += [
            _Mismatch(field, turn, None, mine[turn][-1])
            for turn in sorted((mine.keys() - theirs[field].keys()) & turns)
        ]
    unknown = [field for field in unseen if any(one.field == field for one in found)]
    return (
        sorted((one for one in found if one.field in moved), key=lambda one: one.turn),
        [f for f in fields if f in moved],
        unknown,
    )


def compare(trial: Trial, spoiled: list[Report], rerun: Callable[[], list[Report]]) -> tuple[Outcome, bool]:
    """Also whether the numbers that agree are too many for chance. `rerun` repeats the reference as it is."""
    sides = [[key for report in side for key in evaluations(report)] for side in (trial.lead, trial.candidate)]
    if trial.plan.reach.cut_short:
        return Outcome(doubt=f"the sides never evaluate the same weights, since {trial.plan.reach.cut_short}"), False
    if not any(sides):
        return Outcome(absence="neither side calls a model but to train it"), False
    if not sides[0]:
        return Outcome(doubt="only the candidate evaluates"), False
    found, fields, unknown = unequal(trial, spoiled)
    if found:
        changing = _moved(reported(trial.lead), reported(rerun()), compared_turns(trial))
        found, fields = [one for one in found if one.field not in changing], [f for f in fields if f not in changing]
    theirs, own, turns = reported(trial.lead), reported(trial.candidate), compared_turns(trial)
    times = {turn for field in fields for turn in theirs[field]} & turns
    outcome = Outcome(
        f"{counted(len(fields), 'reported number')} in {counted(len(times), 'evaluation')}, from the same weights"
    )
    if paired := [one for one in found if one.theirs and one.own]:
        first, labels = paired[0], list(dict.fromkeys(_label(one.field) for one in paired))
        assert first.own is not None and first.theirs is not None
        more = f" (like {', '.join(labels[1:3])})" * (len(labels) > 1)
        what = f"from the same weights, {labels[0]}{more} is reported as"
        outcome.gaps = [
            Gap("reported", what, first.own.text, first.theirs.text, first.turn - 1, location(first.own.at))
        ]
    elif elsewhen := [one for one in found if one.field in own or not sides[1]]:
        first = elsewhen[0]
        states = (f"reported as {side.text}" if side else "not reported" for side in (first.own, first.theirs))
        at = location(next((n.at for n in itertools.chain(*own.get(first.field, theirs[first.field]).values())), None))
        outcome.gaps = [Gap("reported", f"after this step, {_label(first.field)} is", *states, first.turn - 1, at)]  # type: ignore[arg-type]
    elif found or unknown:
        outcome.doubt = f"the reference reports {_label(found[0].field if found else unknown[0])}, and the candidate was not seen to report the same"
    elif not fields:
        outcome = Outcome(absence="nothing that either side prints, logs or writes comes from an evaluation")
    values = {number.text for field in fields for turn in times for number in theirs[field].get(turn, ())}
    digits = sum(min(len(re.sub(r"\D", "", text).strip("0")), _TELLING_DIGITS) for text in values)
    return outcome, not (outcome.gaps or outcome.doubt) and digits >= _TELLING_DIGITS
