"""Applies `invariant` to an unmodified script."""

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from samerun.inject.imports import when_imported
from samerun.inject.intercept import together

# These act on what the run itself shows, and say what they leave alone. The others need a check or a record.
SAFE = ("shared-noise", "shared-augmentation", "unsynced-init", "repeated-order")
SCHEDULE = ("warmup-share", "schedule-horizon", "schedule-pace", "learning-rate-changed")
CURABLE = (*SAFE, "frozen-noise", "unsynced-gradients", "gradient-scale", "global-batch-changed", *SCHEDULE)


def install(options: Mapping[str, Any]) -> None:
    """Cure `options["codes"]`, once the script imports torch. Install this before the probe and the replay.

    `options["measured"]` comes from `checking.measuring`. What was changed is written into the folder
    `options["notes"]`, if there is one, and printed unless `options["quiet"]` is true.
    """
    codes, measured = set(options.get("codes", SAFE)), options.get("measured", {})

    def attach(torch: ModuleType) -> None:
        with together():
            from samerun.remedies import (
                augmentation,
                batch,
                gradients,
                loading,
                noise,
                notes,
                order,
                progress,
                replicas,
                schedule,
                weights,
            )

            notes.configure(options.get("notes"), bool(options.get("quiet")))
            for part in (replicas, progress, loading):
                part.install()
            # In this order, each sees what the earlier ones have cured.
            for wanted, cure in (
                (["global-batch-changed"], batch.install),
                (["repeated-order"], order.install),
                (["shared-augmentation"], augmentation.install),
                (["shared-noise", "frozen-noise"], functools.partial(noise.install, afresh="frozen-noise" in codes)),
                (["unsynced-init"], weights.install),
                (["unsynced-gradients"], gradients.install_averaging),
                (["gradient-scale"], gradients.install_scaling),
                (["global-batch-changed", *SCHEDULE], schedule.install),
            ):
                if codes.intersection(wanted):
                    cure(measured)

    when_imported("torch", attach)
