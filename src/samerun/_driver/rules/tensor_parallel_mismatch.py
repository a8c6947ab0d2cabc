"""Ranks that split a layer between them disagree on something that they must share.

Why it matters: each rank computes its part from other numbers, and the parts are added up as if they fitted.
Usual cause: a sampler keyed by the global rank, not the data-parallel one; a seed for each rank, which gives the
layers that are not split other weights or other dropout masks.
Not reported: inputs that are declared as sharded; a batch that is broadcast within the group; noise on a rank's own
shard.
Blind spot: layers that are split by hand, without DTensor.
"""

import itertools
import math

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.records.run import Run, Runs
from samerun._driver.records.stream import Stream
from samerun._driver.rules._kit import Outcomes, listed, related

ORDER = 9
PART = "step"
EXPLAINS = (
    "objective-mismatch",
    "input-mismatch",
    "sampling-mismatch",
    "evaluation-mismatch",
    "missing-samples",
    "global-batch-changed",
    "gradient-scale",
    "loss-weighting",
    "batch-coupling",
    "step-mismatch",
)

# Of the norm. Another dropout mask at a rate of 1% moves a projection by 14%, and rounding in 16 bits by under 1%.
_INPUT_SLACK = 0.05
_NORM_SLACK = 1e-4


def applies(runs: Runs) -> bool:
    return any(stream.all(schema.Replicated) or stream.parallel("tensor") for stream in runs.candidate.streams)


def check(runs: Runs) -> Outcomes:
    run = runs.candidate
    stream = run.first
    split = stream.parallel("tensor")
    peers = [other for other in run.streams if split and other.rank in split.ranks and other not in run.replicas]
    unequal = _unequal_input(run)
    if unequal and not unequal[0].has_samples_of(unequal[1]):
        yield _other_samples(*unequal)
    elif names := next(filter(None, (_unequal_weights(runs, peer) for peer in peers)), None):
        yield Finding(
            "tensor-parallel-mismatch",
            "the layers that are not split start from different weights on the ranks of one tensor-parallel group",
            location=stream.location(stream.weights[names[0]].site),
            label="differs from rank to rank when training begins",
            evidence={"candidate": f"{listed(names)} differ", "tensors": names},
            fix="build the model under one seed on all ranks: `parallelize_module` only sends what it splits",
        )
    elif unequal:
        own, other, event = unequal
        yield _other_noise(own, [other], event.site, f"its input differs between ranks {own.rank} and {other.rank}")
    elif names := next(filter(None, (_drifted_weights(runs, peer) for peer in peers)), None):
        yield _other_noise(
            stream, peers, stream.weights[names[0]].site, f"the ranks' copies of {listed(names)} drift apart"
        )


def _unequal_input(run: Run) -> tuple[Stream, Stream, schema.Replicated] | None:
    firsts: dict[tuple[object, ...], tuple[Stream, schema.Replicated]] = {}
    found = []
    for stream in run.streams:
        for event in stream.all(schema.Replicated):
            lead, first = firsts.setdefault(
                (event.window, event.call, stream.place(event.site), *event.ranks), (stream, event)
            )
            gaps = (abs(one - other) for one, other in zip(event.sketch, first.sketch, strict=False))
            if max(gaps, default=0) > _INPUT_SLACK * max([*event.sketch[:1], *first.sketch[:1], 0]):
                found.append((lead, stream, first))
    return min(found, key=lambda one: (one[2].window, one[2].call), default=None)


def _whole_weights(runs: Runs) -> list[str]:
    """Without a reference, a plain tensor may be a shard that was cut by hand."""
    theirs = runs.reference.first.weights if runs.reference and runs.reference.world == 1 else {}
    own = runs.candidate.first.weights
    return [n for n, w in own.items() if not (w.sharded or w.buffer) and n in theirs and theirs[n].shape == w.shape]


def _unequal_weights(runs: Runs, peer: Stream) -> list[str]:
    own = runs.candidate.first.weights
    return [
        name for name in _whole_weights(runs) if name in peer.weights and peer.weights[name].digest != own[name].digest
    ]


def _drifted_weights(runs: Runs, peer: Stream) -> list[str]:
    details = zip(runs.candidate.first.all(schema.Detail), peer.all(schema.Detail), strict=False)
    drifted = (
        name
        for (own, other), name in itertools.product(details, _whole_weights(runs))
        if not math.isclose(own.weights.get(name) or 0, other.weights.get(name) or 0, rel_tol=_NORM_SLACK)
    )
    return list(dict.fromkeys(drifted))


def _other_samples(own: Stream, other: Stream, event: schema.Replicated) -> Finding:
    batch = own.training[0]
    location = own.location(batch.site if batch.source is None else own.passes[batch.source].loader_site)
    return Finding(
        "tensor-parallel-mismatch",
        "the ranks of one tensor-parallel group are given different samples",
        location=location or own.location(event.site),
        label="gives each rank its own batch",
        evidence={"candidate": f"ranks {own.rank} and {other.rank} split a layer, and its input differs between them"},
        related=related((own.location(event.site), "takes its input to be equal on those ranks"), besides=location),
        fix='shard and shuffle by the data-parallel rank, as in `DistributedSampler(dataset, mesh["dp"].size(), '
        'mesh.get_local_rank("dp"))`',
    )


def _other_noise(stream: Stream, peers: list[Stream], site: int, seen: str) -> Finding:
    theirs = {(peer.place(draw.site), draw.window): draw for peer in peers for draw in peer.all(schema.Draws)}
    noise = (draw for draw in stream.all(schema.Draws) if draw.kind in ("dropout", "noise") and draw.window)
    draw = next(
        (own for own in noise if theirs.get((stream.place(own.site), own.window), own).state != own.state), None
    )
    location = stream.location(draw.seed_site, draw.site, site) if draw else stream.location(site)
    return Finding(
        "tensor-parallel-mismatch",
        "the ranks of one tensor-parallel group compute different values where they must compute the same",
        location=location,
        label="gives each rank of the group its own noise" if draw else "is not alike on all ranks of the group",
        evidence={"candidate": f"they get the same samples, but {seen}"},
        related=related((stream.location(draw.site) if draw else None, "drawn here"), besides=location),
        fix="seed by the data-parallel rank, so that a group shares its dropout masks"
        if draw
        else "give the group one augmentation, and all-reduce within it the gradient of any whole layer that sees only "
        "a rank's part of the sequence",
    )
