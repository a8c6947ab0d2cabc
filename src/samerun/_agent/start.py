"""Installs a job in this process. Each part is imported only if the job asks for it."""

import os
from collections.abc import Mapping, Sequence

from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import together
from samerun._core import jobs
from samerun._core.jobs import Job

_started = False


def start() -> None:
    """Install the job that the environment holds, if there is one. Safe to call twice."""
    global _started
    if not _started and jobs.VARIABLE in os.environ:
        _started = True
        install(jobs.job_in(os.environ))


def import_ahead(env: Mapping[str, str]) -> None:
    """In a warm parent, which then spares each of its forks the import."""
    if jobs.job_in(env).sandbox:
        from samerun._agent import sandbox  # noqa: F401
        from samerun._core import replay  # noqa: F401
        from samerun._core.record import schema  # noqa: F401


def comes_too_late(env: Mapping[str, str]) -> bool:
    """Whether a warm fork has imported something that its job would have taken from elsewhere."""
    if job := jobs.job_in(env).checkout:
        from samerun._agent import checkout

        return checkout.comes_too_late(job)
    return False


def prepare(argv: Sequence[str], env: dict[str, str]) -> None:
    """Before this process becomes `argv`, which may not be Python, and would then never start its job."""
    if confined := jobs.job_in(env).sandbox:
        from samerun._agent import sandbox

        sandbox.prepare(confined, argv, env)


def install(job: Job) -> None:
    if job.input_log:
        from samerun._agent.trials import watch

        watch.install(job.input_log)
    if job.sandbox:
        from samerun._agent import sandbox

        sandbox.install(job.sandbox)
    if job.checkout:
        from samerun._agent import checkout

        checkout.install(job.checkout)
    if job.stand_in:
        from samerun._agent.emulation import gpu

        gpu.install(job.stand_in)
    if job.runs_eagerly or job.keeps_process_groups:
        from samerun._agent import workarounds

        workarounds.install(job)
    if job.reseed is not None:
        from samerun._agent.trials import reseed

        reseed.install(job.reseed)
    if job.patched_sources:
        from samerun._agent import patched_sources

        patched_sources.install(job.patched_sources)
    when_imported("torch", lambda _: _install_with_torch(job))


def _install_with_torch(job: Job) -> None:
    if job.remedies:
        from samerun._agent import remedies

        with together():
            remedies.install(job.remedies)
    if job.arithmetic:
        from samerun._agent.emulation import precision

        precision.install(job.arithmetic)
    if job.precision_tally:
        from samerun._agent.replay import precision_tally

        precision_tally.install(job.precision_tally)
    if job.operator_audit:
        from samerun._agent.operators import auditing

        auditing.install(job.operator_audit)
    if job.recording:
        from samerun._agent import recorder

        with together():
            recorder.install(job.recording)
    if job.restart:
        from samerun._agent.restart import checkpoints

        checkpoints.install(job.restart)
    if job.skim:
        from samerun._agent.skim import limit

        limit.install(job.skim)
    if job.replay:
        from samerun._agent import replay

        with together():
            replay.install(job.replay)
    if job.large_group:
        from samerun._agent import large_group

        large_group.install(job.large_group)
    if job.model_size:
        from samerun._agent import model_size

        with together():
            model_size.install(job.model_size)
