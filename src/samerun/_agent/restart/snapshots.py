"""Describes a run just before an update: its samples, generators, rates, weights and optimizer state."""

import contextlib
import copy
import types
import warnings
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from samerun._agent.hooks.frames import Stack, user_stack
from samerun._agent.hooks.intercept import Layer
from samerun._agent.loop import batches, draws, generators, steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.loop.tensors import is_readable, local, raw_bytes, strided
from samerun._agent.recorder import optimizers
from samerun._agent.recorder import step_events as recorded
from samerun._agent.recorder.initial_weights import finite
from samerun._agent.recorder.recording import recorder
from samerun._core.record import schema

_MOST_VALUES = 1 << 14
_MOST_DRAWS = 64
_MOST_MOMENTS = 100_000
_FORECAST_TICKS = 256


class Moments:
    def __init__(self) -> None:
        self._indices: list[int] = []
        self._inputs: int | None = None
        self._read_at: Stack = ()
        self._draws: dict[Stack, tuple[int, Stack]] = {}
        batches.trained.connect(self._trained)
        steps.forward_begins.connect(self._forward)
        draws.handle(Layer.PROBE, self._draw)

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
    moment.rates = _rates(optimizer)
    if (scheduler := optimizers.scheduler_of(optimizer)) is not None:
        moment.ticks, moment.forecast = int(scheduler.last_epoch), _forecast(scheduler, optimizer)


def _rates(optimizer: Any) -> list[float]:
    return [finite(rate) or 0.0 for rate in steps.rates_of(optimizer)]


def _forecast(scheduler: Any, optimizer: Optimizer) -> list[float]:
    """The next rates, from a copy: a schedule that is stepped once an epoch shows nothing in a few steps."""
    if type(scheduler).__module__ != "torch.optim.lr_scheduler" or hasattr(scheduler, "_schedulers"):
        return []
    twin, rates = copy.copy(scheduler), []
    groups = [{**group, "lr": rate} for group, rate in zip(optimizer.param_groups, _rates(optimizer), strict=True)]
    twin.optimizer, twin._step_count = types.SimpleNamespace(param_groups=groups), 2
    # It may run out, need a metric, or call a function of the user's that was not made for these ticks.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(_FORECAST_TICKS):
            twin.step()
            rates.append(_rates(twin.optimizer)[0])
    return rates


def _digest(values: Iterable[Any]) -> int:
    digest = 0
    for value in values:
        if isinstance(value, Tensor) and is_readable(value):
            digest = zlib.crc32(raw_bytes(strided(local(value), _MOST_VALUES)), digest)
        elif isinstance(value, int | float):
            digest = zlib.crc32(repr(float(value)).encode(), digest)
    return digest
