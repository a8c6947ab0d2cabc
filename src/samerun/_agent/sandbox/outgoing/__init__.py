"""Keep a checked script from changing a tracker, a hub or another service. Only what is known to read goes out."""

from pathlib import Path

from samerun._agent.sandbox.outgoing import hub, requests, trackers, wandb
from samerun._agent.sandbox.outgoing.trackers import VARIABLES

__all__ = ["VARIABLES", "install"]


def install(folder: Path) -> None:
    trackers.install(folder)
    wandb.install()
    hub.install()
    requests.install()
