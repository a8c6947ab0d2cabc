"""Noise for the current samples: sites, accumulation, checkpointing and compilation."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from samerun import invariant
from samerun._core.errors import SamerunError

IDS = torch.tensor([5, 90, 2, 41])


@pytest.fixture(autouse=True)
def seeded():
    invariant.seed(0)


class Block(nn.Module):
    """Uses one dropout module three times, twice on the same tensor, and every other kind of draw."""

    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(6, 6), invariant.Dropout(0.3)

    def forward(self, x):
        x = self.drop(self.linear(x)).tanh()
        x = self.drop(x) - self.drop(x).sin() + invariant.randn(x.shape) * invariant.randn(x.shape)
        return invariant.attention(x, x, x, dropout_p=0.2, is_causal=True)


def gradient(block, forward, step=3, ids=IDS, backward_inside=True):
    block.zero_grad()
    x = (ids[:, None, None] + torch.arange(30.0).view(5, 6)).sin().requires_grad_()
    with invariant.at(step, ids):
        loss = forward(forward(x)).square().sum()
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    return block.linear.weight.grad.clone()


def test_accumulation_gives_the_gradient_of_the_whole_batch():
    block = Block()
    parts = sum(gradient(block, block, ids=ids) for ids in (IDS[[3]], IDS[[2, 0, 1]]))
    torch.testing.assert_close(parts, gradient(block, block), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(parts, gradient(block, block, step=4), rtol=0.1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_repeats_the_noise_of_a_shared_layer(reentrant, inside):
    block = Block()
    again = gradient(block, lambda x: checkpoint(block, x, use_reentrant=reentrant), backward_inside=inside)
    torch.testing.assert_close(again, gradient(block, block))


def test_checkpointing_refuses_noise_that_it_cannot_repeat():
    block = Block()
    with pytest.raises(SamerunError, match="preserve_rng_state"):
        gradient(block, lambda x: checkpoint(block, x, use_reentrant=False, preserve_rng_state=False))
    with invariant.at(0, IDS):
        earlier = checkpoint(block, torch.ones(4, 5, 6), use_reentrant=False).sum()
    with invariant.at(0, IDS + 1), pytest.raises(SamerunError, match="before the next batch"):
        (earlier + block(torch.ones(4, 5, 6)).sum()).backward()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_one_compiled_graph_gives_the_eager_noise_at_every_step(checkpointed):
    block = Block()
    forward = (lambda x: checkpoint(block, x, use_reentrant=False)) if checkpointed else block
    compiled = torch.compile(forward, backend="aot_eager", fullgraph=True)
    for step in range(3):
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            found = gradient(block, compiled, step, IDS + step)
        torch.testing.assert_close(found, gradient(block, block, step, IDS + step))


def test_masks_are_independent_across_steps_layers_calls_and_neighbouring_seeds():
    ones, masks = torch.ones(4, 5000), []
    for seed in (0, 1, 2, 2**32):
        invariant.seed(seed)
        layer = invariant.Dropout(0.5)
        layers = [layer, layer, invariant.Dropout(0.5), copy.deepcopy(layer), invariant.dropout, invariant.dropout]
        for step in range(4):
            with invariant.at(step, range(4)):
                masks += [layer(ones) - 1 for layer in layers]
    rows = torch.cat(masks)
    scores = (rows @ rows.T / 5000**0.5)[tuple(torch.triu_indices(len(rows), len(rows), 1))]
    assert scores.abs().max() < 5.5
    assert scores.std() == pytest.approx(1, abs=0.02)


def test_a_longer_loop_does_not_move_the_other_sites():
    inner, outer = invariant.Dropout(), invariant.Dropout()

    def after(length):
        with invariant.at(0, IDS):
            for _ in range(length):
                inner(torch.ones(4, 8))
                invariant.rand((4,), site="loop")
            return outer(torch.ones(4, 64)) + invariant.rand((4, 64)) + torch.rand(())

    assert torch.equal(after(2), after(7))


def test_plain_draws_belong_to_the_step_and_leave_the_generators_alone():
    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    def inside(step, ids):
        with invariant.at(step, ids):
            return draws()

    untouched = draws()
    invariant.seed(0)
    assert inside(1, [0]) == inside(1, [7, 8])
    assert len({*inside(1, [0]), *inside(2, [0])}) == 6
    assert draws() == untouched


def test_an_inner_block_hands_back_to_the_outer():
    def second_draw(interrupted):
        with invariant.at(0, IDS):
            invariant.rand((4,))
            if interrupted:
                with invariant.at(9, [1]):
                    invariant.rand((1,))
            return invariant.randint(0, 1000, (4,)) + invariant.rand((4,))

    assert torch.equal(second_draw(True), second_draw(False))


def test_only_a_real_draw_needs_samples():
    x = torch.ones(4, 2, 3)
    with invariant.at(0, IDS):
        invariant.dropout(x)
    assert invariant.Dropout().eval()(x) is x
    assert invariant.dropout(x, training=False) is x
    torch.testing.assert_close(invariant.attention(x, x, x), x)
    assert not invariant.Dropout().state_dict()
    with pytest.raises(SamerunError, match="needs to know its samples"):
        invariant.dropout(x)
    with pytest.raises(SamerunError, match="one integer id per sample"), invariant.at(0, x):
        pass
