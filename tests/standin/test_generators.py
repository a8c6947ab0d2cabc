"""A pretend GPU draws from a stream of its own."""

import random

import pytest
import torch
import torch.nn.functional as F
from standin.isolation import isolated
from torch import nn
from torch.utils.checkpoint import checkpoint

from samerun._agent.emulation import gpu
from samerun._core.jobs import Job, StandIn

JOB = Job(stand_in=StandIn(gpus=2))


def scripted_dropout(x):
    return F.dropout(x, 0.5, True)


def draws():
    """Each takes a 4 x 8 tensor, and draws on its device."""
    attention, lstm = nn.MultiheadAttention(8, 2, dropout=0.5), nn.LSTM(8, 8, 2, dropout=0.5)
    return {
        "dropout": nn.Dropout(),
        "channels": lambda x: F.dropout1d(x.T),
        "alpha": nn.AlphaDropout(),
        "rrelu": lambda x: F.rrelu(-x, training=True),
        "like": torch.randn_like,
        "device": lambda x: torch.rand(8, device=x.device),
        "permutation": lambda x: torch.randperm(20, device=x.device),
        "new": lambda x: x.new_empty(64).bernoulli_(0.5),
        "initialiser": lambda x: nn.init.trunc_normal_(x.clone()) + nn.init.kaiming_uniform_(x.clone()),
        "gumbel": F.gumbel_softmax,
        "categorical": lambda x: torch.distributions.Categorical(logits=x).sample((9,)),
        "normal": lambda x: torch.distributions.Normal(x, 1).rsample(),
        "beta": lambda x: torch.distributions.Beta(x, x).sample(),
        "sdpa": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        "attention": lambda x: attention.to(x.device)(x, x, x)[0],
        "lstm": lambda x: lstm.to(x.device)(x)[0],
        "scripted": torch.jit.script(scripted_dropout),
    }


@isolated(JOB)
def test_each_kind_of_draw_follows_its_own_devices_seed():
    def sample(draw, x, cpu_seed, gpu_seed):
        torch.manual_seed(cpu_seed)
        torch.cuda.manual_seed(gpu_seed)
        return draw(x), torch.get_rng_state()

    on_cpu = torch.arange(1.0, 33).view(4, 8) / 32
    on_gpu = on_cpu.cuda()
    for name, draw in draws().items():
        values, state = sample(draw, on_gpu, 1, 1)
        assert torch.equal(state, torch.Generator().manual_seed(1).get_state()), name
        assert torch.equal(values, sample(draw, on_gpu, 2, 1)[0]), name
        assert not torch.equal(values, sample(draw, on_gpu, 1, 2)[0]), name
        assert not torch.equal(values, sample(draw, on_cpu, 1, 1)[0]), name
        assert torch.equal(sample(draw, on_cpu, 1, 1)[0], sample(draw, on_cpu, 1, 2)[0]), name


@isolated(JOB)
def test_streams_are_independent_under_any_interleaving():
    def streams(order):
        torch.manual_seed(7)
        drawn = {device: [] for device in order}
        for device in order:
            drawn[device].append(torch.rand(1, device=device).item())
        return drawn

    order = ["cpu", "cuda:0", "cuda:1"] * 10
    expected = streams(order)
    assert expected["cuda:0"] == expected["cuda:1"] != expected["cpu"]
    for seed in range(10):
        assert streams(random.Random(seed).sample(order, len(order))) == expected


@isolated(JOB)
def test_seeds_and_states():
    torch.manual_seed(3)
    torch.cuda.manual_seed(2**40 + 3)
    first = torch.rand(4, device="cuda:1")
    assert (torch.initial_seed(), torch.cuda.initial_seed()) == (3, 2**40 + 3)
    torch.cuda.set_device(1)
    torch.cuda.manual_seed(3)
    assert [generator.initial_seed() for generator in torch.cuda.default_generators] == [2**40 + 3, 3]
    cpu_state, states = torch.get_rng_state(), torch.cuda.get_rng_state_all()
    with torch.random.fork_rng():
        forked = torch.rand(4, device="cuda")
    assert torch.equal(forked, torch.rand(4, device="cuda")) and not torch.equal(forked, first)
    # The CPU's state says nothing of a GPU's.
    torch.set_rng_state(cpu_state)
    with torch.random.fork_rng(devices=[]):
        unforked = torch.rand(4, device="cuda")
    assert not torch.equal(unforked, forked) and not torch.equal(unforked, torch.rand(4, device="cuda"))
    torch.cuda.set_rng_state_all(states)
    assert torch.equal(forked, torch.rand(4, device="cuda"))
    from_real_gpu = torch.arange(16, dtype=torch.uint8)
    resumed = [(torch.cuda.set_rng_state(from_real_gpu), torch.rand(4, device="cuda"))[1] for _ in range(2)]
    assert torch.equal(*resumed)


@pytest.mark.parametrize("reentrant", [False, True])
@isolated(JOB)
def test_checkpointing_redraws_the_same_masks(reentrant):
    def run(wrap):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).cuda()
        x = torch.randn(4, 8, device="cuda", requires_grad=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.dropout(wrap(block, x)).square().sum()
        loss.backward()
        return x.grad, block[0].weight.grad, torch.rand(4, device="cuda")

    plain = run(lambda block, x: block(x))
    assert all(map(torch.equal, plain, run(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))))


@isolated(JOB)
def test_generator_for_names_the_generator_that_advances():
    def advances(function, *args, **kwargs):
        generator = gpu.generator_for(args, kwargs) or kwargs.get("generator") or torch.default_generator
        before = generator.get_state()
        function(*args, **kwargs)
        return not torch.equal(before, generator.get_state())

    assert gpu.generator_for((torch.ones(2),), {}) is None
    assert advances(torch.rand, 2, device="cuda:1")
    assert advances(torch.rand, 2) and advances(F.dropout, torch.ones(2))
    assert advances(F.dropout, torch.ones(2).cuda()) and advances(torch.rand_like, input=torch.ones(2).cuda(1))
    assert advances(torch.rand_like, torch.ones(2).cuda(), device="cpu")
    assert advances(torch.rand, 2, device="cuda", generator=torch.Generator("cuda"))
    torch.set_default_device("cuda")
    assert advances(torch.rand, 2) and gpu.generator_for((2,), {}) is torch.cuda.default_generators[0]
