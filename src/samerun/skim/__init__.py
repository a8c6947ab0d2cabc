"""Takes a checked script from the limit of its observation to its end, without the heavy computation.

The script's own control flow goes on, so its schedule, its epochs and its evaluations can be seen. The weights stand
still, and nothing that depends on them is recorded. With `real_steps`, it wakes up for those steps.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from samerun.inject.imports import when_imported


def install(options: Mapping[str, Any]) -> None:
    """Goes after the probe, which must then have no limit of its own. The options are the fields of `limit.Limits`."""

    def attach(torch: ModuleType) -> None:
        from samerun.skim import limit

        limit.install(limit.Limits(**options))

    when_imported("torch", attach)
