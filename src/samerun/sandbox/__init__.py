"""Keep a checked script from changing the user's files, trackers and hub repositories.

The kernel confines the script's processes (`confinement`), with overlays of its own where it can. The Python overlay
(`files`, `native`) takes the writes that the kernel would refuse. With no kernel behind it, `programs` and `libraries`
refuse what it cannot redirect.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from samerun.inject import intercept
from samerun.sandbox import children, files, guard, native, outgoing, references, temporary, trust
from samerun.sandbox.confinement import Unconfined, confine
from samerun.sandbox.layout import Layout
from samerun.sandbox.overlay import Overlay
from samerun.sandbox.remains import copy, discard, settle
from samerun.sandbox.zones import zones_of

__all__ = ["copy", "discard", "install", "prepare", "settle"]

_CANNOT_RUN = 126


def install(options: Mapping[str, Any]) -> None:
    """Options:

    overlay: the folder that takes the writes, shared by all processes of one run.
    passthrough: folders that are written directly.
    templates: for a file's absolute path, the path of a copy that the script reads in its place.
    """
    with _or_exit():
        plan = confine(options, os.environ)
    layout = Layout(options["overlay"])
    overlay = Overlay(layout, zones_of(plan))
    for path, replacement in options.get("templates", {}).items():
        overlay.substitute(path, replacement)
    temporary.install(layout, plan)
    with intercept.together():
        files.install(overlay)
        references.install(overlay)
        native.install(overlay)
        children.install(options, layout, plan)
        outgoing.install(layout.folder)
        if not plan.is_enforced:
            from samerun.sandbox import libraries, programs

            libraries.install(overlay, trust.trusted(os.environ))
            programs.install(trust.trusted(os.environ))
    guard.install(overlay)


def prepare(options: Mapping[str, Any], argv: Sequence[str], env: dict[str, str]) -> None:
    """Confine a process that is about to become `argv`, and complete its environment."""
    with _or_exit():
        if not confine(options, env).is_enforced:
            from samerun.sandbox import programs

            programs.require_harmless(argv, trust.trusted(env))
    env.update(outgoing.VARIABLES)


@contextlib.contextmanager
def _or_exit() -> Iterator[None]:
    try:
        yield
    except (Unconfined, OSError) as error:
        os.write(2, os.fsencode(f"samerun cannot protect your files, so it did not start this process: {error}\n"))
        os._exit(_CANNOT_RUN)
