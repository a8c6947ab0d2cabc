"""Replicas start from different weights or buffers.

Why it matters: averaged gradients are then applied to different models, which never meet.
Usual cause: a seed for each rank with no broadcast after it, or a checkpoint that only one rank loads.
Not reported: different seeds followed by a broadcast, as DDP makes; shards of one tensor; a moving average that is
overwritten before it is called.
"""

from samerun._core.findings import Finding
from samerun._driver.evidence.replicas import unequal_at_start
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes, listed, related

ORDER = 10
EXPLAINS = ("state-mismatch",)
PART = "parameters"
NEEDS = (_needs.SEVERAL_RANKS,)


def check(runs: Runs) -> Outcomes:
    stream = runs.candidate.first
    # A first call without gradients, as of a GAN's generator, has already moved these by the rank's own batch.
    names = [name for name in unequal_at_start(runs) if not name.endswith(("running_mean", "running_var"))]
    for key, model in stream.models.items():
        if own := [name for name in names if name.startswith(f"{key}/")]:
            location = stream.location(model.site, stream.weights[own[0]].site)
            loads = [
                (other.location(other.models[key].load_site))
                for other in runs.candidate.replicas
                if key in other.models
            ]
            yield Finding(
                "unsynced-init",
                f"the replicas of {model.name} start from different weights",
                location=location,
                label="differs from rank to rank when training begins",
                evidence={
                    "candidate": f"{len(own)} of {len(model.weights)} tensors differ: {listed(own)}",
                    "tensors": own,
                },
                related=related(*((load, "loaded here") for load in loads), besides=location),
                fix="once it is loaded, run `for t in model.state_dict().values(): dist.broadcast(t, src=0)`, "
                "or wrap it in DDP at that point, with `broadcast_buffers` left on",
            )
