"""Lets a few sampled ranks run as members of a process group that is too large for this machine."""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from samerun.inject.imports import when_imported


def install(options: Mapping[str, Any]) -> None:
    """`options["ranks"]` are those that run. They meet in `options["folder"]`."""

    def attach(torch: ModuleType) -> None:
        from samerun.simulated import group

        group.install(list(options["ranks"]), Path(options["folder"]))

    when_imported("torch", attach)
