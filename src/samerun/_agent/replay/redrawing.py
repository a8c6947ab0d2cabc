"""Gives a pinned run first weights that any later run can make again, whatever its seeds and libraries draw.

Once a drawn weight has been described or compared, it is replaced by numbers with the pin's mean and deviation.
"""

import math
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from samerun._agent.replay import folding, loaded_weights, saved_tensors, seeding
from samerun._agent.replay.saved_tensors import Saved
from samerun._tensors import fingerprints
from samerun._tensors.access import raw_bytes

_FEW = 8

# By a digest of the values: those that were replaced, and those that took their place, each with the first's entry.
_replaced: dict[Hashable, Saved] = {}
_made: dict[Hashable, Saved] = {}


def _key(values: Tensor) -> Hashable:
    return fingerprints.of_tensor(values), values.dtype, values.shape


def wants(tensor: Tensor, values: Tensor, is_parameter: bool) -> bool:
    """A copy of a weight goes with that weight. One that has a single sign, and was not drawn, may need that sign."""
    if values.dtype not in (torch.float32, torch.float64) or not values.numel():
        return False
    if _key(values) in _replaced:
        return True
    if not is_parameter or loaded_weights.is_loaded(values):
        return False
    mean, deviation = saved_tensors.moments(values)
    least, most = float(values.min()), float(values.max())
    if not math.isfinite(deviation) or (least == most and (values.numel() > 1 or not mean)):
        return False
    # A few draws may have one sign by chance.
    keeps_its_sign = values.numel() <= _FEW and abs(mean) > math.sqrt(3) * deviation
    return least < 0 < most or keeps_its_sign or seeding.initialiser_of(tensor) is not None


def origin_of(values: Tensor) -> Saved | None:
    """The entry of the weight in whose place these values were made, as for a second name of a tied weight."""
    return _made.get(_key(values))


def redraw(tensor: Tensor, values: Tensor, first: Saved, nudge: float = 0.0) -> Tensor:
    """Zeros stay, since a model may count on those of a padding row."""
    assert first.moments is not None
    _replaced[_key(values)] = first
    made = torch.empty(values.shape, dtype=values.dtype, device="cpu")
    flat = np.frombuffer(raw_bytes(made), dtype=str(made.dtype).removeprefix("torch."))
    mean, deviation = first.moments
    for number, own in enumerate(folding.chunks(values)):
        spread = (folding.fractions((first.mark, number), len(own)) - 0.5) * math.sqrt(12)
        flat[number * folding.CHUNK :][: len(own)] = np.where(own != 0, mean + deviation * spread, 0.0)
    saved_tensors.assign(tensor, saved_tensors.perturb(made, nudge, str(first.mark)))
    _made[_key(made)] = first
    return made
