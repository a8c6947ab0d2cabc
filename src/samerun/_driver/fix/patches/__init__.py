"""Small edits to the user's source that may remove a finding. `patching` finds out whether they do."""

import itertools
from collections.abc import Callable

from samerun._core.findings import Finding
from samerun._driver.fix.patches import data, seeds, updates
from samerun._driver.fix.patches.source import NoEdit
from samerun._driver.fix.patches.syntax import Project, Proposal, Proposals

EDITORS: dict[str, Callable[[Finding, Project], Proposals]] = {
    "clip-before-sync": updates.clip_before_sync,
    "global-batch-changed": data.global_batch_changed,
    "partial-evaluation": data.partial_evaluation,
    "repeated-order": data.repeated_order,
    "shared-noise": seeds.shared_noise,
    "stale-optimizer": updates.stale_optimizer,
    "unsynced-gradients": updates.unsynced_gradients,
    "unsynced-init": updates.unsynced_init,
}

# Each costs a whole check.
_MOST_PROPOSALS = 3


def proposals(finding: Finding, project: Project) -> list[Proposal]:
    """One or more, best first, or else NoEdit."""
    if finding.code not in EDITORS:
        raise NoEdit("its fix is not a small edit that samerun can make")
    if finding.location is None:
        raise NoEdit("it is not at a line of your code")
    found: list[Proposal] = []
    try:
        for proposal in itertools.islice(EDITORS[finding.code](finding, project), _MOST_PROPOSALS):
            found.append(proposal)
    except NoEdit:
        if not found:
            raise
    if not found:
        raise NoEdit("the code there does not have a shape that samerun can edit")
    return list(dict.fromkeys(found))
