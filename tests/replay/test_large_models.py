"""Weights in 16 bits, frozen ones, and those of a model too large to be copied."""

import numpy as np
import pytest
import torch
from programs import lines, program
from verdicts import alarms, assert_names, assert_same, part

from samerun._agent.replay import folding
from samerun._driver.pairing import room

thorough = pytest.mark.thorough


@pytest.fixture
def folded(check_script, monkeypatch):
    monkeypatch.setattr(room, "LARGEST_COPIED", 0)
    return lambda **parts: check_script(program(**{"net": WIDE, "optimizer": ADAM, **parts}))


WIDE = "net = nn.Sequential(nn.Linear(6, 48), nn.Tanh(), nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 3))"
ADAM = "optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)"


@pytest.mark.parametrize("seed", range(12))
def test_a_fold_keeps_the_norm_of_any_difference(seed):
    source = np.random.default_rng(seed)
    size = int(source.integers(1025, 2 * folding.CHUNK if seed < 2 else 50_000))
    one = torch.from_numpy(source.normal(3, 1, size).astype(np.float32))
    other = one.clone()
    other[: (1, 64, size)[seed % 3]] += 0.5
    assert float((folding.fold(one) - folding.fold(other)).norm() / (one - other).norm()) == pytest.approx(1, abs=0.15)
    unfolded = folding.unfold(folding.fold(one), [size])
    assert float(unfolded.norm() / one.norm()) == pytest.approx(1, abs=0.2) and unfolded @ one > 0


def test_a_correct_script_is_proved_from_folds(folded):
    result = folded()
    assert_same(result)
    assert result.proof["steps"] == 20


def test_an_error_of_a_hundredth_is_placed_from_folds(folded):
    result = folded(net=lines(WIDE, "net[2].weight.register_hook(lambda g: g * (1.01 if world > 1 else 1))"))
    assert "gradient of `2.weight`" in assert_names(result, "step-mismatch", "nn.Linear(48, 64)").message


@thorough
def test_one_element_that_is_changed_after_the_step(folded):
    step = "optimizer.step()\nif world > 1:\n    net[2].weight.data[5, 7] = 0"
    assert alarms(folded(step=step)) == ["optimizer-mismatch"]


def test_other_first_weights_are_copied_once_they_are_seen(folded):
    result = folded(net=lines("torch.rand(world)", WIDE))
    assert_same(result)
    assert "other draws" in part(result, "parameters").extent


ADAPTED = """
    from safetensors.torch import load_file, save_file
    source = torch.Generator().manual_seed(REVISION)
    save_file({"weight": (torch.randn(64, 48, generator=source) / 8).bfloat16()}, f"base{rank}.safetensors")
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(6, 48, dtype=torch.bfloat16)
            self.base = nn.Linear(48, 64, bias=False, dtype=torch.bfloat16).requires_grad_(False)
            self.base.load_state_dict(load_file(f"base{rank}.safetensors"), assign=True)
            self.base.requires_grad_(False)
            self.head = nn.Linear(64, 3)
        def forward(self, x):
            hidden = self.base(self.first(x.bfloat16())) + torch.ones(64, dtype=torch.bfloat16)
            return self.head(hidden.float().tanh())
    torch.rand(world)
    net = Adapted()
"""


def test_a_frozen_base_in_16_bits_is_proved(folded):
    assert_same(folded(net=ADAPTED.replace("REVISION", "0")))


@pytest.mark.parametrize("largest", [0, pytest.param(room.LARGEST_COPIED, marks=thorough)])
def test_another_base_is_no_other_draw(folded, monkeypatch, largest):
    monkeypatch.setattr(room, "LARGEST_COPIED", largest)
    assert (
        "`base.weight`" in assert_names(folded(net=ADAPTED.replace("REVISION", "world")), "init-mismatch", "").message
    )


def test_an_average_in_float32_is_not_the_16_bit_weight_itself(check_script):
    net = lines(WIDE + ".bfloat16()", "average = [p.detach().float() for p in net.parameters()]")
    step = """
        optimizer.step()
        for mean, weight in zip(average, net.parameters()):
            mean.lerp_(weight.detach().float(), 0.1 * world)
    """
    loss = "loss = F.cross_entropy(model(x.bfloat16()).float(), y)"
    assert "state-mismatch" in alarms(check_script(program(net=net, optimizer=ADAM, loss=loss, step=step)))


@thorough
def test_other_vectors_from_numpy_with_a_row_of_padding(check_script):
    net = """
        vectors = np.random.default_rng(world).normal(size=(40, 16)).astype("float32")
        vectors[:8] = 0
        np.save(f"vectors{rank}.npy", vectors)
        torch.rand(world)
        net = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 40), nn.Tanh(), nn.Linear(40, 3))
        net[1].weight = nn.Parameter(torch.from_numpy(np.load(f"vectors{rank}.npy")))
    """
    assert alarms(check_script(program(net=net))) == ["init-mismatch"]
