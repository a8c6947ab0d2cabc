"""Keep a checked script from changing the user's files, trackers and hub repositories."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samerun.inject import intercept
from samerun.sandbox import files, guard, hub, native, references, temporary, trackers, zones
from samerun.sandbox.overlay import Overlay

__all__ = ["discard", "install"]


def install(options: Mapping[str, Any]) -> None:
    """Options:

    overlay: the folder that takes the writes, shared by all processes of one run.
    passthrough: folders that are written directly.
    templates: for a file's absolute path, the path of a copy that the script reads in its place.
    """
    folder = Path(options["overlay"]).resolve()
    overlay = Overlay(folder, zones.initial([folder, *options.get("passthrough", ())]))
    for path, copy in options.get("templates", {}).items():
        overlay.substitute(path, copy)
    with intercept.together():
        files.install(overlay)
        references.install(overlay)
        zones.follow_caches(overlay.zones)
        temporary.install(folder)
        native.install(overlay)
        trackers.install(folder)
        hub.install()
    guard.install(overlay)


def discard(overlay: Path) -> None:
    """Remove all that a run left, once its processes have ended."""
    temporary.remove_link(overlay.resolve())
    shutil.rmtree(overlay, ignore_errors=True)
