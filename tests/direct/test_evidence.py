import random

import pytest
from direct.built import run, sharing, stream
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun._core.record import schema
from samerun._driver.evidence import axes, draw_sites, endings, hooks, replicas
from samerun._driver.evidence.epochs import training_loaders
from samerun._driver.evidence.overlap import find_overlap
from samerun._driver.records.run import Runs


def overlap(*orders, reference=None, **options):
    theirs = training_loaders(sharing(reference, **options))[0][0] if reference else None
    return find_overlap(training_loaders(sharing(*orders, **options))[0][0], theirs)


def shuffled(size, seed):
    return random.Random(seed).sample(range(size), size)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(40, 200), st.integers(2, 5), st.integers(1, 8), st.booleans())
def test_a_padded_split_never_overlaps_and_an_unsplit_pass_always_does(size, ranks, batch, indexed):
    order, options = shuffled(size, size), {"batch": batch, "indexed": indexed, "length": size}
    padded = order + order[: -size % ranks]
    assert overlap(*(padded[rank::ranks] for rank in range(ranks)), reference=order, **options) is None
    found = overlap(*(shuffled(size, rank) for rank in range(ranks)), reference=order, **options)
    assert (found.seen, found.distinct) == (size * ranks, size)


def test_ranks_with_the_same_batches():
    assert overlap(range(40), range(40), length=40).identical_batches


@pytest.mark.parametrize("seed", range(10))
def test_draws_with_replacement_meet_by_chance(seed):
    draw = random.Random(seed)
    one, other, whole = (draw.choices(range(400), k=count) for count in (200, 200, 400))
    assert overlap(one, other, reference=whole, length=400, replacement=True) is None


def test_passes_over_one_loader_are_its_epochs():
    ranks = [stream(rank=rank, world=2, passes=[range(rank, 22, 2)] * 3) for rank in range(2)]
    (epochs,) = training_loaders(run(*ranks))
    assert [(epoch.size, epoch.global_batch, epoch.complete) for epoch in epochs] == [(22, 8, True)] * 3
    assert epochs[0].first.iterated_at.line == 5


def model(digest, shape=(4, 4), **weight):
    return schema.Model(
        "net", "Net", "cpu", 1, [schema.Weight("weight", list(shape), digest, 0, 1, "float32", **weight)]
    )


def pair(*events):
    return run(*(stream(event, rank=rank, world=2, passes=[range(rank, 16, 2)]) for rank, event in enumerate(events)))


def test_unequal_weights_are_no_fault_in_shards():
    whole = run(stream(model(1), passes=[range(16)]))
    assert replicas.unequal_at_start(Runs(pair(model(1), model(2)), whole)) == ["net/weight"]
    assert replicas.unequal_at_start(Runs(pair(model(1, sharded=True), model(2, sharded=True)))) == []
    assert replicas.unequal_at_start(Runs(pair(model(1, (2, 4)), model(2, (2, 4))), whole)) == []


@pytest.mark.parametrize("other, names", [(2.0 + 1e-7, []), (2.1, [["net/weight"]])])
def test_gradients_disagree_beyond_their_last_digits(other, names):
    details = (schema.Detail(0, {"net/weight": norm, "net/bias": 1.0}, {}) for norm in (2.0, other))
    found = replicas.disagreements(Runs(pair(*details)), lambda detail: detail.gradients)
    assert [one.names for one in found] == names


def drawing(shape, batch, windows=range(8)):
    numbers = shape[0] * shape[-1] ** (len(shape) - 1)
    draws = (schema.Draws(6, "randn", "noise", window, shape, numbers=numbers, window=window) for window in windows)
    return list(draw_sites.noise_sites(stream(*draws, passes=[range(8 * batch)], batch=batch)).values())


def test_a_draw_of_the_set_up_is_no_noise():
    assert drawing([6, 3], 6, windows=[0]) == []


@pytest.mark.parametrize(
    "own, theirs, is_per_sample",
    [([6, 3], [12, 3], True), ([6], [6], False), ([12, 3], [12, 3], False)],
    ids=["it grows with the batch", "six layers", "a slice of the global batch's"],
)
def test_a_draw_is_for_samples_only_if_it_follows_the_batch(own, theirs, is_per_sample):
    assert draw_sites.is_per_sample(*drawing(own, 6), *drawing(theirs, 12), ranks=2) == is_per_sample


@pytest.mark.parametrize("own, columns", [([35, 10], (10, 20)), ([17, 20], None), ([35, 20], None)])
def test_samples_lie_along_the_axis_that_the_sides_divide(own, columns):
    sides = (stream(schema.Samples(None, 0, shape[0], shape=shape)) for shape in (own, [35, 20]))
    assert axes.columns(*sides) == columns


def test_the_rank_with_its_own_error_is_blamed_before_one_that_lost_it_sooner():
    ranks = pair(schema.Note("", ""), schema.Note("", ""))
    ranks.streams[0].end = schema.End("crashed", 1.0, "RuntimeError", communicating=True)
    ranks.streams[1].end = schema.End("crashed", 2.0, "KeyError", site=7)
    assert endings.whereabouts(endings.first_failure(ranks)) == "raised KeyError at train.py:7 after 2 steps"


def test_a_missing_hook_of_any_rank_is_a_gap_or_else_a_notice():
    ranks = pair(schema.Hooks([]), schema.Hooks([], {"torch:rand": "noise", "wandb:init": "sandbox"}))
    assert "`torch.rand`" in hooks.gaps([None, ranks])["noise"]
    assert ["`wandb.init`" in notice for notice in hooks.notices([ranks])] == [True]
