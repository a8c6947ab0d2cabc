"""The one error that users see."""

from samerun._core.messages import inert
from samerun._core.secrets import hide

OWN_FAILURE = "This is a fault in samerun, and not in your script. Please report it, with this traceback:"


class SamerunError(Exception):
    """samerun could not do what was asked. The message names the cause and what to do next."""

    def __init__(self, message: object = "") -> None:
        # Messages quote commands and logs, and end up in public CI logs.
        super().__init__(inert(hide(str(message))))
