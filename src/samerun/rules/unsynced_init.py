"""Replicas start from different weights or buffers.

Why it matters: averaged gradients are then applied to different models, which never meet.
Usual cause: a seed for each rank with no broadcast after it, or a checkpoint that only one rank loads.
Not reported: different seeds followed by a broadcast, as DDP makes; shards of one tensor.
"""

from samerun.evidence.replicas import unequal_at_start
from samerun.findings import Finding
from samerun.record.run import Runs
from samerun.rules._kit import Outcomes, listed, related

ORDER = 10


def check(runs: Runs) -> Outcomes:
    stream = runs.candidate.first
    names = unequal_at_start(runs)
    if stream.parallel("ddp"):
        # DDP sends rank 0's buffers before each forward pass, so they may differ between two.
        names = [name for name in names if not stream.weights[name].buffer or not _is_trained(runs, name)]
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
                "or wrap it in DDP at that point, which does the same",
            )


def _is_trained(runs: Runs, name: str) -> bool:
    model = name.partition("/")[0]
    return any(held.startswith(f"{model}/") for o in runs.candidate.first.optimizers.values() for held in o.holds)
