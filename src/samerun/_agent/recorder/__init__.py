"""Observes a training process, and writes its record. It judges nothing, and changes no result."""

from samerun._core.jobs import Recording


def install(job: Recording) -> None:
    from samerun._agent.recorder import (
        collectives,
        draw_events,
        ending,
        evaluation,
        graphs,
        initial_weights,
        recording,
        replicated,
        sampler_epochs,
        samples,
        setups,
        signatures,
        statements,
        step_events,
    )

    recording.configure(job)
    for part in (collectives, replicated, initial_weights, samples, draw_events, step_events, graphs, signatures):
        part.install()
    statements.install()
    setups.install()
    sampler_epochs.install()
    evaluation.install()
    ending.install()
