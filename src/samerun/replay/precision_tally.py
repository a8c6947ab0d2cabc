"""A job for a replayed process: counts the emulated products, and the updates that bfloat16 weights would lose."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from samerun.inject.imports import when_imported
from samerun.precision import emulated_products


def install(options: Mapping[str, Any]) -> None:
    """Keep the counts so far in the file `options["file"]`."""

    def attach(torch: ModuleType) -> None:
        from samerun.loop import steps
        from samerun.replay.inside import stage, weights

        updates: dict[str, list[int]] = {}

        def count(optimizer: Any) -> None:
            for name, (kind, saved) in weights.leads(f"after {stage.turn()}").items() if stage.rank() == 0 else ():
                # The float32 run's own update, from the same weights.
                if kind == "trained" and name in weights.latest and saved.dtype.startswith("float"):
                    before, after = weights.latest[name].load(), saved.load()
                    stored, moved = before.type(torch.bfloat16), after != before
                    lost = (stored + (after - before)).type(torch.bfloat16) == stored
                    counts = updates.setdefault(name, [0, 0])
                    counts[0] += int(moved.sum())
                    counts[1] += int((moved & lost).sum())
            if stage.rank() == 0:
                Path(options["file"]).write_text(json.dumps({"products": emulated_products(), "updates": updates}))

        steps.gradients_ready.connect(count)

    when_imported("torch", attach)
