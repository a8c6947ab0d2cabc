"""Reads and writes a parameter inside one of FSDP1's flat ones."""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import flattened
from samerun._agent.loop.signals import contained
from samerun._tensors.pieces import Piece


@dataclasses.dataclass(frozen=True)
class _InFlatParameter:
    _handle: weakref.ref[Any]
    number: int
    # In the whole flat parameter.
    start: int
    is_gradient: bool = False

    @property
    def handle(self) -> Any:
        return self._handle()

    @property
    def shard(self) -> int:
        return int(self.handle.rank) if self.handle.uses_sharded_strategy else 0

    @property
    def is_trained(self) -> bool:
        flat = self.handle.flat_param
        return bool((flat._params[self.number] if flat._params else flat).requires_grad)

    def local(self) -> Tensor:
        flat = self.handle.flat_param
        shard: Tensor = getattr(flat, "_local_shard", flat).detach()
        place = flat._shard_param_infos[self.number]
        if not place.in_shard:
            return shard[:0]
        if self.is_gradient and flat._params:
            # The script may have replaced or dropped it.
            gradient: Tensor | None = flat._params[self.number].grad
            return shard.new_zeros(place.numel_in_shard) if gradient is None else gradient.detach().view(-1)
        values: Tensor = flat.grad.detach() if self.is_gradient else shard
        return values.narrow(0, place.offset_in_shard, place.numel_in_shard)

    def _own_part(self, values: Tensor) -> Tensor:
        place = self.handle.flat_param._shard_param_infos[self.number]
        return values.narrow(0, place.intra_param_start_idx, place.numel_in_shard) if place.in_shard else values[:0]

    def read(self) -> Tensor:
        handle, own = self.handle, self.local()
        values = torch.zeros(handle.flat_param._numels[self.number], dtype=own.dtype, device=handle.device)
        self._own_part(values).copy_(own)
        if handle.uses_sharded_strategy:
            handle.process_group.allreduce([values]).wait()
        return values

    def write(self, values: Tensor) -> None:
        self.local().data.copy_(self._own_part(values))
        # The outermost unit is gathered before its module is called.
        gathered = getattr(self.handle.flat_param, "_full_param_padded", None)
        if not self.is_gradient and gathered is not None and gathered.untyped_storage().nbytes():
            gathered.data.narrow(0, self.start, len(values)).copy_(values)

    def gradient(self) -> "_InFlatParameter | None":
        flat = self.handle.flat_param
        is_reduced = flat.grad is not None and flat.grad.shape == flat._sharded_size
        return dataclasses.replace(self, is_gradient=True) if is_reduced and self.is_trained else None


def _shard(call: Call, handle: Any, /) -> None:
    call(handle)
    _find_parameters(handle)


@contained
def _find_parameters(handle: Any) -> None:
    flat = handle.flat_param
    pieces: list[Tensor] = []
    sizes = zip(flat._numels_with_padding, flat._is_padding_mask, strict=True)
    start = 0
    for size, is_padding in sizes:
        if not is_padding:
            number = len(pieces)
            pieces.append(Piece(flat._shapes[number], _InFlatParameter(weakref.ref(handle), number, start)))
        start += size
    flattened.note_holder(flat, pieces)
    for tensor, piece in zip(flat._params or (), pieces, strict=False):
        flattened.note_holder(tensor, [piece])
    for place, piece in zip(flat._param_infos, pieces, strict=True):
        flattened.note_piece(place.module, place.param_name, piece)
    for tied in flat._shared_param_infos:
        first = flattened.parameters(tied.prim_module)[tied.prim_param_name]
        flattened.note_piece(tied.module, tied.param_name, first)


def install() -> None:
    intercept("torch.distributed.fsdp._flat_param:FlatParamHandle.shard", Layer.RECORDER, _shard)
