"""Records optimizer steps, gradient clipping, and how the first backward passes were made."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samerun._agent.loop import clipping, steps
from samerun._agent.loop.batches import feed
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import position
from samerun._agent.recorder import optimizers
from samerun._agent.recorder.initial_weights import finite
from samerun._agent.recorder.recording import guarded, is_checking, recorder
from samerun._agent.recorder.step_measurement import Measurement
from samerun._agent.user_code import Stack, user_stack
from samerun._core.record import schema

# Every step is written up to this count, and as many again each time that the count doubles.
_DENSE_STEPS = 2048
_DENSE_MEASUREMENTS = 64
_DESCRIBED_BACKWARDS = 16
_MOST_RATES = 8
_MOST_CHECKED_RATES = 1024
# An optimizer with many groups has fewer dense steps, so that they hold no more rates than this.
_DENSE_RATES = 2**17


@dataclass
class Followed:
    number: int
    steps: int = 0
    samples: int = 0
    backwards: int = 0
    scheduler: schema.Scheduler | None = None


class _Steps:
    def __init__(self) -> None:
        self.followed: ByIdentity[Followed] = ByIdentity()
        self.count = 0
        # By optimizer, which may be gone before the end: the fields of its last step, if that was not written.
        self.left_out: dict[int, tuple[Any, ...]] = {}
        self.measurement: Measurement | None = None
        self.clip: tuple[Any, schema.Clip] | None = None
        self.forward: Stack = ()
        self.inner_backward: Stack = ()
        self.is_wrapped = False
        self.synchronised = False


def _is_kept(count: int, dense: int) -> bool:
    return count < dense or count % (1 << (count // dense).bit_length()) == 0


@guarded
def _before(optimizer: Optimizer) -> None:
    record = recorder()
    state = record.state(_Steps)
    if (followed := state.followed.get(optimizer)) is None:
        followed = state.followed[optimizer] = Followed(state.count)
        record.add(optimizers.describe(optimizer, state.count, state.inner_backward))
        state.count += 1
    if _is_kept(followed.steps, _DENSE_MEASUREMENTS):
        state.measurement = Measurement(optimizers.named_parameters(), steps.parameters_of(optimizer), followed.steps)


@guarded
def _after(optimizer: Optimizer) -> None:
    record, here = recorder(), position()
    state = record.state(_Steps)
    followed = state.followed[optimizer]
    measurement, clip, state.measurement, state.clip = state.measurement, state.clip, None, None
    step = _count(optimizer, followed, here.samples - followed.samples, here.micro_batch)
    followed.samples, state.inner_backward = here.samples, ()
    if step is None:
        return
    step.skipped = here.skipping
    if measurement is None:
        record.add(step)
    else:
        if clip is not None:
            _read_clip(step, *clip)
        measurement.finish(step)


def _count(optimizer: Optimizer, followed: Followed, batch: int, micro_batches: int) -> schema.Step | None:
    """None for a step that a long run leaves out."""
    here, count, left_out = position(), followed.steps, recorder().state(_Steps).left_out
    followed.steps += 1
    groups = optimizer.param_groups[: _MOST_CHECKED_RATES if is_checking() else _MOST_RATES]
    rates = [finite(float(group.get("lr") or 0)) or 0.0 for group in groups]
    ticks = optimizers.ticks_of(optimizer)
    fields = here.steps, followed.number, count, here.samples, rates, batch, micro_batches, ticks
    if not _is_kept(count, min(_DENSE_STEPS, _DENSE_RATES >> (len(rates) - 1).bit_length())):
        left_out[followed.number] = fields
        return None
    left_out.pop(followed.number, None)
    if (scheduler := optimizers.describe_scheduler(optimizer, followed.number)) and scheduler != followed.scheduler:
        followed.scheduler = scheduler
        recorder().add(scheduler)
    return schema.Step(*fields)


def _read_clip(step: schema.Step, norm: Any, clip: schema.Clip) -> None:
    step.clip = clip
    # A sharded norm is left alone: reading it would be a collective call.
    if type(norm) is Tensor and norm.numel() == 1:
        recorder().when_read([norm.detach()], lambda read: setattr(clip, "norm", finite(read[0].item())))


def followed(optimizer: Optimizer) -> Followed | None:
    return recorder().state(_Steps).followed.get(optimizer)


def left_out_from(count: int) -> int:
    """How many steps from this one on come before the next that may be written."""
    return -count % (1 << (count // _DENSE_STEPS).bit_length())


def write_unmeasured(optimizer: Optimizer, followed: Followed) -> None:
    """A step of which only the learning rate is known."""
    if step := _count(optimizer, followed, 0, 0):
        recorder().add(step)


def write_last_steps() -> None:
    """A long run leaves steps out, but never its last."""
    left_out = recorder().state(_Steps).left_out
    for fields in left_out.values():
        recorder().add(schema.Step(*fields))
    left_out.clear()


@guarded
def _note_clip(norm: Any, limit: float, by_norm: bool) -> None:
    state = recorder().state(_Steps)
    # The first clip of a step sees the gradients as backward left them.
    if state.clip is None:
        state.clip = norm, schema.Clip(None, finite(limit), recorder().site(user_stack()))


def _wrapper_called(wrapper: nn.Module) -> None:
    if position().backwards < _DESCRIBED_BACKWARDS and torch.is_grad_enabled():
        synchronised = inspect.getattr_static(wrapper, "require_backward_grad_sync", None)
        if synchronised is not None:
            state = recorder().state(_Steps)
            state.is_wrapped, state.synchronised = True, state.synchronised or synchronised


def _forward(forward: steps.Forward) -> None:
    if forward.with_gradients and position().backwards < _DESCRIBED_BACKWARDS:
        state = recorder().state(_Steps)
        state.forward = state.forward or forward.stack


@guarded
def _describe_backward() -> None:
    if position().backwards >= _DESCRIBED_BACKWARDS:
        steps.wrapper_called.release(_wrapper_called)
        steps.forward_begins.release(_forward)
        steps.backward_begins.release(_describe_backward)
        return
    record = recorder()
    state = record.state(_Steps)
    sites = record.site(user_stack()), record.site(state.forward)
    event = schema.Backward(*sites, state.is_wrapped, state.synchronised)
    event.rows = next((len(s.queue[0].part) for s in feed().passes if s.queue and s.queue[0].part), None)
    record.add(event)
    state.forward, state.is_wrapped, state.synchronised = (), False, False


@guarded
def _backward_begins() -> None:
    record = recorder()
    # Without peers nothing can hang here, so a quick step is spared the write.
    if record.status.collectives or not record.is_fresh():
        record.status.inside, record.status.site = "backward", record.site(user_stack())
        record.sync()


@guarded
def _inner_backward() -> None:
    recorder().state(_Steps).inner_backward = user_stack()


def _backward_ended() -> None:
    recorder().status.inside = ""


def install() -> None:
    optimizers.install()
    steps.wrapper_called.connect(_wrapper_called)
    steps.forward_begins.connect(_forward)
    steps.backward_begins.connect(_describe_backward)
    steps.backward_begins.connect(_backward_begins)
    steps.inner_backward_begins.connect(_inner_backward)
    steps.backward_ended.connect(_backward_ended)
    steps.gradients_ready.connect(_before)
    steps.stepped.connect(_after)
    clipping.clipped.connect(_note_clip)
