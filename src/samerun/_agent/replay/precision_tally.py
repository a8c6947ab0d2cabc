"""Counts the emulated products, and the updates that bfloat16 weights would lose."""

import json
from pathlib import Path
from typing import Any

import torch

from samerun._agent.emulation.precision import products
from samerun._agent.loop import steps
from samerun._agent.replay import following, stage


def install(file: str) -> None:
    updates: dict[str, list[int]] = {}

    def count(optimizer: Any) -> None:
        for name, (kind, saved) in following.leads(f"after {stage.turn()}").items() if stage.rank() == 0 else ():
            # The float32 run's own update, from the same weights.
            if kind == "trained" and name in following.latest and saved.dtype.startswith("float"):
                before, after = following.latest[name].load(), saved.load()
                stored, moved = before.type(torch.bfloat16), after != before
                lost = (stored + (after - before)).type(torch.bfloat16) == stored
                counts = updates.setdefault(name, [0, 0])
                counts[0] += int(moved.sum())
                counts[1] += int((moved & lost).sum())
        if stage.rank() == 0:
            Path(file).write_text(json.dumps({"products": products.emulated, "updates": updates}))

    steps.gradients_ready.connect(count)
