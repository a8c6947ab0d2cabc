"""`tf32` and `tpu`: products see rounded operands, forward and backward, and nothing else changes."""

from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from standin.isolation import isolated
from torch import nn

from samerun._agent.emulation import precision
from samerun._agent.emulation.precision import products, rounded
from samerun._core.jobs import Arithmetic

SHORTEN = {"tf32": rounded.to_tf32, "tpu": rounded.to_bfloat16}
each_arithmetic = pytest.mark.parametrize("arithmetic", SHORTEN)


def gradients(function, tensors, upstream):
    tensors = [tensor.clone().requires_grad_() for tensor in tensors]
    output = function(*tensors)
    return output, *torch.autograd.grad(output, tensors, upstream)


@each_arithmetic
@isolated()
def test_linear_and_convolution_are_bit_exact(arithmetic):
    torch.manual_seed(0)
    shorten, cases = SHORTEN[arithmetic], []
    for function, x, weight in [
        (F.linear, (5, 16), (4, 16)),
        (F.conv1d, (2, 3, 9), (4, 3, 3)),
        (F.conv2d, (2, 3, 6, 6), (4, 3, 3, 3)),
        (F.conv_transpose2d, (2, 3, 4, 4), (3, 4, 2, 2)),
    ]:
        x, weight, bias = torch.randn(x), torch.randn(weight), torch.randn(4)
        upstream = torch.randn_like(function(x, weight, bias))
        expected = gradients(function, [shorten(x), shorten(weight), bias], shorten(upstream))[:3]
        cases.append(
            (function, [x, weight, bias], upstream, expected, gradients(function, [x, weight, bias], upstream))
        )
    precision.install(arithmetic)
    for function, tensors, upstream, expected, exact in cases:
        *emulated, bias_gradient = gradients(function, tensors, upstream)
        assert all(map(torch.equal, emulated, expected)) and not any(map(torch.equal, emulated, exact))
        torch.testing.assert_close(bias_gradient, exact[3])


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        x = x[None] * self.gain
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def layer_results(layer, x):
    output = layer(x)
    output = output[0] if isinstance(output, tuple) else output
    with torch.no_grad():
        evaluated = layer.eval()(x)
    layer.train()
    gradient = torch.autograd.grad(output.sin().sum(), next(layer.parameters()))[0]
    return output, evaluated[0], gradient


@each_arithmetic
@isolated()
def test_fused_layers_feel_it_at_the_expected_size(arithmetic):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
    layers, x = [Attend(), nn.LSTM(16, 16), nn.GRU(16, 16), nn.RNN(16, 16), encoder], torch.randn(4, 6, 16)
    exact = [layer_results(layer, x) for layer in layers]
    precision.install(arithmetic)
    step = {"tf32": 2**-11, "tpu": 2**-8}[arithmetic]
    for layer, expected in zip(layers, exact, strict=True):
        for ours, theirs in zip(layer_results(layer, x), expected, strict=True):
            assert step / 200 < (ours - theirs).norm() / theirs.norm() < step * 10, layer


class Whitening(torch.optim.Optimizer):
    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            self.product = parameter @ parameter.T


@pytest.mark.parametrize("arithmetic", get_args(Arithmetic))
@isolated()
def test_data_and_optimizer_stay_exact_but_closures_do_not(arithmetic):
    torch.manual_seed(0)
    layer, x, outputs = nn.Linear(16, 16), torch.randn(16, 16), []
    data, output, product = x @ x, layer(x), layer.weight @ layer.weight.T
    precision.install(arithmetic)
    assert torch.equal(x @ x, data) and products.emulated == 0
    optimizer = Whitening(layer.parameters(), {})
    optimizer.param_groups[0]["params"].pop()
    optimizer.step(closure=lambda: outputs.append(layer(x)))
    assert torch.equal(optimizer.product, product)
    assert torch.equal(outputs[0], layer(x)) and not torch.equal(outputs[0], output)
    assert not torch.equal(layer.requires_grad_(False)(x), output) and products.emulated == 3
