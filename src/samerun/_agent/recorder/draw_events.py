"""Records random draws: where each was made, how many numbers it took, and its generator's state."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samerun._agent.hooks.intercept import Layer
from samerun._agent.loop import draws, generators, steps
from samerun._agent.loop.draws import Draw, drawn_shape
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder.recording import guarded, recorder
from samerun._agent.user_code import Stack, user_stack
from samerun._core.record import schema
from samerun._tensors import random_operators
from samerun._tensors.keyed import mix

_MOST_PERMUTATIONS = 512
# A line that draws in a tight loop is told apart by its callers only this many times in a window.
_MOST_STACK_WALKS = 64
_PREVIEW = 64

_Noted = dict[Stack, tuple[schema.Draws, Stack]]


class _Window:
    def __init__(self) -> None:
        self.noted: _Noted = {}
        self.by_line: dict[tuple[Any, int], tuple[int, Stack]] = {}
        self.permutations = 0
        # By generator: its state when it last seeded cuDNN's, and the draws from that one since.
        self.recurrent: dict[Any, tuple[int, int]] = {}


def _observe(draw: Draw, proceed: Callable[[], Any]) -> Any:
    event = _before(draw)
    result = proceed()
    if event is not None:
        _after(event, draw, result)
    return result


@guarded
def _before(draw: Draw) -> schema.Draws | None:
    window, here = recorder().state(_Window), position()
    if thread.fetch is None and here.backwards >= schema.MOST_WINDOWS:
        if draw.kind != "permutation" or window.permutations >= _MOST_PERMUTATIONS:
            return None
        window.permutations += 1
        steps.backward_begins.connect(_close_window)
    if steps.in_backward() or (here.stepping and here.micro_batch and draw.kind != "dropout"):
        return None
    line = draw.caller.f_code, draw.caller.f_lasti
    walks, stack = window.by_line.get(line, (0, ()))
    if walks < _MOST_STACK_WALKS or draw.library == "torch":
        stack = user_stack()
        window.by_line[line] = walks + 1, stack
    noted: _Noted = window.noted if thread.fetch is None else thread.fetch.notes.setdefault("draws", {})
    key: Any = stack, draw.name
    if key in noted:
        noted[key][0].calls += 1
        return noted[key][0]
    generator = draw.generator
    stream = generators.stream_of(generator, explicit=draw.kwargs.get("generator") is not None)
    event = schema.Draws(schema.NO_SITE, draw.name, draw.kind, generators.state_digest(generator), [])
    event.window, event.step, event.with_gradients = here.backwards, here.steps, torch.is_grad_enabled()
    if stream is not None:
        event.seed, event.offset = stream.seed, stream.drawn
    # A compiler traces with fake tensors, which have no values to read.
    if draw.name == "dropout" and type(draw.argument(0, "input")) is Tensor and _wants_preview(event):
        event.preview = _mask(generator, draws.dropout_rate(draw))
    noted[key] = event, stream.seeded_at if stream else ()
    return event


@guarded
def _after(event: schema.Draws, draw: Draw, result: Any) -> None:
    shape = drawn_shape(draw, result)
    count = math.prod(shape)
    event.numbers += count
    if draw.library == "torch" and draw.kwargs.get("generator") is None:
        stream = generators.stream_of(draw.generator, explicit=False)
        if stream is not None:
            stream.drawn += count
    if event.calls > 1:
        return
    event.shape = list(shape)
    if draw.keyed_by is not None:
        event.state, event.seed, event.keyed, event.preview = draw.keyed_by & 0xFFFFFFFF, None, True, ""
    elif draw.name in random_operators.RECURRENT:
        _follow_own_state(event, draw.generator)
    if _wants_preview(event) and isinstance(result, Tensor) and result.is_cpu:
        event.preview = event.preview or _preview(draw, result)


def _follow_own_state(event: schema.Draws, generator: Any) -> None:
    """cuDNN's dropout takes one seed from the generator after each seeding, and then goes on without moving it."""
    known = recorder().state(_Window).recurrent
    if generators.state_digest(generator) != event.state:
        known[generator] = event.state, 0
        return
    seeded_from, earlier = known.get(generator, (event.state, 0))
    known[generator] = seeded_from, earlier + 1
    event.state = mix(seeded_from, earlier + 1) & 0xFFFFFFFF


def _wants_preview(event: schema.Draws) -> bool:
    return event.window <= 1 and thread.fetch is None and not torch._C._are_functorch_transforms_active()


def _mask(generator: Any, rate: float) -> str:
    """Drawn again from a copy of the generator, since the output hides it where the input is zero, as after ReLU."""
    if not isinstance(generator, torch.Generator) or generator.device.type != "cpu" or not 0 < rate < 1:
        return ""
    twin = torch.Generator().set_state(generator.get_state())
    kept = torch.empty(_PREVIEW, device="cpu").bernoulli_(1 - rate, generator=twin)
    return "".join("f" if one else "0" for one in kept.tolist())


def _preview(draw: Draw, result: Tensor) -> str:
    """Only of draws whose numbers say nothing of the user's data."""
    if type(result) is not Tensor or result.is_nested or not result.numel():
        return ""
    values = result.detach().reshape(-1)[:_PREVIEW].tolist()
    if draw.name.startswith("rand") and not result.is_complex() and (span := max(values) - min(values)):
        low = min(values)
        return "".join(f"{round(15 * (value - low) / span):x}" for value in values)
    return ""


def _events(noted: Any) -> list[schema.Draws]:
    site = recorder().site
    return [
        dataclasses.replace(event, site=site(stack), seed_site=site(seeded_at))
        for (stack, _), (event, seeded_at) in noted.items()
    ]


def fetch_draws(notes: dict[str, Any]) -> list[schema.Draws]:
    """The draws that were made while a batch was fetched."""
    return _events(notes.get("draws", {}))


@guarded
def _close_window() -> None:
    window = recorder().state(_Window)
    if window.noted or window.by_line:
        for event in _events(window.noted):
            recorder().add(event)
        window.noted, window.by_line = {}, {}
    if position().backwards >= schema.MOST_WINDOWS:
        steps.backward_begins.release(_close_window)


def install() -> None:
    draws.handle(Layer.RECORDER, _observe, until=schema.MOST_WINDOWS)
    steps.backward_begins.connect(_close_window)
