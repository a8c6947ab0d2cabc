"""The reduced gradient is a constant multiple of the reference's.

Why it matters: for SGD that is another learning rate. Adam hides most of it, but clipping, weight decay and `eps` then
act differently.
Usual cause: a summed loss under DDP, which averages; a sum that is never divided; a division by the number of
processes or micro-batches made twice; an `all_gather` that carries no gradient.
Not reported: SGD with a learning rate that makes up for it exactly, which is only a note.
"""

import math

from samerun._core.findings import Finding, Location
from samerun._driver.evidence.gradients import constant_scale, is_compensated, layers, loss_location
from samerun._driver.evidence.schedules import pairs
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import GATHER_WITH_GRADIENTS, NEEDS_REPLAY, Outcomes, Override, advice, listed

ORDER = 61
PART = "step"
NEEDS = (_needs.STEPS_AGREE,)
IN_EVERY_ROUND = True
EXPLAINS = ("loss-weighting", "batch-coupling", "step-mismatch")


def check(runs: Runs) -> Outcomes:
    replay = runs.replay
    if replay is None or replay.status == "unproven":
        yield NEEDS_REPLAY
        return
    scale, step = constant_scale(replay), replay.unexplained
    if scale is None or step is None:
        return
    ratio, tensors = scale
    factor = max(ratio, 1 / ratio)
    everywhere = all(tensor.is_multiple(tensors[0].ratio) for tensor in step.gradients)
    # One layer that is off by some odd factor is a fault in that layer, and not in the reduction.
    if not everywhere and not (factor > 1.5 and math.isclose(factor, round(factor), rel_tol=1e-3)):
        return
    compensated = is_compensated(replay)
    name = f"1/{factor:.4g}" if ratio < 1 else f"{ratio:.4g} times"
    evidence: dict[str, object] = {
        "candidate": "on the same weights and samples, it points the same way",
        "ratio": ratio,
        "step": step.index + 1,
    }
    evidence["curves"] = [picture for pair in pairs(runs) for picture in pair.gradient_pictures()][:2]
    if not everywhere:
        evidence["which"] = listed([tensor.name for tensor in tensors])
    if step.unclipped_ratio:
        evidence["clipping"] = "measured before clipping, which hides it in part"
    yield Finding(
        "gradient-scale",
        f"the gradient is {name} {'of ' * (ratio < 1)}the reference's"
        + (f" in step {step.index + 1:,}" if step is not replay.steps[0] else "")
        + (", and the learning rate makes up for it" if compensated else ""),
        severity="note" if compensated else "error",
        location=_location(runs),
        label="is scaled differently from the reference's",
        tried=not compensated and replay.behind is not None and replay.behind.status == "equal",
        evidence={**evidence, "layers": layers(step.gradients)},
        fix=_fix(runs.candidate, ratio, replay.loss_in) + ", and then use the reference's learning rate" * compensated,
    )


def override(runs: Runs, finding: Finding) -> Override:
    replay, ratio = runs.replay, finding.evidence["ratio"]
    assert replay is not None
    if replay.loss_scaled_at and _is_of_a_short_step(runs.candidate, finding.evidence["step"], ratio):
        fix = "make an epoch's batches a multiple of the accumulation steps"
        return Override(fix, replay.loss_scaled_at, "divides by more micro-batches than this step has")
    if _is_trainers_factor(runs.candidate, ratio, replay.loss_in):
        return Override(finding.fix)
    if finding.tried and "trainer" in runs.candidate.frameworks:
        return Override(f"override `compute_loss` in a subclass of the trainer, to {_undone(ratio)}")
    return Override()


def _is_of_a_short_step(run: Run, number: int, ratio: float) -> bool:
    """The steps before it agree, and it is off by the share of their micro-batches that it has."""
    parts = [step.micro_batches for step in run.first.steps if step.index < number]
    return len(parts) > 1 and parts[-1] < parts[0] and math.isclose(ratio, parts[-1] / parts[0], rel_tol=1e-3)


def _location(runs: Runs) -> Location | None:
    """Within a library, the line that scales the loss says more than the one that makes it."""
    made_at, scaled_at = loss_location(runs), runs.replay.loss_scaled_at if runs.replay else None
    return scaled_at if scaled_at and scaled_at.inside and scaled_at == made_at else made_at


def _is_trainers_factor(run: Run, ratio: float, library: str) -> bool:
    return bool(library) and "trainer" in run.frameworks and math.isclose(ratio, run.width, rel_tol=1e-3)


def _undone(ratio: float) -> str:
    return f"{'multiply' if ratio < 1 else 'divide'} the loss by {max(ratio, 1 / ratio):.4g}"


def _fix(run: Run, ratio: float, library: str) -> str:
    if _is_trainers_factor(run, ratio, library):
        return (
            f"the loss is a mean inside {library}, and Trainer multiplies it by the number of processes as if it were "
            "a share of a sum: pass `average_tokens_across_devices=False` to `TrainingArguments`"
        )
    return f"{_undone(ratio)}; " + advice(
        run,
        "DDP averages over ranks and `all_reduce` sums, so take a mean on each rank and divide once; "
        f"if features are gathered, then {GATHER_WITH_GRADIENTS}",
        accelerate="`accelerator.backward` divides by the accumulation steps, and DDP by the processes, already",
        trainer="a loss that is divided by `num_items_in_batch` must be multiplied by the number of processes",
        lightning="Lightning divides by `accumulate_grad_batches`, and DDP by the processes, already",
    )
