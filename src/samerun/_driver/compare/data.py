"""The samples: whether each side's own code makes the same ones."""

import bisect
import collections
import math
from collections.abc import Callable, Iterable

from samerun._core.replay import Census, Report, Sample, Summary
from samerun._driver.compare import Outcome, sampling
from samerun._driver.compare.parameters import drew_alike
from samerun._driver.compare.trial import Trial
from samerun._driver.records.replayed import Gap
from samerun._driver.text import count

_ROUNDING = 2e-5


def _is_alike(one: list[float], other: list[float]) -> bool:
    if one == other or len(one) != len(other) or one[0] != other[0]:
        return one == other
    return all(abs(a - b) <= _ROUNDING * one[2] + 1e-7 for a, b in zip(one[1:], other[1:], strict=True))


def alike(one: Summary, other: Summary) -> bool:
    return len(one) == len(other) and all(map(_is_alike, one, other))


class Collection:
    """Samples, to be found by their content in spite of rounding."""

    def __init__(self, samples: Iterable[Summary]) -> None:
        self._by_kind: dict[tuple[float, ...], list[tuple[float, Summary]]] = collections.defaultdict(list)
        for sample in {str(sample): sample for sample in samples}.values():
            self._by_kind[tuple(part[0] for part in sample)].append((self._place(sample), sample))
        for found in self._by_kind.values():
            found.sort()

    @staticmethod
    def _place(sample: Summary) -> float:
        return sum(part[3] for part in sample if part[1:])

    def __contains__(self, sample: Summary) -> bool:
        return self.find(sample) is not None

    def find(self, sample: Summary) -> Summary | None:
        known, place = self._by_kind.get(tuple(part[0] for part in sample), []), self._place(sample)
        slack = sum(_ROUNDING * part[2] + 1e-7 for part in sample if part[1:])
        for number in range(bisect.bisect_left(known, (place - slack,)), len(known)):
            if known[number][0] > place + slack:
                break
            if alike(known[number][1], sample):
                return known[number][1]
        return None


def unequal_samples(trial: Trial) -> list[tuple[int, Sample, Sample]]:
    """In the compared steps: the rank, its own sample, and the one that the reference has in that place."""
    trained = {sample for turn in trial.turns for step in turn.theirs for sample in step.ids}
    theirs: dict[int, Sample] = {}
    for sample in (sample for report in trial.lead for sample in report.samples):
        theirs.setdefault(sample.id, sample)
    return [
        (report.rank, sample, theirs[sample.id])
        for report in trial.candidate
        for sample in report.samples
        if sample.id in trained and sample.id in theirs and (sample.id > 0 or sample.indexed)
        if not alike(sample.summary, theirs[sample.id].summary)
    ]


def _described(part: list[float]) -> str:
    if not part[1:]:
        return "other values"
    return f"mean {part[1]:.3g} and deviation {math.sqrt(max(part[2] ** 2 - part[1] ** 2, 0)):.3g}"


def _pair_gap(trial: Trial, unequal: list[tuple[int, Sample, Sample]], out_of: int) -> Gap:
    rank, own, theirs = min(unequal, key=lambda found: abs(found[1].id))
    turn = next((turn.number for turn in trial.turns if any(own.id in step.ids for step in turn.own)), None)
    share = f"{len(unequal):,} of {out_of:,} samples differ"
    place = next(
        (n for n, pair in enumerate(zip(own.summary, theirs.summary, strict=False)) if not _is_alike(*pair)), None
    )
    if place is None:
        states = count(len(own.summary), "part"), count(len(theirs.summary), "part")
        what = f"{share}; one has"
    else:
        states = _described(own.summary[place]), _described(theirs.summary[place])
        what = f"{share}; part {place + 1} of one has"
        if own.summary[place][0] != theirs.summary[place][0] and own.summary[place][1:]:
            states = f"another shape, with {states[0]}", states[1]
        elif states[0] == states[1]:
            states = "other values", states[1] if own.summary[place][1:] else "the expected ones"
    gap = Gap("sample", what, *states, turn, trial.loader_built_at(own.loader), rank=rank)
    for fact in trial.facts("augmentation ", lambda fact: _is_one_sided(trial, fact.key))[:1]:
        drawn = [
            sorted(key.removeprefix("augmentation ") for key in _draws(side) - _draws(other))
            for side, other in ((trial.candidate, trial.lead), (trial.lead, trial.candidate))
        ]
        gap.what = f"{share}; the data set draws"
        gap.own, gap.theirs = (", ".join(f"`{name}`" for name in side[:2]) or "nothing of the kind" for side in drawn)
        gap.at, gap.also = fact.at or gap.at, gap.at
    return gap


def other_shapes(trial: Trial) -> list[Gap]:
    """Where each side's samples all have one form, so that no other order explains it."""
    unequal = unequal_samples(trial)
    own, theirs = ({tuple(part[0] for part in pair[side].summary) for _, *pair in unequal} for side in (0, 1))
    is_other = len(unequal) > 1 and len(own) == len(theirs) == 1 and own != theirs
    return [_pair_gap(trial, unequal, len(unequal))] if is_other else []


def _draws(reports: list[Report]) -> set[str]:
    return {key for report in reports for table in report.tables for key in table if key.startswith("augmentation ")}


def _is_one_sided(trial: Trial, key: str) -> bool:
    return (key in _draws(trial.lead)) != (key in _draws(trial.candidate))


def _are_the_same_samples(pairs: list[tuple[Sample, Sample]]) -> bool:
    """Whether those in one place are one sample: many are equal, or one of their parts is, and not by chance."""
    if sum(alike(own.summary, theirs.summary) for own, theirs in pairs) > 0.6 * len(pairs):
        return True
    for place in range(min(len(sample.summary) for pair in pairs for sample in pair)):
        parts = [(own.summary[place], theirs.summary[place]) for own, theirs in pairs]
        usual = collections.Counter(str(own) for own, _ in parts).most_common(1)[0][1]
        if all(_is_alike(*pair) for pair in parts) and usual <= len(parts) - 8:
            return True
    return False


def _may_follow_from_dealt_rows(trial: Trial, pairs: list[tuple[Sample, Sample]]) -> bool:
    """A part that is built from a list may only agree because it was made of rows that were already replaced."""
    names, sources = pairs[0][0].selections, trial.candidate[0].sources
    if not names or any(sample.selections != names for pair in pairs for sample in pair):
        return False
    agreeing, in_another_order = [], []
    for place, name in enumerate(names):
        known = Collection([theirs.summary[place]] for _, theirs in pairs)
        if all(_is_alike(own.summary[place], theirs.summary[place]) for own, theirs in pairs):
            agreeing.append(name)
        else:
            in_another_order.append(sum([own.summary[place]] in known for own, _ in pairs) > 0.9 * len(pairs))
    return bool(agreeing) and all(in_another_order) and not any(map(sources.get, agreeing))


def _by_content(trial: Trial, loader: int, census: Callable[[], tuple[list[Report], list[Report]]]) -> Outcome:
    theirs = {s.id: s for report in trial.lead[::-1] for s in report.samples if s.loader == loader}
    own = [s for report in trial.candidate for s in report.samples if s.loader == loader and s.id in theirs]
    unequal = [found for found in unequal_samples(trial) if found[1].loader == loader]
    if not own:
        return Outcome(doubt="the candidate's samples were not seen before they reached the model")
    if not unequal:
        return Outcome(f"{count(len(own), 'sample')} through both pipelines")
    known = Collection(sample.summary for sample in theirs.values())
    strangers = [found for found in unequal if found[1].summary not in known]
    pairs = [(sample, theirs[sample.id]) for sample in own if sample.id > 0 or sample.indexed]
    if strangers and pairs and _may_follow_from_dealt_rows(trial, pairs):
        return Outcome(doubt="the sides select other rows, and build a part of the batch anew; use a `DataLoader`")
    if strangers and pairs and _are_the_same_samples(pairs):
        return Outcome(f"{count(len(own), 'sample')} through both pipelines", [_pair_gap(trial, unequal, len(own))])
    mine = Collection(sample.summary for sample in own)
    lacking = {str(s.summary) for s in theirs.values() if s.id > 0 and s.summary not in mine}
    is_covered = len(lacking) <= 3 * max(sum(map(len, (step.ids for step in turn.theirs))) for turn in trial.turns)
    if not strangers and is_covered:
        return Outcome(f"{count(len(own), 'sample')} of the candidate's own found among the reference's")
    if not trial.instructions.deals[0][loader].loops:
        return _by_sources(trial, strangers, len(own), known, len(lacking))
    outcome = _by_census(trial, loader, *census())
    if outcome.gaps and outcome.gaps[0].topic == "sample" and all(sample.indexed for sample in own):
        outcome.gaps = [_pair_gap(trial, unequal, len(own))]
    return outcome


def _by_sources(
    trial: Trial, strangers: list[tuple[int, Sample, Sample]], looked_at: int, known: Collection, lacking: int
) -> Outcome:
    """With no loader, the tensors that the rows are selected from are all that is known of the data."""
    theirs, own = ({name: set[int]() for name in trial.lead[0].sources} for _ in range(2))
    for found, reports in ((theirs, trial.lead), (own, trial.candidate)):
        for name, rows in (pair for report in reports for pair in report.sources.items()):
            found.setdefault(name, set()).update(rows)
    at = trial.loader_built_at(0)
    if all(theirs.values()) and all(own.values()) and own.keys() == theirs.keys():
        name = max(theirs, key=lambda name: len(theirs[name]))
        new = max(len(own[other] - theirs[other]) for other in own)
        lost = len(theirs[name] - own[name])
        if not new and lost <= sum(deal[0].size for deal in trial.instructions.deals):
            return Outcome(f"the {count(len(theirs[name]), 'row')} that both sides select from")
        if not new:
            return Outcome(
                "the rows that both sides select from",
                [Gap("missing", "rows are selected from", f"{len(own[name]):,}", f"{len(theirs[name]):,}", at=at)],
            )
    first = [found for found in strangers if found[0] == 0]
    if first and drew_alike(trial) and (all(theirs.values()) or not _has_own_draws(trial)):
        return Outcome(f"{count(looked_at, 'row')} of both sides", [_pair_gap(trial, strangers, looked_at)])
    return Outcome(
        doubt="the sides select other rows, which could not be found in the other's data; use a `DataLoader`"
    )


def _has_own_draws(trial: Trial) -> bool:
    """Or holds only a shard. Rows that are chosen by keyed draws from the whole data are otherwise the same ones."""
    return "own" in trial.instructions.pairings.values() or not trial.plan.same_layout or bool(trial.facts("draw "))


def _by_census(trial: Trial, loader: int, lead: list[Report], candidate: list[Report]) -> Outcome:
    def taken(reports: list[Report], key: int) -> list[tuple[int, Census]]:
        return [(r.rank, one) for r in reports for one in r.censuses if (one.loader, one.key) == (loader, key)]

    at, compared = trial.loader_built_at(loader), 0
    for key in sorted({one.key for one in lead[0].censuses if one.loader == loader}):
        theirs, own = taken(lead, key), taken(candidate, key)
        listed = [sample for _, one in theirs for sample in one.samples]
        is_whole = all(one.complete for _, one in theirs)
        if key and not (is_whole and len(own) == len(candidate)):
            break
        # Of a stream that was not read to its end, only what the reference has surely come to.
        most = None if is_whole else len(listed) // (4 * len(candidate))
        known = Collection(listed)
        strangers = [(rank, sample) for rank, one in own for sample in one.samples[:most] if sample not in known]
        looked_at = sum(len(one.samples[:most]) for _, one in own)
        if not looked_at or (strangers and not (is_whole and any(drew_alike(trial, rank) for rank, _ in strangers))):
            return Outcome(doubt="the sides train on other samples, which could not be found in the other's data set")
        if strangers:
            rank, sample = strangers[0]
            own_part, their_part = (next((part for part in one if part[1:]), one[0]) for one in (sample, listed[0]))
            what = f"{len(strangers):,} of {looked_at:,} samples are not in the reference's data set; the first has"
            gap = Gap("sample", what, _described(own_part), _described(their_part), at=at, rank=rank)
            return Outcome(f"{count(looked_at, 'sample')} of both data sets", [gap])
        mine = Collection(sample for _, one in own for sample in one.samples)
        wanted = (
            listed if all(one.complete for _, one in own) else listed[: min(len(one.samples) for _, one in own) // 2]
        )
        lost = sum(sample not in mine for sample in wanted)
        if lost > max(sum(deals[loader].size for deals in trial.instructions.deals), 0.01 * len(wanted)):
            gap = Gap(
                "missing", "of the first samples, the ranks get", f"{len(wanted) - lost:,}", f"{len(wanted):,}", at=at
            )
            return Outcome(f"{count(looked_at, 'sample')} of both data sets", [gap])
        compared = max(compared, looked_at)
    if not compared:
        return Outcome(doubt="the sides train on other samples, and their data sets could not be read through")
    return Outcome(f"{count(compared, 'sample')} of the candidate's data set found in the reference's")


def keep_common_selections(reports: list[Report]) -> None:
    """A slice that happens to be as long as one side's batch is taken for a selection on that side only."""
    samples = [sample for report in reports for sample in report.samples if sample.selections]
    common = set.intersection(
        *({name for sample in report.samples for name in sample.selections} for report in reports)
    )
    for sample in samples:
        kept = sorted(pair for pair in zip(sample.selections, sample.summary, strict=True) if pair[0] in common)
        sample.selections, sample.summary = [name for name, _ in kept], [part for _, part in kept]
    for report in reports:
        report.samples = [sample for sample in report.samples if sample.summary]
        report.sources = {name: rows for name, rows in report.sources.items() if name in common}


def was_substituted(trial: Trial, loader: int = 0) -> bool:
    """With no loader, there may have been no selection to replace."""
    told = trial.instructions
    return told.substitute and (bool(told.deals[0][loader].loops) or any(r.samples for r in trial.candidate))


def compare(trial: Trial, census: Callable[[], tuple[list[Report], list[Report]]]) -> Outcome:
    """Without substitution, each side's own samples went into gradients that were compared."""
    keep_common_selections([*trial.lead, *trial.candidate])
    outcomes = []
    for loader in range(len(trial.instructions.deals[0])):
        if was_substituted(trial, loader):
            outcome = _by_content(trial, loader, census)
        else:
            samples = {sample for turn in trial.turns for step in turn.theirs for sample in step.ids}
            outcome = Outcome(f"{count(len(samples), 'sample')} through both pipelines" * (not loader))
        outcomes += [outcome, sampling.compare(trial, loader)]
        if not any(found.gaps for found in outcomes[-2:]):
            outcomes.append(sampling.sizes(trial, loader))
    outcomes.append(sampling.batch_sizes(trial))
    extent = "; ".join(filter(None, (outcome.extent for outcome in outcomes)))
    doubt = next((outcome.doubt for outcome in outcomes if outcome.doubt), "")
    return Outcome(extent, [gap for outcome in outcomes for gap in outcome.gaps], doubt)
