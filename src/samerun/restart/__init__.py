"""Records, inside the script, the state that a restart from a checkpoint must bring back."""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from samerun.inject.imports import when_imported


def install(options: Mapping[str, Any]) -> None:
    """Goes after the probe.

    With `options["step"]`, this is the unbroken run. After its first checkpoint from that step on, each rank leaves a
    file `paused-PID` in `options["folder"]`, and waits for a file `go` there. Without, it is the resumed run.
    """

    def attach(torch: ModuleType) -> None:
        from samerun.restart import checkpoints

        checkpoints.install(Path(options["folder"]), options.get("step"))

    when_imported("torch", attach)
