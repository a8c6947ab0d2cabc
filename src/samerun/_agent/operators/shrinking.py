"""Makes a wrong call small, and replaces the user's values with made-up ones, as long as it stays wrong."""

import dataclasses
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from samerun._agent.operators.calls import Call, Operand, mapped
from samerun._agent.operators.judging import Device, Wrong, judge

_MOST_TRIES = 200
_MOST_SECONDS = 60

# An operand's number, and one of its axes.
Axis = tuple[int, int]


def shrink(call: Call, wrong: Wrong, device: Device) -> tuple[Call, Wrong]:
    tries, deadline = 0, time.monotonic() + _MOST_SECONDS

    def first_that_fails(attempts: Iterator[Call], bounded: bool) -> bool:
        nonlocal call, wrong, tries
        for attempt in attempts:
            tries += 1
            if bounded and (tries > _MOST_TRIES or time.monotonic() > deadline):
                break
            found = judge(attempt, device)
            # A failure that barely shows here may not show on the maintainers' machine.
            if found and found.key == wrong.key and found.error >= min(2, _excess(wrong)) * found.tolerance:
                call, wrong = attempt, found
                return True
        return False

    while first_that_fails(_smaller(call), bounded=True):
        pass
    for number in range(len(call.operands)):
        first_that_fails(_made_up(call, number), bounded=False)
    return call, wrong


def _excess(wrong: Wrong) -> float:
    return wrong.error / wrong.tolerance if wrong.tolerance else 2


def _smaller(call: Call) -> Iterator[Call]:
    """Axes of one length probably belong together, so they are first cut together."""
    by_length: dict[int, list[Axis]] = {}
    for number, operand in enumerate(call.operands):
        for axis, length in enumerate(operand.values.shape):
            by_length.setdefault(length, []).append((number, axis))
    for length, axes in sorted(by_length.items(), reverse=True):
        half = (length + 1) // 2
        parts = [range(2)] * (length > 4) + [range(half), range(half, length)] * (length > 1)
        for group in [axes, *([axis] for axis in axes if len(axes) > 1)]:
            for part in parts:
                cut = _cut(call, group, part)
                yield cut
                yield from _adjusted(cut, length, len(part))


def _cut(call: Call, axes: list[Axis], part: range) -> Call:
    for number, axis in axes:
        call = call.with_operand(number, call.operands[number].values.narrow(axis, part.start, len(part)).clone())
    return call


def _adjusted(call: Call, old: int, new: int) -> Iterator[Call]:
    """Other arguments may state the axis's length, or index along it."""
    args, kwargs = mapped((call.args, call.kwargs), lambda value: new if type(value) is int and value == old else value)
    if (args, kwargs) != (call.args, call.kwargs):
        yield dataclasses.replace(call, args=args, kwargs=kwargs)
    for number, operand in enumerate(call.operands):
        values = operand.values
        if values.dtype in (torch.int32, torch.int64) and values.numel() and new <= values.max() < old:
            yield call.with_operand(number, torch.where(values < 0, values, values % new))


def _made_up(call: Call, number: int) -> Iterator[Call]:
    for recipe in _recipes(call.operands[number], number):
        # The very text that the script will hold. It is made of shapes and numbers alone.
        with torch.device("cpu"):
            values: Tensor = eval(recipe, {"torch": torch})
        yield call.with_operand(number, values, recipe)


def _recipes(operand: Operand, seed: int) -> Iterator[str]:
    """Of the real values, they keep no more than an order of magnitude."""
    values, shape = operand.values, tuple(operand.values.shape)
    typed = "" if values.dtype is torch.float32 else f", dtype={values.dtype}"
    drawn = f"{shape}{typed}, generator=torch.Generator().manual_seed({seed})"
    largest = (
        float(values.abs().double().nan_to_num(0, 0, 0).max()) if values.numel() and values.dtype != torch.bool else 1
    )
    if values.is_floating_point() or values.is_complex():
        scale = float(f"{largest or 1:.0e}")
        yield from (f"torch.randn({drawn})", f"torch.rand({drawn})", f"-torch.rand({drawn})")
        yield f"{scale} * torch.randn({drawn})"
    else:
        bound = 1 << min(int(largest).bit_length(), 62)
        yield f"torch.randint({bound}, {drawn})" if bound > 1 else f"torch.zeros({shape}{typed})"
        yield f"-1 - torch.randint(8, {drawn})" if values.dtype.is_signed else f"torch.ones({shape}{typed})"
        yield f"torch.arange({values.numel()}).view({shape}).to({values.dtype})"
    yield from (f"torch.zeros({shape}{typed})", f"torch.ones({shape}{typed})")
