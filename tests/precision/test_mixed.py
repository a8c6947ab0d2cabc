"""`bf16`: CUDA's autocast, against real bfloat16 arithmetic."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from standin.isolation import isolated
from torch import nn
from torch.utils.checkpoint import checkpoint

from samerun._agent.emulation import precision
from samerun._agent.hooks.intercept import Layer, intercept
from samerun._core.jobs import Job

JOB = Job(arithmetic="bf16")


class Running(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.layer, x)


def turn_scripts_autocast_off():
    def disabled(call, region, device_type, dtype=None, enabled=True, cache_enabled=None):
        call(region, device_type, dtype, False, cache_enabled)

    intercept("torch.amp.autocast_mode:autocast.__init__", Layer.REPLAY, disabled)


@isolated()
def test_matches_a_model_cast_by_hand_to_real_bfloat16():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.GELU(), nn.LayerNorm(14), nn.Linear(14, 6), nn.Softmax(-1))
    # The CPU's own bfloat16 kernel sums a convolution's gradient in 16 bits, so it is no judge of that.
    model[0].requires_grad_(False)
    x, upstream = torch.randn(4, 3, 16), torch.randn(4, 8, 6)

    def by_hand(x):
        conv, _, norm, linear, _ = model
        hidden = F.gelu(F.conv1d(x.bfloat16(), conv.weight.bfloat16(), conv.bias.bfloat16()))
        return (
            F.linear(norm(hidden.float()).bfloat16(), linear.weight.bfloat16(), linear.bias.bfloat16())
            .float()
            .softmax(-1)
        )

    def results(function):
        output = function(x)
        return output, *torch.autograd.grad(output, list(model[1:].parameters()), upstream)

    exact, real = results(model), results(by_hand)
    precision.install("bf16")
    for ours, theirs, unrounded in zip(results(model), real, exact, strict=True):
        # The order of a float32 sum may tip a few values to the neighbouring bfloat16.
        assert ours.dtype == torch.float32 and (ours - theirs).norm() < (unrounded - theirs).norm() / 4


@isolated(JOB)
def test_types_follow_cudas_lists():
    lstm, attention = nn.LSTM(8, 8), nn.MultiheadAttention(8, 2)

    def types(layer, x):
        y = layer(x)
        low = [y, y.relu(), x @ x.T, torch.einsum("ab,cb", x, x), lstm(x)[0], attention(x, x, x)[0], y[0].dot(y[1])]
        high = [y.softmax(0), y.sum(), y.exp(), y**2, 2**y, y.norm(), F.layer_norm(y, [8]), y.addcmul(x, y), y + x]
        untouched = [x.double() @ x.double().T, y.sum(dtype=torch.float64)]
        return [{value.dtype for value in values} for values in (low, high, untouched)]

    assert Running(types)(torch.randn(4, 8)) == [{torch.bfloat16}, {torch.float32}, {torch.float64}]


@dataclasses.dataclass(frozen=True)
class Boxed:
    value: torch.Tensor


Pair = collections.namedtuple("Pair", "first second")


@isolated(JOB)
def test_script_gets_float32_back_and_bare_products_are_rounded():
    x = torch.randn(4, 8)
    output = Running(lambda layer, x: {"pair": Pair(layer(x), [Boxed(layer(x))])})(x)["pair"]
    weight = torch.randn(8, 8, requires_grad=True)
    for value in (output.first, output.second[0].value, x @ weight, F.linear(x, weight)):
        assert value.dtype == torch.float32 and torch.equal(value, value.bfloat16().float())
    with pytest.raises(RuntimeError):
        Running(lambda layer, x: layer(x.T))(x)
    assert not torch.is_autocast_enabled("cpu")


@isolated(JOB)
def test_scripts_own_regions_count_even_when_an_outer_layer_disables_them():
    turn_scripts_autocast_off()

    def regions(layer, x):
        with torch.autocast("cuda", enabled=False):
            guarded = layer(x).dtype
        with torch.autocast("cpu"):
            return guarded, layer(x).dtype

    with torch.autocast("cpu", enabled=False):
        assert Running(regions)(torch.randn(4, 8)) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("reentrant", [False, True])
@isolated(JOB)
def test_checkpointing_changes_no_gradient(reentrant):
    turn_scripts_autocast_off()

    def gradient(function):
        torch.manual_seed(0)
        model, x = Running(function), torch.randn(4, 8, requires_grad=True)
        model(x).square().sum().backward()
        return x.grad

    def block(layer, x):
        return layer(x).tanh() @ layer.weight

    assert torch.equal(gradient(block), gradient(lambda *args: checkpoint(block, *args, use_reentrant=reentrant)))
