"""The sides compute in different precisions; or, under `check --precision`, how far one moves the step. A note.

Why it matters: an accelerator may round products to bfloat16 or TF32 without being asked. `--precision` gives the
change in the gradient, the layers that suffer most, and the share of updates that bfloat16 weights would lose.
It is measured on the reference's first steps, so a warm-up makes that share larger than it is later.
Not reported: whether the final metric suffers, which `samerun trials` measures on the device itself.
"""

from typing import Any

from samerun._core.findings import Finding
from samerun._driver.evidence.gradients import layers, loss_location
from samerun._driver.records.replayed import Compared, Emulated, relative
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import Outcomes, Unchecked
from samerun._driver.text import count

ORDER = 100
PART = "step"
_NAMED = 3
_FIXES = {
    "bf16": "if that is too much, run the worst layers under `torch.autocast(..., enabled=False)`",
    "tf32": "if that is too much, turn off `allow_tf32` in `torch.backends.cuda.matmul` and `torch.backends.cudnn`",
    "tpu": 'if that is too much, call `torch_xla.backends.set_mat_mul_precision("highest")`',
}


def applies(runs: Runs) -> bool:
    return runs.replay is not None and bool("low-precision" in runs.replay.extra or runs.replay.arithmetic)


def check(runs: Runs) -> Outcomes:
    if runs.replay is None or runs.reference is None:
        return
    if gap := runs.replay.arithmetic:
        yield Finding(
            "low-precision",
            f"{gap.what} {gap.own} here, and with {gap.theirs} on the reference",
            severity="note",
            location=gap.at,
            label="rounds on one side only",
            evidence={"replay": "both sides were compared in float32, so the verdict says nothing of that rounding"},
            fix="if that is not meant, give both the same precision; `check --precision bf16` measures how far "
            "bfloat16 moves a step, and `samerun trials` whether the result suffers",
        )
    if "low-precision" not in runs.replay.extra:
        return
    emulated: Emulated = runs.replay.extra["low-precision"]
    if emulated.obstacle:
        yield Unchecked(f"nothing is shown about {emulated.arithmetic}: {emulated.obstacle}", blocks_proof=False)
        return
    gradients = max(emulated.steps, key=lambda step: relative(step.gradients)).gradients
    # A gradient that is zero but for rounding, such as an attention key's bias, has no relative error to speak of.
    real = [tensor for tensor in gradients if tensor.reference > tensor.tolerance]
    worst = sorted(real, key=lambda tensor: -_error(tensor))[:_NAMED]
    stream = runs.reference.first
    weight = stream.weights.get(worst[0].name) if worst else None
    evidence: dict[str, Any] = {
        "measured": f"the worst of {count(len(emulated.steps), 'step')}, with {count(emulated.products, 'product')} "
        f"emulated; float32's own rounding moves it by {relative(gradients, 'floor'):.1g}",
        "worst layers": ", ".join(f"`{_short(tensor.name)}` {_error(tensor):.2g}" for tensor in worst),
        **_lost_updates(emulated),
        "error": relative(gradients),
        "layers": layers(real),
    }
    yield Finding(
        "low-precision",
        f"{emulated.arithmetic} arithmetic moves the gradient by {relative(gradients):.2g} (relative)",
        severity="note",
        location=(stream.location(weight.site) if weight else None) or loss_location(runs),
        label="suffers most" if weight else "",
        evidence=evidence,
        fix=_FIXES[emulated.arithmetic],
    )


def _error(tensor: Compared) -> float:
    return tensor.error / tensor.reference


def _short(name: str) -> str:
    return name.partition("/")[2]


def _lost_updates(emulated: Emulated) -> dict[str, Any]:
    if emulated.arithmetic == "tf32" or not emulated.updates:
        return {"updates": "none is rounded away, since the weights stay in float32"}
    shares = {name: lost / moved for name, (moved, lost) in emulated.updates.items()}
    moved, lost = map(sum, zip(*emulated.updates.values(), strict=True))
    worst = [name for name in sorted(shares, key=lambda name: -shares[name])[:_NAMED] if shares[name]]
    named = ", ".join(f"`{_short(name)}` {shares[name]:.0%}" for name in worst)
    return {
        "updates": f"weights kept in bfloat16 too would lose {lost / moved:.0%} of them" + f": {named}" * bool(named),
        "rounded_away": {_short(name): share for name, share in shares.items()},
    }
