"""Follows a script's training loop from inside its process, and announces what happens in it.

The recorder, the replay and the remedies all listen here, so they agree on what a model, a batch, a draw and
a step are. Import this package only once the script has imported torch.
"""

from samerun._agent.hooks.intercept import together
from samerun._agent.loop import (
    clipping,
    draws,
    flat_parameters,
    loaders,
    models,
    prefetching,
    scattering,
    signals,
    steps,
    zero,
)

with together():
    for _part in (signals, flat_parameters, models, loaders, prefetching, scattering, steps, zero, clipping, draws):
        _part.install()
