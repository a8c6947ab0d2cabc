"""The lead's tensors at each moment. They are read one at a time, so that no process holds a second model."""

import math
import struct
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samerun._agent.frameworks import xla
from samerun._agent.replay import saved_bytes, stage
from samerun._agent.replay.folding import CHUNK, chunks, fold, fold_for_a_pin, unfold
from samerun._core.replay import FOLDED, LARGEST_UNFOLDED, SUMS, Difference
from samerun._tensors import fingerprints
from samerun._tensors.access import is_distributed, is_lazy, raw_bytes, whole
from samerun._tensors.pieces import Piece


class Saved(NamedTuple):
    label: str
    digest: int
    dtype: str
    shape: list[int]
    # Set where it was folded: its mean and deviation.
    moments: tuple[float, float] | None = None
    is_copied: bool = True
    # In a pin: its fold, and whether other values then took its place.
    sums: tuple[float, ...] = ()
    is_redrawn: bool = False

    def load(self) -> Tensor:
        return _loaded(self.label, self.shape, getattr(torch, self.dtype))

    def load_fold(self) -> Tensor:
        if self.sums:
            return torch.from_numpy(np.array(self.sums))
        return _loaded(f"fold of {self.label}", [FOLDED], torch.float64)

    def fold_like(self, values: Tensor, series: str) -> Tensor:
        return pinned(values, series).load_fold() if self.sums else fold(values)

    def unfolded(self, sums: Tensor) -> Tensor:
        if self.dtype.startswith("complex"):
            return torch.view_as_complex(unfold(sums, [*self.shape, 2]))
        return unfold(sums, self.shape)

    @property
    def mark(self) -> int:
        """Stands for its digest, which a pin has no room for."""
        return zlib.crc32(struct.pack(f"<{len(self.sums)}f", *self.sums))


def _loaded(label: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    values = torch.empty(shape, dtype=dtype, device="cpu")
    saved_bytes.read_into(label, raw_bytes(values))
    return values


_latest: dict[tuple[str, str], Saved] = {}
_published: set[str] = set()
# Most tensors are looked at again before they have moved, and a digest is quicker than a fold.
_sums: dict[tuple[int, torch.dtype, int, str], tuple[float, ...]] = {}
_MOST_REMEMBERED = 1 << 14


def read(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    xla.compute(list(tensors.values()))
    return ((name, whole(tensor)) for name, tensor in tensors.items())


def save(series: str, moment: str, name: str, values: Tensor, copy: bool = False) -> Saved:
    """A tensor that is what it last was in this series takes no more room. With `copy`, a fold is not enough."""
    last, found = _latest.get((series, name)), fingerprints.of_tensor(values)
    if last is not None and (last.digest, last.shape) == (found, list(values.shape)) and last.is_copied >= copy:
        return last
    if stage.told.pin:
        starts = series != "gradients" and (last is None or moment.startswith("start"))
        _latest[series, name] = pinned(values, series, with_moments=starts)._replace(digest=found)
        return _latest[series, name]
    new = Saved(f"{moment} {name}", found, str(values.dtype).removeprefix("torch."), list(values.shape))
    is_large = stage.told.folds and values.numel() > LARGEST_UNFOLDED and not values.is_complex()
    # A mask's infinities would swallow its other values.
    if is_large and math.isfinite(norm(sums := fold(values))):
        new = new._replace(moments=moments(values), is_copied=copy)
        if stage.rank() == 0:
            saved_bytes.put(f"fold of {new.label}", raw_bytes(sums))
    if new.is_copied and stage.rank() == 0:
        saved_bytes.put(new.label, raw_bytes(values))
    _latest[series, name] = new
    return new


def pinned(values: Tensor, series: str, with_moments: bool = False) -> Saved:
    assert stage.told.pin is not None
    key = fingerprints.of_tensor(values), values.dtype, values.numel(), series
    if (sums := _sums.get(key)) is None:
        if len(_sums) > _MOST_REMEMBERED:
            _sums.clear()
        sums = _sums[key] = fold_for_a_pin(values, stage.told.pin.width, may_mask=series != "gradients")
    with np.errstate(all="ignore"):
        mean, deviation = (
            np.array(moments(values), np.float32).tolist() if with_moments and values.numel() else (0.0, 0.0)
        )
    dtype = str(values.dtype).removeprefix("torch.")
    found = Saved("", 0, dtype, list(values.shape), (mean, deviation), is_copied=False, sums=sums)
    return found._replace(digest=found.mark)


def publish(moment: str, tensors: Mapping[str, Saved]) -> None:
    """For a pin, the numbers are kept apart from the list, which then repeats from turn to turn and packs well."""
    if stage.told.pin is None:
        saved_bytes.put_value(moment, tensors)
        return
    listed, numbers = {}, []
    for name, one in tensors.items():
        starts = any(one.moments or ()) and (moment.startswith("start") or name not in _published)
        listed[name] = one.dtype, one.shape, starts, one.is_redrawn
        numbers += [*one.sums, *(one.moments if starts and one.moments else ())]
    _published.update(() if moment.startswith("gradients") else tensors)
    saved_bytes.put_value(moment, listed)
    if stage.rank() == 0:
        saved_bytes.put(SUMS + moment, struct.pack(f"<{len(numbers)}f", *numbers))


def saved(moment: str) -> dict[str, Saved] | None:
    listed = saved_bytes.get_value(moment)
    if not listed or (pin := stage.told.pin) is None:
        return listed and {name: Saved(*fields) for name, fields in listed.items()}
    numbers = (number for (number,) in struct.iter_unpack("<f", saved_bytes.get(SUMS + moment) or b""))
    found = {}
    for name, (dtype, shape, starts, is_redrawn) in listed.items():
        sums = tuple(next(numbers) for _ in range(pin.width + 1))
        one = Saved("", 0, dtype, shape, (next(numbers), next(numbers)) if starts else (0, 0), False, sums, is_redrawn)
        found[name] = one._replace(digest=one.mark)
    return found


def assign(tensor: Any, values: Tensor) -> None:
    with torch.no_grad():
        if type(tensor) is Piece:
            tensor.store.write(values.reshape(-1))
        elif is_distributed(tensor):
            distribute = sys.modules[type(tensor).__module__].distribute_tensor
            shards = distribute(values.to(tensor.device), tensor.device_mesh, tensor.placements, src_data_rank=None)
            tensor._local_tensor.copy_(shards._local_tensor)
        elif tensor.is_inference():
            with torch.inference_mode():
                tensor.copy_(values)
        elif all(tensor.stride()) or tensor.is_contiguous():
            # Through `.data`, so that a graph which holds the tensor stays valid. A lazy tensor has no such alias.
            (tensor if is_lazy(tensor) else tensor.data).copy_(values)


def perturb(values: Tensor, size: float, name: str) -> Tensor:
    """Each element up or down by that share of itself, alike on every rank. In place, if it is contiguous."""
    values = values.contiguous()
    if size and values.is_floating_point():
        signs = np.random.PCG64(zlib.crc32(name.encode()))
        for chunk in values.view(-1).split(CHUNK):
            # The bit generator's own method, which is no draw of the script's.
            up = torch.from_numpy((signs.random_raw(len(chunk)) & 1).astype(np.float32))
            chunk.mul_(up.mul_(2 * size).add_(1 - size))
    return values


def norm(values: Tensor) -> float:
    with np.errstate(all="ignore"):
        return math.sqrt(sum(float(chunk @ chunk) for chunk in chunks(values)))


def moments(values: Tensor) -> tuple[float, float]:
    with np.errstate(all="ignore"):
        sums = np.sum([(chunk.sum(), chunk @ chunk) for chunk in chunks(values)], axis=0) / values.numel()
        return float(sums[0]), float(np.sqrt(np.maximum(sums[1] - sums[0] ** 2, 0)))


def difference(name: str, own: Tensor, theirs: Tensor, origin: Tensor | None = None) -> Difference:
    """Of the two tensors or, with an `origin`, of how far each has moved from it."""
    sums = [0.0] * 5
    origins = chunks(origin) if origin is not None else None
    with np.errstate(all="ignore"):
        for one, other in zip(chunks(own), chunks(theirs), strict=True):
            # An infinity that both have, as in a mask, is no difference.
            if not np.isfinite(size := other @ other):
                alike = (one == other) | (np.isnan(one) & np.isnan(other))
                one, other = (np.where(alike & ~np.isfinite(side), 0.0, side) for side in (one, other))
                size = other @ other
            if origins is not None:
                start = np.nan_to_num(next(origins), posinf=0.0, neginf=0.0)
                one, other = one - start, other - start
            gap = one - other
            for place, found in enumerate((gap @ gap, other @ other, one @ one, one @ other, size)):
                sums[place] += float(found)
    return Difference(name, math.sqrt(sums[0]), math.sqrt(sums[1]), math.sqrt(sums[2]), sums[3], math.sqrt(sums[4]))
