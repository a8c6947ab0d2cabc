"""What a run that was skimmed can and cannot show."""

from samerun._core.record import schema
from samerun._driver.records.run import Run


def skims(run: Run) -> list[schema.Skim]:
    return [stream.skim for stream in run.streams if stream.skim]


def may_have_left_early(run: Run) -> bool:
    """No metric improves while the weights stand still, so early stopping would have ended a skim too soon."""
    return any(skim.may_leave_early for skim in skims(run))


def schedule_doubt(run: Run) -> str:
    return next((skim.schedule_doubt for skim in skims(run) if skim.schedule_doubt), "")


def notice(name: str, run: Run) -> str | None:
    found = skims(run)
    if not found:
        return None
    first, last = found[0].step + 1, run.first.status.steps
    why = ", since its training is slow (see --train-seconds)" if found[0].slow else ""
    parts = [f"The {name} was skimmed from step {first:,} to {last:,}{why}"]
    if not run.skimmed_to_end:
        failure = next((stream.skim_failure for stream in run.streams if stream.skim_failure), "")
        reason = next((skim.gave_up for skim in found if skim.gave_up), "") or failure or "a rank hung or was killed"
        parts.append(f"That is not its end: {reason}")
    if doubt := schedule_doubt(run):
        parts.append(f"Its schedule was not read: {doubt}")
    return ". ".join(parts) + "."


def notices(named: dict[str, Run | None]) -> list[str]:
    found = [text for name, run in named.items() if run and (text := notice(name, run))]
    meaning = (
        "Skimmed steps do not train. They show the learning rate, the start of each epoch, the evaluations, and where "
        "a step changes, so that it can be replayed there."
    )
    return [" ".join([*found, meaning])] if found else []
