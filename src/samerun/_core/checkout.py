"""What samerun and the script's processes both know of a scratch checkout."""

import os
from pathlib import Path

from samerun._core.jobs import Checkout, job_in

# The kinds of its notes: a run has read the working tree's form of a changed file, or loaded code compiled there.
READ, COMPILED = "read", "compiled"
# The project may hold samerun itself, which must stay the one that started the run.
_OWN = f"{Path(__file__).resolve().parents[1]}/"


def counterpart(checkout: Checkout, path: str) -> str | None:
    """The checkout's path for one in the working tree. None for any other, and for what the two share by a link."""
    real = os.path.realpath(path)
    if not f"{real}/".startswith(f"{checkout.tree}/") or f"{real}/".startswith(_OWN):
        return None
    other = checkout.copy + real.removeprefix(checkout.tree)
    return None if os.path.realpath(other) == real else other


def as_in_the_tree(path: str) -> str:
    """In a script's process: the one name of a real path of the project, whichever revision is running."""
    checkout = job_in(os.environ).checkout
    if checkout and f"{path}/".startswith(f"{checkout.copy}/"):
        return checkout.tree + path.removeprefix(checkout.copy)
    return path
