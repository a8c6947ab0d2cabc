"""The whole replay against a pin."""

import dataclasses
from collections.abc import Sequence

from samerun._core.findings import Coverage
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.pairing.plan import Unproven
from samerun._driver.pins import real_runs
from samerun._driver.pins.diagnosis import PinnedDiagnosis
from samerun._driver.pins.file import Pin
from samerun._driver.pins.following import AgainstAPin, plan_against
from samerun._driver.records.replayed import Replay
from samerun._driver.records.run import Runs
from samerun._driver.replay.peeling import FollowUp, Peeling


def replay_against(
    pin: Pin,
    workspace: Workspace,
    reference: Setup,
    candidate: Setup,
    runs: Runs,
    explained: bool,
    follow_ups: Sequence[FollowUp],
) -> Replay:
    assert runs.reference is not None
    try:
        plan = plan_against(pin, runs.reference, runs.candidate)
        experiment = AgainstAPin(workspace, pin, reference, candidate, plan)
        found = Peeling(experiment, explained, follow_ups, PinnedDiagnosis).run()
        # Real runs part after any cause that was found.
        is_clean = found.status == "equal" and not found.gaps
        doubts = real_runs.doubts(plan) if is_clean else {}
        if is_clean and (limit := experiment.other_limit()):
            doubts["schedule"] = (
                f"{limit.what} {limit.own} here and {limit.theirs} in the pin, which only a trained model may reach; "
                "to decide it, check against the old code itself"
            )
    except Unproven as obstacle:
        return Replay("unproven", str(obstacle))
    for part, reason in {**doubts, **pin.doubts}.items():
        if (row := found.parts[part]).status == "different":
            found.parts[part] = dataclasses.replace(row, reason=reason, masked=True)
        else:
            found.parts[part] = Coverage(part, "unverified", row.extent, reason)
    return found
