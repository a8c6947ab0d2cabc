"""What a rule must have had before it for its silence to count as a pass. Each gives what is lacking, or None."""

from collections.abc import Callable

from samerun._core.findings import Part
from samerun._driver.evidence.draw_sites import noise_sites
from samerun._driver.evidence.epochs import shares_by_loader, training_loaders
from samerun._driver.records.run import Run, Runs

Need = Callable[[Runs, Part], str | None]


def _candidate_has(holds: Callable[[Run], object], lack: str) -> Need:
    return lambda runs, part: None if holds(runs.candidate) else lack


def _replayed_part(runs: Runs, part: Part) -> str | None:
    row = runs.replay.parts.get(part) if runs.replay else None
    if row is None or row.status == "unverified":
        return "it needs the replay"
    return row.reason if row.status == "absent" else None


def _steps_agree(runs: Runs, part: Part) -> str | None:
    if runs.replay is None or runs.replay.status == "unproven":
        return "it needs the replay"
    last = runs.replay.rounds[-1]
    is_open = last.status == "unproven" or any(step.gradients_differ for step in last.steps)
    return "another cause of a different gradient could not be neutralised" if is_open else None


REPLAYED_PART: Need = _replayed_part
STEPS_AGREE: Need = _steps_agree
SEVERAL_RANKS = _candidate_has(lambda run: run.world > 1, "the candidate is one process")
A_SPLIT_BATCH = _candidate_has(
    lambda run: run.width > 1 or any(step.micro_batches > 1 for step in run.first.steps), "no batch is divided"
)
A_LAZY_DEVICE = _candidate_has(lambda run: run.device == "xla", "the device is not a lazy one")
CLIPPING = _candidate_has(lambda run: any(step.clip for step in run.first.steps), "no gradient is clipped")
NOISE = _candidate_has(lambda run: noise_sites(run.first), "nothing is drawn in a step")
AUGMENTATION = _candidate_has(lambda run: any(batch.draws for batch in run.first.training), "no data set draws")
EVALUATION = _candidate_has(lambda run: shares_by_loader(run.first, False), "no evaluation was seen")
TWO_PASSES = _candidate_has(
    lambda run: any(len(epochs) > 1 or not epochs[0].first.source for epochs in training_loaders(run)),
    "there is only one pass",
)
