"""A pin only describes its samples. Where an index cannot fetch them, they are found among the candidate's own."""

import copy

from samerun._core.replay import Census, Report
from samerun._driver.compare import data
from samerun._driver.compare.trial import Trial
from samerun._driver.evidence.epochs import training_loaders


def found_among_its_own(trial: Trial) -> dict[int, int] | None:
    """For each of the pin's ids that it has, the candidate's own. None where that would make them no more alike."""
    lead, candidate = copy.deepcopy([trial.lead, trial.candidate])
    data.keep_common_selections([*lead, *candidate])
    wanted = {sample.id: sample for report in lead for sample in report.samples}
    own = {sample.id: sample for report in candidate for sample in report.samples}
    ids = {(sample.loader, str(sample.summary)): sample.id for sample in own.values()}
    known = data.Collection(sample.summary for sample in own.values())
    in_place = {
        number for number, one in wanted.items() if number in own and data.alike(one.summary, own[number].summary)
    }
    found = {number: number for number in in_place}
    for number in wanted.keys() - in_place:
        if (key := (wanted[number].loader, str(known.find(wanted[number].summary)))) in ids:
            found[number] = ids[key]
    return found if len(found) > max(len(in_place), len(wanted) / 2) else None


def has_other_samples(trial: Trial, turn: int) -> bool:
    """Whether the candidate took that step on other samples than the pin's."""
    ids = {sample for one in trial.turns if one.number == turn for step in one.theirs for sample in step.ids}
    assert trial.instructions.pin is not None
    if (supplied := trial.instructions.pin.supplied) is not None:
        return not ids <= supplied.keys()
    lead, candidate = copy.deepcopy([trial.lead, trial.candidate])
    data.keep_common_selections([*lead, *candidate])
    common = Trial(trial.plan, trial.instructions, lead, candidate, trial.steps)
    return any(own.id in ids for _, own, _ in data.unequal_samples(common))


def censuses(trial: Trial) -> tuple[list[Report], list[Report]] | None:
    """A pin that has replayed a whole pass knows its data set, but for a last batch. So only most samples count."""
    loaders = [training_loaders(run) for run in (trial.plan.reference, trial.plan.candidate)]
    if len(loaders[0]) != 1 or any(share.augmented for side in loaders for share in side[0][0].shares):
        return None
    first = loaders[0][0][0]
    source = first.first.source
    if source is None or source.replacement or source.own_length != source.length:
        return None
    if not first.complete or first.first.batches[-1].step >= trial.plan.reach.ranges[0][1]:
        return None
    known = data.Collection(sample.summary for report in trial.lead for sample in report.samples)
    own = [sample.summary in known for report in trial.candidate for sample in report.samples]
    if sum(own) > len(own) / 2:
        return None
    theirs, others = (
        [Report(r.rank, censuses=[Census(0, 0, [sample.summary for sample in r.samples], True)]) for r in side]
        for side in (trial.lead, trial.candidate)
    )
    return theirs, others
