"""Keep a checked script from changing the user's files, trackers and hub repositories.

The kernel confines the script's processes (`confinement`), with overlays of its own where it can. The Python overlay
(`files`, `native`) takes the writes that the kernel would refuse. With no kernel behind it, `programs` and `libraries`
refuse what it cannot redirect.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence

from samerun._agent.hooks import intercept
from samerun._agent.sandbox import children, files, guard, native, outgoing, references, temporary, trust
from samerun._agent.sandbox.confinement import Unconfined, confine
from samerun._agent.sandbox.overlay import Overlay
from samerun._agent.sandbox.zones import zones_of
from samerun._core.jobs import Sandbox
from samerun._core.overlay import Layout

_CANNOT_RUN = 126


def install(job: Sandbox) -> None:
    with _or_exit():
        plan = confine(job, os.environ)
    layout = Layout(job.overlay)
    overlay = Overlay(layout, zones_of(plan))
    for path, replacement in job.templates.items():
        overlay.substitute(path, replacement)
    temporary.install(layout, plan)
    with intercept.together():
        files.install(overlay)
        references.install(overlay)
        native.install(overlay)
        children.install(job, layout, plan)
        outgoing.install(layout.folder)
        if not plan.is_enforced:
            from samerun._agent.sandbox import libraries, programs

            libraries.install(overlay, trust.trusted(os.environ))
            programs.install(trust.trusted(os.environ))
    guard.install(overlay)


def prepare(job: Sandbox, argv: Sequence[str], env: dict[str, str]) -> None:
    """Confine a process that is about to become `argv`, and complete its environment."""
    with _or_exit():
        if not confine(job, env).is_enforced:
            from samerun._agent.sandbox import programs

            programs.require_harmless(argv, trust.trusted(env))
    env.update(outgoing.VARIABLES)


@contextlib.contextmanager
def _or_exit() -> Iterator[None]:
    try:
        yield
    except (Unconfined, OSError) as error:
        os.write(2, os.fsencode(f"samerun cannot protect your files, so it did not start this process: {error}\n"))
        os._exit(_CANNOT_RUN)
