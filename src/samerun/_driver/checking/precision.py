"""`check --precision`: the reference's replayed steps once more, in an accelerator's arithmetic."""

import json

from samerun._core.jobs import Arithmetic, Job
from samerun._driver.pairing.plan import Unproven
from samerun._driver.records.replayed import Emulated, Replay
from samerun._driver.replay.experiment import Experiment


def measure(arithmetic: Arithmetic, experiment: Experiment, found: Replay) -> None:
    """Adds the outcome to `found.extra`. The reference is used, so that nothing but the arithmetic changes."""
    file = experiment.workspace.new_folder("precision") / "tally.json"
    job = Job(arithmetic=arithmetic, precision_tally=str(file))
    emulated = found.extra["low-precision"] = Emulated(arithmetic)
    try:
        steps = experiment.again("reference", job, f"emulating {arithmetic}", experiment.plan.fewest - 1)
    except Unproven as obstacle:
        emulated.obstacle = str(obstacle)
        return
    tally = json.loads(file.read_text())
    if not tally["products"]:
        emulated.obstacle = "the reference computed no matrix product or convolution in float32 on the CPU"
        return
    emulated.steps, emulated.products = steps, tally["products"]
    emulated.updates = {name: (moved, lost) for name, (moved, lost) in tally["updates"].items() if moved}


def note_if_missing(arithmetic: str, replay: Replay) -> None:
    replay.extra.setdefault("low-precision", Emulated(arithmetic, f"the replay was skipped ({replay.reason})"))
