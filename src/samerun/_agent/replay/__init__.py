"""The replay's part inside the script's processes."""

from pathlib import Path


def install(instructions: str) -> None:
    from samerun._agent.replay import (
        calls,
        compiling,
        contributions,
        evaluations,
        float32,
        full_products,
        hidden_draws,
        inputs,
        kinks,
        loaded_weights,
        modes,
        paired_batches,
        paired_draws,
        paired_rows,
        pipeline_stages,
        printing,
        replicas_in_turn,
        saved_bytes,
        seeding,
        settings,
        stage,
        step_comparison,
        tracing,
        weight_comparison,
    )

    stage.install(Path(instructions))
    saved_bytes.install()
    alone = (float32, full_products, compiling, seeding, weight_comparison, step_comparison, replicas_in_turn)
    # In this order, each listener sees what the earlier ones have made alike.
    paired = (
        *(float32, full_products, compiling, kinks, hidden_draws, loaded_weights, pipeline_stages),
        *(seeding, paired_batches, modes, weight_comparison, paired_rows, paired_draws, inputs),
        *(evaluations, printing, tracing, calls, contributions, settings, step_comparison, replicas_in_turn),
    )
    for part in alone if stage.told.alone else paired:
        part.install()
