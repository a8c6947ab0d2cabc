"""The rounding functions, against exact arithmetic."""

import math

import pytest
import torch

from samerun._agent.emulation.precision import rounded


def nearest(value, mantissa_bits):
    spacing = 2.0 ** (max(math.frexp(value)[1] - 1, -126) - mantissa_bits)
    return round(value / spacing) * spacing  # Python rounds ties to even.


@pytest.mark.parametrize(("shorten", "bits"), [(rounded.to_tf32, 10), (rounded.to_bfloat16, 7)])
def test_random_bit_patterns_and_ties_round_to_nearest_even(shorten, bits):
    patterns = torch.randint(-(2**31), 2**31, (5000,), generator=torch.Generator().manual_seed(0)).int()
    ties = patterns & -(1 << 23 - bits) | 1 << 22 - bits
    values = torch.cat([patterns, ties]).view(torch.float32)
    values = values[values.isfinite()]
    assert torch.equal(shorten(values), torch.tensor([nearest(value, bits) for value in values.tolist()]))


def test_tf32_keeps_special_values_and_agrees_with_float16_in_its_range():
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    assert rounded.to_tf32(nans).isnan().all()
    assert rounded.to_tf32(torch.tensor([math.inf, -math.inf, 0])).tolist() == [math.inf, -math.inf, 0]
    values = (torch.rand(30, 40, generator=torch.Generator().manual_seed(0)) * 1000 + 0.001).T
    assert torch.equal(rounded.to_tf32(values), values.half().float())
