"""What it costs that a library lacks a function which samerun hooks into."""

import collections
from collections.abc import Iterable

from samerun._core.findings import PARTS
from samerun._driver.records.run import Run


def gaps(runs: Iterable[Run | None]) -> dict[str, str]:
    """By part or other purpose, why samerun cannot vouch for it."""
    targets: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for run in filter(None, runs):
        for target, purpose in run.missing_hooks().items():
            targets[purpose][target] = None
    return {purpose: _reason(list(listed)) for purpose, listed in targets.items()}


def notices(runs: Iterable[Run | None]) -> list[str]:
    """Of those that leave no part unverified."""
    return [
        f"samerun's {purpose} may be incomplete: {reason}."
        for purpose, reason in gaps(runs).items()
        if purpose not in PARTS
    ]


def _reason(targets: list[str]) -> str:
    name = targets[0].replace(":", ".")
    more = f" and {len(targets) - 1} more" if len(targets) > 1 else ""
    return f"samerun hooks into `{name}`{more}, which this version of {name.partition('.')[0]} lacks; upgrade samerun"
