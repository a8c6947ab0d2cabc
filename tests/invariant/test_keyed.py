"""The stateless draws: what they depend on, and how random they are."""

import random

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from samerun._core.errors import SamerunError
from samerun._tensors import hashing, keyed

IDS = torch.tensor([3, 2**63 - 1, 0, 2**32 + 3])
DRAWS = {
    "uniform": keyed.uniform,
    "normal": keyed.normal,
    "integers": lambda key, ids, shape, axis=0: keyed.integers(key, ids, shape, -5, 2**40, axis=axis),
    "dropout": lambda key, ids, shape, axis=0: keyed.dropout(torch.ones(shape), 0.5, key, ids, axis=axis),
}


def signs(key, ids, shape):
    return DRAWS["dropout"](key, ids, shape) - 1


def assert_uncorrelated(rows):
    """Correlations between rows of +1 and -1 are as large as chance makes them, and no larger."""
    scores = (rows @ rows.T / rows.shape[1] ** 0.5)[tuple(torch.triu_indices(len(rows), len(rows), 1))]
    assert scores.abs().max() < 5.7
    assert scores.std() == pytest.approx(1, abs=0.02)
    assert scores.mean().abs() < 5 / len(scores) ** 0.5


@pytest.mark.parametrize("name", DRAWS)
def test_batch_order_and_padding_change_nothing(name):
    chance = random.Random(0)
    for _ in range(40):
        rest = [chance.randint(1, 5) for _ in range(chance.randint(0, 3))]
        axis = chance.randint(0, len(rest))
        chosen = chance.sample(range(4), chance.randint(1, 4))
        padded = [size + chance.randint(0, 3) for size in rest]
        whole = DRAWS[name](7, IDS, (4, *padded))
        part = DRAWS[name](7, IDS[chosen], (*rest[:axis], len(chosen), *rest[axis:]), axis=axis)
        torch.testing.assert_close(part.movedim(axis, 0), whole[chosen][(slice(None), *map(slice, rest))])


@pytest.mark.parametrize("name", DRAWS)
def test_flattening_batch_and_time_changes_nothing(name):
    assert torch.equal(DRAWS[name](7, IDS, (12, 5)), DRAWS[name](7, IDS, (4, 3, 5)).flatten(0, 1))
    assert torch.equal(DRAWS[name](7, IDS, (12,)), DRAWS[name](7, IDS, (4, 3)).flatten())
    assert DRAWS[name](7, IDS[:0], (0, 5)).shape == (0, 5)
    assert DRAWS[name](7, IDS, (4, 0)).shape == (4, 0)


def test_the_bits_are_those_of_unsigned_arithmetic():
    def fold(word, shift):
        return word % 2**32 ^ word % 2**32 >> shift

    def expected(sample, row, column):
        state = sample * hashing._stride(0) + hashing.spread(9) + row * hashing._stride(1)
        line = hashing.spread(state - 0x9E3779B97F4A7C15) % 2**64
        column = fold(fold(column * 0x9E3779B1, 16) * 0x85EBCA6B, 13)
        return hashing.signed((fold((line ^ column) * 0x7FEB352D, 16) + (line >> 32)) * 0x846CA68B, 32)

    # SplitMix64's published first output for the seed 0.
    assert hashing.spread(0) % 2**64 == 0xE220A8397B1DCDAF
    wanted = [[[expected(sample, row, column) for column in range(9)] for row in range(3)] for sample in IDS.tolist()]
    assert hashing.words(9, IDS, (4, 3, 9)).tolist() == wanted


def test_keys_are_stable_and_tell_their_parts_apart():
    assert keyed.mix(0, "noise") == 1597868112742389508
    assert len({keyed.mix(*parts) for parts in [(1, 2), (2, 1), (12,), ("1", 2), ("1, 2",), (1, 2, 0), (-1, 2)]}) == 7


def test_a_large_mask_made_in_blocks_has_the_same_bits(monkeypatch):
    whole = signs(1, IDS, (4, 33, 50))
    monkeypatch.setattr(hashing, "_BLOCK", 64)
    monkeypatch.setattr(keyed, "_LARGE", 64)
    assert torch.equal(signs(1, IDS, (4, 33, 50)), whole)


@pytest.mark.parametrize("p", [0.0001, 0.1, 0.5, 0.9])
def test_masks_have_the_right_rate_in_every_direction(p):
    dropped = keyed.dropout(torch.ones(64, 128, 256), p, 5, torch.arange(64)) == 0
    assert stats.binomtest(int(dropped.sum()), dropped.numel(), p).pvalue > 1e-4
    for others in [(0, 1), (0, 2), (1, 2), (0,), (1,), (2,)]:
        counts = dropped.sum(others).flatten().double()
        variance = dropped.numel() / len(counts) * p * (1 - p)
        assert counts.var() / variance == pytest.approx(1, abs=4 * ((2 + 1 / variance) / len(counts)) ** 0.5)


def test_masks_are_independent_across_samples_keys_and_positions():
    assert_uncorrelated(signs(0, torch.arange(400), (400, 8, 512)).flatten(1))
    assert_uncorrelated(signs(0, torch.arange(400) << 40, (400, 4096)))
    assert_uncorrelated(torch.cat([signs(key, torch.arange(4), (4, 4, 4, 2048)).view(64, -1) for key in range(6)]))
    assert_uncorrelated(signs(0, torch.arange(4096), (4096, 2, 256)).flatten(1).T)


def test_all_patterns_of_twelve_neighbours_are_equally_likely():
    for shape in [(2**17, 12), (2**17, 12, 1)]:
        bits = (signs(3, torch.arange(2**17), shape) > 0).flatten(1)
        assert stats.chisquare((bits * 2 ** torch.arange(12)).sum(1).bincount()).pvalue > 1e-4


def test_distributions():
    assert stats.kstest(keyed.uniform(1, IDS, (4, 50_000)).flatten(), "uniform").pvalue > 1e-4
    assert stats.kstest(keyed.normal(2, IDS, (4, 50_000)).flatten(), "norm").pvalue > 1e-4
    counts = (keyed.integers(3, IDS, (4, 50_000), -3, 4).flatten() + 3).bincount()
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_round_the_same_numbers(dtype):
    values = keyed.uniform(1, IDS, (4, 50_000), dtype=dtype)
    assert 0 < values.min() <= values.max() < 1
    torch.testing.assert_close(values, keyed.uniform(1, IDS, (4, 50_000)).to(dtype))
    assert keyed.dropout(values, 0.1, 1, IDS).dtype == keyed.normal(1, IDS, (4,), dtype=dtype).dtype == dtype


@pytest.mark.parametrize(("inplace", "large"), [(False, 1), (False, 100), (True, 1)])
def test_dropout_differentiates_twice_and_keeps_a_byte_per_element(inplace, large, monkeypatch):
    monkeypatch.setattr(keyed, "_LARGE", large)
    x = torch.linspace(-1, 1, 20, dtype=torch.float64).view(4, 5).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: keyed.dropout(x + 1, 0.3, 1, IDS, inplace=inplace) ** 3, x)
    assert torch.autograd.gradcheck(
        lambda x: keyed.dropout(x + 1, 0.3, 1, IDS, inplace=inplace), x, check_forward_ad=True, check_batched_grad=True
    )
    kept, given = [], x + 1
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
        assert (keyed.dropout(given, 0.3, 1, IDS, inplace=inplace) is given) == inplace
    assert sum(kept) == 20
    assert not keyed.dropout(x + 1, 1, 1, IDS, inplace=inplace).any()


def test_draws_stay_on_the_device_and_off_the_generator():
    # A meta tensor has no values, so a copy through the host would raise.
    x, before = torch.empty(4, 6, 8, device="meta"), torch.get_rng_state()
    assert keyed.attention(x, x, x, 1, IDS, dropout_p=0.1, is_causal=True).is_meta
    assert keyed.normal(1, IDS, x.shape, device="meta").is_meta
    assert keyed.integers(1, IDS.to("meta"), x.shape, 0, 5).is_meta
    for draw in DRAWS.values():
        draw(1, IDS, (4, 3))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "additive", "scaled", "grouped", "autocast"])
def test_attention_without_dropout_is_pytorchs(kind):
    query, key, value = keyed.normal(1, IDS, (4, 3, 4, 5, 8)).requires_grad_().unbind(1)
    allowed = keyed.uniform(2, IDS, (4, 1, 5, 5)) > 0.7
    assert not allowed.any(-1).all()
    options = {
        "causal": {"is_causal": True},
        "boolean": {"attn_mask": allowed},
        "additive": {"attn_mask": allowed.float().log()},
        "scaled": {"scale": 0.9},
        "grouped": {"enable_gqa": True},
    }.get(kind, {})
    if kind == "grouped":
        key, value = key[:, :2], value[:, :2]
    with torch.autocast("cpu", enabled=kind == "autocast"):
        ours = keyed.attention(query, key, value, 1, IDS, **options)
        theirs = F.scaled_dot_product_attention(query, key, value, **options)
    tolerance = {"atol": 0.1, "rtol": 0.1} if kind == "autocast" else {}
    torch.testing.assert_close(ours, theirs, **tolerance)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), query) for out in (ours, theirs)), **tolerance)


def test_attention_drops_weights_by_sample_whether_or_not_heads_are_merged():
    query, value = torch.zeros(4, 2, 6, 6), torch.eye(6).expand(4, 2, 6, 6)
    weights = keyed.attention(query, query, value, 1, IDS, dropout_p=0.5)
    torch.testing.assert_close(weights, DRAWS["dropout"](1, IDS, (4, 2, 6, 6)) / 6)
    merged = keyed.attention(*(part.flatten(0, 1) for part in (query, query, value)), 1, IDS, dropout_p=0.5)
    torch.testing.assert_close(merged, weights.flatten(0, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: keyed.uniform(1, IDS, (6, 2)), "among 4 samples"),
        (lambda: keyed.uniform(1, IDS, (4,), axis=1), "no axis 1"),
        (lambda: keyed.uniform(1, IDS.float(), (4,)), "one int64 per sample"),
        (lambda: keyed.normal(1, IDS, (4,), dtype=torch.int32), "floating-point"),
        (lambda: keyed.integers(1, IDS, (4,), 3, 3), "from 3 up to 3"),
        (lambda: keyed.dropout(torch.ones(4), 1.5, 1, IDS), "between 0 and 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(SamerunError, match=message):
        call()
