"""The draws of training: dropout's rates, and the distributions of all others."""

from samerun._driver.compare import Outcome
from samerun._driver.compare.trial import Fact, Trial
from samerun._driver.records.replayed import Gap
from samerun._driver.text import count


def _trains(fact: Fact) -> bool:
    return " without gradients" not in fact.key


def _dropout(fact: Fact) -> Gap:
    module = fact.key.partition("/")[2].partition(":")[0]
    own, theirs = (f"{values[-1]:g}" if values else "off" for values in (fact.own, fact.theirs))
    what = f"dropout{f' in `{module}`' * bool(module)} is"
    return Gap("dropout", what, own, theirs, fact.turn, fact.at, rank=fact.rank, is_overwritten=bool(fact.own))


def _draw(fact: Fact) -> Gap:
    own, theirs = (f"`{values[-1]}`" if values else "nothing" for values in (fact.own, fact.theirs))
    return Gap("draw", "this line draws", own, theirs, fact.turn, fact.at, rank=fact.rank)


def _other_kinds(trial: Trial) -> list[Fact]:
    return trial.facts("kind of dropout ", lambda fact: fact.own and fact.theirs)


def lacking_dropout(trial: Trial, turn: int) -> list[Gap]:
    """A rate can be made the reference's, but not a dropout that is not called, or is of another kind."""
    lacking = trial.facts("dropout ", lambda fact: fact.turn == turn and not fact.own and _trains(fact))
    return [*map(_dropout, lacking), *(_draw(fact) for fact in _other_kinds(trial) if fact.turn == turn)][:1]


def other_draws(trial: Trial, turn: int) -> list[Gap]:
    """They only count where the step differs: a rank may draw for a log, or choose among the rows of its own shard."""
    agreeing = {step.index for step in trial.steps if not step.gradients_differ}
    harmless = {fact.key for fact in trial.unequal_facts if fact.turn in agreeing}

    def may_matter(fact: Fact) -> bool:
        site = trial.lead[0].draws.get(name := fact.key.removeprefix("draw ")) or trial.candidate[0].draws.get(name)
        chooses = site is not None and site.kind in ("choice", "permutation") and not site.in_module
        return (
            fact.turn == turn and fact.key not in harmless and (trial.plan.same_layout or not chooses or not fact.own)
        )

    return [_draw(fact) for fact in trial.facts("draw ", may_matter)][:1]


def compare(trial: Trial) -> Outcome:
    # A layer that no token is routed to draws nothing on that rank, and a mode that differs is named as such.
    sites = [set(report.draws) for report in (*trial.lead, *trial.candidate)]
    theirs, own = set().union(*sites[: len(trial.lead)]), set().union(*sites[len(trial.lead) :])
    differing = {step.index for step in trial.differing}

    def counts(fact: Fact) -> bool:
        site = fact.key.removeprefix("dropout ")
        is_lasting = (site in theirs) != (site in own) or fact.turn in differing or not fact.theirs
        return bool(fact.own and fact.theirs) or (_trains(fact) and is_lasting)

    # One setting usually reaches many layers.
    firsts: dict[tuple[str, str], Gap] = {}
    for gap in map(_dropout, trial.facts("dropout ", counts)):
        firsts.setdefault((gap.own, gap.theirs), gap)
    gaps = [*firsts.values(), *map(_draw, _other_kinds(trial)[:1])]
    # One number for a whole draw hides its distribution from the gradient.
    flat = {f"draw {site}" for site, pairing in trial.instructions.pairings.items() if pairing == "flat"}
    gaps += map(
        _draw, trial.facts("draw ", lambda fact: fact.key in flat and fact.own and fact.theirs and _trains(fact))[:1]
    )
    places = trial.had("dropout ") | trial.had("draw ") | trial.had("augmentation ")
    if not places:
        return Outcome(absence="neither side draws a random number while it trains")
    return Outcome(f"{count(len(places), 'draw')} in every compared step, keyed alike", gaps[:3])
