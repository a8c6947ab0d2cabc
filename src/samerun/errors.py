"""The one error that users see."""


class SamerunError(Exception):
    """samerun could not do what was asked. The message names the cause and what to do next."""
