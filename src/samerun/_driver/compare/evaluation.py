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

from samerun._core.replay import COLLECTED, METRIC, PADDED_LOSS, Frame, Report
from samerun._driver.compare import Outcome
from samerun._driver.compare.localisation import location
from samerun._driver.compare.trial import Trial
from samerun._driver.records.replayed import Gap
from samerun._driver.text import count

_NUMBER = re.compile(r"(?<![A-Za-z_])(?:-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|-?\b(?:nan|inf)\b)")
_TIME_BEFORE = re.compile(
    r"(time|(?<![a-z])(elapsed|eta|took|sec(ond)?s?|duration|speed|throughput|mem(ory)?|flos|mfu))\W*$|#:$",
    re.IGNORECASE,
)
_TIME_AFTER = re.compile(r"\s*(m?s|sec(ond)?s?|min(ute)?s?|\w*/s(ec)?|[kmg]i?b)\b|:#", re.IGNORECASE)
_BAR = re.compile(r"[━█]|[#?] ?(it/s|s/it)\b")
_ROUNDING = 1e-4
_LAST_DIGIT = 1.01
# A call in fewer of the turns than this, or always on the same input, is no part of a training step.
_ROUTINE_SHARE = 0.6
_TELLING_DIGITS = 6
_CLEAR_CHANGE = 0.02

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


def template_of(text: str) -> str:
    return " ".join(_NUMBER.sub("#", text.replace("#", " ")).split())


def labelled_numbers(text: str) -> list[tuple[str, str]]:
    """Each with the text before it."""
    text = text.replace("#", " ")
    return list(zip(_NUMBER.split(text), _NUMBER.findall(text), strict=False))


def reported(reports: list[Report]) -> Reported:
    """By turn, from the first rank that has such a line."""
    found: Reported = {}
    for report in reports:
        own: Reported = collections.defaultdict(lambda: collections.defaultdict(list))
        for line in report.lines:
            template = template_of(line.text)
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
    words = re.findall(r"[A-Za-z][\w/@.'-]*", field[0].removeprefix(COLLECTED).split("#")[field[1]])
    return f"`{' '.join(words[-3:]).strip(chr(39))}`" if words else f"number {field[1] + 1} of `{field[0][:60]}`"


@dataclass
class _Mismatch:
    field: Field
    turn: int
    theirs: Number | None
    own: Number | None


def _paired(theirs: list[Number], own: list[Number]) -> list[tuple[Number, Number]]:
    """Lines that come many times in a turn, and not equally often, are of other batches. One alone sums up."""
    if len(theirs) == len(own):
        return list(zip(theirs, own, strict=True))
    return [(theirs[-1], own[-1])] if 1 in (len(theirs), len(own)) else []


def _mismatches(
    field: Field, theirs: dict[int, list[Number]], own: dict[int, list[Number]], turns: set[int]
) -> Iterator[_Mismatch]:
    shared = [turn for turn in theirs if turn in own and turn in turns]
    pairs = [(turn, *pair) for turn in shared for pair in _paired(theirs[turn], own[turn])]
    off = [(turn, one, other) for turn, one, other in pairs if one.units_from(other)]
    # A value that lies between two last digits may round either way, but not time after time.
    is_lasting = len({one.text for _, one, _ in off}) >= max(3, len(pairs) / 2)
    yield from (_Mismatch(field, *found) for found in off if is_lasting or found[1].units_from(found[2]) > _LAST_DIGIT)


def _moved(theirs: Reported, rerun: Reported, turns: set[int]) -> set[Field]:
    """Of many training losses, a nudge tips the last digit of a few."""

    def has_moved(field: Field) -> bool:
        shared = theirs[field].keys() & rerun.get(field, {}).keys() & turns
        pairs = (pair for turn in shared for pair in zip(theirs[field][turn], rerun[field][turn], strict=False))
        units = [one.units_from(other) for one, other in pairs]
        return max(units, default=0) > _LAST_DIGIT or sum(map(bool, units)) > len(units) / 4

    return set(filter(has_moved, theirs))


def compared_turns(trial: Trial) -> set[int]:
    """After which both sides had the same weights."""
    taken = [{step.turn for step in report.steps} for report in (trial.lead[0], trial.candidate[0])]
    return {0} | {
        turn + 1 for turn in taken[0] & taken[1] if any(a <= turn + 1 < b for a, b in trial.instructions.ranges)
    }


@dataclass
class Numbers:
    """A trial's reported numbers, beside those of a rerun whose evaluations were spoiled."""

    trial: Trial

    def __post_init__(self) -> None:
        self.theirs, self.own = reported(self.trial.lead), reported(self.trial.candidate)
        self.turns = compared_turns(self.trial)
        rerun, lead = reported(self.trial.nudged), self.trial.lead[0]
        fields = [field for field in self.theirs if not _is_a_time(field) and self.turns & self.theirs[field].keys()]
        moved = _moved(self.theirs, rerun, self.turns)
        self.fields = [field for field in fields if field in moved]
        # Spoiled evaluations may have ended the rerun, or kept it from a line such as "new best".
        evaluated = {turn for key in evaluations(lead) for turn in lead.model_calls[key].turns}
        # A progress bar's line changes with the clock, so a rerun that lacks it shows nothing.
        after_one = (field for field in fields if self.theirs[field].keys() <= evaluated and not _BAR.search(field[0]))
        self.unknown = [field for field in after_one if rerun.get(field, {}).keys().isdisjoint(self.theirs[field])]

    def changing(self, repeated: list[Report]) -> set[Field]:
        """Those that are others when the reference is run once more as it is."""
        return _moved(self.theirs, reported(repeated), self.turns)

    def mismatches(self, fields: list[Field] | None = None) -> list[_Mismatch]:
        found = (one for field in (self.fields if fields is None else fields) for one in self._of(field))
        return sorted(found, key=lambda one: one.turn)

    def _of(self, field: Field) -> Iterator[_Mismatch]:
        theirs, own = self.theirs[field], self.own.get(field, {})
        yield from _mismatches(field, theirs, own, self.turns)
        for turn in (theirs.keys() - own.keys()) & self.turns:
            # Another commit may word its line otherwise.
            shown = (by_turn for (line, _), by_turn in self.own.items() if not line.startswith(COLLECTED))
            others = (number for by_turn in shown for number in by_turn.get(turn, ()))
            if all(theirs[turn][-1].units_from(other) > _LAST_DIGIT for other in others):
                yield _Mismatch(field, turn, theirs[turn][-1], None)
        for turn in (own.keys() - theirs.keys()) & self.turns:
            yield _Mismatch(field, turn, None, own[turn][-1])

    @property
    def are_telling(self) -> bool:
        """Whether they have too many digits to be equal by chance."""
        values = {number.text for field in self.fields for own in self.theirs[field].values() for number in own}
        return sum(len(re.sub(r"\D", "", text).strip("0")) for text in values) >= _TELLING_DIGITS

    def gap(self, found: list[_Mismatch], evaluates: bool) -> Gap | None:
        labels = list(dict.fromkeys(_label(one.field) for one in found if one.theirs and one.own))
        for first in found:
            if first.theirs and first.own:
                what = (
                    f"from the same weights, {labels[0]}{f' (like {labels[1]})' if labels[1:] else ''} is reported as"
                )
                return Gap("reported", what, first.own.text, first.theirs.text, first.turn - 1, location(first.own.at))
        for first in found:
            is_reworded = any(field not in self.theirs and first.turn in self.own[field] for field in self.own)
            if first.field in self.own or not (evaluates and is_reworded):
                own, theirs = (
                    f"reported as {one.text}" if one else "not reported" for one in (first.own, first.theirs)
                )
                line = next(iter(self.own.get(first.field, self.theirs[first.field]).values()))[0].at
                what = f"after this step, {_label(first.field)} is"
                return Gap("reported", what, own, theirs, first.turn - 1, location(line))
        return None


def compare(numbers: Numbers, repeat: Callable[[], list[Report]]) -> Outcome:
    """`repeat` runs the reference once more as it is."""
    outcome = _evaluations(numbers, repeat)
    return outcome if outcome.gaps or outcome.doubt else _steering(numbers) or outcome


def _steering(numbers: Numbers) -> Outcome | None:
    """A plateau scheduler's metric may be a training loss, on another scale. It must rise and fall alike."""
    theirs, own = (side.get((f"{METRIC} #", 0), {}) for side in (numbers.theirs, numbers.own))
    turns = sorted(theirs.keys() & own.keys() & numbers.turns)
    against = []
    for before, turn in itertools.pairwise(turns):
        wanted, change = (float(side[turn][0].text) - float(side[before][0].text) for side in (theirs, own))
        if abs(wanted) > _CLEAR_CHANGE * abs(float(theirs[before][0].text)) and wanted * change <= 0:
            against.append((before, turn))
    if len(against) < 2:
        return Outcome(doubt=f"{METRIC} once moved the other way") if against else None
    before, turn = against[0]
    states = (f"from {float(side[before][0].text):.4g} to {float(side[turn][0].text):.4g}" for side in (own, theirs))
    gap = Gap("reported", f"from the same weights, {METRIC} goes", next(states), next(states), turn - 1)
    gap.at = location(own[turn][0].at)
    return Outcome(f"{METRIC} at {count(len(turns), 'step')}", [gap])


def _evaluations(numbers: Numbers, repeat: Callable[[], list[Report]]) -> Outcome:
    trial = numbers.trial
    theirs, own = (any(map(evaluations, side)) for side in (trial.lead, trial.candidate))
    if trial.plan.reach.cut_short:
        return Outcome(doubt=f"the sides never evaluate the same weights, since {trial.plan.reach.cut_short}")
    if not theirs:
        return Outcome(doubt="only the candidate evaluates" * own, absence="neither side calls a model but to train it")
    if numbers.mismatches() or numbers.mismatches(numbers.unknown):
        changing = numbers.changing(repeat())
        numbers.fields = [field for field in numbers.fields if field not in changing]
        numbers.unknown = [field for field in numbers.unknown if field not in changing]
    times = {turn for field in numbers.fields for turn in numbers.theirs[field]} & numbers.turns
    extent = f"{count(len(numbers.fields), 'reported number')} in {count(len(times), 'evaluation')}"
    is_padded = any(PADDED_LOSS in report.neutralised for report in (*trial.lead, *trial.candidate))
    outcome = Outcome(f"{extent}, from the same weights" + f", without {PADDED_LOSS}" * is_padded)
    if gap := numbers.gap(numbers.mismatches(), own):
        outcome.gaps = [gap]
    elif unsettled := numbers.mismatches() or numbers.mismatches(numbers.unknown):
        outcome.doubt = f"the candidate was not seen to report the reference's {_label(unsettled[0].field)}"
    elif not numbers.fields:
        outcome.absence = "nothing that either side prints, logs or writes comes from an evaluation"
    elif is_padded:
        outcome.doubt = _padding_doubt(trial)
    return outcome


def _padding_doubt(trial: Trial) -> str:
    """Padding is excused where it comes with the number of ranks, and not where it comes with another batch size."""
    theirs, own = trial.lead[0].evaluation_batch, trial.candidate[0].evaluation_batch
    if theirs is None or own is None or theirs[0] == own[0] or theirs[1] == own[1]:
        return ""
    return (
        f"it agrees only without {PADDED_LOSS}, and a rank evaluates {own[0]:,} samples at a time here and "
        f"{theirs[0]:,} on the reference; give both sides one evaluation batch size"
    )
