"""Keep a checked script from reporting to a tracker or changing a hub. Only calls that are known to read go out."""

from pathlib import Path

from samerun._agent.sandbox.outgoing import hub, requests, trackers, wandb
from samerun._agent.sandbox.outgoing.trackers import VARIABLES

__all__ = ["VARIABLES", "install"]


def install(folder: Path) -> None:
    trackers.install(folder)
    wandb.install()
    hub.install()
    requests.install()
