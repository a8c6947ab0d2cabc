"""Some or all gradients are never reduced across ranks.

Why it matters: each replica then learns from its own shard alone, and the one that is saved has seen 1/N of the data.
Usual cause: the forward pass goes round the DDP wrapper (`model.module(...)`, or an unwrapped model's method); a
parameter lies outside the wrapper; `no_sync` covers the last micro-batch too; the wrapper's group or mesh leaves
out ranks that have samples of their own.
Not reported: `no_sync` on all but the last micro-batch; shards of one tensor; weights that are averaged after
every step instead.
"""

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.evidence.replicas import disagreements, lone_disagreement, shard_disagreement
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes, Unchecked, advice, listed, related, toggled_at

ORDER = 12
PART = "step"
NEEDS = (_needs.SEVERAL_RANKS,)
EXPLAINS = ("replica-drift", "clip-before-sync", "gradient-scale", "loss-weighting", "batch-coupling", "step-mismatch")


def check(runs: Runs) -> Outcomes:
    run = runs.candidate
    stream = run.first
    if run.has_other_groups and not run.is_wider_than_declared:
        yield Unchecked(
            "several groups of ranks train the same model, and only a reference tells if they should be one"
        )
    found = next(disagreements(runs, lambda detail: detail.gradients), None)
    if found is None:
        if shards := shard_disagreement(run):
            yield _unreduced_shards(run, *shards)
        elif not stream.parallel("join") and (steps := lone_disagreement(runs)):
            yield _unreduced_step(run, steps[0])
        return
    if stream.parallel("join"):
        yield Unchecked("under `Join`, ranks' steps do not line up")
        return
    parted = next(disagreements(runs, lambda detail: detail.weights), None)
    if parted is None and len(stream.steps) > 2:
        yield Unchecked("gradients differ between ranks but weights do not, as where weights are averaged instead")
        return
    backwards = stream.all(schema.Backward)
    last = next((b for b in backwards if not b.through_wrapper), backwards[-1]) if backwards else None
    backward_at = stream.location(last.site) if last else None
    location, label = backward_at, "leaves each rank with its own gradient"
    holders = (optimizer for optimizer in stream.optimizers.values() if found.names[0] in optimizer.holds)
    if inner := stream.location(*(optimizer.inner_backward_site for optimizer in holders)):
        location, label, backward_at = inner, "is inside a forward pass, where DDP reduces nothing", None
        fix = "before the step, run `dist.all_reduce(p.grad)` and `p.grad /= world_size` for each of its weights"
    elif run.is_wider_than_declared and (group := stream.parallel("ddp")):
        location, label = stream.location(group.site), f"reduces among {len(group.ranks)} of {run.width} ranks only"
        fix = "give DDP all ranks that train on samples of their own, as it has with no `process_group`"
    elif len(found.names) < 0.9 * found.out_of and any(backward.synchronised for backward in backwards):
        location, label = stream.location(stream.weights[found.names[0]].site), "its gradient is never reduced"
        fix = "put these parameters inside the module that DDP wraps, and unfreeze or add them before wrapping"
        if unfrozen := toggled_at(stream, found.names, found.step):
            location, label = unfrozen, "unfreezes what DDP has left out"
            fix = "wrap the model in DDP again after this: it only reduces what had a gradient when it was wrapped"
    elif not stream.parallel("ddp"):
        fix = advice(
            run,
            "wrap the model in `DistributedDataParallel`, or all-reduce every gradient before the step",
            accelerate="pass the model through `accelerator.prepare`, and use the one that it returns",
        )
    elif last and not last.through_wrapper:
        location = stream.location_beside(last.forward_site, last.site) or backward_at
        label = "goes round the DDP wrapper"
        fix = (
            "call the wrapped model, `model(...)`, and move this logic into its `forward`: DDP only reduces after that"
        )
    else:
        fix = "run the last micro-batch of each step, forward and backward, outside `no_sync`"
    yield Finding(
        "unsynced-gradients",
        f"the gradients of {len(found.names)} of {found.out_of} tensors are not reduced across ranks",
        location=location or backward_at,
        label=label,
        evidence={
            "candidate": f"at step {found.step + 1}, their norms differ between ranks by up to {found.largest:.1%}",
            "which": listed(found.names),
        },
        related=related((backward_at, "the backward pass"), besides=location),
        fix=fix,
    )


def _unreduced_step(run: Run, step: schema.Step) -> Finding:
    stream = run.first
    backwards = [backward.site for backward in stream.all(schema.Backward)]
    usual = stream.steps_of(step.optimizer)[0].micro_batches
    short = f", which has {step.micro_batches} micro-batches and not {usual}" * (step.micro_batches < usual)
    return Finding(
        "unsynced-gradients",
        f"the gradients of step {step.index + 1:,} are not reduced across ranks",
        location=stream.location(*backwards[-1:], stream.optimizers[step.optimizer].step_site),
        label="leaves each rank with its own gradient in that step",
        evidence={"candidate": f"their norms differ between ranks at that step{short}"},
        fix="reduce before every step, an epoch's last and shorter one too: run its last micro-batch outside `no_sync`",
    )


def _unreduced_shards(run: Run, step: int, gap: float) -> Finding:
    stream = run.first
    group = stream.parallel("fsdp")
    backwards = [backward.site for backward in stream.all(schema.Backward)]
    if run.is_wider_than_declared and group:
        sites, label = [group.site], f"reduces among {len(group.ranks)} of {run.width} ranks only"
        fix = "give `fully_shard` the whole mesh: with two dimensions, it replicates along the first"
    else:
        sites, label = backwards[-1:], "leaves each copy of a shard with its own gradient"
        fix = "call `set_requires_all_reduce(True)` before the last micro-batch of each step"
    return Finding(
        "unsynced-gradients",
        "gradients are not reduced between the ranks that hold the same shards",
        location=stream.location(*sites),
        label=label,
        evidence={"candidate": f"at step {step + 1}, their norms differ between ranks by up to {gap:.1%}"},
        fix=fix,
    )
