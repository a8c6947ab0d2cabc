"""Which samples the sides' own samplers chose, and how many for a step, before the replay chose for them."""

import collections
import math

from samerun._core.replay import Sampled
from samerun._driver.compare import Outcome
from samerun._driver.compare.trial import Trial
from samerun._driver.evidence.epochs import Epoch, training_loaders
from samerun._driver.pairing.paired_steps import stream_workers, stretches
from samerun._driver.records.replayed import Gap
from samerun._driver.text import count

# In standard deviations of what two runs of one sampler show.
_SUSPECT, _CERTAIN = 4, 6

# One pass of every rank.
_Pass = tuple[Sampled, ...]


def compare(trial: Trial, loader: int) -> Outcome:
    """Only where an index means the same on both sides. Otherwise the samples' contents are compared."""
    theirs, own = (
        list(zip(*([one for one in report.sampled if one.loader == loader] for report in side), strict=False))
        for side in (trial.lead, trial.candidate)
    )
    if not (theirs and own) or len({rank.length for rank in theirs[0] + own[0]}) > 1:
        return Outcome()
    batch = max(sum(deals[loader].size for deals in side) for side in trial.plan.deals)
    outcome = _weights(theirs[0], own[0]) or _passes(theirs, own, batch) or _subsets(theirs, own[0], batch)
    outcome = outcome or _frequencies(theirs, own)
    for gap in outcome.gaps:
        gap.at = trial.loader_built_at(loader)
    return outcome


def _weights(theirs: _Pass, own: _Pass) -> Outcome | None:
    if len({rank.weights for rank in theirs + own}) == 1 or len({rank.weights for rank in own}) > 1:
        return None
    states = "other weights" if own[0].weights else "no weights", "its weights" if theirs[0].weights else "no weights"
    return Outcome(gaps=[Gap("sampling", "the sampler draws by", *states)])


def _covered(ranks: _Pass) -> set[int] | None:
    return {index for rank in ranks for index in rank.indices} if all(rank.complete for rank in ranks) else None


def _other_samples(what: str, theirs: set[int], own: set[int], batch: int) -> Outcome | None:
    lost, extra = len(theirs - own), len(own - theirs)
    if max(lost, extra) <= 2 * batch:
        return None
    share = f"{len(own):,} samples" + (f", of which {extra:,} are others" if extra else "")
    return Outcome(gaps=[Gap("missing" if lost else "sampling", what, share, f"{len(theirs):,}")])


def _passes(theirs: list[_Pass], own: list[_Pass], batch: int) -> Outcome | None:
    wanted, complete = list(map(_covered, theirs)), 0
    for number, (trusted, covered) in enumerate(zip(wanted, map(_covered, own), strict=False)):
        if trusted is None or covered is None:
            continue
        # A sampler that takes a random part of the data takes another in each pass.
        is_repeated = wanted.count(trusted) > 1 and all(other in (None, trusted) for other in wanted)
        if not (is_repeated or len(trusted) >= own[0][0].length - batch):
            continue
        if other := _other_samples(f"pass {number + 1} covers", trusted, covered, batch):
            return other
        complete += 1
    return Outcome(f"the same samples in {count(complete, 'whole pass', 'whole passes')}") if complete else None


def _subsets(theirs: list[_Pass], own: _Pass, batch: int) -> Outcome | None:
    def pool(ranks: _Pass) -> set[int]:
        return {index for rank in ranks for index in rank.subset or range(rank.length)}

    if not any(rank.subset for rank in theirs[0] + own) or any(pool(other) != pool(theirs[0]) for other in theirs[1:2]):
        return None
    return _other_samples("the data set holds", pool(theirs[0]), pool(own), batch)


def _frequencies(theirs: list[_Pass], own: list[_Pass]) -> Outcome:
    """A sampler that takes whole groups at a time strays further, so only its own passes can show what is too far."""
    passes = min(len(theirs), len(own))
    distance = _distance(theirs[:passes], own[:passes])
    if distance < _SUSPECT:
        return Outcome()
    if passes > 1 and distance > _CERTAIN * max(1, _distance(theirs[:passes:2], theirs[1:passes:2])):
        states = f"{distance:.0f} standard deviations off", "within chance from pass to pass"
        return Outcome(gaps=[Gap("sampling", "how often each sample is drawn is", *states)])
    return Outcome(doubt="the samplers seem to favour other samples, and too few passes were seen to be sure")


def _distance(*sides: list[_Pass]) -> float:
    """A chi-squared statistic that stays centred where most samples are drawn once or never, over its deviation."""
    one, other = (collections.Counter(i for ranks in side for rank in ranks for i in rank.indices) for side in sides)
    if not (one and other):
        return 0.0
    ratio = one.total() / other.total()
    pairs = [(one[index], other[index]) for index in one.keys() | other.keys() if one[index] + other[index] > 1]
    total = sum(((a - ratio * b) ** 2 - a - ratio**2 * b) / (ratio * (a + b)) for a, b in pairs)
    variance = sum(2 - 2 / (a + b) for a, b in pairs)
    return total / math.sqrt(variance + 4)


def sizes(trial: Trial, loader: int) -> Outcome:
    """A sampler pads or drops a few samples. The data itself is only excused where it was cut to divide evenly."""
    runs = trial.plan.reference, trial.plan.candidate
    epochs = [training_loaders(run)[loader][0] for run in runs]
    theirs, own = map(_size, epochs) if epochs[0].first.source else _selected_from(trial)
    if theirs is None or own is None or theirs == own:
        return Outcome()
    units = {run.first.steps[0].batch * run.width for run in runs}
    units |= {unit for epoch in epochs for unit in (len(epoch.shares), epoch.global_batch)}
    cut = [size for size, epoch in zip((theirs, own), epochs, strict=True) if len(epoch.shares) > 1]
    if any(abs(own - theirs) < unit and not size % unit for unit in units for size in cut):
        return Outcome()
    gap = Gap("missing" if own < theirs else "sample", "the data set holds", count(own, "sample"), f"{theirs:,}")
    gap.at = trial.loader_built_at(loader)
    return Outcome(gaps=[gap])


def _selected_from(trial: Trial) -> tuple[int | None, int | None]:
    """With no loader: how many rows the largest tensor has that batches come from, if this side only lacks some."""
    name = max(trial.lead[0].sources, key=lambda name: len(trial.lead[0].sources[name]), default="")
    theirs, own = ({row for one in side for row in one.sources.get(name, ())} for side in (trial.lead, trial.candidate))
    return (len(theirs), len(own)) if own and own < theirs else (None, None)


def _size(epoch: Epoch) -> int | None:
    """None where each rank holds a shard, whose ends may be lost, and for a stream whose batches may have been."""
    source = epoch.first.source
    if source is not None and source.iterable:
        is_uncut = epoch.complete and any(share.size % share.batches[0].size for share in epoch.shares)
        return epoch.size if is_uncut or (epoch.complete and len(epoch.shares) == 1 and not source.workers) else None
    lengths = {share.source and share.source.own_length for share in epoch.shares}
    length = lengths.pop() if len(lengths) == 1 else None
    planned = sum(share.planned or math.inf for share in epoch.shares)
    return length if length and (len(epoch.shares) == 1 or planned < 1.5 * length) else None


def batch_sizes(trial: Trial) -> Outcome:
    """A pass may end in a short batch for each worker. More steps of other sizes than that are no such end."""
    plan = trial.plan
    allowed = max(stream_workers(plan.reference, plan.candidate), 2) * len(plan.reference.first.optimizers)
    for turns in stretches(plan.uneven):
        sizes = [plan.uneven[turn] for turn in turns]
        if len(turns) <= allowed:
            continue
        if sizes.count(sizes[0]) < allowed:
            return Outcome(doubt=f"from step {turns[0] + 1:,}, the sides' steps have other numbers of samples")
        states = f"{sizes[0][1]:,} samples", f"{sizes[0][0]:,}"
        return Outcome(gaps=[Gap("batch", "a step has", *states, turns[0], trial.loader_built_at(0))])
    return Outcome()
