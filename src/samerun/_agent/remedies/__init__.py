"""Applies `invariant` to an unmodified script."""

import functools

from samerun._core.jobs import Remedies
from samerun._core.remedies import SCHEDULE


def install(job: Remedies) -> None:
    codes, measured = set(job.codes), job.measured
    from samerun._agent.loop import steps
    from samerun._agent.remedies import (
        augmentation,
        batch,
        equal_start,
        gradients,
        loading,
        notes,
        order,
        progress,
        replicas,
        sample_noise,
        schedule,
    )

    notes.configure(job.notes, job.quiet)
    steps.optimizer_built.connect(lambda _: notes.say_missing_hooks())
    for part in (replicas, progress, loading):
        part.install()
    # In this order, each sees what the earlier ones have cured.
    for wanted, cure in (
        (["global-batch-changed"], batch.install),
        (["repeated-order"], order.install),
        (["shared-augmentation"], augmentation.install),
        (
            ["shared-noise", "frozen-noise"],
            functools.partial(sample_noise.install, afresh="frozen-noise" in codes),
        ),
        (["unsynced-init"], equal_start.install),
        (["unsynced-gradients"], gradients.install_averaging),
        (["gradient-scale"], gradients.install_scaling),
        (["global-batch-changed", *SCHEDULE], schedule.install),
    ):
        if codes.intersection(wanted):
            cure(measured)
