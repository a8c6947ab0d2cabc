"""Describes a run just before an update: its samples, generators, rates, weights and optimizer state."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from samerun._agent.hooks.intercept import Layer
from samerun._agent.loop import batches, draws, generators, steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder import optimizers
from samerun._agent.recorder import step_events as recorded
from samerun._agent.recorder.initial_weights import finite
from samerun._agent.recorder.recording import recorder
from samerun._agent.user_code import Stack, user_stack
from samerun._core.record import schema
from samerun._tensors import fingerprints, schedulers
from samerun._tensors.access import is_readable

_MOST_VALUES = 1 << 14
_MOST_DRAWS = 64
_MOST_MOMENTS = 100_000
_FORECAST_TICKS = 256


class Snapshots:
    def __init__(self) -> None:
        self._indices: list[int] = []
        self._inputs: int | None = None
        self._read_at: Stack = ()
        self._draws: dict[Stack, tuple[int, Stack]] = {}
        batches.trained.connect(self._trained)
        steps.forward_begins.connect(self._forward)
        draws.handle(Layer.RECORDER, self._draw)

    def _trained(self, batch: batches.Batch) -> None:
        self._indices += batch.indices or []
        self._read_at = batch.source.iterated_at if batch.source else batch.stack

    def _forward(self, forward: steps.Forward) -> None:
        if self._inputs is None and forward.with_gradients and forward.inputs:
            self._inputs = _digest(tensor for _, tensor in forward.inputs)

    def _draw(self, draw: draws.Draw, proceed: Callable[[], Any]) -> Any:
        is_noise = thread.fetch is None and draw.kind != "permutation" and not steps.in_backward()
        if is_noise and not _seeds_no_worker(draw) and (stack := user_stack()) not in self._draws:
            stream = generators.stream_of(draw.generator, explicit=draw.kwargs.get("generator") is not None)
            self._draws[stack] = generators.state_digest(draw.generator), stream.seeded_at if stream else ()
        return proceed()

    def write(self, optimizer: Optimizer, detailed: bool, kept: list[schema.Kept]) -> None:
        record, followed = recorder(), recorded.followed(optimizer)
        moment = schema.Moment(position().steps, followed.number if followed else 0, record.site(self._read_at))
        moment.kept = kept
        moment.data = zlib.crc32(str(self._indices).encode()) if self._indices else self._inputs
        if detailed:
            latest = list(self._draws.items())[-_MOST_DRAWS:]
            moment.draws = [(record.site(stack), state, record.site(seeded)) for stack, (state, seeded) in latest]
            _describe(moment, optimizer)
        if detailed or moment.step < _MOST_MOMENTS:
            record.add(moment)
        self._indices, self._inputs, self._draws = [], None, {}


def _seeds_no_worker(draw: draws.Draw) -> bool:
    return draw.is_loaders_seed and getattr(draw.caller.f_locals.get("loader"), "num_workers", None) == 0


def _describe(moment: schema.Moment, optimizer: Optimizer) -> None:
    parameters = steps.parameters_of(optimizer)
    # ZeroRedundancyOptimizer keeps its share of the state in an optimizer of its own.
    state = getattr(optimizer, "optim", optimizer).state
    states = [state[tensor] for tensor in parameters if state.get(tensor)]
    moment.weights = _digest(parameters)
    moment.state = _digest(own[key] for own in states for key in sorted(own, key=str)) if states else None
    moment.rates = _storable(schedulers.rates_of(optimizer))
    scheduler = optimizers.scheduler_of(optimizer)
    moment.ticks = optimizers.ticks_of(optimizer)
    # A schedule that is stepped once an epoch shows nothing in a few steps.
    moment.forecast = _storable(schedulers.forecast(scheduler, optimizer, _FORECAST_TICKS))


def _storable(rates: list[float]) -> list[float]:
    return [finite(rate) or 0.0 for rate in rates]


def _digest(values: Iterable[Any]) -> int:
    digest = 0
    for value in values:
        if isinstance(value, Tensor) and is_readable(value):
            digest = fingerprints.of_tensor(value, _MOST_VALUES, digest)
        elif isinstance(value, int | float):
            digest = zlib.crc32(repr(float(value)).encode(), digest)
    return digest
