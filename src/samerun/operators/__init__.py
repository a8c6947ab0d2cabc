"""Finds the operator that a device computes wrongly, and writes a small script that shows it.

`search` and `repro` run in samerun's own process, and never import torch. The rest runs in the script's, as one more
pass of the replay.
"""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from samerun.inject.imports import when_imported


def install(options: Mapping[str, Any]) -> None:
    """Repeat each call of the step `options["step"]` on the CPU, and list the wrong ones in `options["folder"]`.

    The script goes on with the CPU's result, except at the site `options["spared"]`. With `options["scripts"]`, each
    wrong call is also shrunk to a script.
    """

    def attach(torch: ModuleType) -> None:
        from samerun.operators.auditing import Audit

        audit = Audit(Path(options["folder"]), options["step"], options["spared"], options["scripts"])
        audit.__enter__()  # type: ignore[no-untyped-call]

    when_imported("torch", attach)
