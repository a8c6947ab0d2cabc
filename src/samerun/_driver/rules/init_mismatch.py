"""The sides start from other weights, in a way that no seed explains.

Why it matters: the candidate fine-tunes a model that was never loaded, or starts at another scale.
Usual cause: `load_state_dict(strict=False)` on a wrapper, whose keys start with `module.`, so that nothing fits.
Not reported: another draw from the same initialiser.
"""

import math

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.evidence.replicas import own_shards, unequal_at_start
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import NEEDS_REFERENCE, Outcomes, listed, named
from samerun._driver.text import count

ORDER = 11
TOPICS = ("start",)
PART = "parameters"
# Standard errors. A model has hundreds of tensors, and some initialisers have heavy tails.
_BEYOND_CHANCE = 8
_SAMPLED_VALUES = 1 << 15


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
        return
    stream, theirs = runs.candidate.first, runs.reference.first
    shards = own_shards(runs)
    for key, model in stream.models.items():
        unloaded, rescaled = [], []
        for name, own in stream.weights.items():
            other = theirs.weights.get(name)
            if not name.startswith(f"{key}/") or other is None or own.buffer or own.digest == other.digest:
                continue
            loaded = any(rank.weights[name].loaded for rank in runs.candidate.replicas if name in rank.weights)
            if loaded != other.loaded and name not in shards:
                unloaded.append(name)
            elif _differs_beyond_chance(own, other, runs.candidate.width if name in shards else 1):
                rescaled.append(name)
        if unloaded and not set(unloaded) <= set(unequal_at_start(runs)):
            yield _unloaded(runs, model, unloaded)
        elif rescaled:
            own, other = stream.weights[rescaled[0]], theirs.weights[rescaled[0]]
            yield Finding(
                "init-mismatch",
                f"{model.name} starts from weights of another scale than the reference's",
                location=stream.location(model.load_site, own.site, model.site),
                evidence={
                    "tensors that differ": listed(rescaled),
                    "reference": f"`{own.name}` has mean {other.mean:.3g} and deviation {other.deviation:.3g}",
                    "candidate": f"`{own.name}` has mean {own.mean:.3g} and deviation {own.deviation:.3g}",
                },
                fix="initialise and load the model in the same way on both sides, before it is wrapped or sharded",
            )


def _differs_beyond_chance(own: schema.Weight, other: schema.Weight, shards: int) -> bool:
    if own.mean is None or own.deviation is None or other.mean is None or other.deviation is None:
        return False
    values = min(math.prod(other.shape) // shards, _SAMPLED_VALUES)
    spread = max(own.deviation, other.deviation)
    # The slack covers another dtype, and tensors with structure, of which a shard is no fair sample.
    slack = 0.01 * max(spread, abs(other.mean)) + (0.5 * spread if shards > 1 else 0.0)
    if values < 4 or (shards > 1 and not min(own.deviation, other.deviation) and spread):
        return False
    error = _BEYOND_CHANCE * spread / math.sqrt(values)
    return (
        abs(own.mean - other.mean) > 1.5 * error + slack or abs(own.deviation - other.deviation) > 0.7 * error + slack
    )


def _unloaded(runs: Runs, model: schema.Model, names: list[str]) -> Finding:
    assert runs.reference is not None
    stream, theirs = runs.candidate.first, runs.reference.first
    missed, loader = ("candidate", "reference") if theirs.weights[names[0]].loaded else ("reference", "candidate")
    ignored = f"; {count(model.unexpected_keys, 'key')} fitted nothing" if model.unexpected_keys else ""
    return Finding(
        "init-mismatch",
        f"the {loader} loads weights into {model.name} that the {missed} does not",
        location=stream.location(model.load_site) or theirs.location(theirs.models[model.key].load_site),
        label=f"loads nothing into them on the {missed}",
        evidence={loader: f"loads {listed(names)}", missed: f"leaves them as they were initialised{ignored}"},
        fix="load into the model before it is wrapped or compiled (or into `model.module`), "
        "and check the `missing_keys` that `load_state_dict` returns",
    )


def name(runs: Runs, gap: Gap) -> Finding:
    return named(
        "init-mismatch",
        gap,
        "starts otherwise on this side",
        "initialise and load it as the reference does, before the model is wrapped or sharded",
    )
