"""Weights that are tied on the reference are separate on the candidate.

Why it matters: each copy then gets only its own part of the gradient, and it is another model that trains.
Usual cause: moving to XLA, or building on the meta device, makes a new parameter for each name; so does a
later `load_state_dict(assign=True)`. A tie by shared storage is lost in the same ways.
Not reported: weights that are separate on both sides.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import NEEDS_REFERENCE, Outcomes, named, related, weight_at

ORDER = 8
TOPICS = ("ties",)
PART = "parameters"
EXPLAINS = ("optimizer-mismatch", "evaluation-mismatch", "init-mismatch", "step-mismatch", "gradient-scale")


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
        return
    stream = runs.candidate.first
    for name, theirs in runs.reference.first.weights.items():
        own = stream.weights.get(name)
        if own is not None and theirs.tied_to and not own.tied_to and not own.buffer:
            model = stream.models[name.partition("/")[0]]
            location = stream.location(own.site, model.site)
            yield Finding(
                "untied-weights",
                f"`{own.name}` is `{theirs.tied_to}` on the reference, and a separate tensor on the candidate",
                location=location,
                label="this tie does not last until training",
                related=related((stream.location(model.site), "the model is built here"), besides=location),
                fix=f"tie them again after the model is moved or materialised, and before the optimizer is built: "
                f"`model.{own.name} = model.{theirs.tied_to}`",
            )
            return


def name(runs: Runs, gap: Gap) -> Finding:
    fix = "tie them as the reference does, and again after anything that replaces parameters or their storage"
    return named("untied-weights", gap, "this tie is not the reference's", fix, weight_at(runs, gap))
