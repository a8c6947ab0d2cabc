"""What changes as the run goes on: modes and rates, and whether every change was reached."""

from samerun._driver.compare import NOT_TO_THE_END, Outcome, either
from samerun._driver.compare.optimizer import setting_gap, unequal_settings
from samerun._driver.compare.trial import Fact, Trial
from samerun._driver.evidence.rates import NO_DRIFT, allowed_drift
from samerun._driver.evidence.schedules import pairs
from samerun._driver.pairing.paired_steps import have_ended
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.text import count


def ticks_alike(trial: Trial) -> bool:
    """Otherwise rates differ a little by right, and only their curves over the whole run can be compared."""
    plan = trial.plan
    by_count = [pair for pair in pairs(Runs(plan.candidate, plan.reference)) if not pair.follows_a_metric]
    is_paired = not (any(plan.reach.unpaired) or plan.reach.cut_short)
    return is_paired and all(pair.rates_are_comparable and allowed_drift(pair) == NO_DRIFT for pair in by_count)


def _mode(trial: Trial, fact: Fact) -> Gap:
    own = next(set(value) for value in fact.own if value not in fact.theirs)
    names = sorted(own ^ set(fact.theirs[-1]))
    which = f"`{names[0] or 'the model'}`" + (f" and {len(names) - 1:,} more layers run" if names[1:] else " runs")
    modes = either(names[0] in own, "in evaluation mode", "in training mode")
    when = "without gradients" if fact.key.endswith(" without gradients") else "in training"
    at = trial.place(f"set {fact.key}") or fact.at
    return Gap("mode", f"{when}, {which}", *modes, fact.turn, at, fact.at, fact.rank, is_overwritten=True)


def _plateau(trial: Trial) -> list[Gap]:
    for fact in trial.facts("plateau", lambda fact: fact.key == "plateau" and fact.own and fact.theirs):
        own = next(settings for settings in fact.own if settings not in fact.theirs)
        theirs = fact.theirs[min(fact.own.index(own), len(fact.theirs) - 1)]
        key = next(key for key, value in own.items() if value != theirs[key])
        return [
            Gap(
                "rate",
                f"the scheduler's `{key}` is",
                str(own[key]),
                str(theirs[key]),
                None,
                None,
                fact.at,
            )
        ]
    for fact in trial.facts("plateau step")[:1]:
        now = [
            other for other in trial.unequal_facts if other.key.startswith("plateau step") and other.turn == fact.turn
        ]
        fewer = int(fact.key.rpartition(" ")[2]) - 1
        counts = either(fact.own, count(fewer + len(now), "time"), count(fewer, "time"))
        return [Gap("pace", "for each value of its metric, the scheduler is stepped", *counts, fact.turn, fact.at)]
    return []


def compare(trial: Trial) -> Outcome:
    gaps = [_mode(trial, fact) for fact in trial.facts("modes ", lambda fact: fact.own and fact.theirs)[:1]]
    rates = _plateau(trial)
    if not rates and ticks_alike(trial):
        found = next((found for found in unequal_settings(trial) if found[1] == "lr"), None)
        rates = [setting_gap(trial, found)] if found else []
    reach, paired = trial.plan.reach, {turn.number for turn in trial.turns}
    last = min(trial.lead[0].turns, trial.candidate[0].turns)
    is_whole = trial.is_whole
    extent = "modes, rates and settings at every step"
    if not is_whole:
        extent = f"modes, rates and settings in {count(len(paired), 'step')}, and each step's signature to the end"
        extent += f", with a replay at its {count(len(reach.changes), 'later change')}" * bool(reach.changes)
    outcome = Outcome(extent, gaps + rates)
    missed = [turn for turn in reach.changes if paired.isdisjoint(range(turn, turn + 3))]
    if reach.cut_short:
        outcome.doubt = f"only the first steps can be set side by side, since {reach.cut_short}"
    elif missed and not (missed[0] >= last and "finished" in (trial.lead[0].ending, trial.candidate[0].ending)):
        outcome.doubt = (
            f"the replay did not reach step {missed[0] + 1:,}, where the run changes ({reach.changes[missed[0]]})"
        )
    elif not is_whole and (notes := trial.plan.reference.notes("signature") + trial.plan.candidate.notes("signature")):
        outcome.doubt = notes[0]
    elif is_whole and len(paired) < 0.8 * last - 1:
        outcome.doubt = f"only {len(paired):,} of {last:,} steps had the same samples on both sides"
    elif not is_whole and not have_ended(trial.plan.reference, trial.plan.candidate):
        outcome.doubt = NOT_TO_THE_END
    return outcome
