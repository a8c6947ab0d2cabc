"""Where two devices part, looks for the operator that is the cause."""

import contextlib
import json
import math

import msgspec

from samerun._core.jobs import Job, OperatorAudit
from samerun._core.operators import Suspect
from samerun._driver.pairing.plan import Unproven
from samerun._driver.records.replayed import Replay, ReplayedStep, WrongOperator, relative
from samerun._driver.records.run import Runs
from samerun._driver.replay.experiment import Experiment

# Each costs a pass.
_MOST_SPARED = 4


def search(runs: Runs, experiment: Experiment, found: Replay) -> None:
    """Adds what it finds to `found.extra`."""
    device = runs.candidate.device
    if found.status != "parted" or runs.reference is None or device in ("cpu", runs.reference.device):
        return
    # A pass that fails leaves the difference to `step-mismatch`.
    with contextlib.suppress(Unproven):
        if experiment.last.differing and (wrong := _culprit(experiment, experiment.last.differing[0])):
            found.extra["op-mismatch"] = wrong


def _culprit(experiment: Experiment, parted: ReplayedStep) -> WrongOperator | None:
    suspects, without = _audit(experiment, parted.index, None)
    if not suspects or _alike(parted, without):
        return None
    culprit = max(suspects, key=lambda suspect: suspect.error)
    for suspect in suspects[:_MOST_SPARED]:
        # An operator is a cause if the step changes when it alone is left to the device.
        if suspect is suspects[-1] or not _alike(_audit(experiment, parted.index, suspect.site)[1], without):
            culprit = suspect
            break
    others = dict.fromkeys(suspect.operator for suspect in suspects if suspect.operator != culprit.operator)
    return WrongOperator(culprit, without, list(others))


def _alike(one: ReplayedStep, other: ReplayedStep) -> bool:
    if not (one.differs and other.differs):
        return one.differs == other.differs
    pairs = ((one.gradients, other.gradients), (one.updates, other.updates))
    errors = [(relative(own), relative(theirs)) for own, theirs in pairs]
    return all(math.isclose(*pair, rel_tol=0.1, abs_tol=1e-4) or all(map(math.isnan, pair)) for pair in errors)


def _audit(experiment: Experiment, step: int, spared: str | None) -> tuple[list[Suspect], ReplayedStep]:
    """The suspects, in the order in which forward and then backward meet them."""
    workspace = experiment.workspace
    folder = workspace.new_folder("operators")
    with_scripts = workspace.settings.repro is not None and spared is None
    job = Job(operator_audit=OperatorAudit(str(folder), step, spared, with_scripts))
    steps = experiment.again("candidate", job, "repeating each operator on the CPU", step)
    # The standard library's reader, which accepts an infinite error.
    listed = [entry for file in sorted(folder.glob("*.json")) for entry in json.loads(file.read_text())]
    suspects = {suspect.site: suspect for suspect in msgspec.convert(listed, list[Suspect])}.values()
    forward, backward = ([s for s in suspects if s.direction == way] for way in ("forward", "backward"))
    return forward + backward[::-1], steps[-1]
